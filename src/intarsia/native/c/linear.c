// Products of staged inputs with packed weights: linear layers, and convolutions.
//
// A convolution is a sum of linear layers, one for each tap of its window. A table says which input row
// each tap reads for each output row, so strides, dilation and padding need no code here.

// Rows that one task multiplies by one panel of weights.
#define TASK_ROWS (ROWS * 16)
// Staged inputs that are reused across all panels should stay in the L2 cache.
#define SWEEP_BYTES (400 * 1024)
#define FEW_WEIGHTS_BYTES (256 * 1024)
#define SHORT_STRIP 48

// Rows of a result that are yet to be computed from the original values. Each reads the input's row
// `sources[read + tap_offset]` for a tap, or with no `sources` the row `read`. Past `x_rows` lies the padding.
typedef struct {
    const float *x;
    i64 x_rows, x_row, depth, taps;
    const int32_t *sources;
    i64 tap_step, line_gap;  // The taps lie `tap_step` apart, with this many more after every third.
    i64 count, reads[TASK_ROWS];
    float *outs[TASK_ROWS];
} Redo;

// One panel of those rows in fp32, which puts NaN and Inf where PyTorch does. Its weights are packed on the way.
// The panel starts at `column` of the weights, and at `at` in the rows and the bias.
OUTLINED void redo_panel(const Redo *r, const Weights *w, i64 column, i64 columns, const float *bias, i64 at) {
    enum { RUN = BLOCK_SIZE / 2 };
    _Alignas(64) float panel[RUN * PANEL], rows[TASK_ROWS * RUN], sums[TASK_ROWS * PANEL];
    if (columns < PANEL) memset(panel, 0, sizeof panel);
    for (i64 tap = 0; tap < r->taps; tap++)
        for (i64 k = 0; k < r->depth; k += RUN) {
            i64 count = least(RUN, r->depth - k), is_later = tap || k;
            fill_panel(panel, w->original + column * w->column + tap * w->tap + k * w->step, columns, w->lane, count, w->step);
            for (i64 i = 0; i < r->count; i++) {
                i64 source = r->sources ? r->sources[r->reads[i] + (tap + tap / 3 * r->line_gap) * r->tap_step] : r->reads[i];
                stage_input(FP32, source < r->x_rows ? r->x + source * r->x_row + k : ZEROS, count, (int32_t *)rows + i * RUN);
            }
            Pass pass = {(int32_t *)rows, 0, 0, (int32_t *)panel, is_later ? sums : ZEROS, sums, RUN, count, is_later * PANEL, PANEL, (char *)panel};
            multiply(&pass, r->count, columns, FP32);
        }
    for (i64 i = 0; i < r->count; i++)
        for (i64 j = 0; j < columns; j += LANES) {
            floats gain = w->gain ? load_some(w->gain + column + j, columns - j, 1) : splat(1);
            store_some(r->outs[i] + at + j, load(sums + i * PANEL + j) * gain + load_some(bias + at + j, columns - j, 0), columns - j);
        }
}

// An irregular row of the input has made its whole row of results NaN, and an irregular weight its column.
static void redo_irregular(const Linear *s, float *out, const float *bias, i64 group, i64 first, i64 rows, i64 column, i64 columns) {
    const Stage *in = &s->input;
    Redo redo;
    redo.count = 0;
    for (i64 row = 0; row < rows; row++, out += s->out_row)
        if (s->weights.irregular ? !all_finite(out, 1, 0, columns) : isnan(*out)) redo.reads[redo.count] = first + row, redo.outs[redo.count++] = out;
    if (!redo.count) return;
    redo.x = in->x + group * in->blocking.depth, redo.x_rows = in->rows, redo.x_row = in->x_row, redo.depth = in->blocking.depth;
    redo.taps = s->taps, redo.sources = s->sources, redo.tap_step = s->rows, redo.line_gap = 0;
    redo_panel(&redo, &s->weights, group * s->columns + column, columns, bias, 0);
}

