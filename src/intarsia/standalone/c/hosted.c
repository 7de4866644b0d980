// The heap and the threads, on any operating system. Its own file gives the pages and counts the cores.
#include <stdlib.h>

static void *allocate_pages(size_t bytes);
static void release_pages(void *pages, size_t bytes);
// Without the second threads of a core, which would only slow the first down.
static int physical_cores(void);

static const char *forced_set(void) { return getenv("INTARSIA_ISA"); }

// A block starts with its size, a cache line ahead of its memory.
static void release_block(void *block) { if (block) release_pages(block, *(size_t *)block); }
#define EACH_SLOT(slot, idle) for (void **slot = (idle)->blocks; slot < (idle)->blocks + sizeof(Idle) / sizeof *slot; slot++)

static void *take_memory(Idle *idle, size_t bytes) {
    char *block = 0;
    EACH_SLOT(slot, idle) if ((block = __atomic_exchange_n(slot, 0, __ATOMIC_ACQUIRE))) break;
    bytes += INTARSIA_ALIGNMENT;
    if (!block || *(size_t *)block < bytes) {
        release_block(block);
        if (!(block = allocate_pages(bytes))) return 0;
        *(size_t *)block = bytes;
    }
    return block + INTARSIA_ALIGNMENT;
}

static void give_back_memory(Idle *idle, void *memory) {
    void *block = (char *)memory - INTARSIA_ALIGNMENT;
    EACH_SLOT(slot, idle) {
        void *empty = 0;
        if (__atomic_compare_exchange_n(slot, &empty, block, 0, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) return;
    }
    release_block(block);
}

static void free_memory(Idle *idle) { EACH_SLOT(slot, idle) release_block(*slot); }

static int threads_for(int wanted) { return wanted ? least(wanted, MOST_THREADS) : usable_threads(physical_cores()); }

typedef struct { Task *task; void *data; i64 round; } Round;

static void run_task(void *data, int index) {
    const Round *round = data;
    round->task(round->data, round->round, index);
}

// A `ParallelFor` has no context, so the model waits here for the loop that its thread is about to start.
static _Thread_local const Model *looping;

static void callers_parallel_for(Task *task, void *data, i64 rounds, i64 count) {
    const Model *model = looping;
    for (Round round = {task, data, 0}; round.round < rounds; round.round++) model->parallel_for(model->context, run_task, &round, count);
}

static ParallelFor *loops_of(const Model *model) {
    looping = model;
    return model->parallel_for ? callers_parallel_for : pool_parallel_for;
}
