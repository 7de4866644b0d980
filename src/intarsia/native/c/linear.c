// Products of staged inputs with packed weights: linear layers, and convolutions.
//
// A convolution is a sum of linear layers, one for each tap of its window. A table says which input row
// each tap reads for each output row, so strides, dilation and padding need no code here.

// Rows that one task multiplies by one panel of weights. Only the widest vectors come with the caches for more.
#define TASK_ROWS (LANES == 16 ? 132 : ROWS * 16)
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
                copy_block(source < r->x_rows ? r->x + source * r->x_row + k : ZEROS, count, (int32_t *)rows + i * RUN);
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

INLINE i64 tile_rows(const Linear *s) { return is_crossed(&s->input.blocking) ? CROSSED_ROWS : ROWS; }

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
    const int may_skip = in->marks && format != BF16 && !s->weights.irregular && rows > 2 && columns > HALF_VECTORS * LANES;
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
                .upcoming_step = ceil_div(4 * PANEL, ceil_div(rows, tile_rows(s))),
                .streamed = s->weights.streamed && s->rows <= 2,
            };
            if (may_skip && multiply_sparse(&pass, (const Marks *)in->marks + at, rows, format, is_crossed(b) ? 50 : 80)) continue;
            if (is_crossed(b) && columns > HALF_VECTORS * LANES) multiply_crossed(&pass, rows, columns);
            else multiply_weights(&pass, rows, columns, format);
        }
    for (i64 row = 0; columns < PANEL && row < rows; row++)
        for (i64 i = 0; i < columns; i += LANES) store_some(out + row * s->out_row + i, load(partial + row * PANEL + i), columns - i);
    if ((HAS_INT16 || HAS_INT8) && in->x && b->format >= INT16 && (s->weights.irregular || team->findings->irregular))
        redo_irregular(s, out, bias, group, first, rows, column, columns);
}

// With `stages`, the panels hold whole blocks of the next product's input.
static void multiply_panels(const Linear *s, i64 first, i64 rows, i64 panel, i64 end, int stages, Team *team) {
    const i64 panels = ceil_div(s->columns, PANEL), column = panel / panels * s->columns + panel % panels * PANEL;
    const i64 column_end = end / panels * s->columns + end % panels * PANEL, band = stages ? BAND : rows;
    for (i64 each = panel; each < end; each++) fill_results(s, first, rows, each, team);
    for (i64 row = first; row < first + rows; row += band) {
        const i64 count = least(band, first + rows - row);
        apply(&s->epilogue, row, row + count, column, column_end, team);
        if (stages) stage_columns(&s->next, row, count, column, column_end, team);
    }
}

INLINE void multiply_panel(const Linear *s, i64 first, i64 rows, i64 panel, Team *team) { multiply_panels(s, first, rows, panel, panel + 1, 0, team); }

INLINE int has_next(const Linear *s) { return !SAVES_MEMORY && s->next.words; }

// Tasks go by sweep of rows, then by span of panels, then by part of the sweep.
typedef struct { i64 sweeps, span, parts; } Split;

INLINE Split in_spans(const Linear *s, i64 sweeps, i64 span, i64 tiles, i64 panels, const Team *team) {
    const i64 units = ceil_div(tiles, sweeps);
    return (Split){sweeps, span, parts_for(team, sweeps * ceil_div(panels, span), units, ceil_div(units, TASK_ROWS / tile_rows(s)))};
}

// When the last thread ends, in the units of `parts_for`.
INLINE i64 duration(Split split, i64 tiles, i64 panels, const Team *team) {
    const i64 parts = split.sweeps * split.parts;
    return ceil_div(parts * ceil_div(panels, split.span), team->threads) * split.span * (2 * ceil_div(tiles, parts) + 1);
}

static Split split_work(const Linear *s, i64 tiles, i64 panels, const Team *team) {
    const Blocking *b = &s->input.blocking;
    const i64 rows = s->rows, threads = team->threads, row_bytes = 4 * b->blocks * input_words(b->format, b->block_size);
    // Few weights stay in the cache. A strip of rows then meets them all, and its results are written in one run.
    if (row_bytes * s->taps * panels * PANEL <= FEW_WEIGHTS_BYTES && rows >= SHORT_STRIP * threads)
        return (Split){ceil_div(ceil_div(tiles, SHORT_STRIP / tile_rows(s)), threads) * threads, panels, 1};
    i64 sweeps = ceil_div(rows, most(SWEEP_BYTES / row_bytes, TASK_ROWS));
    // Where the inputs outweigh the weights, each thread keeps to the rows that it staged.
    if (sweeps > 1 || rows > s->columns * s->taps * b->groups) sweeps = least(ceil_div(sweeps, threads) * threads, tiles);
    Split split = in_spans(s, sweeps, 1, tiles, panels, team);
    if (has_next(s)) {
        i64 span = 1;
        while (span < panels && span * PANEL % s->next.blocking.block_size) span++;
        const Split by_blocks = in_spans(s, sweeps, span, tiles, panels, team);
        if (8 * duration(by_blocks, tiles, panels, team) <= 9 * duration(split, tiles, panels, team)) return by_blocks;
    }
    // Results that lie far apart are written and read faster a few cache lines at a time.
    while (split.span * PANEL < 64 && panels % (2 * split.span) == 0 && sweeps * panels * split.parts >= 32 * split.span * threads) split.span *= 2;
    return split;
}

void linear(const Linear *s, Team *team) {
    const i64 panels = s->input.blocking.groups * ceil_div(s->columns, PANEL), tiles = ceil_div(s->rows, tile_rows(s));
    if (s->rows <= 0) return;
    const Split split = split_work(s, tiles, panels, team);
    const i64 spans = ceil_div(panels, split.span), parts = split.sweeps * split.parts, shares = least(parts, team->threads);
    const int stages = has_next(s) && (spans == 1 || split.span * PANEL % s->next.blocking.block_size == 0);
#define FIRST_ROW(part) least(s->rows, tiles * (part) / parts * tile_rows(s))
    EACH_TASK(task, parts * spans) {
        const i64 part = task / (spans * split.parts) * split.parts + task % split.parts, panel = task / split.parts % spans * split.span;
        const i64 first = FIRST_ROW(part), end = FIRST_ROW(part + 1);
        if (end > first) multiply_panels(s, first, end - first, panel, least(panels, panel + split.span), stages, team);
        if (!has_next(s)) continue;
        // What needs whole rows is left to whoever ends the last task on a share of them. So no thread waits.
        const i64 share = part * shares / parts, first_part = ceil_div(share * parts, shares), end_part = ceil_div((share + 1) * parts, shares);
        if (++team->queues[share].finished == (end_part - first_part) * spans)
            (stages ? check_rows : stage_rows)(&s->next, FIRST_ROW(first_part), FIRST_ROW(end_part), team);
    }
#undef FIRST_ROW
}
