// int8 products on Intel's matrix unit, from the same operands and with the same sums as in tiles.c.
#ifdef MATRIX_UNIT
// A register is a square of LANES words a side. Smaller products than these don't repay setting the unit up.
enum { SQUARE = LANES * LANES, FEWEST_ROWS = LANES, FEWEST_WORDS = 2 * LANES, MOST_WORDS = BLOCK_SIZE / 4 };

// The tests bring a stand-in for these instructions.
#ifndef SQUARE_ZERO
#include <sys/syscall.h>
#include <unistd.h>

#define SQUARES_TAKE() __asm__ volatile("ldtilecfg %0" ::"m"(SQUARES))
#define SQUARES_RELEASE() __asm__ volatile("tilerelease")
#define SQUARE_ZERO(to) __asm__ volatile("tilezero %%tmm" #to ::)
#define SQUARE_LOAD(to, from, row) __asm__ volatile("tileloadd (%0,%1,4), %%tmm" #to ::"r"(from), "r"((i64)(row)) : "memory")
#define SQUARE_STORE(to, from) __asm__ volatile("tilestored %%tmm" #from ", (%0,%1,4)" ::"r"(to), "r"((i64)LANES) : "memory")
#define SQUARE_ADD(sum, a, b) __asm__ volatile("tdpbusd %%tmm" #b ", %%tmm" #a ", %%tmm" #sum ::)

static const _Alignas(64) struct { uint8_t palette, reserved[15]; uint16_t row_bytes[16]; uint8_t rows[16]; } SQUARES = {
    1, {0}, {[0 ... 7] = 4 * LANES}, {[0 ... 7] = LANES}};

// Linux lends the unit's registers to a process that asks. The self-test reports a refusal.
static int has_matrix_unit;
__attribute__((constructor)) static void ask_for_matrix_unit(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    has_matrix_unit = !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}
#endif

// Rows whose counts are yet to be scaled and added to the result.
typedef struct { const int32_t *counts; i64 row, end, lines; const char *upcoming; } Backlog;

INLINE void work_off(Backlog *left, const Pass *p, i64 rows) {
    for (i64 end = least(left->end, left->row + rows); left->row < end; left->row++, left->counts += LANES) {
        for (i64 line = 0; line < left->lines; line++, left->upcoming += 64) __builtin_prefetch(left->upcoming, 0, 2);
        Scale scale = p->a_scales[p->sources ? p->sources[left->row] : left->row];
        const float *from = p->from + left->row * p->from_row;
        float *to = p->to + left->row * p->to_row;
        UNROLLED for (int j = 0; j < VECTORS; j++) {
            floats sum = load(from + j * LANES) + load(p->b + PANEL + j * LANES) * scale.offset;
            store(to + j * LANES, sum + as_floats((ints)load(left->counts + j * SQUARE)) * load(p->b + j * LANES) * scale.step);
        }
    }
}

// One square of counts for each vector of the panel. The vector unit clears the backlog meanwhile.
INLINE void multiply_strip(int32_t *counts, const int32_t *a, i64 a_row, Backlog *left, const Pass *p) {
    const int32_t *b = p->b + header_rows(INT8) * PANEL;
    SQUARE_ZERO(0); SQUARE_ZERO(1); SQUARE_ZERO(2); SQUARE_ZERO(3);
    for (i64 k = 0; k < p->words; k += LANES, b += LANES * PANEL) {
        SQUARE_LOAD(4, a + k, a_row);
        SQUARE_LOAD(5, b, PANEL); SQUARE_ADD(0, 4, 5);
        SQUARE_LOAD(6, b + LANES, PANEL); SQUARE_ADD(1, 4, 6);
        SQUARE_LOAD(7, b + 2 * LANES, PANEL); SQUARE_ADD(2, 4, 7);
        if (VECTORS > 3) { SQUARE_LOAD(5, b + 3 * LANES, PANEL); SQUARE_ADD(3, 4, 5); }
        work_off(left, p, LANES * LANES / MOST_WORDS);
    }
    work_off(left, p, LANES);
    SQUARE_STORE(counts, 0); SQUARE_STORE(counts + SQUARE, 1); SQUARE_STORE(counts + 2 * SQUARE, 2);
    if (VECTORS > 3) SQUARE_STORE(counts + 3 * SQUARE, 3);
}

// The pass is a copy, which no store can alias, so it stays in registers.
OUTLINED void multiply_strips(const Pass p, i64 rows) {
    _Alignas(64) int32_t gathered[LANES * MOST_WORDS], counts[VECTORS * SQUARE];
    Backlog left = {.lines = ceil_div(p.words * VECTORS, rows), .upcoming = p.upcoming};
    // Other libraries on this thread set the unit up in their own ways.
    SQUARES_TAKE();
    for (i64 first = 0; first < rows; first += LANES) {
        // The rows past the last hold leftovers, and their counts are not read.
        i64 count = least(LANES, rows - first), in_place = !p.sources && count == LANES;
        for (i64 i = 0; !in_place && i < count; i++) {
            const int32_t *row = p.a + (p.sources ? p.sources[first + i] : first + i) * p.a_row;
            for (i64 k = 0; k < p.words; k += LANES) store(gathered + i * MOST_WORDS + k, load(row + k));
        }
        multiply_strip(counts, in_place ? p.a + first * p.a_row : gathered, in_place ? p.a_row : MOST_WORDS, &left, &p);
        left.counts = counts, left.row = first, left.end = first + count;
    }
    work_off(&left, &p, LANES);
    SQUARES_RELEASE();
}

INLINE void multiply_weights(Pass *p, i64 rows, i64 columns, i64 format) {
    if (format == INT8 && rows >= FEWEST_ROWS && p->words >= FEWEST_WORDS && has_matrix_unit) multiply_strips(*p, rows);
    else multiply(p, rows, columns, format);
}
#else
#define multiply_weights multiply
#endif
