// Files, pages and stacks on Linux and macOS.
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define HUGE_PAGE ((size_t)2 << 20)

static const char *map_open_file(int file, const char **data, size_t *bytes) {
    struct stat status;
    if (fstat(file, &status)) return strerror(errno);
    if (!S_ISREG(status.st_mode)) return "It is not a file";
    if (!(*bytes = status.st_size)) return 0;
    void *mapping = mmap(0, *bytes, PROT_READ, MAP_PRIVATE, file, 0);
    if (mapping == MAP_FAILED) return strerror(errno);
    *data = mapping;
    return 0;
}

static const char *map_file(const char *path, const char **data, size_t *bytes) {
    // Opening a pipe would wait for its writer.
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return strerror(errno);
    const char *failure = map_open_file(file, data, bytes);
    close(file);
    return failure;
}

static void unmap_file(const char *data, size_t bytes) { if (data) munmap((void *)data, bytes); }
static void forget_pages(const char *data, size_t bytes) { madvise((void *)data, bytes, MADV_DONTNEED); }

static size_t in_pages(size_t bytes) { return bytes < HUGE_PAGE / 4 ? bytes : (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE; }

// Large blocks go on huge pages, so they are cut from a mapping that is one page longer.
static void *allocate_pages(size_t bytes) {
    size_t length = in_pages(bytes), spare = length < HUGE_PAGE ? 0 : HUGE_PAGE;
    char *mapping = mmap(0, length + spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return 0;
    if (!spare) return mapping;
    size_t before = -(uintptr_t)mapping % HUGE_PAGE;
    if (before) munmap(mapping, before);
    munmap(mapping + before + length, spare - before);
#ifdef MADV_HUGEPAGE
    madvise(mapping + before, length, MADV_HUGEPAGE);
#endif
    return mapping + before;
}

static void release_pages(void *pages, size_t bytes) { munmap(pages, in_pages(bytes)); }

#ifdef __APPLE__
#include <sys/sysctl.h>

// Only the fastest kind, since a step waits for its slowest task.
static int physical_cores(void) {
    int cores = 0;
    size_t bytes = sizeof cores;
    if (sysctlbyname("hw.perflevel0.physicalcpu", &cores, &bytes, 0, 0)) sysctlbyname("hw.physicalcpu", &cores, &bytes, 0, 0);
    return most(1, cores);
}

static size_t stack_left(void) {
    const size_t bytes = pthread_get_stacksize_np(pthread_self());
    const size_t used = (uintptr_t)pthread_get_stackaddr_np(pthread_self()) - (uintptr_t)__builtin_frame_address(0);
    return used < bytes ? bytes - used : SIZE_MAX;
}
#else
static int physical_cores(void) {
    return most(1, sysconf(_SC_NPROCESSORS_ONLN) / (1 + read_number("/sys/devices/system/cpu/smt", "active", 0)));
}

// For the main thread, musl counts only as much stack as has been touched so far.
#ifdef __GLIBC__
static int knows_stack(void) { return 1; }
#else
static int knows_stack(void) { return gettid() != getpid(); }
#endif

// A coroutine runs outside its thread's stack, on one of unknown size.
static size_t stack_left(void) {
    static _Thread_local struct { void *end; size_t bytes; int was_asked; } stack;
    pthread_attr_t attributes;
    if (!stack.was_asked && knows_stack() && !pthread_getattr_np(pthread_self(), &attributes)) {
        pthread_attr_getstack(&attributes, &stack.end, &stack.bytes);
        pthread_attr_destroy(&attributes);
    }
    stack.was_asked = 1;
    size_t left = (uintptr_t)__builtin_frame_address(0) - (uintptr_t)stack.end;
    return left < stack.bytes ? left : SIZE_MAX;
}
#endif
