// What the pool needs of Linux, macOS or Windows: threads, and semaphores to wake them.
//
// make_alarm(alarm)                  Returns whether it could
// ring(alarm), wait_for(alarm)       Each ring ends one wait, even a later one
// start_thread(thread, run, data)    Returns whether it could. Threads never end, so the library stays loaded from then on

// The kernels keep blocks on the stack, and a new thread gets only 512 KB on macOS, and 128 KB with musl.
#define STACK_BYTES (8 << 20)

#ifdef _WIN32
// windows.h would define INT8 and other names of the kernels.
__declspec(dllimport) void *CreateSemaphoreW(void *security, long count, long most, const void *name);
__declspec(dllimport) int ReleaseSemaphore(void *semaphore, long count, long *previous);
__declspec(dllimport) unsigned long WaitForSingleObject(void *object, unsigned long milliseconds);
__declspec(dllimport) void *CreateThread(void *security, size_t stack, void *(*run)(void *), void *data, unsigned long flags, unsigned long *id);
__declspec(dllimport) int GetModuleHandleExW(unsigned long flags, const void *name, void **module);

typedef void *Alarm, *Thread;

static int make_alarm(Alarm *alarm) { return (*alarm = CreateSemaphoreW(0, 0, INT32_MAX, 0)) != 0; }
static void ring(Alarm *alarm) { ReleaseSemaphore(*alarm, 1, 0); }
static void wait_for(Alarm *alarm) { WaitForSingleObject(*alarm, UINT32_MAX); }

static int start_thread(Thread *thread, void *(*run)(void *), void *data) {
    enum { PIN_BY_ADDRESS = 0x5, RESERVE_STACK = 0x10000 };
    void *library;
    GetModuleHandleExW(PIN_BY_ADDRESS, (void *)run, &library);
    return (*thread = CreateThread(0, STACK_BYTES, run, data, RESERVE_STACK, 0)) != 0;
}
#else
#include <dlfcn.h>
#include <pthread.h>

#ifdef __APPLE__
#include <mach/mach.h>

// macOS has no unnamed POSIX semaphores, and those of libdispatch don't survive a fork.
typedef semaphore_t Alarm;

static int make_alarm(Alarm *alarm) { return semaphore_create(mach_task_self(), alarm, SYNC_POLICY_FIFO, 0) == KERN_SUCCESS; }
static void ring(Alarm *alarm) { semaphore_signal(*alarm); }
static void wait_for(Alarm *alarm) { while (semaphore_wait(*alarm) == KERN_ABORTED) {} }
#else
#include <errno.h>
#include <semaphore.h>

// Before glibc 2.34 these are in libdl, without which nothing could be unloaded anyway.
#pragma weak dladdr
#pragma weak dlopen

typedef sem_t Alarm;

static int make_alarm(Alarm *alarm) { return !sem_init(alarm, 0, 0); }
static void ring(Alarm *alarm) { sem_post(alarm); }
static void wait_for(Alarm *alarm) { while (sem_wait(alarm) && errno == EINTR) {} }
#endif

typedef pthread_t Thread;

static void stay_loaded(void *address) {
    Dl_info library;
#ifndef __APPLE__
    if (!dladdr || !dlopen) return;
#endif
    if (dladdr(address, &library)) dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

static int start_thread(Thread *thread, void *(*run)(void *), void *data) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes)) return 0;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    stay_loaded((void *)run);
    int has_started = !pthread_create(thread, &attributes, run, data);
    pthread_attr_destroy(&attributes);
#ifdef __linux__
    if (has_started) pthread_setname_np(*thread, "intarsia");
#endif
    return has_started;
}
#endif
