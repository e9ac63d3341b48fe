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
#elif LANES == 4
#define MAX(x, y) _mm256_max_pd(x, y)
#else
#define MAX(x, y) ((Reals)(((Bits)(x) & (Bits)((x) > (y))) | ((Bits)(y) & ~(Bits)((x) > (y)))))
#endif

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
    size_t width = KIND_BYTES[source->kind];
    const uint8_t *restrict data = source->data + start * width;
    for (size_t line = 0; line < count * width; line += 64)
        __builtin_prefetch(data + line + PREFETCH_BYTES);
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

TARGET static void NAME(compare)(const Source *left, const Source *right, size_t count,
                                 double atol, double rtol, Difference *total) {
    Reals a[BLOCK / LANES], b[BLOCK / LANES];
    for (size_t start = 0; start < count; start += BLOCK) {
        size_t size = count - start < BLOCK ? count - start : BLOCK;
        NAME(widen)(left, start, size, (double *)a);
        NAME(widen)(right, start, size, (double *)b);
        for (size_t i = 0; i < size && left->factor != 1; i++) ((double *)a)[i] *= left->factor;
        Reals largest = {0}, errors = {0}, squares = {0}, ab = {0}, aa = {0}, bb = {0};
        Bits differ = {0}, exceed = {0};
        for (size_t i = 0; i < size / LANES; i++) {
            Reals error = ABS(a[i] - b[i]);
            largest = MAX(largest, error);
            errors += error;
            squares += error * error;
            ab += a[i] * b[i];
            aa += a[i] * a[i];
            bb += b[i] * b[i];
            differ -= (Bits)((Bits)a[i] != (Bits)b[i]);
        }
        if (atol > 0 || rtol > 0)
            for (size_t i = 0; i < size / LANES; i++)
                exceed -= (Bits)(ABS(a[i] - b[i]) > atol + rtol * ABS(b[i]));
        double check = 0;
        for (int lane = 0; lane < LANES; lane++) check += errors[lane];
        size_t done = isfinite(check) ? size / LANES * LANES : 0;
        Difference block = *total;
        for (int lane = 0; lane < LANES && done; lane++) {
            block.differ += differ[lane];
            block.exceed += exceed[lane];
            block.largest = largest[lane] > block.largest ? largest[lane] : block.largest;
            block.errors += errors[lane];
            block.squares += squares[lane];
            block.ab += ab[lane];
            block.aa += aa[lane];
            block.bb += bb[lane];
        }
        *total = block;
        for (size_t i = done; i < size; i++)
            compare_one(((double *)a)[i], ((double *)b)[i], atol, rtol, total);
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
#undef WIDEN
#undef NAME
#undef TARGET
#undef LANES
