// What AVX2 and AVX-512 spell alike. It is assembly, since GCC 12 copies the accumulator around the intrinsics.

INLINE floats greater(floats a, floats b) {
    __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
}

#define greater_bits greater_words
INLINE ints greater_words(ints a, ints b) {
    __asm__("vpmaxsd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
}

#define permuted permuted
INLINE floats permuted(floats v, ints lanes) {
    __asm__("vpermps %2, %1, %0" : "=v"(v) : "v"(lanes), "v"(v));
    return v;
}

#ifdef PRODUCTS_VNNI
#define BYTE_PAIRS_SATURATE 0

INLINE ints add_pair_products(ints sum, ints a, ints b) { VNNI("vpdpwssd"); return sum; }
INLINE ints add_byte_products(ints sum, ints a, ints b) { VNNI("vpdpbusd"); return sum; }
#else
#define BYTE_PAIRS_SATURATE 1

INLINE ints add_pair_products(ints sum, ints a, ints b) {
    ints products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
}

INLINE ints add_byte_products(ints sum, ints a, ints b) {
    ints products;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(products) : "v"(a), "v"(b), "v"(0x10001 - (ints){0}));
    return sum;
}

#define negated_short_sums(sums) ((ints)-(shorts)(sums))
#define joined_short_sums(sums) add_pair_products((ints){0}, sums, 0x10001 - (ints){0})
#define add_short_byte_products add_halved_byte_products
INLINE ints add_halved_byte_products(ints sum, ints a, ints b) {
    ints products;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
}
#endif
