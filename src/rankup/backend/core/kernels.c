/* The reductions. Each is a plain loop, which the compiler vectorises once for each instruction set. */
#include <string.h>

#include "core.h"

#ifdef __clang__
#define ELEMENTWISE _Pragma("clang loop vectorize(assume_safety)")
#else
#define ELEMENTWISE _Pragma("GCC ivdep")
#endif
#define INLINE static inline __attribute__((always_inline))

#define SUM(a, b) ((a) + (b))
#define PRODUCT(a, b) ((a) * (b))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
/* As in torch, a NaN on either side wins. */
#define FLOAT_MIN(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))
#define FLOAT_MAX(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define AND(a, b) ((a) & (b))
#define OR(a, b) ((a) | (b))
#define XOR(a, b) ((a) ^ (b))

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* To the nearest bfloat16, ties to even, in the upper half. A NaN that comes of two bfloat16 values has
 * nothing in its lower half, so it stays one. */
INLINE uint32_t rounded(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits + 0x7fff + (bits >> 16 & 1);
}

#define KERNEL(name, target) target static void name(const char *left, const char *right, char *out, size_t size)

#define EACH(type, result)                                           \
    typedef type __attribute__((aligned(1), may_alias)) Item;        \
    ELEMENTWISE for (size_t i = 0; i < size / sizeof(Item); i++) {   \
        type a = ((const Item *)left)[i], b = ((const Item *)right)[i]; \
        ((Item *)out)[i] = (result);                                 \
    }

#define PLAIN(name, target, type, op) KERNEL(name, target) { EACH(type, op(a, b)) }

/* A loop with much arithmetic has too few loads in flight to hide another core's cache, or memory. */
enum { LINE = 64, STRIDE = 4 * LINE, AHEAD = 32 * LINE };
INLINE void fetch_ahead(const char *at) {
    for (int line = 0; line < STRIDE; line += LINE) __builtin_prefetch((const void *)((uintptr_t)at + AHEAD + line));
}

