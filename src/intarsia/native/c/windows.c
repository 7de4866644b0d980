// Windows that slide over images. An image is a matrix with a row for each pixel and a column for each channel.

INLINE i64 position(const Slide *s, i64 output, i64 tap) { return output * s->stride - s->padding + tap * s->dilation; }
INLINE int inside(const Slide *s, i64 at) { return at >= 0 && at < s->size; }

// The taps of one output that lie inside the image, and the position of tap 0.
typedef struct { i64 start, first, end; } Reach;

INLINE Reach reach_of(const Slide *s, i64 output) {
    Reach r = {position(s, output, 0), 0, s->taps};
    if (r.start < 0) r.first = s->dilation == 1 ? -r.start : ceil_div(-r.start, s->dilation);
    if (position(s, output, s->taps - 1) >= s->size) r.end = s->dilation == 1 ? s->size - r.start : ceil_div(s->size - r.start, s->dilation);
    return r;
}

// A line is a run of pixels along x.
typedef struct { i64 batch, z, y; } Line;

INLINE Line line_at(i64 line, i64 depth, i64 height) { return (Line){line / height / depth, line / height % depth, line % height}; }
INLINE i64 output_lines(const Window *w) { return w->batches * w->z.outputs * w->y.outputs; }
INLINE i64 pixel_at(const Window *w, i64 batch, i64 z, i64 y, i64 x) { return ((batch * w->z.size + z) * w->y.size + y) * w->x.size + x; }
INLINE i64 pixel_or_padding(const Window *w, i64 batch, i64 z, i64 y, i64 x) {
    return inside(&w->z, z) && inside(&w->y, y) && inside(&w->x, x) ? pixel_at(w, batch, z, y, x) : pixel_at(w, w->batches, 0, 0, 0);
}

// Lines go in pieces of about this many values, which stay in the L1 cache for the epilogue.
INLINE i64 piece_length(i64 channels) { return 8 * ceil_div(512, most(channels, 1)); }

void window_sources(const WindowSources *s, Team *team) {
    const Window w = s->w;
    const i64 lines = output_lines(&w);
    EACH_ROW(row, w.z.taps * w.y.taps * w.x.taps * lines, w.x.outputs) {
        const Line at = line_at(row % lines, w.z.outputs, w.y.outputs);
        const i64 tap = row / lines, z = position(&w.z, at.z, tap / w.x.taps / w.y.taps), y = position(&w.y, at.y, tap / w.x.taps % w.y.taps);
        for (i64 i = 0; i < w.x.outputs; i++) s->sources[row * w.x.outputs + i] = pixel_or_padding(&w, at.batch, z, y, position(&w.x, i, tap % w.x.taps));
    }
}

// Outputs along a line are combined so many at a time. A run of taps then reads each pixel once for them all.
enum { NEIGHBOURS = 8, MOST_RUNS = 32, WIDEST_RUN = SAVES_MEMORY ? NEIGHBOURS : 2 * (NEIGHBOURS - 1) + 6, MOST_LINES = SAVES_MEMORY ? 1 : 4 };

// The first `count` outputs are stored, `step` values apart. Those that are `continued` hold the earlier runs' result.
typedef struct {
    float *to, divisors[NEIGHBOURS];
    const float *bias;
    i64 count, step, channels, group, continued, runs;
    struct { const float *weights, *pixels[WIDEST_RUN]; } run[MOST_RUNS];
} Neighbours;

INLINE void combine_vector(const Neighbours *n, i64 channel, i64 lanes, const int kind, const int taps, const int stride) {
    floats results[NEIGHBOURS], start = kind <= MIXED ? load_some(n->bias + channel, lanes, 0) : splat(kind == MEAN ? 0 : -INFINITY);
    float *to = n->to + channel;
    const i64 count = n->count, step = n->step;
    UNROLLED for (int i = 0; i < NEIGHBOURS; i++) results[i] = start;
    if (n->continued) {
        const float *from = to;
        UNROLLED for (int i = 0; i < NEIGHBOURS; i++) results[i] = load_some(from, lanes, 0), from += i + 1 < count ? step : 0;
    }
    const int group = kind == MIXED ? n->group : 1;
    ROLLED for (i64 run = 0; run < n->runs; run++) for (int distance = 0; distance < group; distance++) {
        floats weights[7];
        UNROLLED for (int k = 0; k < taps; k++)
            weights[k] = kind <= MIXED ? load_some(n->run[run].weights + (k * group + distance) * n->channels + channel, lanes, 0) : splat(1);
        _Pragma("GCC unroll 32") for (int j = 0; j < stride * (NEIGHBOURS - 1) + taps; j++) {
            floats v = load_some(n->run[run].pixels[j] + channel, lanes, 0);
#ifdef permuted
            if (kind == MIXED) v = permuted(v, (ints){EACH_LANE(PARTNER, 0)} ^ distance);
#endif
            UNROLLED for (int k = 0; k < taps; k++) {
                const int i = (j - k) / stride;
                if (j < k || (j - k) % stride || i >= NEIGHBOURS) continue;
                results[i] = kind == LARGEST ? pick(v != v, v, greater(v, results[i])) : results[i] + v * weights[k];
            }
        }
    }
    UNROLLED for (int i = 0; i < NEIGHBOURS; i++)
        if (i < count) store_some(to + i * step, kind == MEAN ? results[i] / n->divisors[i] : results[i], lanes);
}

