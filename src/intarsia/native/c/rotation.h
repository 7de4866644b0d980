// Hadamard's orthogonal matrix, which spreads an outlier over all the values.
#include "vector.h"

enum { ROTATED = 64 };

INLINE void rotate_into(float *x, floats v[ROTATED / LANES]) {
    UNROLLED for (int j = 0; j < ROTATED / LANES; j++) {
        v[j] *= 0.125f;
#define SIGN(lane, distance) ((lane) & (distance) ? -1.0f : 1.0f)
#define STEP(distance) v[j] = v[j] * (floats){EACH_LANE(SIGN, distance)} + SHUFFLE(v[j], v[j], PARTNER, distance)
        EACH_DISTANCE(STEP);
#undef STEP
#undef SIGN
    }
    UNROLLED for (int stage = 0; stage < __builtin_ctz(ROTATED / LANES); stage++)
        UNROLLED for (int j = 0; j < ROTATED / LANES; j++) if (!(j >> stage & 1)) {
            const floats a = v[j], b = v[j | 1 << stage];
            v[j] = a + b, v[j | 1 << stage] = a - b;
        }
    UNROLLED for (int j = 0; j < ROTATED / LANES; j++) store(x + j * LANES, v[j]);
}

INLINE void rotate(float *x) {
    floats v[ROTATED / LANES];
    UNROLLED for (int j = 0; j < ROTATED / LANES; j++) v[j] = load(x + j * LANES);
    rotate_into(x, v);
}
