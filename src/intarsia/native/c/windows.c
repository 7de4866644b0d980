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
INLINE i64 piece_length(i64 channels) { return 16 * ceil_div(256, most(channels, 1)); }

void window_sources(const WindowSources *s, Team *team) {
    const Window w = s->w;
    const i64 lines = output_lines(&w);
    EACH_ROW(row, w.z.taps * w.y.taps * w.x.taps * lines, w.x.outputs) {
        const Line at = line_at(row % lines, w.z.outputs, w.y.outputs);
        const i64 tap = row / lines, z = position(&w.z, at.z, tap / w.x.taps / w.y.taps), y = position(&w.y, at.y, tap / w.x.taps % w.y.taps);
        for (i64 i = 0; i < w.x.outputs; i++) s->sources[row * w.x.outputs + i] = pixel_or_padding(&w, at.batch, z, y, position(&w.x, i, tap % w.x.taps));
    }
}

// Neighbouring outputs that use the same taps. `from` is what their first tap reads, and `weights` are its own.
typedef struct { const float *from, *weights; float *to; i64 planes, lines, taps; float divisor; } Neighbours;

INLINE void combine_taps(const ChannelWindows *s, const Neighbours *n, i64 channel, i64 count, const int kind, const int pixels, const int vectors) {
    const Window *w = &s->w;
    const i64 channels = s->input.channels, x_row = s->input.x_row, next = w->x.stride * x_row, tap_step = w->x.dilation * x_row;
    floats results[4][4];
    UNROLLED for (int j = 0; j < vectors; j++) {
        floats start = splat(kind == MEAN ? 0 : -INFINITY);
        if (kind == WEIGHTED) start = load_some(s->weights + w->z.taps * w->y.taps * w->x.taps * channels + channel + j * LANES, count, 0);
        UNROLLED for (int i = 0; i < pixels; i++) results[i][j] = start;
    }
    for (i64 z = 0; z < n->planes; z++) {
        const float *line = n->from + z * w->z.dilation * w->y.size * w->x.size * x_row + channel;
        const float *line_weights = n->weights + z * w->y.taps * w->x.taps * channels + channel;
        for (i64 y = 0; y < n->lines; y++, line += w->y.dilation * w->x.size * x_row, line_weights += w->x.taps * channels) {
            const float *from = line, *weights = line_weights;
            for (i64 x = 0; x < n->taps; x++, from += tap_step, weights += channels)
                UNROLLED for (int j = 0; j < vectors; j++) {
                    floats weight = kind == WEIGHTED ? load_some(weights + j * LANES, count, 0) : splat(1);
                    UNROLLED for (int i = 0; i < pixels; i++) {
                        floats v = load_some(from + i * next + j * LANES, count, 0);
                        results[i][j] = kind == LARGEST ? pick(v != v, v, greater(v, results[i][j])) : results[i][j] + v * weight;
                    }
                }
        }
    }
    UNROLLED for (int i = 0; i < pixels; i++)
        UNROLLED for (int j = 0; j < vectors; j++)
            store_some(n->to + i * channels + channel + j * LANES, kind == MEAN ? results[i][j] / n->divisor : results[i][j], count);
}

INLINE void combine_channels(const ChannelWindows *given, Neighbours n, const int kind, const int pixels) {
    // A copy, which no store can alias, stays in registers.
    const ChannelWindows s = *given;
    const int vectors = pixels > 1 ? 2 : 4;
    i64 channel = 0;
    for (; channel + vectors * LANES <= s.input.channels; channel += vectors * LANES) combine_taps(&s, &n, channel, LANES, kind, pixels, vectors);
    for (; channel < s.input.channels; channel += LANES) combine_taps(&s, &n, channel, s.input.channels - channel, kind, pixels, 1);
}

OUTLINED void combine(const ChannelWindows *s, const Neighbours *n, int has_four) {
    UNROLLED for (int kind = WEIGHTED; kind <= MEAN; kind++) {
        if (kind != s->kind) continue;
        if (has_four) combine_channels(s, *n, kind, 4);
        else combine_channels(s, *n, kind, 1);
    }
}

INLINE i64 counted_taps(const ChannelWindows *s, const Slide *slide, Reach r) {
    return s->counts_padding ? least(slide->taps, slide->size + slide->padding - r.start) : r.end - r.first;
}

// Windows within each channel: depthwise convolution and pooling. They wait on memory, and so stay in fp32.
void channel_windows(const ChannelWindows *s, Team *team) {
    const Window *w = &s->w;
    const i64 channels = s->input.channels, length = piece_length(channels), pieces = ceil_div(w->x.outputs, length);
    EACH_ROW(piece, output_lines(w) * pieces, least(length, w->x.outputs) * channels * w->y.taps * w->x.taps / 4) {
        const Line at = line_at(piece / pieces, w->z.outputs, w->y.outputs);
        const Reach z = reach_of(&w->z, at.z), y = reach_of(&w->y, at.y);
        const i64 first = piece % pieces * length, end = least(w->x.outputs, first + length), row = piece / pieces * w->x.outputs;
        for (i64 i = first, has_four; i < end; i += has_four ? 4 : 1) {
            const Reach x = reach_of(&w->x, i);
            const i64 pixel = pixel_at(w, at.batch, position(&w->z, at.z, z.first), position(&w->y, at.y, y.first), position(&w->x, i, x.first));
            Neighbours n = {
                .from = s->input.x + pixel * s->input.x_row,
                .weights = s->weights + ((z.first * w->y.taps + y.first) * w->x.taps + x.first) * channels,
                .to = s->out + (row + i) * channels,
                .planes = z.end - z.first, .lines = y.end - y.first, .taps = x.end - x.first,
            };
            if (s->kind == MEAN) n.divisor = s->divisor ? s->divisor : counted_taps(s, &w->z, z) * counted_taps(s, &w->y, y) * counted_taps(s, &w->x, x);
            has_four = i + 4 <= end && x.start >= 0 && position(&w->x, i + 3, w->x.taps - 1) < w->x.size;
            combine(s, &n, has_four);
        }
        apply(&s->epilogue, row + first, row + end, 0, channels, team);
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
                    for (; c + LANES <= channels; c += LANES) store(sum + c, load(sum + c) + load(from + c));
                    for (; c < channels; c++) sum[c] += from[c];
                }
            }
        }
        apply(&s->epilogue, row + first, row + end, 0, channels, team);
    }
}
