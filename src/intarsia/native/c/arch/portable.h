// The vector layer in the compiler's own vector types, for any processor.

#define FOUR_LANES(f, x, first) f(first + 0, x), f(first + 1, x), f(first + 2, x), f(first + 3, x)
#if LANES == 16
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4), FOUR_LANES(f, x, 8), FOUR_LANES(f, x, 12)
#elif LANES == 8
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4)
#else
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0)
#endif
// They never do here, but do on x86 without VNNI, which this may pack weights for.
#ifdef PRODUCTS_MADD
#define BYTE_PAIRS_SATURATE 1
#else
#define BYTE_PAIRS_SATURATE 0
#endif
#define INT16_TURNS 1

INLINE floats greater(floats a, floats b) { return pick(a > b, a, b); }

// Lanes that are constants keep the vector in its register.
// Without vector registers, a copy of these at each access would be a fifth of a microcontroller's code.
#if SAVES_MEMORY
#define PARTIAL OUTLINED
#else
#define PARTIAL INLINE
#endif

PARTIAL floats load_first(const float *from, i64 count, float padding) {
    floats value = splat(padding);
    UNROLLED for (int i = 0; i < LANES - 1; i++) if (i < count) value[i] = from[i];
    return value;
}

PARTIAL void store_first(float *to, floats value, i64 count) { UNROLLED for (int i = 0; i < LANES - 1; i++) if (i < count) to[i] = value[i]; }

INLINE ints add_pair_products(ints sum, ints a, ints b) { return sum + ((a >> 16) * (b >> 16) + (a << 16 >> 16) * (b << 16 >> 16)); }

INLINE ints add_byte_products(ints sum, ints a, ints b) {
    UNROLLED for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b << (24 - shift) >> 24);
    return sum;
}