// `panel` counts through all the groups.
static void fill_results(const Linear *s, i64 first, i64 rows, i64 panel, Team *team) {
    const Stage *in = &s->input;
    const Blocking *b = &in->blocking;
    _Alignas(64) float partial[TASK_ROWS * PANEL];
    i64 panels = ceil_div(s->columns, PANEL), group = panel / panels;
    i64 column = panel % panels * PANEL, columns = least(PANEL, s->columns - column);
    i64 format = s->weights.format, passes = s->taps * b->blocks, size = block_words(format, b->block_size);
    i64 a_row = input_words(b->format, b->block_size);
    const int32_t *weights = s->weights.panels + panel * passes * size;
    const float *bias = s->bias + panel * PANEL;
    float *out = s->out + first * s->out_row + group * s->out_group + column;
    for (i64 tap = 0, done = 0; tap < s->taps; tap++)
        for (i64 block = 0; block < b->blocks; block++, done++, weights += size) {
            int direct = done == passes - 1 && columns == PANEL;
            i64 at = staged_row(in, group, block, s->sources ? 0 : first);
            Pass pass = {
                .a = in->words + at * a_row,
                .a_scales = in->scales + at,
                .a_row = a_row,
                .sources = s->sources ? s->sources + tap * s->rows + first : 0,
                .b = weights,
                .words = weight_words(format, values_in(b, block)),
                .from = done ? partial : bias,
                .from_row = done ? PANEL : 0,
                .to = direct ? out : partial,
                .to_row = direct ? s->out_row : PANEL,
                .upcoming = (const char *)(weights + size),
                .upcoming_step = ceil_div(4 * PANEL, ceil_div(rows, ROWS)),
                .streamed = s->weights.streamed && s->rows <= 2,
            };
            multiply_weights(&pass, rows, columns, format);
        }
    for (i64 row = 0; columns < PANEL && row < rows; row++)
        for (i64 i = 0; i < columns; i += LANES) store_some(out + row * s->out_row + i, load(partial + row * PANEL + i), columns - i);
    if ((HAS_INT16 || HAS_INT8) && in->x && b->format >= INT16 && (s->weights.irregular || team->findings->irregular))
        redo_irregular(s, out, bias, group, first, rows, column, columns);
}

static void multiply_panels(const Linear *s, i64 first, i64 rows, i64 panel, i64 end, Team *team) {
    const i64 panels = ceil_div(s->columns, PANEL);
    for (i64 each = panel; each < end; each++) fill_results(s, first, rows, each, team);
    apply(&s->epilogue, first, first + rows, panel / panels * s->columns + panel % panels * PANEL, end / panels * s->columns + end % panels * PANEL, team);
}

INLINE void multiply_panel(const Linear *s, i64 first, i64 rows, i64 panel, Team *team) { multiply_panels(s, first, rows, panel, panel + 1, team); }

// Tasks go by sweep of rows, then by panel, then by part of the sweep.
void linear(const Linear *s, Team *team) {
    const Blocking *b = &s->input.blocking;
    i64 rows = s->rows, panels = b->groups * ceil_div(s->columns, PANEL), tiles = ceil_div(rows, ROWS);
    if (rows <= 0) return;
    i64 row_bytes = 4 * b->blocks * input_words(b->format, b->block_size);
    // Few weights stay in the cache. A strip of rows then meets them all, and its results are written in one run.
    if (row_bytes * s->taps * panels * PANEL <= FEW_WEIGHTS_BYTES && rows >= SHORT_STRIP * team->threads) {
        const i64 strips = ceil_div(ceil_div(tiles, SHORT_STRIP / ROWS), team->threads) * team->threads;
        EACH_TASK(task, strips) {
            const i64 first = tiles * task / strips * ROWS, end = least(rows, tiles * (task + 1) / strips * ROWS);
            if (end > first) multiply_panels(s, first, end - first, 0, panels, team);
        }
        return;
    }
    i64 sweeps = ceil_div(rows, most(SWEEP_BYTES / row_bytes, TASK_ROWS));
    // Where the inputs outweigh the weights, each thread keeps to the rows that it staged.
    if (sweeps > 1 || rows > s->columns * s->taps * b->groups) sweeps = least(ceil_div(sweeps, team->threads) * team->threads, tiles);
    const i64 parts = parts_for(team, sweeps * panels, ceil_div(tiles, sweeps), ceil_div(ceil_div(tiles, sweeps), TASK_ROWS / ROWS));
    // Results that lie far apart are written and read faster a few cache lines at a time.
    i64 span = 1;
    while (span * PANEL < 64 && panels % (2 * span) == 0 && sweeps * panels * parts >= 32 * span * team->threads) span *= 2;
    const i64 spans = panels / span;
    EACH_TASK(task, sweeps * spans * parts) {
        i64 part = task / (spans * parts) * parts + task % parts, panel = task / parts % spans * span;
        i64 first = tiles * part / (sweeps * parts) * ROWS, end = least(rows, tiles * (part + 1) / (sweeps * parts) * ROWS);
        if (end > first) multiply_panels(s, first, end - first, panel, panel + span, team);
    }
}
