// The vector layer on AVX-512, with or without VNNI.

#define VNNI(instruction) __asm__(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#include "arch/x86.h"

#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x), \
                        f(8, x), f(9, x), f(10, x), f(11, x), f(12, x), f(13, x), f(14, x), f(15, x)
#define INT16_TURNS 1

INLINE uint16_t lane_mask(i64 count) { return (1u << most(count, 0)) - 1; }

INLINE floats load_first(const float *from, i64 count, float padding) {
    floats value = splat(padding);
    __asm__("vmovups %1, %0%{%2%}" : "+v"(value) : "m"(*(const floats *)from), "Yk"(lane_mask(count)));
    return value;
}

INLINE void store_first(float *to, floats value, i64 count) {
    __asm__("vmovups %1, %0%{%2%}" : "+m"(*(floats *)to) : "v"(value), "Yk"(lane_mask(count)));
}

#define nonzero_lanes nonzero_lanes
INLINE uint32_t nonzero_lanes(ints v) {
    uint16_t bits;
    __asm__("vptestmd %1, %1, %0" : "=k"(bits) : "v"(v));
    return bits;
}

#define rough_power_of_two scaled_power_of_two
INLINE floats scaled_power_of_two(floats t, const int degree) {
    static const float TERMS[2][4] = {{0.337189435f, 0.657636276f, 1.00172476f}, {0.0780245227f, 0.226067155f, 0.695833541f, 0.999925219f}};
    floats f, result, p = splat(TERMS[degree - 2][0]);
    uint16_t is_normal;
    __asm__("vreduceps $9, %1, %0" : "=v"(f) : "v"(t));  // What lies above the floor.
    __asm__("vcmpnltps %2, %1, %0" : "=Yk"(is_normal) : "v"(t), "v"(splat(-126.0f)));
    UNROLLED for (int n = 1; n <= degree; n++) p = p * f + TERMS[degree - 2][n];
    __asm__("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(result) : "v"(p), "v"(t), "Yk"(is_normal));
    return result;
}
