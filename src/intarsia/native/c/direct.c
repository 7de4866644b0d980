// Products in fp32 that read their input where it lies, in any layout.
//
// They are for layers so thin that staging and rounding would cost more than they save. A value's address is
// that of its row plus that of its tap, so the whole depth runs through one tile of registers.

void zero_border(const ZeroBorder *s, Team *team) {
    const Window *w = &s->w;
    const i64 width = w->x.outputs * s->inner, before = w->x.padding * s->inner, length = w->x.size * s->inner;
    EACH_ROW(line, output_lines(w), width) {
        const Line at = line_at(line, w->z.outputs, w->y.outputs);
        const i64 z = position(&w->z, at.z, 0), y = position(&w->y, at.y, 0);
        const i64 copied = inside(&w->z, z) && inside(&w->y, y) ? length : 0;
        float *to = memset(s->out + line * width, 0, 4 * before);
        if (copied) memcpy(to + before, s->x + pixel_at(w, at.batch, z, y, 0) * s->inner, 4 * copied);
        memset(to + before + copied, 0, 4 * (width - before - copied));
    }
}

// Strips are multiples of each height that a tile may have.
enum { STRIP_UNIT = 24, LONGEST_STRIP = 4 * STRIP_UNIT };

INLINE i64 count_of(const Axis axes[4]) { return axes[0].length * axes[1].length * axes[2].length * axes[3].length; }

// The offsets of `count` elements, from the `first` on.
static void list_offsets(const Axis axes[4], i64 first, i64 count, i64 *offsets) {
    const i64 length = axes[3].length, stride = axes[3].stride;
    for (i64 line = first / length, i = first % length; count > 0; line++, i = 0) {
        const Line at = line_at(line, axes[1].length, axes[2].length);
        const i64 start = at.batch * axes[0].stride + at.z * axes[1].stride + at.y * axes[2].stride, run = least(count, length - i);
        for (i64 k = 0; k < run; k++) offsets[k] = start + (i + k) * stride;
        offsets += run, count -= run;
    }
}

typedef struct { const float *x, *panel, *bias; const i64 *places, *taps; float *out; i64 rows, depth, columns, out_row; } Strip;

INLINE void direct_tiles(const Strip s, const int vectors) {
    // A narrow tile is higher, or its sums would wait for each other.
    const int height = vectors == VECTORS ? ROWS : vectors == 1 ? 8 : 6;
    for (i64 first = 0; first < s.rows; first += height) {
        floats sums[8][VECTORS];
        const float *a[8], *b = s.panel;
        UNROLLED for (int i = 0; i < height; i++) {
            a[i] = s.x + s.places[first + i];
            UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = load(s.bias + j * LANES);
        }
        const i64 *tap = s.taps, *end = tap + s.depth;
        do {
            floats w[VECTORS];
            UNROLLED for (int j = 0; j < vectors; j++) w[j] = load(b + j * LANES);
            UNROLLED for (int i = 0; i < height; i++) UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += a[i][*tap] * w[j];
            b += PANEL;
        } while (++tap < end);
        // Where rows lie end to end, a whole vector's excess falls on rows that are yet to be stored.
        const i64 last = s.columns == s.out_row && (s.rows - first - height) * s.out_row >= LANES ? LANES : s.columns - (vectors - 1) * LANES;
        UNROLLED for (int i = 0; i < height; i++)
            UNROLLED for (int j = 0; j < vectors; j++)
                if (first + i < s.rows) store_some(s.out + (first + i) * s.out_row + j * LANES, sums[i][j], j < vectors - 1 ? LANES : last);
    }
}

OUTLINED void direct_strip(const Strip *s) {
    EACH_CONSTANT(vectors, 1, VECTORS, if (vectors == ceil_div(s->columns, LANES)) direct_tiles(*s, vectors));
}

void direct(const Direct *s, Team *team) {
    const i64 rows = count_of(s->places), depth = count_of(s->taps), width = s->groups * s->columns;
    const i64 group_panels = ceil_div(s->columns, PANEL), panels = s->groups * group_panels;
    if (rows <= 0) return;
    // A strip of results should stay in the L1 cache for the epilogue, unless reading the weights again costs more.
    const i64 units = least(least(ceil_div(128, width), 4), ceil_div(rows, 4 * STRIP_UNIT * team->threads));
    const i64 length = depth * width > 1 << 16 ? LONGEST_STRIP : STRIP_UNIT * units, strips = ceil_div(rows, length);
    const i64 parts = strips < 8 * team->threads ? least(panels, team->threads) : 1;
    i64 places[LONGEST_STRIP + 8], *taps = team->scratch;
    list_offsets(s->taps, 0, depth, taps);
    EACH_TASK(task, parts * strips) {
        const i64 part = task / strips, first = task % strips * length, count = least(length, rows - first);
        list_offsets(s->places, first, count, places);
        for (i64 i = count; i < count + 8; i++) places[i] = places[0];
        i64 start = -1, end = 0;
        for (i64 panel = panels * part / parts; panel < panels * (part + 1) / parts; panel++) {
            const i64 group = s->groups > 1 ? panel / group_panels : 0, column = (panel - group * group_panels) * PANEL;
            const i64 columns = least(PANEL, s->columns - column), at = group * s->columns + column;
            direct_strip(&(Strip){s->x + group * s->x_group, s->panels + panel * depth * PANEL, s->bias + panel * PANEL,
                                  places, taps, s->out + first * width + at, count, depth, columns, width});
            start = start < 0 ? at : start, end = at + columns;
        }
        apply(&s->epilogue, first, first + count, start, end, team);
    }
}
