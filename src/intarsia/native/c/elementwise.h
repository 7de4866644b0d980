// Scalar functions for generated loops. They have no branches and no calls, so the loops vectorize.
// The polynomials are minimax fits, good to about one unit in the last place of fp32.
#include "libc.h"

#define INLINE static inline __attribute__((always_inline))
#define ROUNDER 12582912.0f
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

typedef int64_t i64;

INLINE float from_bits(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
INLINE uint32_t to_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
INLINE double real_argument(i64 word) { double x; memcpy(&x, &word, 8); return x; }

// 2^f for f in [-0.5, 0.5].
INLINE float exp2_fraction(float f) {
    return 1 + f * (0.693147004f + f * (0.240222424f + f * (0.0555073395f + f * (0.00967152324f + f * 0.0013264718f))));
}

INLINE float exponential(float x) {
    x = x < -105 ? -105 : x;
    x = x > 89 ? 89 : x;
    float rounded = x * 1.44269504f + ROUNDER, n = rounded - ROUNDER;
    // ln 2 in two parts, the first short enough for an exact product.
    float f = (x - n * 0.693359375f + n * 2.12194440e-4f) * 1.44269504f;
    // Two factors, so that results can overflow and be subnormal.
    int32_t power = to_bits(rounded) - to_bits(ROUNDER), half = power >> 1;
    return exp2_fraction(f) * from_bits((uint32_t)(half + 127) << 23) * from_bits((uint32_t)(power - half + 127) << 23);
}

// The standard normal distribution's mass above a, for a >= 0. It is zero past 6, where it is under 1e-9.
INLINE float normal_tail(float a) {
    float t = -1 + a * (-1.15111649f + a * (-0.459090084f + a * (-0.0528899021f + a * (0.00765389949f
                 + a * (-0.00058882602f + a * (-4.20696279e-6f + a * 2.94768256e-6f))))));
    float rounded = t + (ROUNDER + 127);
    float tail = exp2_fraction(t - (rounded - (ROUNDER + 127))) * from_bits(to_bits(rounded) << 23);
    return a > 6 ? 0 : tail;
}

INLINE float gelu(float x) {
    float tail = normal_tail(fabsf(x));
    return x * (x > 0 ? 1 - tail : tail);
}

INLINE float error_function(float x) {
    float s = x * x;
    float near = x * (1.12837911f + s * (-0.3761262f + s * (0.112833932f + s * (-0.0268354304f + s * (0.00511597097f + s * -0.000676100783f)))));
    return fabsf(x) < 0.75f ? near : copysignf(1 - 2 * normal_tail(fabsf(x) * 1.41421356f), x);
}

// Beside 1, no subnormal power counts, so one factor will do. Its largest is Inf.
INLINE float sigmoid(float x) {
    float t = x > 80 ? -80 : -x;
    t = t > 89 ? 89 : t;
    float rounded = t * 1.44269504f + (ROUNDER + 127), n = rounded - (ROUNDER + 127);
    float f = (t - n * 0.693359375f + n * 2.12194440e-4f) * 1.44269504f;
    return 1 / (1 + exp2_fraction(f) * from_bits(to_bits(rounded) << 23));
}

INLINE float hyperbolic_tangent(float x) {
    float s = x * x;
    float near = x * (1 + s * (-0.333333194f + s * (0.133326009f + s * (-0.0538538396f + s * (0.0210776776f + s * -0.00628234958f)))));
    return fabsf(x) < 0.55f ? near : copysignf(1 - 2 * sigmoid(-2 * fabsf(x)), x);
}

INLINE float gelu_tanh(float x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }

// Both GELUs again, for a value that a rounded product gave: to 1e-5 after int16, and to 3e-4 after int8.
// The square root of the tail is a polynomial in how far |x| lies below an end, past which it is zero.
INLINE float below(float end, float x) { return end - fabsf(x) > 0 ? end - fabsf(x) : 0; }
INLINE float gated(float x, float root) { return x * (0.5f + from_bits(to_bits(0.5f - root * root) ^ (to_bits(x) & 0x80000000))); }

INLINE float close_gelu(float x) {
    float u = below(5.18f, x);
    float r = u * (0.0558344217f + u * (-0.00171959576f + u * (0.00351134123f + u * (0.00397482477f + u * (-0.0011458369f + u * 7.87508269e-5f)))));
    return gated(x, r * r);
}

INLINE float close_gelu_tanh(float x) {
    float u = below(5.42f, x);
    float r = u * (0.0024639802f + u * (0.0353626358f + u * (-0.0110522094f + u * (0.00637477011f + u * (-0.00124186674f + u * 7.32036969e-5f)))));
    return gated(x, r * r);
}

INLINE float rough_gelu(float x) {
    float u = below(3.82f, x);
    return gated(x, u * (0.0580715013f + u * (-0.0467237564f + u * (0.0442073486f + u * -0.00609248359f))));
}

INLINE float rough_gelu_tanh(float x) {
    float u = below(3.74f, x);
    return gated(x, u * (0.0559795624f + u * (-0.0380139264f + u * (0.0425166088f + u * -0.00610721022f))));
}

// A bad index is reported, and replaced so that the read stays inside the table.
INLINE i64 checked(i64 index, i64 size, int wraps, int *bad) {
    index += wraps && index < 0 ? size : 0;
    int outside = (uint64_t)index >= (uint64_t)size;
    *bad |= outside;
    return outside ? 0 : index;
}
