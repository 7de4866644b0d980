// The thread pool. It stays fast on a busy machine, because it waits for work and never for threads.
//
// Each index of a round is a seat. A thread claims its own, and then any that stay empty. Whoever ends the last
// task opens the next round. So a thread that sleeps or has lost its core is not missed unless it holds a task.
// One that is late reads only its crew, which is never freed, and finds its seat taken.
#include "cores.c"
#include <stdatomic.h>
#include <stdlib.h>

#include "abi.h"
#include "clock.h"

// Longer than most waits on an idle machine, and far shorter than the turn of another process.
#define SPIN_S 300e-6
// An empty seat is left to its thread for this many spins, since that one has the data in its cache.
enum { PATIENCE = 32, SEATS = MOST_THREADS + 1 };

typedef struct Crew Crew;
typedef struct { _Alignas(64) atomic_llong last_round; Alarm alarm; Thread thread; Crew *crew; } Seat;

// The threads of one caller, who has seat 0. The others are the crew's own helpers, or else `is_borrowed`.
struct Crew {
    _Alignas(64) atomic_llong state;  // round * SEATS + count. Rounds are never reused, and between loops the count is 0.
    _Alignas(64) atomic_llong unfinished;
    _Alignas(64) atomic_llong threads;
    Task *task;
    void *data;
    i64 first_round, end_round, alarms, helpers, is_borrowed;
#ifdef __linux__
    cpu_set_t affinity;
#endif
    Crew *next;
    atomic_bool is_taken;
    _Alignas(64) atomic_bool is_asleep[SEATS];
    Seat seats[SEATS];
};

static _Atomic(Crew *) crews;
static atomic_llong busy_threads;

#ifndef _WIN32
// A child has none of the helpers, and starts its own.
static void forget_crews(void) { crews = 0, busy_threads = 0; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, forget_crews); }
#endif

// Semaphores, because waking through a condition variable can wait for a thread that has no core.
static void announce(Crew *crew, i64 state, i64 threads) {
    crew->state = state;
    for (i64 seat = 0; seat < threads; seat++)
        if (crew->is_asleep[seat] && atomic_exchange(&crew->is_asleep[seat], 0)) ring(&crew->seats[seat].alarm);
}

static int changes_soon(Crew *crew, i64 state) {
    for (int spin = 0; spin < PATIENCE; spin++) {
        if (crew->state != state) return 1;
#if defined __x86_64__
        __builtin_ia32_pause();
#elif defined __aarch64__
        __asm__ volatile("isb");
#endif
    }
    return 0;
}

static void sleep_through(Crew *crew, i64 state, i64 seat) {
    crew->is_asleep[seat] = 1;
    if (crew->state != state && atomic_exchange(&crew->is_asleep[seat], 0)) return;
    wait_for(&crew->seats[seat].alarm);
}

static void try_seat(Crew *crew, i64 state, i64 seat) {
    i64 round = state / SEATS, count = state % SEATS;
    long long last = crew->seats[seat].last_round;
    if (last >= round || !atomic_compare_exchange_strong(&crew->seats[seat].last_round, &last, round)) return;
    crew->task(crew->data, round - crew->first_round, seat);
    if (atomic_fetch_sub(&crew->unfinished, 1) > 1) return;
    atomic_store_explicit(&crew->unfinished, count, memory_order_relaxed);
    if (round + 1 < crew->end_round) announce(crew, state + SEATS, crew->threads);
    else announce(crew, crew->end_round * SEATS, crew->is_borrowed ? crew->threads : 1);
}

// Does what it can of this round, and waits for the next.
static void take_part(Crew *crew, i64 state, i64 seat) {
    i64 count = state % SEATS;
    if (seat < count) try_seat(crew, state, seat);
    if (changes_soon(crew, state)) return;
    for (i64 other = 1; other < count && crew->state == state; other++) try_seat(crew, state, (seat + other) % count);
    for (double end = now() + SPIN_S; now() < end;)
        if (changes_soon(crew, state)) return;
    sleep_through(crew, state, seat);
}

