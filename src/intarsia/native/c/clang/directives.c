// The calls that clang makes for OpenMP's directives, on the runtime that PyTorch has, whose calls are GCC's.
// There are teams, loops, sections, reductions, barriers, and `critical`, `single` and `master`, but no tasks.
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "clang/omp.h"

void GOMP_parallel(void (*)(void *), void *, unsigned threads, unsigned flags);
void GOMP_parallel_start(void (*)(void *), void *, unsigned threads), GOMP_parallel_end(void);
void GOMP_barrier(void), GOMP_atomic_start(void), GOMP_atomic_end(void), GOMP_loop_end_nowait(void);
void GOMP_critical_name_start(void **), GOMP_critical_name_end(void **);
bool GOMP_single_start(void);
bool GOMP_loop_dynamic_start(long, long, long, long, long *, long *), GOMP_loop_dynamic_next(long *, long *);
bool GOMP_loop_guided_start(long, long, long, long, long *, long *), GOMP_loop_guided_next(long *, long *);

// Each call starts with a place in the source and a thread's number, which are of no use here.
#define CALLER void *place, int caller

// ---- Teams.

// A body takes a pointer for each variable that it shares, and ignores any more.
enum { MOST_SHARED = 256 };
typedef struct { void (*body)(); void *shared[MOST_SHARED]; } Region;

#define SHARED_4(n) region->shared[4 * (n)], region->shared[4 * (n) + 1], region->shared[4 * (n) + 2], region->shared[4 * (n) + 3]
#define SHARED_16(n) SHARED_4(4 * (n)), SHARED_4(4 * (n) + 1), SHARED_4(4 * (n) + 2), SHARED_4(4 * (n) + 3)
#define SHARED_64(n) SHARED_16(4 * (n)), SHARED_16(4 * (n) + 1), SHARED_16(4 * (n) + 2), SHARED_16(4 * (n) + 3)

static void run_body(void *data) {
    const Region *region = data;
    int thread = omp_get_thread_num();
    region->body(&thread, &thread, SHARED_64(0), SHARED_64(1), SHARED_64(2), SHARED_64(3));
}

static _Thread_local unsigned wanted_threads;

void __kmpc_fork_call(void *place, int count, void (*body)(), ...) {
    if (count > MOST_SHARED) fprintf(stderr, "A parallel region shares over %d variables. Set CC=gcc.\n", MOST_SHARED), abort();
    Region region = {body};
    va_list shared;
    va_start(shared, body);
    for (int i = 0; i < count; i++) region.shared[i] = va_arg(shared, void *);
    va_end(shared);
    unsigned threads = wanted_threads;
    wanted_threads = 0;
    GOMP_parallel(run_body, &region, threads, 0);
}

int __kmpc_global_thread_num(void *place) { return 0; }
void __kmpc_push_num_threads(CALLER, int threads) { wanted_threads = threads; }
void __kmpc_push_proc_bind(CALLER, int policy) {}
void __kmpc_serialized_parallel(CALLER) { wanted_threads = 0, GOMP_parallel_start(0, 0, 1); }
void __kmpc_end_serialized_parallel(CALLER) { GOMP_parallel_end(); }

// ---- Loops. clang counts their turns from 0 up to and including `last`.

enum { STATIC = 34, GUIDED = 36, SCHEDULE_MASK = 0xff, MOST_LEVELS = 16 };

// A thread's first run of turns, and the distance to its next.
typedef struct { int64_t first, last, stride; int has_last_turn; } Share;

static Share static_share(int schedule, int64_t turns, int64_t chunk) {
    int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    if ((schedule & SCHEDULE_MASK) != STATIC) {
        chunk = chunk < 1 ? 1 : chunk < turns ? chunk : turns;
        return (Share){thread * chunk, (thread + 1) * chunk - 1, threads * chunk, (turns - 1) / chunk % threads == thread};
    }
    int64_t each = turns / threads, longer = turns % threads, first = thread * each + (thread < longer ? thread : longer);
    int64_t end = first + each + (thread < longer);
    return (Share){first, end - 1, turns, first < end && end == turns};
}

