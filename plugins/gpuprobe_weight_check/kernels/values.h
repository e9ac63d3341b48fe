/* Statistics of values. Included once for each instruction set, with NAME, TARGET and LANES set.

   A block is widened to doubles, then summed as if all of it were finite. The few blocks that
   turn out not to be are summed again, a value at a time. */

typedef double NAME(Reals) __attribute__((vector_size(8 * LANES)));
typedef int64_t NAME(Bits) __attribute__((vector_size(8 * LANES)));
#define Reals NAME(Reals)
#define Bits NAME(Bits)
#define ABS(x) ((Reals)((Bits)(x) & INT64_MAX))
#if LANES == 8
#define MAX(x, y) _mm512_max_pd(x, y)
#define MULTIPLY_ADD(x, y, z) _mm512_fmadd_pd(x, y, z)
#define COUNT_ABOVE(x, y) __builtin_popcount(_mm512_cmp_pd_mask(x, y, _CMP_GT_OQ))
#define HALVES(p) _mm_loadu_si128((const __m128i *)(p))
#define FROM_BF16(p) _mm512_cvtps_pd((__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(HALVES(p)), 16))
#define FROM_F16(p) _mm512_cvtps_pd(_mm256_cvtph_ps(HALVES(p)))
#define FROM_F32(p) _mm512_cvtps_pd(_mm256_loadu_ps((const float *)(p)))
#elif LANES == 4
#define MAX(x, y) _mm256_max_pd(x, y)
#define MULTIPLY_ADD(x, y, z) _mm256_fmadd_pd(x, y, z)
#define COUNT_ABOVE(x, y) __builtin_popcount(_mm256_movemask_pd((Reals)((x) > (y))))
#define HALVES(p) _mm_loadl_epi64((const __m128i *)(p))
#define FROM_BF16(p) _mm256_cvtps_pd((__m128)_mm_unpacklo_epi16(_mm_setzero_si128(), HALVES(p)))
#define FROM_F16(p) _mm256_cvtps_pd(_mm_cvtph_ps(HALVES(p)))
#define FROM_F32(p) _mm256_cvtps_pd(_mm_loadu_ps((const float *)(p)))
#else
#define MAX(x, y) ((Reals)(((Bits)(x) & (Bits)((x) > (y))) | ((Bits)(y) & ~(Bits)((x) > (y)))))
#define MULTIPLY_ADD(x, y, z) ((x) * (y) + (z))
#define COUNT_ABOVE(x, y) (((x)[0] > (y)[0]) + ((x)[1] > (y)[1]))
#endif

/* A block is short enough for the narrowest counter, which keeps the loop at full width. */
#define COUNT_UNEQUAL(Word)                                                      \
    do {                                                                         \
        Word unequal = 0, x, y;                                                  \
        for (size_t i = 0; i < done; i++) {                                      \
            memcpy(&x, left + i * sizeof x, sizeof x);                           \
            memcpy(&y, right + i * sizeof y, sizeof y);                          \
            unequal += x != y;                                                   \
        }                                                                        \
        differ = unequal;                                                        \
    } while (0)

#define WIDEN(Type, expression)                                                  \
    for (size_t i = 0; i < count; i++) {                                         \
        Type x;                                                                  \
        memcpy(&x, data + i * sizeof x, sizeof x);                               \
        out[i] = (expression);                                                   \
    }                                                                            \
    break

TARGET static void NAME(widen)(const Source *source, size_t start, size_t count,
                               double *restrict out) {
    const double *table = source->table;
    const uint8_t *restrict data = source->data + start * KIND_BYTES[source->kind];
    switch (source->kind) {
    case KIND_TABLE: WIDEN(uint8_t, table[x]);
    case KIND_BF16: WIDEN(uint16_t, float_from_bits((uint32_t)x << 16));
    case KIND_F16: WIDEN(uint16_t, float_from_half(x));
    case KIND_F32: WIDEN(float, x);
    case KIND_F64: WIDEN(double, x);
    case KIND_I16: WIDEN(int16_t, x);
    case KIND_U16: WIDEN(uint16_t, x);
    case KIND_I32: WIDEN(int32_t, x);
    case KIND_U32: WIDEN(uint32_t, x);
    }
}

/* Vector number `i` of data whose kind is known when this is inlined. */
TARGET INLINE Reals NAME(load)(int kind, const uint8_t *data, size_t i) {
    Reals x;
#if LANES > 2
    if (kind == KIND_BF16) return FROM_BF16(data + i * 2 * LANES);
    if (kind == KIND_F16) return FROM_F16(data + i * 2 * LANES);
    if (kind == KIND_F32) return FROM_F32(data + i * 4 * LANES);
#endif
    (void)kind;
    memcpy(&x, data + i * sizeof x, sizeof x);
    return x;
}

/* Adds the whole vectors among `size` values, and returns how many values those were: none, if
   some value is not finite. */
