// Kernels that reduce along rows: normalization, softmax and sums.

// The sum of x - shift, or of its squares. Short runs are added in fp32 and their totals in fp64.
INLINE double sum_row(const float *x, i64 width, float shift, const int squared) {
    double total = 0;
    for (i64 start = 0; start < width; start += 64 * LANES) {
        i64 end = least(width, start + 64 * LANES);
        floats sums[2] = {0};
        EACH_RUN(i, left, end - start, 2 * LANES, UNROLLED for (int j = 0; j < 2; j++) {
            floats v = load_some(x + start + i + j * LANES, left - j * LANES, shift) - shift;
            sums[j] += squared ? v * v : v;
        });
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

// Each pass goes through all the rows, so that none waits for its own sums.
INLINE void normalize_band(const Normalize *s, i64 first, i64 rows) {
    const i64 width = s->r.width, x_row = s->r.x_row;
    const float *gain = s->gain, *bias = s->bias, *x = s->r.x + first * x_row;
    const double share_of_one = 1.0 / width;
    float means[BAND], spreads[BAND], *out = s->r.out + first * width;
    ROLLED for (i64 row = 0; row < rows; row++) means[row] = s->centred ? sum_row(x + row * x_row, width, 0, 0) * share_of_one : 0;
    ROLLED for (i64 row = 0; row < rows; row++) spreads[row] = sum_row(x + row * x_row, width, means[row], 1) * share_of_one + s->epsilon;
    ROLLED for (i64 row = 0; row < rows; row++, x += x_row, out += width) {
        const float mean = means[row], spread = spreads[row], inverse = 1 / sqrtf(spread);
        // A mean far above the spread has been rounded by too much of it.
        if (s->widens && !(spread > 0x1p-80f && spread < INFINITY && fabsf(mean) * inverse < 32)) normalize_wide(s, x, out);
        else EACH_RUN(i, left, width, LANES, {
            floats y = (load_some(x + i, left, 0) - mean) * inverse;
            if (gain) y *= load_some(gain + i, left, 0);
            if (bias) y += load_some(bias + i, left, 0);
            store_some(out + i, y, left);
        });
    }
}

// Layer normalization, or RMS normalization when not centred.
void normalize(const Normalize *s, Team *team) {
    const i64 share = rows_per_task(team, s->r.rows, s->r.width), band = most(1, least(BAND, 4096 / most(s->r.width, 1)));
    EACH_TASK(task, ceil_div(s->r.rows, share))
        for (i64 first = task * share, end = least(s->r.rows, first + share); first < end; first += band) {
            normalize_band(s, first, least(band, end - first));
            stage_rows(&s->next, first, least(first + band, end), team);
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
