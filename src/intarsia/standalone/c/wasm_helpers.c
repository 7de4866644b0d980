// With these, most models need no C library. They follow the headers of generated code.

// Clang calls this to check a product of 64 bits for overflow. Optimized, it would call itself.
__attribute__((optnone, noinline)) unsigned __int128 __multi3(unsigned __int128 a, unsigned __int128 b) {
    const uint64_t a_low = a, b_low = b, a0 = (uint32_t)a, a1 = a_low >> 32, b0 = (uint32_t)b, b1 = b_low >> 32;
    const uint64_t first = a1 * b0 + (a0 * b0 >> 32), second = a0 * b1 + (uint32_t)first;
    const uint64_t high = a1 * b1 + (first >> 32) + (second >> 32) + (uint64_t)(a >> 64) * b_low + a_low * (uint64_t)(b >> 64);
    return (unsigned __int128)high << 64 | a_low * b_low;
}

// WebAssembly's own minimum and maximum pass NaN on, which these must not.
float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
float fminf(float a, float b) { return a < b || b != b ? a : b; }
double fmin(double a, double b) { return a < b || b != b ? a : b; }

float logf(float x) { return wide_log(x); }
float sinf(float x) { return wide_sin(x); }
float cosf(float x) { return wide_cos(x); }
