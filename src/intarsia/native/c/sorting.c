// Kernels that find positions by order: of a row's largest value, of its least few keys, and of all of them.

void first_largest(const FirstLargest *s, Team *team) {
    const float sign = s->sign;
    const i64 run = 16 * LANES;
    EACH_ROW(row, s->rows, s->width) {
        const float *x = s->x + row * s->x_row;
        float top = -INFINITY;
        i64 at = 0;
        // Vectors find the run that has it, and a plain loop its place there.
        for (i64 start = 0; start < s->width && top == top; start += run) {
            floats tops = splat(-INFINITY);
            ints is_nan = {0};
            for (i64 i = start; i < least(start + run, s->width); i += LANES) {
                floats v = load_some(x + i, s->width - i, -sign * INFINITY) * sign;
                tops = greater(v, tops), is_nan |= v != v;
            }
            float found = sum_lanes(as_floats(is_nan)) ? NAN : max_lanes(tops);
            if (!(found <= top)) top = found, at = start;
        }
        while (at < s->width - 1 && x[at] * sign != top && x[at] == x[at]) at++;
        s->out[row] = at;
    }
}

typedef struct { i64 key, position; } Entry;

#define EACH_ROW_OF_KEYS(s, row) \
    EACH_TASK(task, (s)->tasks) for (i64 row = (s)->r.rows * task / (s)->tasks; row < (s)->r.rows * (task + 1) / (s)->tasks; row++)
INLINE Entry *entries_of(const SortKeys *s, i64 task) { return (Entry *)s->scratch + 2 * task * s->r.width; }

// A key's place is the number of those that go before it. That takes no branch, and vectorizes.
static void sort_by_counting(const i64 *keys, i64 width, i64 *order) {
    for (i64 i = 0; i < width; i++) {
        i64 place = 0;
        for (i64 j = 0; j < width; j++) place += (keys[j] < keys[i]) | ((keys[j] == keys[i]) & (j < i));
        order[place] = i;
    }
}

// A byte at a time, from the lowest up to the highest in which any keys differ.
static void sort_by_bytes(const i64 *keys, i64 width, Entry *from, i64 *order) {
    i64 low = keys[0], high = keys[0];
    for (i64 i = 0; i < width; i++) low = least(low, keys[i]), high = most(high, keys[i]);
    for (i64 i = 0; i < width; i++) from[i] = (Entry){keys[i] - low, i};
    Entry *to = from + width;
    for (int shift = 0; shift < 64 && (uint64_t)(high - low) >> shift; shift += 8) {
        i64 places[256] = {0};
        for (i64 i = 0; i < width; i++) places[from[i].key >> shift & 255]++;
        for (i64 byte = 0, total = 0; byte < 256; byte++) total += places[byte], places[byte] = total - places[byte];
        for (i64 i = 0; i < width; i++) to[places[from[i].key >> shift & 255]++] = from[i];
        Entry *done = to;
        to = from, from = done;
    }
    for (i64 i = 0; i < width; i++) order[i] = from[i].position;
}

// The order of equal keys in PyTorch's topk and unstable sort follows from their methods: a heap for few keys, and
// else partitions around a median of three. So the rest of this file takes the same steps.

INLINE void exchange(Entry *a, Entry *b) { Entry kept = *a; *a = *b, *b = kept; }

// The hole sinks to a leaf along the greater children, and the entry then rises to its place.
static void fill_hole(Entry *heap, i64 size, i64 top, Entry entry) {
    i64 hole = top;
    for (i64 child; (child = 2 * hole + 1) < size; hole = child) {
        child += child + 1 < size && heap[child + 1].key >= heap[child].key;
        heap[hole] = heap[child];
    }
    for (; hole > top && heap[(hole - 1) / 2].key < entry.key; hole = (hole - 1) / 2) heap[hole] = heap[(hole - 1) / 2];
    heap[hole] = entry;
}

static void make_heap(Entry *heap, i64 size) {
    for (i64 top = size / 2 - 1; top >= 0; top--) fill_hole(heap, size, top, heap[top]);
}

// The heap takes this entry, and leaves its greatest in that place.
static void trade_top(Entry *heap, i64 size, Entry *other) {
    Entry entry = *other;
    *other = heap[0];
    fill_hole(heap, size, 0, entry);
}

