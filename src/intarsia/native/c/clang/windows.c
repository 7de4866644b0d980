// What MinGW's runtime would add to a library or a program, over the C library that Windows 10 has.
// zig takes over a minute to build MinGW's. With PROGRAM, this also starts `main`.
#include <math.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

// A stack grows by one page at a time, so a function with a large frame first has its rax bytes touched in order.
__asm__(".globl ___chkstk_ms\n"
        "___chkstk_ms:\n"
        "    push %rcx; push %rax\n"
        "    lea 24(%rsp), %rcx\n"
        "1:  cmp $4096, %rax; jb 2f\n"
        "    sub $4096, %rcx; sub $4096, %rax\n"
        "    test %rcx, (%rcx); jmp 1b\n"
        "2:  sub %rax, %rcx; test %rcx, (%rcx)\n"
        "    pop %rax; pop %rcx; ret\n");

// The loader gives each thread a copy of what the linker has sorted between these two sections.
__attribute__((section(".tls"))) static char *first_local;
__attribute__((section(".tls$ZZZ"))) static char *last_local;
static void *const no_callbacks[1];
uint32_t _tls_index;
const struct { const void *start, *end, *index, *callbacks; uint32_t zeros, flags; } _tls_used = {&first_local, &last_local, &_tls_index, no_callbacks};

// The compiler or the headers call these, and Windows has them only in other forms.
float hypotf(float x, float y) { return hypot(x, y); }
float ldexpf(float x, int power) { return ldexp(x, power); }
void sincos(double x, double *sine, double *cosine) { *sine = sin(x), *cosine = cos(x); }
void sincosf(float x, float *sine, float *cosine) { *sine = sinf(x), *cosine = cosf(x); }

#define WITH_ARGUMENTS(call) va_list arguments; va_start(arguments, format); int count = call; va_end(arguments); return count
int printf(const char *format, ...) { WITH_ARGUMENTS(__stdio_common_vfprintf(0, stdout, format, 0, arguments)); }
int fprintf(FILE *file, const char *format, ...) { WITH_ARGUMENTS(__stdio_common_vfprintf(0, file, format, 0, arguments)); }
int snprintf(char *text, size_t bytes, const char *format, ...) {
    WITH_ARGUMENTS(__stdio_common_vsprintf(_CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR, text, bytes, format, 0, arguments));
}

#ifdef PROGRAM
int _configure_wide_argv(int mode), main(int, char **);
__declspec(dllimport) int WideCharToMultiByte(unsigned encoding, unsigned long flags, const wchar_t *wide, int count, char *text, int room, void *, void *);
__declspec(dllimport) int MultiByteToWideChar(unsigned encoding, unsigned long flags, const char *text, int bytes, wchar_t *wide, int room);

// The arguments and the paths are in UTF-8, since no code page holds every name.
enum { UTF8 = 65001, LONGEST_PATH = 32768 };

FILE *fopen(const char *path, const char *mode) {
    wchar_t wide_path[LONGEST_PATH], wide_mode[8];
    int fits = MultiByteToWideChar(UTF8, 0, path, -1, wide_path, LONGEST_PATH) && MultiByteToWideChar(UTF8, 0, mode, -1, wide_mode, 8);
    return fits ? _wfopen(wide_path, wide_mode) : 0;
}

// `main` calls this to run constructors, of which there are none.
void __main(void) {}

void mainCRTStartup(void) {
    enum { WITHOUT_WILDCARDS = 1 };
    _configure_wide_argv(WITHOUT_WILDCARDS);
    char **arguments = calloc(__argc + 1, sizeof *arguments);
    for (int i = 0; i < __argc; i++) {
        int bytes = WideCharToMultiByte(UTF8, 0, __wargv[i], -1, 0, 0, 0, 0);
        if (!arguments || !(arguments[i] = malloc(bytes))) abort();
        WideCharToMultiByte(UTF8, 0, __wargv[i], -1, arguments[i], bytes, 0, 0);
    }
    exit(main(__argc, arguments));
}
#endif