// Lines that lie one below the other take turns on each vector of channels, and so find their pixels in the L1 cache.
#define COMBINER(name, kind, taps, stride)                                                                                        \
    static void name(const Neighbours *lines, i64 count) {                                                                        \
        const i64 channels = lines->channels, left = channels & (LANES - 1), end = SAVES_MEMORY ? channels : channels - left;     \
        ROLLED for (i64 channel = 0; channel < end; channel += LANES)                                                             \
            ROLLED for (const Neighbours *n = lines; n < lines + count; n++)                                                      \
                combine_vector(n, channel, SAVES_MEMORY ? end - channel : LANES, kind, taps, stride);                             \
        ROLLED for (const Neighbours *n = lines; end < channels && left && n < lines + count; n++) combine_vector(n, end, left, kind, taps, stride); \
    }
COMBINER(largest_of_taps, LARGEST, 1, 1) COMBINER(mean_of_taps, MEAN, 1, 1) COMBINER(weigh_taps, WEIGHTED, 1, 1)
COMBINER(weigh_threes, WEIGHTED, 3, 1) COMBINER(weigh_fives, WEIGHTED, 5, 1) COMBINER(weigh_sevens, WEIGHTED, 7, 1)
COMBINER(weigh_strided_threes, WEIGHTED, 3, 2) COMBINER(weigh_strided_fives, WEIGHTED, 5, 2)
COMBINER(largest_of_strided_threes, LARGEST, 3, 2)
#ifdef permuted
COMBINER(mix_threes, MIXED, 3, 1) COMBINER(mix_strided_threes, MIXED, 3, 2)
#endif

// A run has so many `taps`, and reads pixels that lie `gap` apart. Neighbours lie `spacing` apart.
typedef struct { void (*combine)(const Neighbours *, i64); i64 taps, gap, spacing; } Runs;

OUTLINED Runs runs_for(i64 kind, const Slide *x) {
#ifdef permuted
    if (kind == MIXED) return x->stride == 1 ? (Runs){mix_threes, 3, x->dilation, x->dilation} : (Runs){mix_strided_threes, 3, 1, 1};
#endif
    if (!SAVES_MEMORY && kind == WEIGHTED && x->stride == 1 && x->dilation <= most(x->outputs / 4, 1)) {
        if (x->taps % 7 == 0) return (Runs){weigh_sevens, 7, x->dilation, x->dilation};
        if (x->taps % 5 == 0) return (Runs){weigh_fives, 5, x->dilation, x->dilation};
        if (x->taps % 3 == 0) return (Runs){weigh_threes, 3, x->dilation, x->dilation};
    }
    if (!SAVES_MEMORY && kind == WEIGHTED && x->stride == 2 && x->dilation == 1) {
        if (x->taps % 5 == 0) return (Runs){weigh_strided_fives, 5, 1, 1};
        if (x->taps % 3 == 0) return (Runs){weigh_strided_threes, 3, 1, 1};
    }
    if (!SAVES_MEMORY && kind == LARGEST && x->taps == 3 && x->stride == 2 && x->dilation == 1) return (Runs){largest_of_strided_threes, 3, 1, 1};
    return (Runs){kind == WEIGHTED ? weigh_taps : kind == MEAN ? mean_of_taps : largest_of_taps, 1, x->stride, 1};
}

INLINE i64 counted_taps(const ChannelWindows *s, const Slide *slide, i64 output) {
    const Reach r = reach_of(slide, output);
    return s->counts_padding ? least(slide->taps, slide->size + slide->padding - r.start) : r.end - r.first;
}

// Where the input's lines lie: each at its number, or else in a `ring` of so many from the `first`.
typedef struct { i64 first, ring; const float *padding; } Lines;

