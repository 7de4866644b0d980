// The features of an x86 processor, as far as the operating system saves their registers.

enum { EAX, EBX, ECX, EDX };
enum { YMM_STATE = 0x6, ZMM_STATE = 0xe6, TILE_STATE = 0x60000 };

static const struct { const char *name; uint32_t leaf, subleaf, word, bit, state; } FEATURES[] = {
    {"fma", 1, 0, ECX, 12, YMM_STATE},
    {"avx2", 7, 0, EBX, 5, YMM_STATE},
    {"avx_vnni", 7, 1, EAX, 4, YMM_STATE},
    {"avx512f", 7, 0, EBX, 16, ZMM_STATE},
    {"avx512dq", 7, 0, EBX, 17, ZMM_STATE},
    {"avx512bw", 7, 0, EBX, 30, ZMM_STATE},
    {"avx512vl", 7, 0, EBX, 31, ZMM_STATE},
    {"avx512_vnni", 7, 0, ECX, 11, ZMM_STATE},
    {"sse4a", 0x80000001, 0, ECX, 6, 0},
    {"amx_tile", 7, 0, EDX, 24, TILE_STATE},
    {"amx_int8", 7, 0, EDX, 25, TILE_STATE},
};

static uint32_t cpuid(uint32_t leaf, uint32_t subleaf, int word) {
    uint32_t words[4];
    __asm__ volatile("cpuid" : "=a"(words[EAX]), "=b"(words[EBX]), "=c"(words[ECX]), "=d"(words[EDX]) : "a"(leaf), "c"(subleaf));
    return words[word];
}

static uint32_t saved_state(void) {
    enum { HAS_XGETBV = 1 << 27 };
    uint32_t state = 0;
    if (cpuid(1, 0, ECX) & HAS_XGETBV) __asm__ volatile("xgetbv" : "=a"(state) : "c"(0) : "edx");
    return state;
}

static int has_feature(const char *name) {
    for (size_t i = 0; i < sizeof FEATURES / sizeof *FEATURES; i++) {
        if (strcmp(name, FEATURES[i].name)) continue;
        uint32_t leaf = FEATURES[i].leaf, subleaf = FEATURES[i].subleaf, state = FEATURES[i].state;
        if (leaf > cpuid(leaf & 0x80000000, 0, EAX) || (subleaf && subleaf > cpuid(leaf, 0, EAX))) return 0;
        return (saved_state() & state) == state && cpuid(leaf, subleaf, FEATURES[i].word) >> FEATURES[i].bit & 1;
    }
    return 0;
}
