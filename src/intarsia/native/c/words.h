// Words, and vectors of LANES of them. The generator defines LANES, ROWS and VECTORS for its target.
#include "libc.h"

#define PANEL (LANES * VECTORS)
#define HALF_VECTORS ((VECTORS + 1) / 2)
#define OUTLINED static __attribute__((noinline))
#define INLINE static inline __attribute__((always_inline))
// EACH_CONSTANT repeats a statement for each `n` from `first` to `last`, which is at most 7.
// clang unrolls from the inside out, and would take ten times as long over bounds that it doesn't know yet.
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable) vectorize(disable)")
#define IF_WITHIN(n, value, first, last, statement) if (value >= (first) && value <= (last)) do { const int n = value; statement; } while (0);
#define EACH_CONSTANT(n, ...)                                                                                             \
    do {                                                                                                                  \
        IF_WITHIN(n, 0, __VA_ARGS__) IF_WITHIN(n, 1, __VA_ARGS__) IF_WITHIN(n, 2, __VA_ARGS__) IF_WITHIN(n, 3, __VA_ARGS__) \
        IF_WITHIN(n, 4, __VA_ARGS__) IF_WITHIN(n, 5, __VA_ARGS__) IF_WITHIN(n, 6, __VA_ARGS__) IF_WITHIN(n, 7, __VA_ARGS__) \
    } while (0)
#else
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")
#define EACH_CONSTANT(n, first, last, statement) UNROLLED for (int n = first; n <= (last); n++) statement
#endif
// Adding this to a float below 2^22 leaves the nearest integer in the low bits of the sum.
#define ROUNDER 12582912.0f

typedef int64_t i64;
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

INLINE floats load(const void *from) { return *(const floats *)from; }
INLINE void store(void *to, floats value) { *(floats *)to = value; }
INLINE floats splat(float value) { return value - (floats){0}; }
INLINE floats pick(ints when, floats yes, floats no) { return (floats)((when & (ints)yes) | (~when & (ints)no)); }

INLINE floats magnitude(floats v) { return (floats)((ints)v & INT32_MAX); }
INLINE floats as_floats(ints v) { return __builtin_convertvector(v, floats); }
