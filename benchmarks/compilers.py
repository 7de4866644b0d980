"""The kernels as the bundled compiler builds them, against gcc's: their speed, and the time to build them.

Both builds run on one thread, in turns. `INTARSIA_ISA` chooses the instruction set.

    python benchmarks/compilers.py [CASE ...] [--precision int16] [--json]
"""

import argparse
import json
import os
import tempfile
from functools import partial
from typing import Any

import torch
import workloads

from intarsia.graph.capture import trace
from intarsia.graph.interpreter import fold_constants
from intarsia.graph.signature import Signature
from intarsia.native import toolchain
from intarsia.native.program import Program
from intarsia.native.targets import Target, instruction_sets
from intarsia.timing import race

# The value of CC for each.
COMPILERS = {"zig": "", "gcc": "gcc"}


def build_seconds(setting: str, target: Target) -> float:
    """Of the processor's time, for the kernels that all models share."""
    os.environ["CC"], before = setting, os.times()
    toolchain.library(target)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


@torch.no_grad()
def compare(case: str, precisions: list[str], target: Target, seconds: float) -> list[dict[str, Any]]:
    work = workloads.load(case)
    traced = trace(work.model, Signature.of(work.model), work.samples[:1], None)
    graph, rows = fold_constants(traced.reference.entry.graph), []
    for precision in precisions:
        calls = {}
        for name, setting in COMPILERS.items():
            os.environ["CC"] = setting
            program = Program(graph, {node.name: precision for node in graph.nodes}, target)
            calls[name] = partial(program, traced.samples[0], {})
        speedup = race(calls, seconds).speedup("zig", over="gcc").median
        rows.append({"case": case, "precision": precision, "speedup": speedup})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=["minilm-1x128", "resnet-50"], metavar="CASE")
    parser.add_argument("--precision", action="append", choices=["fp32", "int16", "int16-winograd", "int8"])
    parser.add_argument("--seconds", type=float, default=2, help="for each race")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    target, precisions = instruction_sets()[0].variants[0], options.precision or ["fp32", "int16", "int8"]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["INTARSIA_CACHE_DIR"] = cache
        builds = {name: build_seconds(setting, target) for name, setting in COMPILERS.items()}
        rows = [row for case in options.cases for row in compare(case, precisions, target, options.seconds)]
    if options.json:
        about = {"machine": workloads.machine(), "figures": "measured", "instruction_set": target.name}
        print(json.dumps({**about, "build_seconds": builds, "cases": rows}, indent=2))
        return
    print(f"Measured on {workloads.machine()}, {target.name}")
    print("Building the kernels:", ", ".join(f"{name} {seconds:.1f} s" for name, seconds in builds.items()))
    for row in rows:
        print("{case:<16} {precision:<16} zig's are {speedup:.2f} times as fast as gcc's".format(**row))


if __name__ == "__main__":
    main()