TARGET INLINE size_t NAME(add_block)(int kind, const uint8_t *left, const uint8_t *right,
                                     size_t size, double atol, double rtol, Difference *total) {
    Reals largest = {0}, errors = {0}, squares = {0}, ab = {0}, aa = {0}, bb = {0};
    long long differ = 0, exceed = 0;
    for (size_t i = 0; i < size / LANES; i++) {
        if (kind != KIND_F64) {
            __builtin_prefetch(left + i * LANES * KIND_BYTES[kind] + PREFETCH_BYTES);
            __builtin_prefetch(right + i * LANES * KIND_BYTES[kind] + PREFETCH_BYTES);
        }
        Reals a = NAME(load)(kind, left, i), b = NAME(load)(kind, right, i), error = ABS(a - b);
        largest = MAX(largest, error);
        errors += error;
        squares = MULTIPLY_ADD(error, error, squares);
        ab = MULTIPLY_ADD(a, b, ab);
        aa = MULTIPLY_ADD(a, a, aa);
        bb = MULTIPLY_ADD(b, b, bb);
        if (atol > 0 || rtol > 0) exceed += COUNT_ABOVE(error, atol + rtol * ABS(b));
    }
    size_t done = size / LANES * LANES;
    if (KIND_BYTES[kind] == 2) COUNT_UNEQUAL(uint16_t);
    if (KIND_BYTES[kind] == 4) COUNT_UNEQUAL(uint32_t);
    if (KIND_BYTES[kind] == 8) COUNT_UNEQUAL(uint64_t);
    Difference sum = *total;
    double check = 0;
    for (int lane = 0; lane < LANES; lane++) {
        check += errors[lane];
        sum.largest = largest[lane] > sum.largest ? largest[lane] : sum.largest;
        sum.squares += squares[lane];
        sum.ab += ab[lane];
        sum.aa += aa[lane];
        sum.bb += bb[lane];
    }
    if (!isfinite(check)) return 0;
    sum.errors += check;
    sum.differ += differ;
    sum.exceed += exceed;
    *total = sum;
    return done;
}

/* Two sides of one common float type need no stop in a buffer of doubles. */
TARGET static size_t NAME(add_floats)(const Source *left, const Source *right, size_t start,
                                      size_t size, double atol, double rtol, Difference *total) {
    if (LANES == 2 || left->kind != right->kind || left->factor != 1) return 0;
    size_t offset = start * KIND_BYTES[left->kind];
    const uint8_t *a = left->data + offset, *b = right->data + offset;
    switch (left->kind) {
    case KIND_BF16: return NAME(add_block)(KIND_BF16, a, b, size, atol, rtol, total);
    case KIND_F16: return NAME(add_block)(KIND_F16, a, b, size, atol, rtol, total);
    case KIND_F32: return NAME(add_block)(KIND_F32, a, b, size, atol, rtol, total);
    }
    return 0;
}

TARGET static void NAME(compare)(const Source *left, const Source *right, size_t count,
                                 double atol, double rtol, Difference *total) {
    _Alignas(64) double a[BLOCK], b[BLOCK];
    for (size_t start = 0; start < count; start += BLOCK) {
        size_t size = count - start < BLOCK ? count - start : BLOCK;
        size_t done = NAME(add_floats)(left, right, start, size, atol, rtol, total);
        if (done == size) continue;
        NAME(widen)(left, start, size, a);
        NAME(widen)(right, start, size, b);
        if (left->factor != 1)
            for (size_t i = 0; i < size; i++) a[i] *= left->factor;
        if (!done)
            done = NAME(add_block)(KIND_F64, (uint8_t *)a, (uint8_t *)b, size, atol, rtol, total);
        for (size_t i = done; i < size; i++) compare_one(a[i], b[i], atol, rtol, total);
    }
}

TARGET static void NAME(survey)(const Source *source, size_t count, Survey *total) {
    Reals x[BLOCK / LANES];
    for (size_t start = 0; start < count; start += BLOCK) {
        size_t size = count - start < BLOCK ? count - start : BLOCK;
        NAME(widen)(source, start, size, (double *)x);
        Reals squares = {0}, highest = squares - INFINITY, negated_lowest = highest;
        Bits zeros = {0};
        for (size_t i = 0; i < size / LANES; i++) {
            highest = MAX(highest, x[i]);
            negated_lowest = MAX(negated_lowest, -x[i]);
            squares += x[i] * x[i];
            zeros -= (Bits)(x[i] == 0);
        }
        double sum = 0;
        for (int lane = 0; lane < LANES; lane++) sum += squares[lane];
        size_t done = isfinite(sum) ? size / LANES * LANES : 0;
        if (done) total->squares += sum;
        for (int lane = 0; lane < LANES && done; lane++) {
            total->zeros += zeros[lane];
            if (highest[lane] > total->highest) total->highest = highest[lane];
            if (-negated_lowest[lane] < total->lowest) total->lowest = -negated_lowest[lane];
        }
        for (size_t i = done; i < size; i++) survey_one(((double *)x)[i], total);
    }
}

#undef Reals
#undef Bits
#undef ABS
#undef MAX
#undef MULTIPLY_ADD
#undef COUNT_ABOVE
#undef COUNT_UNEQUAL
#undef HALVES
#undef FROM_BF16
#undef FROM_F16
#undef FROM_F32
#undef WIDEN
#undef NAME
#undef TARGET
#undef LANES
