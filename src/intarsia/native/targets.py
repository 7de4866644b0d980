"""The instruction sets that kernels are generated for."""

import os
from dataclasses import dataclass, replace
from functools import partial

from intarsia.errors import BackendError, InputError, suggest
from intarsia.hardware import cpu

BLOCK_SIZE = 256
"""The most values that share one scale."""
MAX_HEAD_SIZE = 256
MOST_PLANES = 7
"""Of a filter in three dimensions that Winograd's transforms take."""
# Rows by vectors. The sums of a tile, with its operands, fill 32 or 16 vector registers.
_LARGE_TILES, _SMALL_TILES = ((6, 4), (8, 3)), ((6, 2), (4, 3))


@dataclass(frozen=True)
class Target:
    """The first of `tiles` is the one in use.

    It multiplies integers only of the `integer_bits` that are faster than fp32 on it, and in attention
    only those that are also `attention_bits`.
    Without a system it has no threads.
    If it has adders beside its multipliers, it `crosses` int16 products: see `c/arch/crossed_tiles.c`.
    To save memory, it keeps code and stacks small, and weights untransformed.
    """

    name: str
    features: frozenset[str]
    flags: str
    lanes: int
    tiles: tuple[tuple[int, int], ...]
    integer_products: str
    integer_bits: tuple[int, ...] = (16, 8)
    attention_bits: tuple[int, ...] = (16, 8)
    has_system: bool = True
    saves_memory: bool = False
    crosses: bool = False

    @property
    def rounds_attention(self) -> bool:
        return 16 in self.attention_bits and 16 in self.integer_bits

    @property
    def attends_in_bytes(self) -> bool:
        return self.rounds_attention and 8 in self.attention_bits and 8 in self.integer_bits

    @property
    def max_state_size(self) -> int:
        """Of a recurrent layer, whose steps keep four times that many words on the stack."""
        return 512 if self.saves_memory else 4096

    @property
    def is_x86(self) -> bool:
        return self.features >= _AVX2

    @property
    def rows(self) -> int:
        return self.tiles[0][0]

    @property
    def panel(self) -> int:
        """The columns of a tile."""
        return self.lanes * self.tiles[0][1]

    @property
    def variants(self) -> list["Target"]:
        return [replace(self, tiles=(tile,)) for tile in self.tiles]

    @property
    def defines(self) -> str:
        values = {
            "LANES": self.lanes,
            "ROWS": self.rows,
            "VECTORS": self.panel // self.lanes,
            "BLOCK_SIZE": BLOCK_SIZE,
            "MAX_HEAD_SIZE": MAX_HEAD_SIZE,
            "MAX_STATE_SIZE": self.max_state_size,
            "MOST_PLANES": MOST_PLANES,
            f"PRODUCTS_{self.integer_products}": 1,
            "SAVES_MEMORY": int(self.saves_memory),
            "CROSSES": int(self.crosses),
            "HAS_INT16": int(16 in self.integer_bits),
            "HAS_INT8": int(8 in self.integer_bits),
            "ROUNDS_ATTENTION": int(self.rounds_attention),
            "ATTENDS_IN_BYTES": int(self.attends_in_bytes),
        }
        values |= {"MATRIX_UNIT": 1} if self.features >= _AMX else {}
        values |= {} if self.has_system else {"NO_SYSTEM": 1}
        return "".join(f"#define {name} {value}\n" for name, value in values.items())


_AVX2 = frozenset({"avx2", "fma"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_VNNI = _AVX512 | {"avx512_vnni"}
_AMX = _VNNI | {"amx_tile", "amx_int8"}
_AVX2_FLAGS = "-mavx2 -mfma -mtune=skylake"
_AVX512_FLAGS = f"{_AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512"
_VNNI_FLAGS = f"{_AVX512_FLAGS} -mavx512vnni"
_NEON = frozenset({"asimd"})
_DOT = _NEON | {"asimddp"}
# gcc's first scheduler would spill a tile's sums. clang has none to turn off.
_NEON_FLAGS = "-fno-schedule-insns -Wno-ignored-optimization-argument"
_DOT_FLAGS = f"{_NEON_FLAGS} -march=armv8.2-a+dotprod"
# An exact int16 product is four of bytes. That ties with fp32 on SDOT, and is twice as fast on SMMLA,
# but for attention, whose short sums hardly repay putting the four together.
_arm = partial(Target, lanes=4, tiles=_LARGE_TILES[:1], attention_bits=())

# Fastest first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512_amx", _AMX, _VNNI_FLAGS, 16, _LARGE_TILES, "VNNI"),
        # Only AMD's processors have SSE4a.
        Target("avx512_zen", _VNNI | {"sse4a"}, _VNNI_FLAGS, 16, _LARGE_TILES, "VNNI", crosses=True),
        Target("avx512_vnni", _VNNI, _VNNI_FLAGS, 16, _LARGE_TILES, "VNNI"),
        Target("avx512", _AVX512, _AVX512_FLAGS, 16, _LARGE_TILES, "MADD"),
        Target("avx2_vnni", _AVX2 | {"avx_vnni"}, _AVX2_FLAGS, 8, _SMALL_TILES, "VNNI"),
        Target("avx2", _AVX2, _AVX2_FLAGS, 8, _SMALL_TILES, "MADD"),
        _arm("neon_i8mm", _DOT | {"i8mm"}, f"{_DOT_FLAGS}+i8mm", integer_products="SMMLA"),
        _arm("neon_dot", _DOT, _DOT_FLAGS, integer_products="SDOT", integer_bits=(8,)),
        # Four rows suit the small cores, which run in order.
        _arm("neon", _NEON, _NEON_FLAGS, integer_products="NEON", integer_bits=(), tiles=((4, 4), (6, 4))),
        Target("portable", frozenset(), "", 4, _SMALL_TILES[::-1], "PORTABLE", attention_bits=(16,)),
    )
}

# Only an exported library has these two. V8 leaves a tile 15 registers, and a Cortex-M has 32 of one float.
WASM_SIMD = Target(
    "wasm_simd", frozenset(), "-msimd128", 4, ((4, 2),), "WASM", attention_bits=(16,), has_system=False
)
# Rounded weights would lie in flash beside their originals, so it has none.
MICROCONTROLLER = Target(
    "scalar", frozenset(), "", 4, ((4, 1),), "PORTABLE", (), has_system=False, saves_memory=True
)


def runnable_targets() -> list[Target]:
    return [target for target in TARGETS.values() if target.features <= cpu().features]


def instruction_sets() -> list[Target]:
    """Those to try, the best first."""
    if not (name := os.environ.get("INTARSIA_ISA")):
        return runnable_targets()
    if name not in TARGETS:
        raise InputError(f"INTARSIA_ISA={name!r} is not an instruction set. {suggest(name, TARGETS)}")
    if TARGETS[name] not in runnable_targets():
        raise BackendError(f"INTARSIA_ISA asks for {name}, which this processor lacks")
    return [TARGETS[name]]
