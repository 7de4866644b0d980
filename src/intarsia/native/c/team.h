// How the threads that run a kernel share its work. Any number of them may turn up, at any time.
// With NO_SYSTEM there is only one.
#include "abi.h"
#include "words.h"

#ifdef NO_SYSTEM
typedef i64 Counter;
#else
#include <stdatomic.h>
typedef atomic_llong Counter;
#endif

// Only a kernel whose tasks depend on each other counts those that are `finished`.
typedef struct { _Alignas(64) Counter taken; Counter finished; } Queue;

// What any thread may find out during a run: an index out of range, or values that can't be quantized.
// The second bit of `bad_index` stands for an integer division by zero.
typedef struct { volatile int bad_index, irregular; } Findings;

struct Team {
    i64 thread, threads, helped;
    Queue *queues;
    Findings *findings;
    void *scratch;  // This thread's own.
    i64 tasks;  // How many the kernel has made of its work.
};

// Looking into every other thread's queue would take longer than most steps, on many cores.
enum { MOST_HELPED = 8 };

// The next of `count` tasks, or -1. A thread takes its own share in order, which keeps its data in its
// own cache from step to step, and then helps those after it that are behind.
static i64 next_task(Team *team, i64 count) {
#ifdef NO_SYSTEM
    return team->queues->taken < count ? team->queues->taken++ : -1;
#else
    for (team->tasks = count; team->helped < least(team->threads, MOST_HELPED); team->helped++) {
        i64 owner = (team->thread + team->helped) % team->threads;
        i64 first = ceil_div(count * owner, team->threads), end = ceil_div(count * (owner + 1), team->threads);
        if (first == end) continue;
        i64 task = first + atomic_fetch_add_explicit(&team->queues[owner].taken, 1, memory_order_relaxed);
        if (task < end) return task;
        if (count <= team->threads) break;
    }
    return -1;
#endif
}
#define EACH_TASK(task, count) for (i64 task; (task = next_task(team, count)) >= 0;)

// Into how many parts, from `parts` on, to cut the `units` of each of `jobs`, so that the last thread ends soonest.
// A part costs half a unit more, for what it reads again.
static i64 parts_for(const Team *team, i64 jobs, i64 units, i64 parts) {
    i64 best = parts, soonest = INT64_MAX;
    for (; parts <= units && jobs * best < 16 * team->threads; parts++) {
        const i64 end = ceil_div(jobs * parts, team->threads) * (2 * ceil_div(units, parts) + 1);
        if (end < soonest) soonest = end, best = parts;
        if (jobs * parts % team->threads == 0 || jobs * parts >= 16 * team->threads) break;
    }
    return best;
}

// How many rows of this width make a task: enough to be worth the hand-over, and some for each thread.
static i64 rows_per_task(const Team *team, i64 rows, i64 width) {
    return most(ceil_div(2048, most(width, 1)), ceil_div(rows, 4 * team->threads));
}
#define EACH_ROW(row, rows, width)                          \
    const i64 share = rows_per_task(team, rows, width);     \
    EACH_TASK(task, ceil_div(rows, share))                  \
    for (i64 row = task * share; row < least(rows, (task + 1) * share); row++)

// A kernel's epilogue, if it has one, runs on each part of the result while that is still in the cache.
INLINE void apply(const Formula *f, i64 row, i64 row_end, i64 column, i64 column_end, Team *team) {
    if (f->map) f->map(f->arguments, row, row_end, column, column_end, &team->findings->bad_index);
}