// Lists what the neighbours from the output `first` of a line read, up to its `end`. Runs that find no room are combined.
static void list_runs(Neighbours *n, const ChannelWindows *s, const Runs *r, Line at, i64 row, i64 first, i64 end, const Lines *from) {
    const Window *w = &s->w;
    const i64 channels = s->input.channels, x_row = s->input.x_row, size = w->x.size, tap_step = s->group * channels;
    const Reach z = reach_of(&w->z, at.z), y = reach_of(&w->y, at.y);
    const float *padding = from->padding;
    n->to = s->out + (row + first) * channels, n->step = r->spacing * channels, n->channels = channels, n->group = s->group, n->continued = n->runs = 0;
    n->count = first + (NEIGHBOURS - 1) * r->spacing < end ? NEIGHBOURS : ceil_div(end - first, r->spacing);
    n->bias = s->weights + w->z.taps * w->y.taps * w->x.taps * tap_step;
    for (int i = 0; i < NEIGHBOURS; i++) n->divisors[i] = 1;
    const i64 first_tap = r->taps > 1 ? 0 : reach_of(&w->x, first + n->count - 1).first, end_tap = reach_of(&w->x, first).end;
    for (i64 tap = first_tap; tap < end_tap; tap += r->taps) {
        const i64 start = position(&w->x, first, tap), gap = r->gap, step = gap * x_row;
        for (i64 plane = z.first; plane < z.end; plane++)
            for (i64 line = y.first; line < y.end; line++) {
                const i64 number = (at.batch * w->z.size + position(&w->z, at.z, plane)) * w->y.size + position(&w->y, at.y, line);
                const float *x = s->input.x + (from->ring ? from->first + number % from->ring : number) * size * x_row;
                if (n->runs == MOST_RUNS) r->combine(n, 1), n->continued = 1, n->runs = 0;
                const float **pixels = n->run[n->runs].pixels;
                n->run[n->runs++].weights = s->weights + ((plane * w->y.taps + line) * w->x.taps + tap) * tap_step;
                for (int j = 0; j < WIDEST_RUN; j++) pixels[j] = (uint64_t)(start + j * gap) < (uint64_t)size ? x + start * x_row + j * step : padding;
            }
    }
    if (s->kind == MEAN)
        ROLLED for (i64 i = 0, lines = counted_taps(s, &w->z, at.z) * counted_taps(s, &w->y, at.y); i < n->count; i++)
            n->divisors[i] = s->divisor ? s->divisor : lines * counted_taps(s, &w->x, first + i);
}

OUTLINED const float *padding_for(const ChannelWindows *s, void *memory) {
    for (i64 i = 0; i < s->input.channels; i++) ((float *)memory)[i] = s->kind == LARGEST ? -INFINITY : 0;
    return memory;
}

// The outputs from `start` to `stop` of up to MOST_LINES lines.
OUTLINED void combine_lines(const ChannelWindows *s, const Lines *from, i64 line, i64 high, i64 start, i64 stop, Team *team) {
    const Window *w = &s->w;
    const Runs runs = runs_for(s->kind, &w->x);
    const i64 channels = s->input.channels, length = piece_length(high * channels) * runs.spacing, width = w->x.outputs;
    Neighbours neighbours[MOST_LINES];
    Line at[MOST_LINES];
    ROLLED for (i64 i = 0; i < high; i++) at[i] = line_at(line + i, w->z.outputs, w->y.outputs);
    for (; start < stop; start += length) {
        const i64 end = least(stop, start + length);
        for (i64 group = start; group < end; group += NEIGHBOURS * runs.spacing)
            for (i64 first = group; first < least(group + runs.spacing, end); first++) {
                ROLLED for (i64 i = 0; i < high; i++) list_runs(neighbours + i, s, &runs, at[i], (line + i) * width, first, end, from);
                runs.combine(neighbours, high);
            }
        ROLLED for (i64 row = line * width; row < (line + high) * width; row += width) {
            apply(&s->epilogue, row + start, row + end, 0, channels, team);
            stage_rows(&s->next, row + start, row + end, team);
        }
    }
}

