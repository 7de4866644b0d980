// The arithmetic of a beam search over rows of logits. It follows sampling.c.
#include "vector.h"
#include "team.h"

void log_softmax_rows(float *rows, i64 count, i64 width) {
    for (float *row = rows; row < rows + count * width; row += width) {
        const float top = largest_of(row, width);
        double total = 0;
        // One sum in fp32 would lose the small chances of a large vocabulary.
        for (i64 start = 0; start < width; start += 1024) {
            floats part = {0};
            for (i64 i = start; i < width && i < start + 1024; i += LANES) part += exp_of_score(load_some(row + i, width - i, -INFINITY) - top);
            total += sum_lanes(part);
        }
        const float shift = log(total);
        for (i64 i = 0; i < width; i += LANES) store_some(row + i, load_some(row + i, width - i, 0) - top - shift, width - i);
    }
}

// The `most` greatest sums of a value and its row's score, best first, and their places. Returns how many are above -Inf.
i64 best_continuations(const float *rows, i64 count, i64 width, const float *scores, i64 most, float *best, i64 *places) {
    enum { RUN = 16 * LANES };
    i64 found = 0;
    float worst = -INFINITY;
    for (i64 row = 0; row < count; row++)
        for (i64 start = row * width, end; start < (row + 1) * width; start = end) {
            end = start + RUN < (row + 1) * width ? start + RUN : (row + 1) * width;
            if (largest_of(rows + start, end - start) + scores[row] <= worst) continue;
            for (i64 i = start; i < end; i++) {
                const float sum = rows[i] + scores[row];
                if (!(sum > worst)) continue;
                i64 at = found < most ? found++ : most - 1;
                for (; at > 0 && best[at - 1] < sum; at--) best[at] = best[at - 1], places[at] = places[at - 1];
                best[at] = sum, places[at] = i;
                if (found == most) worst = best[most - 1];
            }
        }
    return found;
}
