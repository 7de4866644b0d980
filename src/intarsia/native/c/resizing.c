// Interpolation: resizing an axis at a time, and sampling at given points. Positions are in fp32, as PyTorch's are.

// Keys's cubic, at a distance from its centre.
INLINE float cubic(float x, float a) { return x <= 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : x >= 2 ? 0 : ((a * x - 5 * a) * x + 8 * a) * x - 4 * a; }

// The whole part of a position, between 0 and `last`. NaN gives 0.
INLINE i64 clamped(float at, i64 last) { return at > 0 ? least(at < 0x1p62f ? (i64)at : last, last) : 0; }

// Returns how many sources there are.
static i64 weigh_sources(const BlendWeights *s, i64 output, int32_t *sources, float *weights) {
    const i64 size = s->blend.size, outputs = s->blend.outputs, last = size - 1;
    const int is_snapped = s->snaps > 0 && (outputs == size || outputs == 2 * size);
    float step = s->scale > 0 && !is_snapped ? (float)(1 / s->scale) : (float)size / outputs;
    if (s->align_corners) step = outputs > 1 ? (float)last / (outputs - 1) : 0;
    if (s->method == NEAREST || (size == outputs && s->method != CUBIC)) {
        sources[0] = s->method == NEAREST ? clamped(output * step, last) : output, weights[0] = 1;
        return 1;
    }
    if (s->method == LINEAR || s->method == CUBIC) {
        float at = s->align_corners ? step * output : step * (output + 0.5f) - 0.5f;
        const i64 count = s->method == LINEAR ? 2 : 4, left = s->method == CUBIC && at < 0 ? -1 : clamped(at, last);
        const float share = fminf(fmaxf(at - left, 0), 1);
        for (i64 k = 0; k < count; k++) {
            sources[k] = most(least(left + k + 1 - count / 2, last), 0);
            weights[k] = s->method == CUBIC ? cubic(fabsf(k - 1 - share), -0.75f) : k ? share : 1 - share;
        }
        return count;
    }
    const float centre = step * (output + 0.5f), widening = fmaxf(step, 1), radius = widening * (s->method == SMOOTH_CUBIC ? 2 : 1);
    const Reach area = even_share(&(Slide){size, outputs}, output);
    const i64 first = s->method == AREA ? area.first : clamped(centre - radius + 0.5f, size);
    const i64 count = least((s->method == AREA ? area.end : clamped(centre + radius + 0.5f, size)) - first, s->blend.taps);
    double total = 0;
    for (i64 k = 0; k < count; k++) {
        const float distance = fabsf((first + k - centre + 0.5f) / widening);
        sources[k] = first + k;
        total += weights[k] = s->method == AREA ? 1 : s->method == SMOOTH_CUBIC ? cubic(distance, -0.5f) : fmaxf(1 - distance, 0);
    }
    for (i64 k = 0; total && k < count; k++) weights[k] /= total;
    return most(count, 0);
}

void blend_weights(const BlendWeights *s, Team *team) {
    const Blend *b = &s->blend;
    EACH_ROW(output, b->outputs, 4 * b->taps) {
        int32_t *sources = b->sources + output * b->taps;
        for (i64 k = b->size > 0 ? weigh_sources(s, output, sources, b->weights + output * b->taps) : 0; k < b->taps; k++) sources[k] = -1;
    }
}

// Adding to -0 changes no value, not even 0.
INLINE void blend_vectors(const float *x, i64 inner, const int32_t *sources, const float *weights, i64 taps, float *to, const int vectors) {
    floats sums[4];
    UNROLLED for (int j = 0; j < vectors; j++) sums[j] = splat(-0.0f);
    for (i64 k = 0; k < taps && sources[k] >= 0; k++)
        UNROLLED for (int j = 0; j < vectors; j++) sums[j] += weights[k] * load(x + sources[k] * inner + j * LANES);
    UNROLLED for (int j = 0; j < vectors; j++) store(to + j * LANES, sums[j]);
}

