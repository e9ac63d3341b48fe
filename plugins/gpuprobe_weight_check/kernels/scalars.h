/* What the statistics mean, a value at a time. values.h holds the vector forms. */

#define BLOCK 2048

/* In the order of KINDS in cpu.py. One-byte types are looked up in a table of 256 values. */
enum { KIND_TABLE, KIND_BF16, KIND_F16, KIND_F32, KIND_F64, KIND_I16, KIND_U16, KIND_I32, KIND_U32 };
static const size_t KIND_BYTES[] = {1, 2, 2, 4, 8, 2, 2, 4, 4};

typedef struct {
    const uint8_t *data;
    int kind;
    double factor; /* for the left side of a comparison */
    double table[256];
} Source;

typedef struct {
    long long differ, exceed, non_finite;
    double largest, errors, squares, ab, aa, bb;
} Difference;

typedef struct {
    long long nans, infinities, zeros;
    double lowest, highest, squares;
} Survey;

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

/* Without branches, so that it vectorises, and without subnormal arithmetic, which is slow. */
static inline float float_from_half(uint16_t half) {
    uint32_t rest = half & 0x7FFF, bits;
    uint32_t subnormal = -(uint32_t)(rest < 0x400), special = -(uint32_t)(rest >= 0x7C00);
    uint32_t exponent = (112 + (subnormal & 1) + (special & 112)) << 23;
    float size = float_from_bits((rest << 13) + exponent) - float_from_bits(subnormal & 113 << 23);
    memcpy(&bits, &size, 4);
    return float_from_bits(bits | (uint32_t)(half & 0x8000) << 16);
}

static inline void compare_one(double a, double b, double atol, double rtol, Difference *total) {
    if (!isfinite(a) || !isfinite(b)) {
        int unequal = !(a == b || (isnan(a) && isnan(b)));
        total->differ += unequal;
        total->exceed += unequal;
        total->non_finite += unequal;
        return;
    }
    double error = fabs(a - b);
    total->differ += memcmp(&a, &b, sizeof a) != 0;
    volatile double allowed = rtol * fabs(b); /* Rounded before it is added, with any compiler. */
    total->exceed += error > atol + allowed;
    if (error > total->largest) total->largest = error;
    total->errors += error;
    total->squares += error * error;
    total->ab += a * b;
    total->aa += a * a;
    total->bb += b * b;
}

static inline void survey_one(double x, Survey *total) {
    if (!isfinite(x)) {
        *(isnan(x) ? &total->nans : &total->infinities) += 1;
        return;
    }
    total->zeros += x == 0;
    total->squares += x * x;
    if (x < total->lowest) total->lowest = x;
    if (x > total->highest) total->highest = x;
}
