// The vector kernels against plain loops in fp64. An instruction set is used only once this passes on it.
// It needs nothing but libc, so it also runs under an emulator.

// No size is a multiple of a tile's or a block's.
enum { SIDE = 5, PIXELS = SIDE * SIDE, DEPTH = 301, COLUMNS = 75, TOKENS = 141, HEAD = 40, ROOM = 1 << 20 };

static _Alignas(64) float numbers[ROOM], results[ROOM];
static _Alignas(64) int32_t staged[ROOM], packed[ROOM], table[9 * PIXELS];
static Scale staged_scales[4096];
static const Envelope ANY = {INFINITY, INFINITY};
static double squared_error, squared_size;

#define RUN(kernel, arguments) kernel(arguments, &(Team){0, 1, 0, &(Queue){0}, &(Findings){0}})

static void compare(float result, double exact) { squared_error += (result - exact) * (result - exact), squared_size += exact * exact; }

static int was_within(double tolerance) {
    int within = squared_error <= tolerance * tolerance * squared_size;
    squared_error = squared_size = 0;
    return within;
}

static int convolves(i64 format, double tolerance) {
    const float *x = numbers, *weights = numbers + PIXELS * DEPTH;
    Slide slide = {SIDE, SIDE, 3, 1, 1, 1};
    Stage input = {{format, 1, DEPTH, 3, 128}, PIXELS, x, DEPTH, 0, ANY, staged, staged_scales};
    pack_weights(&input.blocking, weights, COLUMNS, 9, memset(packed, 0, sizeof packed));
    RUN(window_sources, (&(WindowSources){{1, {1, 1, 1, 1, 0, 1}, slide, slide}, table}));
    RUN(stage, &input);
    RUN(linear, (&(Linear){.input = input, PIXELS, 9, table, COLUMNS, {packed, format}, ZEROS, results, COLUMNS, 0, {0}}));
    for (int i = 0; i < PIXELS * COLUMNS; i++) {
        double sum = 0;
        for (int tap = 0; tap < 9; tap++) {
            int row = i / COLUMNS / SIDE + tap / 3 - 1, column = i / COLUMNS % SIDE + tap % 3 - 1;
            for (int k = 0; k < DEPTH && inside(&slide, row) && inside(&slide, column); k++)
                sum += (double)x[(row * SIDE + column) * DEPTH + k] * weights[(i % COLUMNS * 9 + tap) * DEPTH + k];
        }
        compare(results[i], sum);
    }
    return was_within(tolerance);
}

static int attends(i64 format, int few, double tolerance) {
    Strided query = {numbers, 0, 0, HEAD, 1}, key = query, value = query, out = query;
    key.data += TOKENS * HEAD, value.data += 2 * TOKENS * HEAD, out.data = memset(results, 0, 4 * TOKENS * HEAD);
    Memory memory = {key, value, 1, 1, TOKENS, TOKENS, HEAD, HEAD, 0, 0, ANY, ANY, ANY, staged, format};
    RUN(stage_keys, &memory);
    if (few) RUN(attend_few, (&(AttendFew){{{key, value, TOKENS}}, query, out, {0}, 1, 1, 1, TOKENS, HEAD, HEAD, 1}));
    else RUN(attention, (&(Attention){memory, query, out, 1, 0, 1}));
    for (int row = 0; row < TOKENS; row++) {
        double sums[HEAD] = {0}, total = 0;
        for (int k = 0; k < TOKENS; k++) {
            double score = 0;
            for (int i = 0; i < HEAD; i++) score += (double)query.data[row * HEAD + i] * key.data[k * HEAD + i];
            total += score = exp(score);
            for (int i = 0; i < HEAD; i++) sums[i] += score * value.data[k * HEAD + i];
        }
        for (int i = 0; i < HEAD; i++) compare(results[row * HEAD + i], sums[i] / total);
    }
    return was_within(tolerance);
}

static int normalizes(void) {
    double mean = 0, variance = 0;
    RUN(normalize, (&(Normalize){.r = {numbers, DEPTH, 1, DEPTH, results}, 1, 1, 0}));
    for (int i = 0; i < DEPTH; i++) mean += (double)numbers[i] / DEPTH;
    for (int i = 0; i < DEPTH; i++) variance += (numbers[i] - mean) * (numbers[i] - mean) / DEPTH;
    for (int i = 0; i < DEPTH; i++) compare(results[i], (numbers[i] - mean) / sqrt(variance));
    return was_within(1e-5);
}

// The name of the first kernel that is wrong, or nothing.
const char *self_test(void) {
#ifdef MATRIX_UNIT
    if (!has_matrix_unit) return "access to AMX";
#endif
    uint32_t state = 1;
    // Multiples of 1/128, which bf16 holds exactly.
    for (int i = 0; i < ROOM; i++) numbers[i] = (int8_t)((state = state * 1664525 + 1013904223) >> 24) / 128.0f;
    if (!convolves(FP32, 1e-5) || !convolves(BF16, 1e-5)) return "the fp32 product";
    if (HAS_INT16 && !convolves(INT16, 5e-4)) return "the int16 product";
    if (HAS_INT8 && !convolves(INT8, 2e-2)) return "the int8 product";
    if (!attends(FP32, 0, 1e-5) || !attends(FP32, 1, 1e-5)) return "fp32 attention";
    if (ROUNDS_ATTENTION && !attends(INT16, 0, 1e-3)) return "int16 attention";
    if (ATTENDS_IN_BYTES && !attends(INT8, 0, 4e-2)) return "int8 attention";
    return normalizes() ? "" : "normalization";
}
