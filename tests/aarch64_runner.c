// Follows program.c. Its arguments are the kernels, and then either nothing, for their self-test, or a program: the generated
// functions, its code, its symbols, and its tensors and links. Those are files, which it changes in place, or names of functions.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

// An access past the end of these bytes is a crash.
static char *guarded(i64 bytes, int file) {
    i64 page = getpagesize(), whole = ceil_div(bytes, page) * page;
    char *start = mmap(0, whole + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (whole) mmap(start, whole, PROT_READ | PROT_WRITE, MAP_FIXED | (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED), file, 0);
    return start + whole - bytes;
}

// A file's data lies at the end of its pages, and its name says how long that is.
static void *mapped(const char *path) {
    long bytes;
    sscanf(strrchr(path, '.'), ".%ld", &bytes);
    return guarded(bytes, open(path, O_RDWR));
}

static void in_turn(Task *task, void *data, i64 rounds, i64 count) {
    for (i64 turn = 0; turn < rounds * count; turn++) task(data, turn / count, turn % count);
}

int main(int count, char **words) {
    enum { THREADS = 2 };
    void *kernels = dlopen(words[1], RTLD_NOW);
    if (count == 2) return fputs(((const char *(*)(void))dlsym(kernels, "self_test"))(), stdout) < 0;
    void *generated = dlopen(words[2], RTLD_NOW);
    const Program *program = mapped(words[3]);
    Binding *binding = (Binding *)guarded(sizeof(Binding) + 8 * program->sizes.count, -1);
    uintptr_t places[count];
    for (int i = 5; i < count; i++) {
        void *found = *words[i] == '/' ? mapped(words[i]) : dlsym(kernels, words[i]);
        places[i - 5] = (uintptr_t)(found ? found : dlsym(generated, words[i]));
    }
    i64 status = bind_program(program, mapped(words[4]), THREADS, binding), bytes = ceil_div(binding->scratch_bytes, 64) * 64;
    if (status) return status;
    return run_program(program, binding, places + program->tensors, places, memset(guarded(bytes, -1), 255, bytes), in_turn, THREADS, 0);
}
