/* D = sum(byte[i] * 256^i) mod P, in scalar, AVX2 and AVX-512 forms. */

typedef unsigned __int128 u128;

#define P 0xC90FDAA22168CA7BULL
#define LIMB_BITS 22
#define LIMBS 3
/* 32-bit word times 22-bit limb leaves 10 bits, so 1,024 rows add up exactly in 64. */
#define TILE_ROWS 512
#define SCALAR_WORDS 512
#define PREFETCH_BYTES 4096

static uint64_t p_inverse; /* 1 / P mod 2^64 */
static uint64_t r_power[4]; /* 2^(64 i) mod P */
static uint64_t word_keys[SCALAR_WORDS + 1];

/* Keys for data seen as rows of one vector each. */
typedef struct {
    uint32_t row[TILE_ROWS][LIMBS];
    uint64_t column[LIMBS * 16];     /* in the order in which the accumulators are stored */
    uint64_t advance[TILE_ROWS + 1]; /* 256^(bytes in so many rows), in Montgomery form */
} VectorKeys;

/* a * b / 2^64 mod P, for any a and b < P. */
static inline uint64_t mont(uint64_t a, uint64_t b) {
    u128 product = (u128)a * b;
    uint64_t high = (uint64_t)(product >> 64);
    uint64_t excess = (uint64_t)(((u128)((uint64_t)product * p_inverse) * P) >> 64);
    return high - excess + (high < excess ? P : 0);
}

static inline uint64_t add_mod(uint64_t a, uint64_t b) {
    uint64_t room = P - b;
    return a >= room ? a - room : a + b;
}

static inline uint64_t to_mont(uint64_t a) { return mont(a, r_power[2]); }

static uint64_t power_of_two(uint64_t exponent) {
    uint64_t result = 1, base = 2;
    for (; exponent; exponent >>= 1, base = (uint64_t)((u128)base * base % P))
        if (exponent & 1) result = (uint64_t)((u128)result * base % P);
    return result;
}

/* sum(word[i] * keys[i]) mod P, with one reduction at the end. */
static inline uint64_t dot(const void *words, const uint64_t *keys, size_t count) {
    u128 sum = 0;
    uint64_t carries = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t word;
        memcpy(&word, (const uint8_t *)words + 8 * i, 8);
        carries += __builtin_add_overflow(sum, (u128)word * keys[i], &sum);
    }
    uint64_t low = add_mod(mont((uint64_t)sum, r_power[1]), mont(sum >> 64, r_power[2]));
    return add_mod(low, mont(carries, r_power[3]));
}

static uint64_t digest_scalar(const uint8_t *data, size_t size) {
    uint64_t total = 0, key = r_power[1];
    while (size >= 8) {
        size_t words = size / 8 < SCALAR_WORDS ? size / 8 : SCALAR_WORDS;
        total = add_mod(total, mont(dot(data, word_keys, words), key));
        key = mont(key, to_mont(word_keys[words]));
        data += 8 * words;
        size -= 8 * words;
    }
    uint64_t tail = 0;
    if (size) memcpy(&tail, data, size);
    return add_mod(total, mont(tail, key));
}

#if X86
static VectorKeys keys_avx2, keys_avx512;

static void fill_vector_keys(VectorKeys *keys, int lanes) {
    uint64_t key = 1, step = to_mont(power_of_two(64 * lanes));
    for (int row = 0; row <= TILE_ROWS; row++, key = mont(key, step)) {
        keys->advance[row] = to_mont(key);
        for (int limb = 0; limb < LIMBS && row < TILE_ROWS; limb++)
            keys->row[row][limb] = (key >> (LIMB_BITS * limb)) & ((1u << LIMB_BITS) - 1);
    }
    for (int limb = 0; limb < LIMBS; limb++)
        for (int odd = 0; odd < 2; odd++)
            for (int lane = 0; lane < lanes; lane++)
                keys->column[(2 * limb + odd) * lanes + lane] =
                    power_of_two(64 * lane + 32 * odd + LIMB_BITS * limb);
}

/* The multiply reads the low half of each 64-bit lane, so odd words are shifted down first. */
#define DEFINE_VECTOR_DIGEST(name, features, keys, Vector, op, load)                       \
    __attribute__((target(features))) static uint64_t name(const uint8_t *data,            \
                                                           size_t size) {                  \
        const size_t width = sizeof(Vector);                                               \
        uint64_t total = 0, key = r_power[1];                                              \
        while (size >= 8 * width) {                                                        \
            size_t rows = size / width < TILE_ROWS ? size / width : TILE_ROWS;             \
            Vector sums[2 * LIMBS] = {0};                                                  \
            _Pragma("GCC unroll 2") for (size_t row = 0; row < rows; row++) {              \
                __builtin_prefetch(data + row * width + PREFETCH_BYTES);                   \
                Vector even = load((const Vector *)(data + row * width));                  \
                Vector odd = op##_srli_epi64(even, 32);                                    \
                for (int limb = 0; limb < LIMBS; limb++) {                                 \
                    Vector factor = op##_set1_epi32(keys.row[row][limb]);                  \
                    sums[2 * limb] += op##_mul_epu32(even, factor);                        \
                    sums[2 * limb + 1] += op##_mul_epu32(odd, factor);                     \
                }                                                                          \
            }                                                                              \
            Vector stored[2 * LIMBS];                                                      \
            for (int i = 0; i < 2 * LIMBS; i++) stored[i] = sums[i];                       \
            total = add_mod(total, mont(dot(stored, keys.column, sizeof stored / 8), key));\
            key = mont(key, keys.advance[rows]);                                           \
            data += rows * width;                                                          \
            size -= rows * width;                                                          \
        }                                                                                  \
        return add_mod(total, mont(digest_scalar(data, size), key));                       \
    }

DEFINE_VECTOR_DIGEST(digest_avx2, "avx2", keys_avx2, __m256i, _mm256, _mm256_loadu_si256)
DEFINE_VECTOR_DIGEST(digest_avx512, "avx512f", keys_avx512, __m512i, _mm512, _mm512_loadu_si512)
#endif

static void fill_keys(void) {
    p_inverse = P; /* Newton's method doubles the correct bits each round. */
    for (int round = 0; round < 6; round++) p_inverse *= 2 - P * p_inverse;
    for (int i = 0; i < 4; i++) r_power[i] = power_of_two(64 * i);
    word_keys[0] = 1;
    for (int i = 1; i <= SCALAR_WORDS; i++) word_keys[i] = to_mont(word_keys[i - 1]);
#if X86
    fill_vector_keys(&keys_avx2, 4);
    fill_vector_keys(&keys_avx512, 8);
#endif
}
