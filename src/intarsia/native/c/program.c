// Binds a program to a shape, and runs it on its host's threads.
#include "team.h"

#ifdef NO_SYSTEM
static double now(void) { return 0; }
#else
#include "clock.h"
#endif

#define ITEMS(Type, table) ((const Type *)((const char *)program + program->table.at))

// Returns whether the result is a number of 64 bits.
static int compute(i64 operation, i64 a, i64 b, i64 *result) {
    if (operation == ADD) return !__builtin_add_overflow(a, b, result);
    if (operation == MULTIPLY) return !__builtin_mul_overflow(a, b, result);
    if (operation == MIN || operation == MAX) return *result = operation == MIN ? least(a, b) : most(a, b), 1;
    if (b == 0 || (a == INT64_MIN && b == -1)) return 0;
    i64 rounds_up = a % b && (a < 0) != (b < 0);
    *result = operation == FLOORDIV ? a / b - rounds_up : a % b + rounds_up * b;
    return 1;
}

static int stays_inside(const Footprint *footprint, const Axis *axes, const i64 *sizes) {
    i64 last = sizes[footprint->offset], reach;
    int is_empty = 0, is_outside = last < 0;
    for (const Axis *axis = axes + footprint->first_axis; axis < axes + footprint->end_axis; axis++) {
        i64 length = sizes[axis->length], stride = sizes[axis->stride];
        if (length < 0 || stride < 0) return 0;
        is_empty |= length == 0;
        is_outside |= !compute(MULTIPLY, length - 1, stride, &reach) || !compute(ADD, last, reach, &last);
    }
    return is_empty || (!is_outside && last < sizes[footprint->numel]);
}

// A graph may come from a file, so what it declares is never trusted to stay in bounds.
i64 bind_program(const Program *program, const i64 *symbols, i64 threads, Binding *binding) {
    i64 *sizes = binding->sizes;
    for (i64 i = 0; i < program->sizes.count; i++) {
        Size size = ITEMS(Size, sizes)[i];
        if (size.operation == NUMBER) sizes[i] = size.left;
        else if (size.operation == SYMBOL) sizes[i] = symbols[size.left];
        else if (!compute(size.operation, sizes[size.left], sizes[size.right], sizes + i)) return BAD_SIZE;
    }
    for (i64 i = 0; i < program->footprints.count; i++)
        if (!stays_inside(ITEMS(Footprint, footprints) + i, ITEMS(Axis, axes), sizes)) return OUT_OF_BOUNDS;
    for (i64 i = 0; i < program->positives.count; i++)
        if (sizes[ITEMS(Positive, positives)[i].size] <= 0) return EMPTY_TABLE;
    // The scratch memory holds the arena, each thread's own, the queues, the bases and the words.
    i64 words = FIRST_TENSOR + program->tensors + program->links + program->words.count;
    i64 tables = threads * (program->thread_bytes + program->steps.count * sizeof(Queue)) + words * sizeof(i64);
    binding->threads = threads;
    return compute(ADD, sizes[program->arena_bytes], tables, &binding->scratch_bytes) && binding->scratch_bytes <= PTRDIFF_MAX ? DONE : BAD_SIZE;
}

typedef struct {
    const Step *steps;
    const Phase *phases;
    const i64 *words;
    i64 threads, thread_bytes;
    char *scratch;
    Queue *queues;
    volatile StepRecord *records;
    _Alignas(64) Findings findings;
} Run;

// One thread's share of a round, and then what the others have left of theirs.
static void work(void *data, i64 round, i64 thread) {
    Run *run = data;
    Phase phase = run->records ? (Phase){round, round + 1} : run->phases[round];
    for (i64 step = phase.first_step; step < phase.end_step; step++) {
        const i64 *words = run->words + run->steps[step].word;
        Team team = {thread, run->threads, 0, run->queues + step * run->threads, &run->findings, run->scratch + thread * run->thread_bytes};
        ((Kernel *)(uintptr_t)*words)(words + 1, &team);
        if (run->records) run->records[round + 1].finished = now(), run->records[round + 1].tasks = team.tasks;
    }
}

i64 run_program(const Program *program, const Binding *binding, const uintptr_t *links, const uintptr_t *tensors, char *scratch,
                ParallelFor *parallel_for, i64 threads, StepRecord *records) {
    threads = least(threads, binding->threads);
    const i64 *sizes = binding->sizes, queue_count = program->steps.count * threads, word_count = program->words.count;
    char *past_arena = scratch + sizes[program->arena_bytes];
    Queue *queues = memset(past_arena + threads * program->thread_bytes, 0, queue_count * sizeof(Queue));
    i64 *words = (i64 *)(queues + queue_count), *bases = words + word_count;
    bases[NO_BASE] = 0, bases[ARENA] = (uintptr_t)scratch;
    for (i64 i = 0; i < program->tensors; i++) bases[FIRST_TENSOR + i] = tensors[i];
    for (i64 i = 0; i < program->links; i++) bases[FIRST_TENSOR + program->tensors + i] = links[i];
    const Word *unbound = ITEMS(Word, words);
    for (i64 i = 0; i < word_count; i++) words[i] = sizes[unbound[i].size] + bases[unbound[i].base];

    Run run = {ITEMS(Step, steps), ITEMS(Phase, phases), words, threads, program->thread_bytes, past_arena, queues, records, {0}};
    i64 rounds = records ? program->steps.count : program->phases.count;
    if (records) records[0].finished = now();
    if (threads > 1) parallel_for(work, &run, rounds, threads);
    else for (i64 round = 0; round < rounds; round++) work(&run, round, 0);
    return run.findings.bad_index & 1 ? BAD_INDEX : run.findings.bad_index ? ZERO_DIVISOR : DONE;
}
