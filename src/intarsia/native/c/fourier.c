// Fourier transforms of any length, with one row in each lane, so that no row leaves a trace in another.
//
// Stockham's passes take one factor of the length each. A length with a large prime factor becomes a
// convolution with a chirp, whose length is a power of two (Bluestein).

#define LARGEST_RADIX 61

typedef struct { floats re, im; } Points;
typedef struct { float re, im; } Root;

INLINE Points rotated(Points a, Root w) { return (Points){a.re * w.re - a.im * w.im, a.re * w.im + a.im * w.re}; }

// 4, or else the least prime factor. 0 if that is over the largest radix.
static i64 radix_of(i64 length) {
    if (length % 4 == 0) return 4;
    for (i64 radix = 2; radix <= LARGEST_RADIX; radix++) if (length % radix == 0) return radix;
    return 0;
}

// e^(-2 pi i k / length). In fp64, a recurrence stays far more exact than fp32 needs.
static void fill_roots(Root *roots, i64 length) {
    double re = 1, im = 0, step_re = cos(2 * M_PI / length), step_im = -sin(2 * M_PI / length);
    for (i64 k = 0; k < length; k++) {
        roots[k] = (Root){re, im};
        double next = re * step_re - im * step_im;
        im = re * step_im + im * step_re, re = next;
    }
}

// The operands of a butterfly lie `gap` apart, and its results `stride` apart. `turn` picks their twiddles.
INLINE void four_point_butterfly(const Points *x, i64 gap, Points *y, i64 stride, const Root *roots, i64 turn) {
    Points a = x[0], b = x[gap], c = x[2 * gap], d = x[3 * gap];
    Points even = {a.re + c.re, a.im + c.im}, odd = {b.re + d.re, b.im + d.im};
    Points across = {a.re - c.re, a.im - c.im}, quarter = {b.im - d.im, d.re - b.re};
    y[0] = (Points){even.re + odd.re, even.im + odd.im};
    y[stride] = rotated((Points){across.re + quarter.re, across.im + quarter.im}, roots[turn]);
    y[2 * stride] = rotated((Points){even.re - odd.re, even.im - odd.im}, roots[2 * turn]);
    y[3 * stride] = rotated((Points){across.re - quarter.re, across.im - quarter.im}, roots[3 * turn]);
}

INLINE void butterfly(const Points *x, i64 gap, Points *y, i64 stride, const Root *roots, i64 turn, const i64 radix) {
    for (i64 k = 0; k < radix; k++) {
        Points sum = x[0];
        for (i64 r = 1, power = k; r < radix; r++, power += power + k < radix ? k : k - radix) {
            Points term = rotated(x[r * gap], roots[power * gap]);
            sum.re += term.re, sum.im += term.im;
        }
        y[k * stride] = rotated(sum, roots[k * turn]);
    }
}

// Transforms `*x`. The two arrays may change places.
OUTLINED void transform(Points **x, Points **spare, i64 length, const Root *roots) {
    for (i64 stride = 1, radix; stride < length; stride *= radix) {
        Points *from = *x, *to = *spare;
        radix = radix_of(length / stride);
        for (i64 gap = length / radix, turn = 0; turn < gap; turn += stride)
            for (i64 q = 0; q < stride; q++) {
                if (radix == 4) four_point_butterfly(from + turn + q, gap, to + radix * turn + q, stride, roots, turn);
                else if (radix == 2) butterfly(from + turn + q, gap, to + radix * turn + q, stride, roots, turn, 2);
                else butterfly(from + turn + q, gap, to + radix * turn + q, stride, roots, turn, radix);
            }
        *x = to, *spare = from;
    }
}

// What a task needs for all its rows. With a chirp, `size` is the length of the convolution.
typedef struct { i64 size; Points *x, *spare; Root *roots, *chirp, *filter; } Transform;

