// Attention for a few queries, as in the decode step of a language model. It waits on memory, so it stays in
// fp32. Keys and values come in two parts, which lets it read a cache and the new token where they lie.

#define SCORES_AT_ONCE 256

// sums += weights * values, for up to four vectors of channels.
INLINE void add_values(float *sums, const float *weights, const float *value, i64 value_row, i64 keys, i64 count, const int vectors) {
    floats added[4] = {0};
    for (i64 k = 0; k < keys; k++)
        UNROLLED for (int j = 0; j < vectors; j++) added[j] += weights[k] * load_some(value + k * value_row + j * LANES, count, 0);
    UNROLLED for (int j = 0; j < vectors; j++) store(sums + j * LANES, load(sums + j * LANES) + added[j]);
}

static void attend_one(const AttendFew *s, i64 batch, i64 head, i64 row) {
    _Alignas(64) float query[MAX_HEAD_SIZE], sums[MAX_HEAD_SIZE] = {0}, scores[SCORES_AT_ONCE];
    const i64 key_size = s->key_size, value_size = s->value_size;
    const float *given = matrix_at(&s->query, batch, head) + row * s->query.row;
    const float *mask = s->mask.data ? matrix_at(&s->mask, batch, head) + row * s->mask.row : 0;
    for (i64 i = 0; i < key_size; i += LANES) store(query + i, load_some(given + i, key_size - i, 0) * (float)s->scale);
    float top = -INFINITY, total = 0;
    for (const KeyPart *part = s->parts; part < s->parts + 2; part++)
        for (i64 start = 0; start < part->keys; start += SCORES_AT_ONCE) {
            i64 keys = least(SCORES_AT_ONCE, part->keys - start), channel = 0;
            const float *key = matrix_at(&part->key, batch, head / s->heads_per_key) + start * part->key.row;
            const float *value = matrix_at(&part->value, batch, head / s->heads_per_key) + start * part->value.row;
            for (i64 k = 0; k < keys; k++, key += part->key.row) {
                floats products = {0};
                for (i64 i = 0; i < key_size; i += LANES) {
                    products += load(query + i) * load_some(key + i, key_size - i, 0);
                    __builtin_prefetch(value + k * part->value.row + i, 0, 2);
                }
                scores[k] = sum_lanes(products) + (mask ? mask[k * s->mask.column] : 0);
            }
            if (mask) mask += keys * s->mask.column;
            float highest = fmaxf(top, max_row(scores, keys)), shift = highest == -INFINITY ? 0 : highest;
            floats kept = exp_of_score(splat(top - shift)), added = {0};
            for (i64 k = 0; k < keys; k += LANES) {
                floats weights = exp_of_score(load_some(scores + k, keys - k, -INFINITY) - shift);
                store(scores + k, weights);
                added += weights;
            }
            top = highest, total = total * kept[0] + sum_lanes(added);
            for (i64 i = 0; i < value_size; i += LANES) store(sums + i, load(sums + i) * kept);
            for (; channel + 4 * LANES <= value_size; channel += 4 * LANES)
                add_values(sums + channel, scores, value + channel, part->value.row, keys, LANES, 4);
            for (; channel < value_size; channel += LANES)
                add_values(sums + channel, scores, value + channel, part->value.row, keys, value_size - channel, 1);
        }
    float *out = matrix_at(&s->out, batch, head) + row * s->out.row;
    for (i64 i = 0; i < value_size; i += LANES) store_some(out + i, load(sums + i) * (total == 0 ? 0 : 1 / total), value_size - i);
}

void attend_few(const AttendFew *s, Team *team) {
    EACH_TASK(task, s->batches * s->heads * s->queries) attend_one(s, task / s->queries / s->heads, task / s->queries % s->heads, task % s->queries);
}
