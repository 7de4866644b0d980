// The vector layer on 64-bit Arm. The compiler's own vectors map to NEON one to one, so this adds only what tiles need.
//
// It is assembly, which keeps its order, so that a tile can fill all 32 registers and spill none.
#include "arch/portable.h"

#define MULTIPLIES_BY_LANE

#define WITH_LANE(instruction, lane) __asm__ volatile(instruction "[" #lane "]" : "+w"(sum) : "w"(a), "w"(b))
#define BY_LANE(instruction)                        \
    switch (lane) {                                 \
        case 0: WITH_LANE(instruction, 0); break;   \
        case 1: WITH_LANE(instruction, 1); break;   \
        case 2: WITH_LANE(instruction, 2); break;   \
        default: WITH_LANE(instruction, 3);         \
    }

// sum + a[lane] * b
INLINE floats add_lane_product(floats sum, floats a, const int lane, floats b) {
    BY_LANE("fmla %0.4s, %2.4s, %1.s")
    return sum;
}

// The same for words of four signed bytes.
INLINE ints add_lane_byte_products(ints sum, ints a, const int lane, ints b) {
    BY_LANE("sdot %0.4s, %2.16b, %1.4b")
    return sum;
}

// Two rows of eight signed bytes meet two such columns. Their sums are a square, which lies row by row.
INLINE ints add_square_products(ints square, ints rows, ints columns) {
    __asm__ volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(square) : "w"(rows), "w"(columns));
    return square;
}

// The first half of each vector, or the second. Compilers would move them in two steps.
INLINE ints halves_of(ints a, ints b, const int second) {
    if (second) __asm__ volatile("zip2 %0.2d, %1.2d, %2.2d" : "=w"(a) : "w"(a), "w"(b));
    else __asm__ volatile("zip1 %0.2d, %1.2d, %2.2d" : "=w"(a) : "w"(a), "w"(b));
    return a;
}

// The lanes' first values fill half of the vector, so no register is needed for a mask.
#define widened_bf16 widened_half
INLINE ints widened_half(ints values, const int second) {
    if (second) __asm__ volatile("shll2 %0.4s, %1.8h, #16" : "=w"(values) : "w"(values));
    else __asm__ volatile("shll %0.4s, %1.4h, #16" : "=w"(values) : "w"(values));
    return values;
}

// One instruction loads four vectors, but only into registers that are neighbours. There are two such `banks`.
#define LOAD_FOUR(first, second, third, fourth) {                                                                       \
    register floats a __asm__(first), b __asm__(second), c __asm__(third), d __asm__(fourth);                           \
    __asm__ volatile("ld1 {%0.4s - %3.4s}, %4" : "=w"(a), "=w"(b), "=w"(c), "=w"(d) : "Q"(*(const floats(*)[4])from));  \
    to[0] = a, to[1] = b, to[2] = c, to[3] = d;                                                                         \
}
INLINE void load_four(floats to[4], const void *from, const int bank) {
    if (bank) LOAD_FOUR("v28", "v29", "v30", "v31")
    else LOAD_FOUR("v24", "v25", "v26", "v27")
}