/* Two elements to a word, which needs no shuffles. */
#define BFLOAT16(name, target, op)                                                      \
    target INLINE uint32_t name##_pair(uint32_t a, uint32_t b) {                        \
        float low = op(from_bits(a << 16), from_bits(b << 16));                         \
        float high = op(from_bits(a & 0xffff0000), from_bits(b & 0xffff0000));          \
        return rounded(low) >> 16 | (rounded(high) & 0xffff0000);                       \
    }                                                                                   \
    KERNEL(name, target) {                                                              \
        for (; size >= STRIDE; left += STRIDE, right += STRIDE, out += STRIDE, size -= STRIDE) { \
            fetch_ahead(left), fetch_ahead(right);                                      \
            const size_t size = STRIDE;                                                 \
            EACH(uint32_t, name##_pair(a, b))                                           \
        }                                                                               \
        { EACH(uint32_t, name##_pair(a, b)) }                                           \
        size_t whole = size / 4 * 4;                                                    \
        left += whole, right += whole, out += whole, size -= whole;                     \
        { EACH(uint16_t, name##_pair(a, b)) }                                           \
    }

/* Compilers do not vectorise the conversions, so each instruction set brings its `widen` and `narrow`. */
#define FLOAT16(name, target, op, set)                                                  \
    target INLINE void name##_block(const char *left, const char *right, char *out) {   \
        __auto_type a = set##_widen(left);                                              \
        __auto_type b = set##_widen(right);                                             \
        set##_narrow(out, op(a, b));                                                    \
    }                                                                                   \
    KERNEL(name, target) {                                                              \
        enum { BLOCK = sizeof set##_widen(left) / 2 };                                  \
        size_t at = 0;                                                                  \
        for (; at + BLOCK <= size; at += BLOCK) name##_block(left + at, right + at, out + at); \
        if (at == size) return;                                                         \
        char a[BLOCK] = {0}, b[BLOCK] = {0};                                            \
        memcpy(a, left + at, size - at);                                                \
        memcpy(b, right + at, size - at);                                               \
        name##_block(a, b, a);                                                          \
        memcpy(out + at, a, size - at);                                                 \
    }

#define FLOATS(X, set, target, dtype, type)                \
    X(set, target, sum, dtype, type, SUM)                  \
    X(set, target, product, dtype, type, PRODUCT)          \
    X(set, target, min, dtype, type, FLOAT_MIN)            \
    X(set, target, max, dtype, type, FLOAT_MAX)

/* Sums and products wrap, which C defines for unsigned types only. */
#define INTEGERS(X, set, target, dtype, type, unsigned_type) \
    X(set, target, sum, dtype, unsigned_type, SUM)           \
    X(set, target, product, dtype, unsigned_type, PRODUCT)   \
    X(set, target, min, dtype, type, MIN)                    \
    X(set, target, max, dtype, type, MAX)

#define ALL_PLAIN(X, set, target)                          \
    FLOATS(X, set, target, float32, float)                 \
    FLOATS(X, set, target, float64, double)                \
    INTEGERS(X, set, target, int8, int8_t, uint8_t)        \
    INTEGERS(X, set, target, uint8, uint8_t, uint8_t)      \
    INTEGERS(X, set, target, int32, int32_t, uint32_t)     \
    INTEGERS(X, set, target, int64, int64_t, uint64_t)     \
    X(set, target, band, uint8, uint8_t, AND)              \
    X(set, target, bor, uint8, uint8_t, OR)                \
    X(set, target, bxor, uint8, uint8_t, XOR)

#define ALL_BFLOAT16(X, set, target) FLOATS(X, set, target, bfloat16, uint16_t)
#define ALL_FLOAT16(X, set, target)                \
    X(set, target, sum, float16, uint16_t, SUM)    \
    X(set, target, product, float16, uint16_t, PRODUCT)

#define DEFINE_PLAIN(set, target, name, dtype, type, op) PLAIN(set##_##name##_##dtype, target, type, op)
#define DEFINE_BFLOAT16(set, target, name, dtype, type, op) BFLOAT16(set##_##name##_##dtype, target, op)
#define DEFINE_FLOAT16(set, target, name, dtype, type, op) FLOAT16(set##_##name##_##dtype, target, op, set)
#define ENTRY(set, target, name, dtype, type, op) {#name, #dtype, sizeof(type), set##_##name##_##dtype},

#define INSTRUCTION_SET(set, target)               \
    ALL_PLAIN(DEFINE_PLAIN, set, target)           \
    ALL_BFLOAT16(DEFINE_BFLOAT16, set, target)     \
    ALL_FLOAT16(DEFINE_FLOAT16, set, target)       \
    static const KernelEntry set[] = {ALL_PLAIN(ENTRY, set, ) ALL_BFLOAT16(ENTRY, set, ) ALL_FLOAT16(ENTRY, set, ){0}};

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
AVX512 INLINE __m512 avx512_widen(const char *from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from)); }
AVX512 INLINE void avx512_narrow(char *to, __m512 values) {
    _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
INSTRUCTION_SET(avx512, AVX512)

#define AVX2 __attribute__((target("avx2,f16c")))
AVX2 INLINE __m256 avx2_widen(const char *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from)); }
AVX2 INLINE void avx2_narrow(char *to, __m256 values) {
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
INSTRUCTION_SET(avx2, AVX2)

#elif defined(__aarch64__)
#include <arm_neon.h>

INLINE float32x4_t neon_widen(const char *from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *)from)));
}
INLINE void neon_narrow(char *to, float32x4_t values) {
    vst1_u8((uint8_t *)to, vreinterpret_u8_f16(vcvt_f16_f32(values)));
}
INSTRUCTION_SET(neon, )
#endif

/* For any other processor. It leaves float16 to torch. */
ALL_PLAIN(DEFINE_PLAIN, generic, )
ALL_BFLOAT16(DEFINE_BFLOAT16, generic, )
static const KernelEntry generic[] = {ALL_PLAIN(ENTRY, generic, ) ALL_BFLOAT16(ENTRY, generic, ){0}};

int instruction_sets(InstructionSet found[MOST_INSTRUCTION_SETS]) {
    int count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        found[count++] = (InstructionSet){"AVX-512", avx512};
    if (__builtin_cpu_supports("avx2")) /* Every such processor has F16C too. */
        found[count++] = (InstructionSet){"AVX2", avx2};
#elif defined(__aarch64__)
    found[count++] = (InstructionSet){"NEON", neon};
#endif
    found[count++] = (InstructionSet){"generic", generic};
    return count;
}