void resize(const Resize *s, Team *team) {
    const Blend b = s->blend;
    const i64 inner = s->inner, rows = s->outer * b.outputs, run = ceil_div(2048, most(inner, 1));
    EACH_ROW(part, ceil_div(rows, run), run * inner) {
        const i64 first = part * run, end = least(rows, first + run);
        const float *x = s->x + first / b.outputs * b.size * inner;
        for (i64 row = first, output = first % b.outputs; row < end; row++, output++) {
            if (output == b.outputs) output = 0, x += b.size * inner;
            const int32_t *sources = b.sources + output * b.taps;
            const float *weights = b.weights + output * b.taps;
            float *to = s->out + row * inner;
            i64 i = 0;
            for (; i + 4 * LANES <= inner; i += 4 * LANES) blend_vectors(x + i, inner, sources, weights, b.taps, to + i, 4);
            // The last vector overlaps the one before.
            for (; inner >= LANES && i < inner; i += LANES) blend_vectors(x + least(i, inner - LANES), inner, sources, weights, b.taps, to + least(i, inner - LANES), 1);
            for (; i < inner; i++) {
                float sum = -0.0f;
                for (i64 k = 0; k < b.taps && sources[k] >= 0; k++) sum += weights[k] * x[sources[k] * inner + i];
                to[i] = sum;
            }
        }
        if (s->epilogue.map) apply(&s->epilogue, first * inner / s->columns, end * inner / s->columns, 0, s->columns, team);
    }
}

// Where a position outside the image reads from.
INLINE float brought_inside(const SampleGrid *s, float at, i64 size) {
    if (s->outside == ZEROS_OUTSIDE) return at;
    const float edge = s->align_corners ? 0 : -0.5f, period = 2 * (size - s->align_corners);
    if (s->outside == MIRROR_OUTSIDE && period > 0) {
        const float turned = fmodf(fabsf(at - edge), period);
        at = (turned < period - turned ? turned : period - turned) + edge;
    }
    return at > 0 ? at < size - 1 ? at : size - 1 : 0;
}

// Along one axis, the pixels around a point. The offset of one outside the image is negative.
typedef struct { i64 count, offsets[4]; float weights[4]; } Around;

INLINE void find_around(const SampleGrid *s, Axis axis, float coordinate, Around *found) {
    float at = s->align_corners ? (coordinate + 1) * ((axis.length - 1) * 0.5f) : (coordinate + 1) * (axis.length * 0.5f) - 0.5f;
    if (s->method != CUBIC) at = brought_inside(s, at, axis.length);
    const float left = s->method == NEAREST ? rintf(at) : floorf(at), share = at - left;
    found->count = s->method == NEAREST ? 1 : s->method == LINEAR ? 2 : 4;
    for (int k = 0; k < found->count; k++) {
        const float pixel = s->method == CUBIC ? brought_inside(s, left + k - 1, axis.length) : left + k;
        found->offsets[k] = pixel >= 0 && pixel < axis.length ? least(pixel, axis.length - 1) * axis.stride : -1;
        found->weights[k] = s->method == NEAREST ? 1 : s->method == CUBIC ? cubic(fabsf(k - 1 - share), -0.75f) : k ? share : 1 - share;
    }
}

void sample_grid(const SampleGrid *s, Team *team) {
    const i64 channels = s->channels;
    EACH_ROW(row, s->batches.length * s->points, 4 * channels) {
        const float *image = s->x + row / s->points * s->batches.stride, *point = s->grid + row * s->grid_row, *pixels[64];
        Around around[3];
        around[0].count = 1, around[0].offsets[0] = 0, around[0].weights[0] = 1;
        for (int k = 0; k < s->rank; k++) find_around(s, s->axes[2 - k], point[k], around + 2 - k);
        float weights[64], start = 0;
        int count = 0;
        for (int z = 0; z < around[0].count; z++)
            for (int y = 0; y < around[1].count; y++)
                for (int x = 0; x < around[2].count; x++) {
                    const i64 plane = around[0].offsets[z], line = around[1].offsets[y], place = around[2].offsets[x];
                    const float weight = around[0].weights[z] * around[1].weights[y] * around[2].weights[x];
                    if ((plane | line | place) >= 0) pixels[count] = image + plane + line + place, weights[count++] = weight;
                    // In two dimensions, PyTorch multiplies the zeros outside too, so a point that isn't finite gives NaN.
                    else if (s->rank == 2) start += 0 * weight;
                }
        float *to = s->out + row * channels;
        i64 i = 0;
        for (; i + LANES <= channels; i += LANES) {
            floats sum = splat(start);
            for (int k = 0; k < count; k++) sum += weights[k] * load(pixels[k] + i);
            store(to + i, sum);
        }
        for (; i < channels; i++) {
            float sum = start;
            for (int k = 0; k < count; k++) sum += weights[k] * pixels[k][i];
            to[i] = sum;
        }
    }
}