static void see_through(Crew *crew, i64 seat) {
    for (i64 state; (state = crew->state) % SEATS;) take_part(crew, state, seat);
}

static void *help(void *place) {
    Crew *crew = ((Seat *)place)->crew;
    for (i64 seat = (Seat *)place - crew->seats;;) {
        i64 state = crew->state;
        if (seat < crew->threads) take_part(crew, state, seat);
        else sleep_through(crew, state, seat);
    }
    return 0;
}

static Crew *find_crew(int is_borrowed) {
    Crew *crew = crews;
    for (; crew; crew = crew->next)
        if (crew->is_borrowed == is_borrowed && !atomic_exchange(&crew->is_taken, 1)) return crew;
    char *memory = calloc(1, sizeof *crew + _Alignof(Crew));
    if (!memory) return 0;
    crew = (Crew *)(memory + -(uintptr_t)memory % _Alignof(Crew));
    for (Seat *seat = crew->seats; seat < crew->seats + SEATS; seat++) seat->crew = crew;
    crew->is_borrowed = is_borrowed, crew->is_taken = 1, crew->next = crews;
    while (!atomic_compare_exchange_weak(&crews, &crew->next, crew)) {}
    return crew;
}

// Only the seats in use get an alarm, since some systems count them.
static Crew *take_crew(int is_borrowed, i64 threads) {
    Crew *crew = find_crew(is_borrowed);
    for (; crew && crew->alarms < threads; crew->alarms++)
        if (!make_alarm(&crew->seats[crew->alarms].alarm)) return crew->is_taken = 0, (Crew *)0;
    return crew;
}

static void open_loop(Crew *crew, Task *task, void *data, i64 rounds, i64 count, i64 threads) {
    crew->task = task, crew->data = data, crew->threads = threads, crew->unfinished = count;
    crew->first_round = crew->end_round + 1, crew->end_round = crew->first_round + rounds;
    announce(crew, crew->first_round * SEATS + count, threads);
}

// Linux may queue a new thread behind its maker, and take milliseconds to move it to a core that is idle.
static void move_away(Thread thread) {
#ifdef __linux__
    cpu_set_t others = affinity;
    CPU_CLR(sched_getcpu(), &others);
    if (!pthread_setaffinity_np(thread, sizeof others, &others)) pthread_setaffinity_np(thread, sizeof affinity, &affinity);
#endif
}

// Helpers keep to the caller's cores. If the system has no more threads, those that there are do all the work.
static void hire(Crew *crew, i64 helpers) {
#ifdef __linux__
    if (!CPU_EQUAL(&crew->affinity, &affinity)) {
        crew->affinity = affinity;
        for (i64 seat = 1; seat <= crew->helpers; seat++) pthread_setaffinity_np(crew->seats[seat].thread, sizeof affinity, &affinity);
    }
#endif
    for (; crew->helpers < helpers; crew->helpers++) {
        Seat *seat = crew->seats + crew->helpers + 1;
        if (!start_thread(&seat->thread, help, seat)) return;
        move_away(seat->thread);
    }
}

// A `ParallelFor`. Callers that come at the same time share the usable cores.
void pool_parallel_for(Task *task, void *data, i64 rounds, i64 count) {
    i64 cores = usable_threads(MOST_THREADS), threads;
    long long busy = busy_threads;
    do threads = most(1, least(count, cores - busy));
    while (!atomic_compare_exchange_weak(&busy_threads, &busy, busy + threads));
    Crew *crew = threads > 1 && rounds > 0 && count < SEATS ? take_crew(0, threads) : 0;
    if (crew) {
        hire(crew, threads - 1);
        open_loop(crew, task, data, rounds, count, threads);
        see_through(crew, 0);
        crew->is_taken = 0;
    } else {
        for (i64 turn = 0; turn < rounds * count; turn++) task(data, turn / count, turn % count);
    }
    busy_threads -= threads;
}
