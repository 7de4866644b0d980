// The layout of narrow weights, which `graph/narrow.py` describes, and the rotation that goes with it.
#include "rotation.h"
#include "team.h"

#define STRIP 32
#define NARROW_BLOCK 256
// Up to so many rows, a step waits on memory and not on arithmetic.
#define FEW_ROWS 16

// An exported library compiles only the widths that its model has. Each is one bit of these masks.
#ifndef WEIGHT_WIDTHS
#define WEIGHT_WIDTHS -1LL
#define CACHE_WIDTHS -1LL
#endif
#define HAS_WIDTH(bits) (WEIGHT_WIDTHS >> (bits) & 1)

// A tile of sums that stays in registers, beside operands that are unpacked on the way.
#if ROWS * VECTORS >= 16
#define TILE_ROWS 6
#define TILE_VECTORS 4
#else
#define TILE_ROWS 5
#define TILE_VECTORS 2
#endif

// The rounded L2 norms of two blocks of int16 stay under sqrt(2^31), so the sums of their product fit 32 bits.
#define PAIRS_NORM 46320.0f
#define PAIRS_PEAK 32760.0f

// The depth, padded to whole rotations, is cut into blocks of one size. The last may be shorter.
typedef struct { i64 depth, count, size; } Blocks;

INLINE Blocks blocks_of(i64 depth) {
    const i64 turns = ceil_div(depth, ROTATED), size = ceil_div(turns, ceil_div(turns, NARROW_BLOCK / ROTATED));
    return (Blocks){turns * ROTATED, ceil_div(turns, size), size * ROTATED};
}

INLINE i64 block_depth(Blocks b, i64 block) { return least(b.size, b.depth - block * b.size); }
INLINE i64 block_start(Blocks b, i64 block, i64 bits) { return block * (1 + b.size * bits / 32) * STRIP; }
INLINE i64 strip_words(Blocks b, i64 bits) { return (b.count + b.depth * bits / 32) * STRIP; }

// A unit is the rows of words that unpack to eight, in which a weight is a byte, an int16 or, for 12 bits, a float.
INLINE int unit_values(const int bits) { return bits <= 8 ? 32 : bits == 16 ? 16 : 8; }
INLINE int unit_rows(const int bits) { return unit_values(bits) * bits / 32; }

// The bits of the byte `k` that the stored row `i` holds, for a `k` past the stored rows.
typedef struct { int shift, mask; } Spill;

INLINE Spill spill_of(const int bits, const int k, const int i) {
    const int spare = 8 - bits, first = (k - bits) * bits, low = most(i * spare, first), high = least((i + 1) * spare, first + bits);
    return low < high ? (Spill){bits - i * spare + first, (((1 << (high - low)) - 1) << (low - first)) * 0x01010101} : (Spill){0};
}

INLINE ints nearest_integers(floats v) { return (ints)(v + ROUNDER) - (ints)splat(ROUNDER); }

// The largest magnitude among whole vectors, or NaN if one value is not finite.
INLINE float peak_of(const float *x, i64 count) {
    floats top = {0}, spoiled = {0};
    for (i64 i = 0; i < count; i += LANES) top = greater(magnitude(load(x + i)), top), spoiled += load(x + i) * 0;
    return max_lanes(top) + sum_lanes(spoiled);
}

// Smaller peaks than this have no finite inverse, and count as zero.
INLINE float factor_to(float limit, float peak) { return peak > 0x1p-100f ? limit / peak : 0; }
