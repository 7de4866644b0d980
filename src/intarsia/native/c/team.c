// Runs a region's steps on PyTorch's OpenMP threads, with a barrier only where a step needs one.
#include <stdatomic.h>
#include <time.h>

// The entry points of the OpenMP runtime that PyTorch loaded. Linking one would start a second pool.
typedef struct {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    void (*barrier)(void);
    int (*thread_number)(void), (*thread_count)(void);
} Pool;

typedef struct { _Alignas(64) atomic_llong taken; } Queue;

// What any thread may find out during a run: an index out of range, or values that can't be quantized.
typedef struct { volatile int bad_index, irregular; } Findings;

typedef struct {
    i64 thread, threads, helped;
    Queue *queues;
    Findings *findings;
} Team;

typedef void Kernel(const void *arguments, Team *team);
typedef struct { Kernel *kernel; i64 waits, words; } StepHeader;

typedef struct {
    const Pool *pool;
    const i64 *table;
    i64 steps, threads;
    Queue *queues;
    double *finished;
    _Alignas(64) Findings findings;
} Run;

// The next of `count` tasks, or -1. A thread takes its own share in order, which keeps its data in its
// own cache from step to step, and then helps any thread that is behind.
static i64 next_task(Team *team, i64 count) {
    for (; team->helped < team->threads; team->helped++) {
        i64 owner = (team->thread + team->helped) % team->threads;
        i64 first = ceil_div(count * owner, team->threads), end = ceil_div(count * (owner + 1), team->threads);
        if (first == end) continue;
        i64 task = first + atomic_fetch_add_explicit(&team->queues[owner].taken, 1, memory_order_relaxed);
        if (task < end) return task;
        if (count <= team->threads) break;
    }
    return -1;
}
#define EACH_TASK(task, count) for (i64 task; (task = next_task(team, count)) >= 0;)

// How many rows of this width make a task: enough to be worth the hand-over, and some for each thread.
static i64 rows_per_task(const Team *team, i64 rows, i64 width) {
    return most(ceil_div(2048, most(width, 1)), ceil_div(rows, 4 * team->threads));
}
#define EACH_ROW(row, rows, width)                          \
    const i64 share = rows_per_task(team, rows, width);     \
    EACH_TASK(task, ceil_div(rows, share))                  \
    for (i64 row = task * share; row < least(rows, (task + 1) * share); row++)

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void work(void *data) {
    Run *run = data;
    i64 thread = run->threads > 1 ? run->pool->thread_number() : 0;
    i64 threads = run->threads > 1 ? run->pool->thread_count() : 1;
    const i64 *at = run->table;
    for (i64 step = 0; step < run->steps; step++) {
        const StepHeader *header = (const StepHeader *)at;
        if (header->waits && threads > 1) run->pool->barrier();
        header->kernel(header + 1, &(Team){thread, threads, 0, run->queues + step * threads, &run->findings});
        if (run->finished && threads > 1) run->pool->barrier();
        if (run->finished && !thread) run->finished[step + 1] = now();
        at = (const i64 *)(header + 1) + header->words;
    }
}

// `table` holds each step's header and arguments. A pointer there is an offset from `bases[base_of[i]]`.
// `scratch` has room for the queues and a copy of the table. Returns whether an index was out of range.
// If `finished` is given, the steps run one by one, and it gets the time of the start and of each one's end.
int run_region(const Pool *pool, const i64 *table, const i64 *base_of, i64 words, i64 steps,
               const i64 *bases, Queue *scratch, i64 threads, double *finished) {
    memset(scratch, 0, steps * threads * sizeof(Queue));
    i64 *resolved = (i64 *)(scratch + steps * threads);
    for (i64 i = 0; i < words; i++) resolved[i] = table[i] + bases[base_of[i]];
    Run run = {pool, resolved, steps, threads, scratch, finished, {0}};
    if (finished) finished[0] = now();
    if (threads > 1) pool->parallel(work, &run, threads, 0);
    else work(&run);
    return run.findings.bad_index;
}

// A generated elementwise kernel, over a rectangle of its rows and columns.
typedef void Map(const i64 *arguments, i64 row, i64 row_end, i64 column, i64 column_end, volatile int *bad_index);
typedef struct { Map *map; i64 arguments[]; } Formula;

// A kernel's epilogue, if it has one, runs on each part of the result while that is still in the cache.
INLINE void apply(const Formula *f, i64 row, i64 row_end, i64 column, i64 column_end, Team *team) {
    if (f->map) f->map(f->arguments, row, row_end, column, column_end, &team->findings->bad_index);
}

typedef struct { i64 rows, columns; Formula formula; } MapStep;

void map(const MapStep *s, Team *team) {
    if (!s->columns) return;
    i64 share = rows_per_task(team, s->rows, s->columns), row_tasks = ceil_div(s->rows, share);
    i64 width = row_tasks >= team->threads ? s->columns : ceil_div(rows_per_task(team, s->columns, 1), 64) * 64;
    i64 column_tasks = ceil_div(s->columns, width);
    EACH_TASK(task, row_tasks * column_tasks) {
        i64 row = task / column_tasks * share, column = task % column_tasks * width;
        apply(&s->formula, row, least(s->rows, row + share), column, least(s->columns, column + width), team);
    }
}