static void sort_heap(Entry *heap, i64 size) { while (--size > 0) trade_top(heap, size, heap + size); }

static void sort_by_insertion(Entry *entries, i64 count) {
    for (i64 i = 1, at; i < count; i++) {
        Entry entry = entries[i];
        for (at = i; at > 0 && entry.key < entries[at - 1].key; at--) entries[at] = entries[at - 1];
        entries[at] = entry;
    }
}

// No key before the result is greater than any from there on.
static Entry *partition(Entry *first, Entry *end) {
    Entry *a = first + 1, *b = first + (end - first) / 2, *c = end - 1;
    exchange(first, a->key < b->key ? (b->key < c->key ? b : a->key < c->key ? c : a) : (a->key < c->key ? a : b->key < c->key ? c : b));
    const i64 pivot = first->key;
    for (first++;; exchange(first++, end)) {
        while (first->key < pivot) first++;
        while (pivot < (--end)->key) {}
        if (first >= end) return first;
    }
}

// After so many partitions, the pivots have been poor and a heap takes over.
INLINE int patience_for(i64 count) { return 2 * (63 - __builtin_clzll(count | 1)); }

static void sort_by_partitions(Entry *first, Entry *end, int patience) {
    for (Entry *cut; end - first > 16; end = cut) {
        if (!patience--) return make_heap(first, end - first), sort_heap(first, end - first);
        sort_by_partitions(cut = partition(first, end), end, patience);
    }
    sort_by_insertion(first, end - first);
}

// Both stable ways are faster, and without ties they give the same order.
void sort_keys(const SortKeys *s, Team *team) {
    const i64 width = s->r.width;
    EACH_ROW_OF_KEYS(s, row) {
        const i64 *keys = s->r.x + row * s->r.x_row;
        Entry *entries = entries_of(s, task);
        i64 *order = s->r.out + row * width, has_ties = 0;
        if (width <= 8 * LANES) sort_by_counting(keys, width, order);
        else sort_by_bytes(keys, width, entries, order);
        for (i64 i = 1; i < width && !s->stable && !has_ties; i++) has_ties = keys[order[i]] == keys[order[i - 1]];
        if (!has_ties) continue;
        for (i64 i = 0; i < width; i++) entries[i] = (Entry){keys[i], i};
        sort_by_partitions(entries, entries + width, patience_for(width));
        for (i64 i = 0; i < width; i++) order[i] = entries[i].position;
    }
}

// Puts the right entry at `wanted`, with no greater one before it.
static void select_by_partitions(Entry *first, Entry *end, Entry *wanted) {
    for (int patience = patience_for(end - first); end - first > 3; patience--) {
        if (!patience) {
            make_heap(first, wanted + 1 - first);
            for (Entry *other = wanted + 1; other < end; other++)
                if (other->key < first->key) trade_top(first, wanted + 1 - first, other);
            return exchange(first, wanted);
        }
        Entry *cut = partition(first, end);
        *(cut <= wanted ? &first : &end) = cut;
    }
    sort_by_insertion(first, end - first);
}

void least_keys(const LeastKeys *s, Team *team) {
    const IntegerRows *r = &s->all.r;
    const i64 count = s->count, width = r->width, are_few = count <= width / 64;
    if (!count) return;
    EACH_ROW_OF_KEYS(&s->all, row) {
        Entry *entries = entries_of(&s->all, task);
        const i64 *keys = r->x + row * r->x_row;
        for (i64 i = 0; i < (are_few ? count : width); i++) entries[i] = (Entry){keys[i], i};
        if (are_few) {
            make_heap(entries, count);
            for (i64 i = count; i < width; i++)
                if (__builtin_expect(keys[i] < entries[0].key, 0)) fill_hole(entries, count, 0, (Entry){keys[i], i});
            sort_heap(entries, count);
        } else {
            select_by_partitions(entries, entries + width, entries + count - 1);
            if (s->sorted) sort_by_partitions(entries, entries + count - 1, patience_for(count - 1));
        }
        for (i64 i = 0; i < count; i++) r->out[row * count + i] = entries[i].position;
    }
}
