// The vector layer on WebAssembly's SIMD, without the relaxed instructions, so every engine gives the same bits.
#include <wasm_simd128.h>

#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x)
#define BYTE_PAIRS_SATURATE 0
#define INT16_TURNS 1

INLINE floats greater(floats a, floats b) { return (floats)wasm_f32x4_pmax((v128_t)b, (v128_t)a); }

// A lane that is chosen at run time would send the vector through memory.
INLINE floats load_first(const float *from, i64 count, float padding) {
    floats value = splat(padding);
    UNROLLED for (int i = 0; i < LANES - 1; i++) if (i < count) value[i] = from[i];
    return value;
}

INLINE void store_first(float *to, floats value, i64 count) { UNROLLED for (int i = 0; i < LANES - 1; i++) if (i < count) to[i] = value[i]; }

INLINE ints add_pair_products(ints sum, ints a, ints b) { return sum + (ints)wasm_i32x4_dot_i16x8((v128_t)a, (v128_t)b); }

// There is no product of bytes, so the even and the odd ones are widened where they lie. A tile widens each operand once.
INLINE ints add_byte_products(ints sum, ints a, ints b) {
    sum = add_pair_products(sum, a & 0xff00ff, (ints)wasm_i16x8_shr(wasm_i16x8_shl((v128_t)b, 8), 8));
    return add_pair_products(sum, (ints)wasm_u16x8_shr((v128_t)a, 8), (ints)wasm_i16x8_shr((v128_t)b, 8));
}
