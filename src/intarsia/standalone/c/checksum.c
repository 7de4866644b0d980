// The checksum of the weights is the sum of those of their chunks, so that threads can share it. It finds damage, and
// is no defence against forgery. Each step can be undone, so a change within one word always changes the result.
#include <stdint.h>

enum { CHUNK_BYTES = 2 << 20, CHAINS = 8, AHEAD_BYTES = 2048 };

static inline uint64_t mixed(uint64_t state, uint64_t word) {
    uint64_t product = (state ^ word) * 0x9e3779b97f4a7c15u;
    return product ^ product >> 29;
}

// The file is a whole number of cache lines.
uint64_t chunk_checksum(const uint64_t *file, uint64_t bytes, uint64_t chunk) {
    uint64_t first = chunk * CHUNK_BYTES, end = bytes - first < CHUNK_BYTES ? bytes : first + CHUNK_BYTES;
    uint64_t states[CHAINS] = {1, 2, 3, 4, 5, 6, 7, 8}, sum = chunk;
    for (const uint64_t *line = file + first / 8; line < file + end / 8; line += CHAINS) {
        __builtin_prefetch((const void *)((uintptr_t)line + AHEAD_BYTES));
        _Pragma("GCC unroll 8") for (int i = 0; i < CHAINS; i++) states[i] = mixed(states[i], line[i]);
    }
    for (int i = 0; i < CHAINS; i++) sum = mixed(mixed(sum, 0), states[i]);
    return sum;
}

uint64_t file_checksum(const uint64_t *file, uint64_t bytes) {
    uint64_t sum = 0;
    for (uint64_t chunk = 0; chunk * CHUNK_BYTES < bytes; chunk++) sum += chunk_checksum(file, bytes, chunk);
    return sum;
}