// Windows within each channel: depthwise convolution and pooling. They wait on memory, and so stay in fp32.
void channel_windows(const ChannelWindows *s, Team *team) {
    const Window *w = &s->w;
    const i64 channels = s->input.channels, length = piece_length(channels) * runs_for(s->kind, &w->x).spacing, pieces = ceil_div(w->x.outputs, length);
    // Pixels that lie a multiple of 1 KiB apart fall into too few of the cache's sets for several lines.
    const i64 lines = output_lines(w), most_high = w->y.taps > 1 && s->input.x_row % 256 ? MOST_LINES : 1;
    // So many blocks of lines that each thread gets as many pieces.
    const i64 unit = ceil_div(team->threads, most(pieces, 1)), blocks = least(lines, ceil_div(ceil_div(lines, most_high), unit) * unit);
    const Lines from = {0, 0, padding_for(s, team->scratch)};
    EACH_ROW(piece, blocks * pieces, least(length, w->x.outputs) * channels) {
        const i64 block = piece / pieces, first = lines * block / blocks, start = piece % pieces * length;
        combine_lines(s, &from, first, lines * (block + 1) / blocks - first, start, least(w->x.outputs, start + length), team);
    }
}

INLINE Reach even_share(const Slide *s, i64 output) { return (Reach){0, output * s->size / s->outputs, ceil_div((output + 1) * s->size, s->outputs)}; }

// As in PyTorch, the first of equal values wins, and the last NaN.
void largest_places(const LargestPlaces *s, Team *team) {
    const Window *w = &s->w;
    const i64 channels = s->input.channels;
    Reach (*const reach)(const Slide *, i64) = s->adaptive ? even_share : reach_of;
    EACH_ROW(row, output_lines(w) * w->x.outputs, 4 * channels) {
        const Line at = line_at(row / w->x.outputs, w->z.outputs, w->y.outputs);
        const Reach z = reach(&w->z, at.z), y = reach(&w->y, at.y), x = reach(&w->x, row % w->x.outputs);
        float *restrict best = s->out + row * channels;
        i64 *restrict places = s->places + row * channels;
#define PLACE(k, j, i) pixel_at(w, 0, z.start + (k) * w->z.dilation, y.start + (j) * w->y.dilation, x.start + (i) * w->x.dilation)
        for (i64 c = 0, place = PLACE(z.first, y.first, x.first); c < channels; c++) best[c] = -INFINITY, places[c] = place;
        for (i64 k = z.first; k < z.end; k++)
            for (i64 j = y.first; j < y.end; j++)
                for (i64 i = x.first; i < x.end; i++) {
                    const i64 place = PLACE(k, j, i);
                    const float *from = s->input.x + (pixel_at(w, at.batch, 0, 0, 0) + place) * s->input.x_row;
                    for (i64 c = 0; c < channels; c++) {
                        const int wins = (from[c] > best[c]) | (from[c] != from[c]);
                        best[c] = wins ? from[c] : best[c], places[c] = wins ? place : places[c];
                    }
                }
#undef PLACE
    }
}

// The window whose tap lies at this position, or -1.
INLINE i64 window_over(const Slide *s, i64 at, i64 tap) {
    const i64 start = at + s->padding - tap * s->dilation;
    return start >= 0 && start % s->stride == 0 && start / s->stride < s->outputs ? start / s->stride : -1;
}

// Transposed convolution, once each pixel has been multiplied by all the taps.
void overlap_add(const OverlapAdd *s, Team *team) {
    const Window *w = &s->w;
    const Slide x = w->x;
    const i64 channels = s->input.channels, length = piece_length(channels), pieces = ceil_div(x.size, length);
    EACH_ROW(piece, w->batches * w->z.size * w->y.size * pieces, least(length, x.size) * channels) {
        const Line at = line_at(piece / pieces, w->z.size, w->y.size);
        const i64 first = piece % pieces * length, end = least(x.size, first + length), row = piece / pieces * x.size;
        float *to = s->out + row * channels;
        memset(to + first * channels, 0, 4 * (end - first) * channels);
        for (i64 line_tap = 0; line_tap < w->z.taps * w->y.taps; line_tap++) {
            const i64 z = window_over(&w->z, at.z, line_tap / w->y.taps), y = window_over(&w->y, at.y, line_tap % w->y.taps);
            for (i64 tap = 0; z >= 0 && y >= 0 && tap < x.taps; tap++) {
                const float *line = s->input.x + ((at.batch * w->z.outputs + z) * w->y.outputs + y) * x.outputs * s->input.x_row;
                for (i64 i = ceil_div(most(first - position(&x, 0, tap), 0), x.stride); i < x.outputs && position(&x, i, tap) < end; i++) {
                    const float *from = line + i * s->input.x_row + (line_tap * x.taps + tap) * channels;
                    float *sum = to + position(&x, i, tap) * channels;
                    i64 c = 0;
                    ROLLED for (; c + LANES <= channels; c += LANES) store(sum + c, load(sum + c) + load(from + c));
                    ROLLED for (; c < channels; c++) sum[c] += from[c];
                }
            }
        }
        apply(&s->epilogue, row + first, row + end, 0, channels, team);
    }
}
