#include <time.h>

// In seconds, or -1 for the clock of a thread that has ended.
static double read_clock(clockid_t clock) {
    struct timespec time;
    return clock_gettime(clock, &time) ? -1 : time.tv_sec + 1e-9 * time.tv_nsec;
}

static double now(void) { return read_clock(CLOCK_MONOTONIC); }
