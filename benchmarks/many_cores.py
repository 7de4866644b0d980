"""How evenly the native kernels' work divides among more threads than this machine has.

    python benchmarks/many_cores.py [CASE ...] [--threads 16,64] [--precision int16] [--json]

The tasks and the barriers are counted. The speed-ups are simulated, from each step's time on one thread: its
tasks are taken as equal, and a barrier as --barrier-us. Memory bandwidth is left out.
"""

import argparse
import json
import math
import statistics
from collections import Counter
from dataclasses import replace
from typing import Any

import workloads  # isort: skip
import torch

from intarsia.graph.balances import balances
from intarsia.graph.capture import trace
from intarsia.graph.interpreter import fold_constants
from intarsia.graph.signature import Signature
from intarsia.native.host_target import host_target
from intarsia.native.program import Program


@torch.no_grad()
def measure(case: str, options: argparse.Namespace) -> dict[str, Any]:
    work = workloads.load(case)
    traced = trace(work.model, Signature.of(work.model), work.samples[:1], None)
    graph, inputs = fold_constants(traced.reference.entry.graph), traced.samples[0]
    graph = replace(graph, balances=balances(graph, [(inputs, {})]))
    program = Program(graph, {node.name: options.precision for node in graph.nodes}, host_target())
    runs = [program.time_steps(inputs, {}) for _ in range(5)]
    steps = [
        (each[0][0].kernel.name, statistics.median(s for _, s in each)) for each in zip(*runs, strict=True)
    ]
    alone, barriers, rows = sum(seconds for _, seconds in steps), program.image.phase_count, []
    for threads in options.threads:
        idle, busy = Counter[str](), 0.0
        for (kernel, seconds), tasks in zip(steps, program.count_tasks(inputs, {}, threads)[0], strict=True):
            busy += (turn := seconds * math.ceil(max(tasks, 1) / threads) / max(tasks, 1))
            idle[kernel] += turn - seconds / threads
        rows.append(
            {
                "threads": threads,
                "evenness": alone / threads / busy,
                "speedup": alone / (busy + barriers * options.barrier_us / 1e6),
                "idle_in": {kernel: seconds / busy for kernel, seconds in idle.most_common(3)},
            }
        )
    return {"case": case, "alone_ms": 1e3 * alone, "steps": len(steps), "barriers": barriers, "splits": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(workloads.CASES), metavar="CASE")
    parser.add_argument("--threads", type=lambda text: list(map(int, text.split(","))), default=[16, 64])
    parser.add_argument("--precision", default="int16")
    parser.add_argument("--barrier-us", type=float, default=2)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cases = [measure(case, options) for case in options.cases]
    if options.json:
        print(json.dumps({"machine": workloads.machine(), "figures": "simulated", "cases": cases}, indent=2))
        return
    print(f"Simulated from counts, and from times on {workloads.machine()}")
    for case in cases:
        print("{case}: {alone_ms:.2f} ms alone, {steps} steps, {barriers} barriers".format(**case))
        for row in case["splits"]:
            idle = ", ".join(f"{share:.0%} in {kernel}" for kernel, share in row["idle_in"].items())
            print(
                "  {threads:>3} threads: {evenness:4.0%} even, {speedup:4.1f} times as fast".format(**row),
                f"(idle {idle})",
            )


if __name__ == "__main__":
    main()
