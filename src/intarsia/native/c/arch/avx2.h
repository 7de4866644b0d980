// The vector layer on AVX2, with or without VNNI.

#define VNNI(instruction) __asm__("%{vex%} " instruction " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#include "arch/x86.h"

#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x)

#ifdef PRODUCTS_VNNI
#define INT16_TURNS 1
#else
// The adds are instructions of their own, which leaves no room for the loop's, or for spilled pointers.
#define INT16_TURNS 4
#endif

INLINE ints lane_mask(i64 count) { return (ints){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)most(count, 0); }

// A loop over the lanes would make the compiler keep the caller's vectors in memory.
INLINE floats load_first(const float *from, i64 count, float padding) {
    floats value;
    __asm__("vmaskmovps %1, %2, %0" : "=x"(value) : "m"(*(const floats *)from), "x"(lane_mask(count)));
    return pick(lane_mask(count), value, splat(padding));
}

#define nonzero_lanes nonzero_lanes
INLINE uint32_t nonzero_lanes(ints v) { return __builtin_ia32_movmskps256((floats)(v == 0)) ^ 255; }

// In pieces, since AMD's processors take about 18 cycles for a masked store.
INLINE void store_first(float *to, floats value, i64 count) {
    typedef float half __attribute__((vector_size(16), aligned(4)));
    half part = {value[0], value[1], value[2], value[3]};
    if (count <= 0) return;
    if (count & 4) *(half *)to = part, to += 4, part = (half){value[4], value[5], value[6], value[7]};
    if (count & 2) to[0] = part[0], to[1] = part[1], to += 2, part[0] = part[2];
    if (count & 1) *to = part[0];
}
