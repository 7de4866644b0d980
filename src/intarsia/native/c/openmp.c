// The host inside PyTorch. After an operator, OpenMP's threads spin for milliseconds, and would share their cores
// with the pool's. So while they are seen to spin, a program runs on them instead.
#include "pool.c"

// The entry points of the runtime that PyTorch loaded, if it has one. Linking one would start more threads.
static struct {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    int (*thread_number)(void), (*binds_threads)(void);
} openmp;

void use_openmp(void *parallel, void *thread_number, void *binds_threads) {
    openmp.parallel = parallel, openmp.thread_number = thread_number, openmp.binds_threads = binds_threads;
}

// Borrowing keeps the threads spinning, so it pauses for long enough to see whether anything else does.
// It also pauses when OpenMP's own barriers were slow, as they are on a busy machine.
#define BORROW_S 2.0
#define PAUSE_S 0.06
#define SLOW_BARRIERS_S 1e-3

// `is_running` gives -1 for a thread that has ended.
#ifdef __APPLE__
typedef mach_port_t Watch;

static void watch_this_thread(Watch *watch) { *watch = pthread_mach_thread_np(pthread_self()); }

static int is_running(Watch thread) {
    thread_basic_info_data_t info;
    mach_msg_type_number_t count = THREAD_BASIC_INFO_COUNT;
    return thread_info(thread, THREAD_BASIC_INFO, (thread_info_t)&info, &count) ? -1 : info.run_state == TH_STATE_RUNNING;
}
#else
typedef clockid_t Watch;

static void watch_this_thread(Watch *watch) { pthread_getcpuclockid(pthread_self(), watch); }

static int is_running(Watch clock) {
    double used = read_clock(clock);
    return used < 0 ? -1 : read_clock(clock) > used;
}
#endif

// Each caller has a team of its own in OpenMP, of which one member is watched.
static _Thread_local struct { Watch member; double pauses_until, borrowed_s; } watched;

static void pause_borrowing(void) { watched.pauses_until = now() + PAUSE_S, watched.borrowed_s = 0; }

static void find_member(void *watch) {
    if (openmp.thread_number() == 1) watch_this_thread(watch);
}

static int is_spinning(void) {
    if (now() < watched.pauses_until) return 0;
    int runs = watched.member ? is_running(watched.member) : -1;
    if (runs >= 0) return runs;
    openmp.parallel(find_member, &watched.member, 0, 0);
    pause_borrowing();
    return 0;
}

typedef struct { Crew *crew; double working_s; } Loan;

static void lend_a_hand(void *data) {
    Loan *loan = data;
    i64 seat = openmp.thread_number();
    double start = now();
    if (seat < loan->crew->threads) see_through(loan->crew, seat);
    if (seat == 0) loan->working_s = now() - start;
}

// A `ParallelFor` on all of OpenMP's threads, since a smaller team would end some of them.
void openmp_parallel_for(Task *task, void *data, i64 rounds, i64 count) {
    Loan loan = {rounds > 0 && count < SEATS ? take_crew(1, count) : 0};
    if (!loan.crew) return pool_parallel_for(task, data, rounds, count);
    double start = now();
    open_loop(loan.crew, task, data, rounds, count, count);
    openmp.parallel(lend_a_hand, &loan, 0, 0);
    loan.crew->is_taken = 0;
    watched.borrowed_s += loan.working_s;
    if (watched.borrowed_s > BORROW_S || now() - start - loan.working_s > SLOW_BARRIERS_S) pause_borrowing();
}

// With OMP_PROC_BIND, OpenMP has tied the caller to one core, and only its threads reach the others.
static int are_bound(void) { return openmp.parallel && openmp.binds_threads(); }

i64 pytorch_threads(i64 wanted) { return are_bound() ? least(wanted, quota) : usable_threads(wanted); }

void pytorch_parallel_for(Task *task, void *data, i64 rounds, i64 count) {
    int borrows = are_bound() || (openmp.parallel && is_spinning());
    (borrows ? openmp_parallel_for : pool_parallel_for)(task, data, rounds, count);
}