// GCC's runtime hands out the first run as the loop starts, so that waits here.
typedef struct { long turns, first, end; bool is_guided, is_new, has_run; } Loop;
static _Thread_local Loop loops[MOST_LEVELS];

static void start_loop(int schedule, long turns, long chunk) {
    Loop *loop = loops + omp_get_level() % MOST_LEVELS;
    *loop = (Loop){turns, .is_guided = (schedule & SCHEDULE_MASK) == GUIDED, .is_new = true};
    loop->has_run = (loop->is_guided ? GOMP_loop_guided_start : GOMP_loop_dynamic_start)(0, turns, 1, chunk < 1 ? 1 : chunk, &loop->first, &loop->end);
}

static const Loop *next_run(void) {
    Loop *loop = loops + omp_get_level() % MOST_LEVELS;
    if (!loop->is_new) loop->has_run = (loop->is_guided ? GOMP_loop_guided_next : GOMP_loop_dynamic_next)(&loop->first, &loop->end);
    loop->is_new = false;
    if (!loop->has_run) GOMP_loop_end_nowait();
    return loop;
}

#define LOOPS(suffix, Turn, Step)                                                                                                  \
    void __kmpc_for_static_init_##suffix(CALLER, int schedule, int *is_last, Turn *first, Turn *last, Step *stride, Step step, Step chunk) { \
        Share share = static_share(schedule, (int64_t)*last + 1, chunk);                                                           \
        *first = share.first, *last = share.last, *stride = share.stride, *is_last = share.has_last_turn;                          \
    }                                                                                                                              \
    void __kmpc_dispatch_init_##suffix(CALLER, int schedule, Turn first, Turn last, Step step, Step chunk) {                       \
        start_loop(schedule, (long)last + 1, chunk);                                                                               \
    }                                                                                                                              \
    int __kmpc_dispatch_next_##suffix(CALLER, int *is_last, Turn *first, Turn *last, Step *stride) {                               \
        const Loop *loop = next_run();                                                                                             \
        if (loop->has_run) *first = loop->first, *last = loop->end - 1, *stride = 1, *is_last = loop->end == loop->turns;          \
        return loop->has_run;                                                                                                      \
    }
LOOPS(4, int32_t, int32_t)
LOOPS(4u, uint32_t, int32_t)
LOOPS(8, int64_t, int64_t)
LOOPS(8u, uint64_t, int64_t)

void __kmpc_for_static_fini(CALLER) {}
void __kmpc_dispatch_deinit(CALLER) {}

// ---- Waiting. For a reduction, 1 tells each thread to add its part itself, which it does under a lock.

#define PARTS CALLER, int count, size_t bytes, void *parts, void *combine, void *lock
int __kmpc_reduce_nowait(PARTS) { return GOMP_atomic_start(), 1; }
int __kmpc_reduce(PARTS) { return GOMP_atomic_start(), 1; }
void __kmpc_end_reduce_nowait(CALLER, void *lock) { GOMP_atomic_end(); }
void __kmpc_end_reduce(CALLER, void *lock) { GOMP_atomic_end(), GOMP_barrier(); }

void __kmpc_barrier(CALLER) { GOMP_barrier(); }
void __kmpc_flush(void *place) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __kmpc_critical(CALLER, void **lock) { GOMP_critical_name_start(lock); }
void __kmpc_end_critical(CALLER, void **lock) { GOMP_critical_name_end(lock); }
int __kmpc_single(CALLER) { return GOMP_single_start(); }
void __kmpc_end_single(CALLER) {}
int __kmpc_master(CALLER) { return omp_get_thread_num() == 0; }
void __kmpc_end_master(CALLER) {}
