// The features of a 64-bit Arm processor, by their names in Linux. Only the operating system can tell them.
#ifdef __APPLE__
#include <sys/sysctl.h>

static int has_feature(const char *name) {
    // Apple's first processors had these, before macOS had names for them.
    if (!strcmp(name, "asimd") || !strcmp(name, "asimddp")) return 1;
    int has = 0;
    size_t bytes = sizeof has;
    return !strcmp(name, "i8mm") && !sysctlbyname("hw.optional.arm.FEAT_I8MM", &has, &bytes, 0, 0) && has;
}
#else
#include <sys/auxv.h>

// Older headers lack the names of these bits.
static const struct { const char *name; int word, bit; } FEATURES[] = {
    {"asimd", AT_HWCAP, 1},
    {"asimddp", AT_HWCAP, 20},
    {"i8mm", AT_HWCAP2, 13},
};

static int has_feature(const char *name) {
    for (size_t i = 0; i < sizeof FEATURES / sizeof *FEATURES; i++)
        if (!strcmp(name, FEATURES[i].name)) return getauxval(FEATURES[i].word) >> FEATURES[i].bit & 1;
    return 0;
}
#endif