static Transform prepare_transform(i64 length, float *scratch) {
    i64 rest = length, size = length;
    while (rest > 1 && radix_of(rest)) rest /= radix_of(rest);
    if (rest > 1) for (size = 1; size < 2 * length; size *= 2) {}
    Points *x = (Points *)scratch;
    Root *roots = (Root *)(x + 2 * size);
    Transform t = {size, x, x + size, roots, roots + size, roots + 2 * size};
    fill_roots(roots, size);
    if (size == length) return t;
    memset(x, 0, size * sizeof *x);
    for (i64 k = 0; k < length; k++) {
        double angle = M_PI * (k * k % (2 * length)) / length;
        t.chirp[k] = (Root){cos(angle), -sin(angle)};
        x[k] = x[(size - k) % size] = (Points){splat(t.chirp[k].re), splat(-t.chirp[k].im)};
    }
    transform(&t.x, &t.spare, size, roots);
    for (i64 k = 0; k < size; k++) t.filter[k] = (Root){t.x[k].re[0] / size, t.x[k].im[0] / size};
    return t;
}

INLINE Points conjugate(Points a) { return (Points){a.re, -a.im}; }

static void transform_by_chirp(Transform *t, i64 length) {
    for (i64 k = 0; k < length; k++) t->x[k] = rotated(t->x[k], t->chirp[k]);
    transform(&t->x, &t->spare, t->size, t->roots);
    for (i64 k = 0; k < t->size; k++) t->x[k] = conjugate(rotated(t->x[k], t->filter[k]));
    transform(&t->x, &t->spare, t->size, t->roots);
    for (i64 k = 0; k < length; k++) t->x[k] = rotated(conjugate(t->x[k]), t->chirp[k]);
}

// Both move one part of the points, whose vectors are every other one.
static void rows_to_lanes(floats *to, const float *from, i64 from_row, i64 rows, i64 count, float factor) {
    for (i64 k = 0; k < count; k += LANES) {
        floats square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = load_some(from + least(i, rows - 1) * from_row + k, count - k, 0);
        transpose(square);
        for (i64 i = 0; i < least(LANES, count - k); i++) to[2 * (k + i)] = square[i] * factor;
    }
}

static void lanes_to_rows(float *to, const floats *from, i64 rows, i64 count, float factor) {
    for (i64 k = 0; k < count; k += LANES) {
        floats square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = from[2 * least(k + i, count - 1)] * factor;
        transpose(square);
        for (i64 i = 0; i < rows; i++) store_some(to + i * count + k, square[i], count - k);
    }
}

// The inverse is the conjugate of the conjugate's transform.
void fourier(const Fourier *s, Team *team) {
    const i64 length = s->length, groups = ceil_div(s->rows, LANES), tasks = least(least(s->slots, groups), team->threads);
    const float sign = s->inverse ? -1 : 1, factor = pow(length, -s->shrinking);
    if (length > 0) EACH_TASK(task, tasks) {
        Transform t = prepare_transform(length, s->scratch + task * s->slot_size);
        for (i64 row = groups * task / tasks * LANES; row < groups * (task + 1) / tasks * LANES; row += LANES) {
            i64 rows = least(LANES, s->rows - row);
            memset(t.x, 0, t.size * sizeof *t.x);
            rows_to_lanes(&t.x->re, s->re + row * s->re_row, s->re_row, rows, s->given, 1);
            if (s->im) rows_to_lanes(&t.x->im, s->im + row * s->im_row, s->im_row, rows, s->given, sign);
            for (i64 k = 1; !s->out_im && k < length - k; k++) t.x[length - k] = conjugate(t.x[k]);
            if (t.size == length) transform(&t.x, &t.spare, length, t.roots);
            else transform_by_chirp(&t, length);
            // These two are real for a real signal, and the sign of a rounding error would decide their angles.
            if (!s->im) t.x[0].im = t.x[length % 2 ? 0 : length / 2].im = (floats){0};
            lanes_to_rows(s->out_re + row * s->kept, &t.x->re, rows, s->kept, factor);
            if (s->out_im) lanes_to_rows(s->out_im + row * s->kept, &t.x->im, rows, s->kept, sign * factor);
        }
    }
}
