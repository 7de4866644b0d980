// The vector layer in the compiler's own vector types, for any processor.

#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x)
#define BYTE_PAIRS_SATURATE 0
#define INT16_TURNS 1

INLINE floats greater(floats a, floats b) { return pick(a > b, a, b); }

// Lanes that are constants keep the vector in its register.
INLINE floats load_first(const float *from, i64 count, float padding) {
    floats value = splat(padding);
    UNROLLED for (int i = 0; i < LANES - 1; i++) if (i < count) value[i] = from[i];
    return value;
}

INLINE void store_first(float *to, floats value, i64 count) { UNROLLED for (int i = 0; i < LANES - 1; i++) if (i < count) to[i] = value[i]; }

INLINE ints add_pair_products(ints sum, ints a, ints b) { return sum + ((a >> 16) * (b >> 16) + (a << 16 >> 16) * (b << 16 >> 16)); }

INLINE ints add_byte_products(ints sum, ints a, ints b) {
    UNROLLED for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b << (24 - shift) >> 24);
    return sum;
}
