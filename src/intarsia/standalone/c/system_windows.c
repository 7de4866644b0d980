// Files, pages and stacks on Windows 10. windows.h would define INT8 and other names of the kernels.
#define KERNEL32 __declspec(dllimport)
KERNEL32 int MultiByteToWideChar(unsigned encoding, unsigned long flags, const char *text, int bytes, uint16_t *wide, int room);
KERNEL32 void *CreateFileW(const uint16_t *path, unsigned long access, unsigned long sharing, void *security, unsigned long how, unsigned long flags, void *like);
KERNEL32 unsigned long GetFileType(void *file), GetLastError(void);
KERNEL32 int GetFileSizeEx(void *file, long long *bytes), CloseHandle(void *object);
KERNEL32 void *CreateFileMappingW(void *file, void *security, unsigned long protection, unsigned long high, unsigned long low, const void *name);
KERNEL32 void *MapViewOfFile(void *mapping, unsigned long access, unsigned long high, unsigned long low, size_t bytes);
KERNEL32 int UnmapViewOfFile(const void *view);
KERNEL32 void *VirtualAlloc(void *at, size_t bytes, unsigned long how, unsigned long protection);
KERNEL32 int VirtualFree(void *at, size_t bytes, unsigned long how), VirtualUnlock(const void *at, size_t bytes);
KERNEL32 int GetLogicalProcessorInformationEx(int relation, void *records, unsigned long *bytes);
KERNEL32 void GetCurrentThreadStackLimits(uintptr_t *low, uintptr_t *high);

static const char *last_failure(void) {
    enum { NO_FILE = 2, NO_FOLDER = 3, DENIED = 5, NO_MEMORY = 8, IN_USE = 32, BAD_NAME = 123 };
    switch (GetLastError()) {
    case NO_FILE: case NO_FOLDER: case BAD_NAME: return "No such file or directory";
    case DENIED: return "Permission denied, or it is a folder";
    case NO_MEMORY: return "Cannot allocate memory";
    case IN_USE: return "Another program is writing to it";
    default: return "Windows can't map it";
    }
}

// A path is in UTF-8. If it can't be, it is in the system's code page, as the arguments of `main` are.
static uint16_t *wide_path(const char *path) {
    enum { SYSTEMS = 0, UTF8 = 65001, STRICTLY = 8 };
    const unsigned encoding = MultiByteToWideChar(UTF8, STRICTLY, path, -1, 0, 0) ? UTF8 : SYSTEMS;
    const int count = MultiByteToWideChar(encoding, 0, path, -1, 0, 0);
    uint16_t *wide = calloc(count + 1, sizeof *wide);
    if (wide) MultiByteToWideChar(encoding, 0, path, -1, wide, count);
    return wide;
}

static const char *map_open_file(void *file, const char **data, size_t *bytes) {
    enum { ON_DISK = 1, READ_ONLY_PAGES = 2, READ_VIEW = 4 };
    long long size;
    if (GetFileType(file) != ON_DISK) return "It is not a file";
    if (!GetFileSizeEx(file, &size)) return last_failure();
    if (!(*bytes = size)) return 0;
    void *mapping = CreateFileMappingW(file, 0, READ_ONLY_PAGES, 0, 0, 0);
    if (!mapping) return last_failure();
    const char *failure = (*data = MapViewOfFile(mapping, READ_VIEW, 0, 0, 0)) ? 0 : last_failure();
    CloseHandle(mapping);
    return failure;
}

static const char *map_file(const char *path, const char **data, size_t *bytes) {
    enum { OTHERS_READ_OR_DELETE = 5, IF_IT_EXISTS = 3 };
    const unsigned long to_read = 0x80000000;
    uint16_t *wide = wide_path(path);
    if (!wide) return "Cannot allocate memory";
    void *file = CreateFileW(wide, to_read, OTHERS_READ_OR_DELETE, 0, IF_IT_EXISTS, 0, 0);
    const int is_open = file != (void *)-1;
    const char *failure = is_open ? map_open_file(file, data, bytes) : last_failure();
    if (is_open) CloseHandle(file);
    free(wide);
    return failure;
}

static void unmap_file(const char *data, size_t bytes) { if (data) UnmapViewOfFile(data); }

// Unlocking pages that were never locked takes them out of the working set.
static void forget_pages(const char *data, size_t bytes) { VirtualUnlock(data, bytes); }

static void *allocate_pages(size_t bytes) {
    enum { RESERVE_AND_COMMIT = 0x3000, READ_AND_WRITE = 4 };
    return VirtualAlloc(0, bytes, RESERVE_AND_COMMIT, READ_AND_WRITE);
}

static void release_pages(void *pages, size_t bytes) {
    enum { RELEASE = 0x8000 };
    VirtualFree(pages, 0, RELEASE);
}

// There is a record for each core, whose second word is its size.
static int physical_cores(void) {
    enum { CORES = 0 };
    unsigned long bytes = 0;
    int cores = 0;
    GetLogicalProcessorInformationEx(CORES, 0, &bytes);
    char *records = malloc(bytes);
    if (records && GetLogicalProcessorInformationEx(CORES, records, &bytes))
        for (unsigned long at = 0; at < bytes; at += ((const uint32_t *)(records + at))[1]) cores++;
    free(records);
    return cores ? cores : MOST_THREADS;
}

static size_t stack_left(void) {
    uintptr_t low, high, here = (uintptr_t)__builtin_frame_address(0);
    GetCurrentThreadStackLimits(&low, &high);
    return here > low && here < high ? here - low : SIZE_MAX;
}
