// How many threads this process can keep busy, and on Linux, on which cores.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "words.h"
#include "threads.h"

enum { MOST_THREADS = 511 };

static i64 quota = MOST_THREADS;

#ifdef __linux__
#include <limits.h>
#include <sched.h>
#include <stdio.h>

// The number at this place in a file, or 0 if there is none, as for "max".
static i64 read_number(const char *folder, const char *name, int place) {
    char path[2 * PATH_MAX];
    long long numbers[2] = {0};
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int found = fscanf(file, "%lld %lld", numbers, numbers + 1);
    fclose(file);
    return found > place ? numbers[place] : 0;
}

// The tightest quota, in whole cores, of the control groups in the file `membership` and of those above them.
// A container sees its own group at the `root`.
i64 quota_in_cores(const char *membership, const char *root) {
    char line[PATH_MAX], folder[PATH_MAX];
    i64 cores = MOST_THREADS;
    FILE *file = fopen(membership, "re");
    if (!file) return cores;
    while (fgets(line, sizeof line, file)) {
        char *controllers = strchr(line, ':'), *group = controllers ? strchr(controllers + 1, ':') : 0;
        if (!group) continue;
        int is_unified = group == controllers + 1;
        *controllers = *group = ',', group[strcspn(group, "\n")] = 0;
        if (!is_unified && !strstr(controllers, ",cpu,")) continue;
        for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
            *end = 0;
            snprintf(folder, sizeof folder, "%s%s%s", root, is_unified ? "" : "/cpu", group + 1);
            i64 quota = read_number(folder, is_unified ? "cpu.max" : "cpu.cfs_quota_us", 0);
            i64 period = read_number(folder, is_unified ? "cpu.max" : "cpu.cfs_period_us", is_unified);
            if (quota > 0 && period > 0) cores = least(cores, ceil_div(quota, period));
        }
    }
    fclose(file);
    return cores;
}

__attribute__((constructor)) static void read_quota(void) { quota = quota_in_cores("/proc/self/cgroup", "/sys/fs/cgroup"); }

// The calling thread's cores, as `usable_threads` last found them. Empty on a machine with more than a set holds.
static _Thread_local cpu_set_t affinity;

i64 usable_threads(i64 wanted) {
    if (sched_getaffinity(0, sizeof affinity, &affinity)) CPU_ZERO(&affinity);
    else wanted = least(wanted, CPU_COUNT(&affinity));
    return least(wanted, quota);
}
#elif defined _WIN32
__declspec(dllimport) void *GetCurrentProcess(void);
__declspec(dllimport) int GetProcessAffinityMask(void *process, uint64_t *allowed, uint64_t *all);
__declspec(dllimport) unsigned long GetActiveProcessorCount(unsigned short group);

// A mask covers one group of 64 cores, and is 0 for a process that spans several.
i64 usable_threads(i64 wanted) {
    enum { ALL_GROUPS = 0xffff };
    uint64_t allowed = 0, all = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
    i64 cores = allowed && allowed != all ? __builtin_popcountll(allowed) : GetActiveProcessorCount(ALL_GROUPS);
    return least(wanted, least(most(cores, 1), quota));
}
#else
#include <unistd.h>

// There is no affinity to heed, so one look is enough.
__attribute__((constructor)) static void count_cores(void) { quota = least(quota, most(sysconf(_SC_NPROCESSORS_ONLN), 1)); }

i64 usable_threads(i64 wanted) { return least(wanted, quota); }
#endif
