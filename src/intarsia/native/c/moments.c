// Normalization over the pixels of a channels-last image. Sums in fp64 need no second pass for the variance.

void channel_sums(const ChannelSums *s, Team *team) {
    const i64 channels = s->input.channels, x_row = s->input.x_row;
    EACH_TASK(task, s->batches * s->parts) {
        const float *x = s->input.x + task / s->parts * s->pixels * x_row;
        double *restrict sums = memset(s->sums + 2 * task * channels, 0, 2 * channels * sizeof(double)), *restrict squares = sums + channels;
        i64 pixel = s->pixels * (task % s->parts) / s->parts, end = s->pixels * (task % s->parts + 1) / s->parts;
        for (; pixel + 4 <= end; pixel += 4)
            for (i64 i = 0, at = pixel * x_row; i < channels; i++, at++) {
                const double a = x[at], b = x[at + x_row], c = x[at + 2 * x_row], d = x[at + 3 * x_row];
                sums[i] += a + b + c + d, squares[i] += a * a + b * b + c * c + d * d;
            }
        for (; pixel < end; pixel++)
            for (i64 i = 0, at = pixel * x_row; i < channels; i++, at++) sums[i] += x[at], squares[i] += (double)x[at] * x[at];
    }
}

void group_moments(const GroupMoments *s, Team *team) {
    const i64 channels = s->of.input.channels, size = channels / s->groups, parts = s->of.parts;
    EACH_ROW(row, s->of.batches * s->groups, parts * size) {
        const i64 first = row % s->groups * size;
        const double *sums = s->of.sums + 2 * (row / s->groups) * parts * channels + first, count = (double)size * s->of.pixels;
        double sum = 0, squares = 0;
        for (i64 part = 0; part < parts; part++, sums += 2 * channels)
            for (i64 i = 0; i < size; i++) sum += sums[i], squares += sums[channels + i];
        const double mean = sum / count, variance = squares / count - mean * mean;
        const double inverse = 1 / sqrt((variance < 0 ? 0 : variance) + s->epsilon);
        for (i64 i = 0; i < size; i++) s->means[row * size + i] = mean, s->scales[row * size + i] = inverse * (s->gain ? s->gain[first + i] : 1);
    }
}
