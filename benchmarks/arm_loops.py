"""Estimates how near the Arm kernels' inner loops come to their cores' peaks. It needs llvm-mca, and no Arm.

The loops are cut out of what the bundled compiler emits for the kernels. A peak is the rate of the
multiplying instruction alone, in the same model of the core. The model has no caches.
"""

import argparse
import json
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass

from intarsia.native import toolchain, zig
from intarsia.native.targets import TARGETS, Target

CORES = {"cortex-a53": "neon", "cortex-a72": "neon", "neoverse-n1": "neon_dot", "neoverse-v1": "neon_i8mm"}
_TRIPLE = "aarch64-linux-gnu.2.17"
_MULTIPLY_ADDS = {"fmla": 4, "sdot": 16, "smmla": 32}
_TURNS = 500


@dataclass(frozen=True)
class Loop:
    function: str
    lines: list[str]

    @property
    def counts(self) -> Counter[str]:
        return Counter(line.split()[0] for line in self.lines)

    @property
    def products(self) -> list[str]:
        return [line for line in self.lines if line.split()[0] in _MULTIPLY_ADDS]


@dataclass(frozen=True)
class Kind:
    """A product of its own takes `parts` of the instruction's."""

    name: str
    function: str
    has: Callable[[Counter[str]], object]
    parts: int = 1


KINDS = (
    Kind("fp32", "multiply", lambda counts: counts["fmla"] and not counts["shll"]),
    Kind("int16", "multiply", lambda counts: counts["smmla"] and not counts["zip1"], parts=4),
    Kind("int8", "multiply", lambda counts: counts["sdot"] or (counts["smmla"] and counts["zip1"])),
    Kind("attention", "product", lambda counts: counts["fmla"]),
    Kind("bf16 weights", "multiply", lambda counts: counts["fmla"] and counts["shll"]),
    Kind("thin convolution", "direct_strip", lambda counts: counts["fmla"]),
)


@dataclass(frozen=True)
class Estimate:
    """In multiply-adds for each cycle."""

    core: str
    instruction_set: str
    loop: str
    rate: float
    peak: float


def innermost_loops(target: Target) -> Iterator[Loop]:
    command = [*zig.clang(_TRIPLE), *toolchain.FLAGS.split(), "-fPIC", *target.flags.split()]
    source = target.defines + toolchain.c_source(*toolchain.LIBRARY_FILES)
    function, block = "", [""]
    for line in zig.run([*command, "-S", "-x", "c", "-", "-o", "-"], source).splitlines():
        line = line.partition("//")[0].strip()
        if line.endswith(":"):
            function, block = function if line.startswith(".") else line[:-1], [line]
        elif line and not line.startswith("."):
            block.append(line)
            if re.fullmatch(rf"(b\.\w+|cbn?z|tbn?z)\s.*{re.escape(block[0][:-1])}", line):
                yield Loop(function, block.copy())


def simulate(mca: str, core: str, lines: list[str], figure: str) -> float:
    command = [mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={_TURNS}"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True)
    return float(done.stdout.partition(f"{figure}:")[2].split()[0])


def estimate(mca: str, core: str, loops: list[Loop], kind: Kind) -> Estimate | None:
    """For the largest tile. Where it has several loops, the slowest counts."""
    loops = [loop for loop in loops if loop.function == kind.function and kind.has(loop.counts)]
    if not loops:
        return None
    products = max((loop.products for loop in loops), key=len)
    work = len(products) * _MULTIPLY_ADDS[products[0].split()[0]] / kind.parts
    largest = [loop for loop in loops if len(loop.products) == len(products)]
    cycles = max(simulate(mca, core, loop.lines, "Total Cycles") for loop in largest) / _TURNS
    least_cycles = simulate(mca, core, products, "Block RThroughput")
    return Estimate(core, CORES[core], kind.name, work / cycles, work / least_cycles)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-22", help="from Debian's package llvm-22")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not shutil.which(options.mca):
        parser.error(f"{options.mca} was not found. Install llvm-22, or name another with --mca")
    loops = {name: list(innermost_loops(TARGETS[name])) for name in set(CORES.values())}
    found = [estimate(options.mca, core, loops[name], kind) for core, name in CORES.items() for kind in KINDS]
    estimates = [each for each in found if each]
    if options.json:
        print(json.dumps({"figures": "estimated", "loops": list(map(asdict, estimates))}))
        return
    print(f"Estimated by {options.mca}, in multiply-adds for each cycle")
    print(f"{'core':<13}{'kernels':<11}{'loop':<18}{'rate':>7}{'peak':>7}{'share':>7}")
    for each in estimates:
        figures = f"{each.rate:>7.1f}{each.peak:>7.0f}{each.rate / each.peak:>7.0%}"
        print(f"{each.core:<13}{each.instruction_set:<11}{each.loop:<18}{figures}")


if __name__ == "__main__":
    main()
