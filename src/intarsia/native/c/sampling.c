// Choosing a token from a row of logits, with the filters of transformers and in their order.
#include "vector.h"
#include "team.h"

typedef struct { float weight; int32_t token; } Candidate;

// NaN if one of them is.
static float largest_of(const float *x, i64 count) {
    floats top = splat(-INFINITY);
    ints unordered = {0};
    for (i64 i = 0; i < count; i += LANES) {
        const floats v = load_some(x + i, count - i, -INFINITY);
        top = greater(v, top), unordered |= v != v;
    }
    return sum_lanes(as_floats(unordered)) == 0 ? max_lanes(top) : NAN;
}

// The next place from `start` on that holds at least `floor`, or else `count`.
static i64 next_at_least(const float *x, i64 start, i64 count, float floor) {
    enum { RUN = 4 * LANES };
    for (; start < count; start++) {
        while (start % RUN == 0 && start + RUN < count && largest_of(x + start, RUN) < floor) start += RUN;
        if (x[start] >= floor) break;
    }
    return start;
}

static void sift_down(Candidate *heap, i64 count, i64 at) {
    for (i64 child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1].weight > heap[child].weight;
        if (heap[at].weight >= heap[child].weight) return;
        const Candidate parent = heap[at];
        heap[at] = heap[child], heap[child] = parent;
    }
}

// Moves the likeliest to the end, until there are `most_kept` and their ties, or their weights reach `mass`. Returns how many.
static i64 keep_likeliest(Candidate *candidates, i64 count, i64 most_kept, double mass) {
    for (i64 at = count / 2; at-- > 0;) sift_down(candidates, count, at);
    i64 left = count;
    for (double kept = 0; left > 0; sift_down(candidates, --left, 0)) {
        if (left < count && (kept >= mass || (count - left >= most_kept && candidates[0].weight < candidates[left].weight))) break;
        const Candidate best = candidates[0];
        candidates[0] = candidates[left - 1], candidates[left - 1] = best, kept += best.weight;
    }
    return count - left;
}

// SplitMix64, as a number from 0 up to 1.
static double next_uniform(i64 *state) {
    uint64_t z = *state += (i64)0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9, z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return ((z ^ z >> 31) >> 11) * 0x1p-53;
}

// Once for each token, however often it stands in the history.
static void penalize(float *logits, i64 count, const int32_t *history, i64 length, float penalty, Candidate *before) {
    for (i64 i = 0; i < length; i++) if (history[i] >= 0 && history[i] < count) before[history[i]].weight = logits[history[i]];
    for (i64 i = 0; i < length; i++) if (history[i] >= 0 && history[i] < count) {
        const float logit = before[history[i]].weight;
        logits[history[i]] = logit < 0 ? logit * penalty : logit / penalty;
    }
}

static double total_weight(const Candidate *candidates, i64 count) {
    double total = 0;
    for (i64 i = 0; i < count; i++) total += candidates[i].weight;
    return total;
}

// Rules out each token whose bit is clear.
void allow_only(float *logits, i64 count, const int32_t *bits) {
    for (i64 i = 0; i < count; i++) logits[i] = bits[i / 32] >> i % 32 & 1 ? logits[i] : -INFINITY;
}

// The token, or -1 if the logits hold NaN or rule out all. It overwrites them. `candidates` has room for `count`.
// With `noise`, which is an exponential draw for each token, the choice is the one that PyTorch makes from those.
i64 pick_token(Sampling *s, float *logits, i64 count, const int32_t *history, i64 length, const float *noise, Candidate *candidates) {
    if (s->repetition_penalty != 1) penalize(logits, count, history, length, s->repetition_penalty, candidates);
    const float top = largest_of(logits, count), sharpness = 1 / s->temperature;
    if (!(top > -INFINITY)) return -1;
    if (!(sharpness < INFINITY) || top == INFINITY) return next_at_least(logits, 0, count, top);
    floats totals = {0};
    for (i64 i = 0; i < count; i += LANES) {
        const floats weights = exp_of_score((load_some(logits + i, count - i, -INFINITY) - top) * sharpness);
        store_some(logits + i, weights, count - i), totals += weights;
    }
    // No token below the floor can pass the filters: each of k parts holds one that is likelier, or all such weigh too little.
    const i64 top_k = s->top_k > 0 && s->top_k < count ? s->top_k : 0;
    float floor = top_k ? 1 : fmaxf(s->min_p, (1 - s->top_p) * sum_lanes(totals) / count);
    for (i64 part = 0; part < top_k; part++) floor = fminf(floor, largest_of(logits + count / top_k * part, count / top_k));
    floor = fminf(fmaxf(floor, 0x1p-126f), 1);
    i64 found = 0, kept;
    for (i64 i = 0; (i = next_at_least(logits, i, count, floor)) < count; i++) candidates[found++] = (Candidate){logits[i], i};
    if (top_k) kept = keep_likeliest(candidates, found, top_k, INFINITY), candidates += found - kept, found = kept;
    if (s->top_p < 1) {
        kept = keep_likeliest(candidates, found, count, s->top_p * (top_k ? total_weight(candidates, found) : sum_lanes(totals)));
        candidates += found - kept, found = kept;
    }
    for (i64 i = 0; i < found; i++) if (candidates[i].weight < fmin(s->min_p, 1)) candidates[i--] = candidates[--found];
    i64 chosen = 0;
    if (noise) {
        for (i64 i = 1; i < found; i++)
            if (candidates[i].weight / noise[candidates[i].token] > candidates[chosen].weight / noise[candidates[chosen].token]) chosen = i;
    } else {
        double left = next_uniform(&s->state) * total_weight(candidates, found);
        while (chosen + 1 < found && (left -= candidates[chosen].weight) >= 0) chosen++;
    }
    return candidates[chosen].token;
}
