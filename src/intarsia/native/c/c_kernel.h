// What a kernel of `evolve` uses to run its nests: OpenMP, a clock and scratch memory.
#include <omp.h>
#include <sys/mman.h>

// Adds up each nest's time on the first thread, while a profile is being taken.
#define TIMED(nest, call)                                                \
    do {                                                                 \
        double started = is_timed && !omp_get_thread_num() ? omp_get_wtime() : 0; \
        bad |= call;                                                     \
        if (started) seconds[nest] += omp_get_wtime() - started;         \
    } while (0)

// The next part of the scratch memory. The gap keeps equal parts out of each other's cache sets.
INLINE i64 room(i64 bytes) { return (bytes + 63) / 64 * 64 + 192; }
INLINE void *take(char **scratch, i64 bytes) { return (*scratch += room(bytes)) - room(bytes); }

// A large result is fresh memory, and faulting it in by small pages takes longer than writing it.
INLINE void prefer_huge_pages(void *start, i64 bytes) {
#ifdef MADV_HUGEPAGE
    if (bytes >= 1 << 24) madvise((void *)((uintptr_t)start & -4096), bytes, MADV_HUGEPAGE);
#endif
}
