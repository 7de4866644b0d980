// Kernels that reduce along rows: normalization, softmax and sums.

// The sum of x - shift, or of its squares. Short runs are added in fp32 and their totals in fp64.
INLINE double sum_row(const float *x, i64 width, float shift, const int squared) {
    double total = 0;
    for (i64 start = 0; start < width; start += 64 * LANES) {
        i64 end = least(width, start + 64 * LANES);
        floats sums[2] = {0};
        for (i64 i = start; i < end; i += 2 * LANES)
            UNROLLED for (int j = 0; j < 2; j++) {
                floats v = load_some(x + i + j * LANES, end - i - j * LANES, shift) - shift;
                sums[j] += squared ? v * v : v;
            }
        total += sum_lanes(sums[0] + sums[1]);
    }
    return total;
}

INLINE float max_row(const float *x, i64 width) {
    floats top = splat(-INFINITY);
    for (i64 i = 0; i < width; i += LANES) top = greater(load_some(x + i, width - i, -INFINITY), top);
    return max_lanes(top);
}

// For rows whose squares leave the range of fp32.
static void normalize_wide(const Normalize *s, const float *x, float *out) {
    i64 width = s->r.width;
    double mean = 0, variance = 0;
    for (i64 i = 0; s->centred && i < width; i++) mean += x[i];
    mean /= width;
    for (i64 i = 0; i < width; i++) variance += (x[i] - mean) * (x[i] - mean);
    double inverse = 1 / sqrt(variance / width + s->epsilon);
    for (i64 i = 0; i < width; i++) out[i] = (x[i] - mean) * inverse * (s->gain ? s->gain[i] : 1) + (s->bias ? s->bias[i] : 0);
}

// Layer normalization, or RMS normalization when not centred.
void normalize(const Normalize *s, Team *team) {
    const i64 width = s->r.width;
    const float *gain = s->gain, *bias = s->bias;
    const double share_of_one = 1.0 / width;
    EACH_ROW(row, s->r.rows, width) {
        const float *x = s->r.x + row * s->r.x_row;
        float *out = s->r.out + row * width;
        float mean = s->centred ? sum_row(x, width, 0, 0) * share_of_one : 0;
        float spread = sum_row(x, width, mean, 1) * share_of_one + s->epsilon, inverse = 1 / sqrtf(spread);
        // A mean far above the spread has been rounded by too much of it.
        if (s->widens && !(spread > 0x1p-80f && spread < INFINITY && fabsf(mean) * inverse < 32)) {
            normalize_wide(s, x, out);
            continue;
        }
        for (i64 i = 0; i < width; i += LANES) {
            floats y = (load_some(x + i, width - i, 0) - mean) * inverse;
            if (gain) y *= load_some(gain + i, width - i, 0);
            if (bias) y += load_some(bias + i, width - i, 0);
            store_some(out + i, y, width - i);
        }
    }
}

void softmax(const Softmax *s, Team *team) {
    const i64 width = s->r.width;
    EACH_ROW(row, s->r.rows, width) {
        const float *x = s->r.x + row * s->r.x_row;
        float *out = s->r.out + row * width, top = max_row(x, width);
        for (i64 i = 0; i < width; i += LANES) store_some(out + i, exp_of_score(load_some(x + i, width - i, top) - top), width - i);
        float total = sum_row(out, width, 0, 0), inverse = 1 / total;
        if (s->logarithm) {
            float log_total = logf(total);
            for (i64 i = 0; i < width; i++) out[i] = x[i] - top - log_total;
        } else {
            for (i64 i = 0; i < width; i++) out[i] *= inverse;
        }
    }
}

// Down the columns it takes a few vectors at a time, so as to use whole cache lines.
void sum(const Sum *s, Team *team) {
    enum { WIDTH = 4 * LANES, RUN = 16 };
    const i64 chunks = ceil_div(s->inner, WIDTH);
    EACH_ROW(row, s->outer * chunks, s->count * least(s->inner, 4)) {
        i64 outer = row / chunks, lane = row % chunks * WIDTH, lanes = least(WIDTH, s->inner - lane);
        const float *x = s->x + outer * s->count * s->inner + lane;
        if (s->inner == 1) {
            s->out[outer] = sum_row(x, s->count, 0, 0);
            continue;
        }
        double totals[WIDTH] = {0};
        for (i64 start = 0; start < s->count; start += RUN) {
            floats sums[4] = {0};
            float run[WIDTH];
            for (i64 k = start; k < least(s->count, start + RUN); k++)
                UNROLLED for (int j = 0; j < 4; j++) if (j * LANES < lanes) sums[j] += load_some(x + k * s->inner + j * LANES, lanes - j * LANES, 0);
            UNROLLED for (int j = 0; j < 4; j++) store(run + j * LANES, sums[j]);
            for (int i = 0; i < WIDTH; i++) totals[i] += run[i];
        }
        for (i64 i = 0; i < lanes; i++) s->out[outer * s->inner + lane + i] = totals[i];
    }
}
