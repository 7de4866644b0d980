// The time in seconds, and `yield_core` for a thread that has waited long enough.
#ifdef _WIN32
__declspec(dllimport) int QueryPerformanceCounter(long long *ticks), QueryPerformanceFrequency(long long *ticks), SwitchToThread(void);

static double now(void) {
    long long ticks, in_a_second;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&in_a_second);
    return (double)ticks / in_a_second;
}

static void yield_core(void) { SwitchToThread(); }
#else
#include <sched.h>
#include <time.h>

// Or -1, for the clock of a thread that has ended.
static double read_clock(clockid_t clock) {
    struct timespec time;
    return clock_gettime(clock, &time) ? -1 : time.tv_sec + 1e-9 * time.tv_nsec;
}

#ifdef __APPLE__
// Its monotonic clock has only whole microseconds.
static double now(void) { return read_clock(CLOCK_UPTIME_RAW); }
#else
static double now(void) { return read_clock(CLOCK_MONOTONIC); }
#endif

static void yield_core(void) { sched_yield(); }
#endif
