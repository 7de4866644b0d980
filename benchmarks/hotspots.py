"""Where the native backend's time goes, with each hot kernel as a share of this machine's measured peak.

A product is set against the peak of its arithmetic, or against the bandwidth if reading its weights from
memory would take longer. Other kernels are set against the bandwidth, which the caches let them pass.
A kernel's time includes rounding its result for the next product. Crossed int16 products can pass their peak.

    python benchmarks/hotspots.py [CASE ...] [--precision int16] [--json]

A CASE may also be one of the architectures of `models.py`.
"""

import argparse
import json
import statistics
from collections import defaultdict
from dataclasses import replace
from typing import Any

import peaks
import torch
import workloads

from intarsia.graph.balances import balances
from intarsia.graph.capture import trace
from intarsia.graph.interpreter import fold_constants
from intarsia.graph.signature import Signature
from intarsia.native.host_target import host_target
from intarsia.native.ir.steps import FORMATS, Weights
from intarsia.native.program import Program

HOT = 0.03
IN_FP32 = ("direct", "winograd_strips")
WINOGRAD_SAVINGS = {0: 1, 2: 36 / 16, 4: 144 / 36}


def load(case: str) -> workloads.Workload:
    if case not in workloads.CASES:
        from models import MODELS

        if case in MODELS:
            model, example = MODELS[case]()
            return workloads.Workload(model, [example], [])
    return workloads.load(case)


@torch.no_grad()
def profile(case: str, precision: str, operations: dict[str, float], bandwidth: float) -> dict[str, Any]:
    work = load(case)
    traced = trace(work.model, Signature.of(work.model), work.samples[:1], None)
    graph, inputs = fold_constants(traced.reference.entry.graph), traced.samples[0]
    graph = replace(graph, balances=balances(graph, [(inputs, {})]))
    nodes = {node.name: node for node in graph.nodes}
    program = Program(graph, dict.fromkeys(nodes, precision), host_target(precision != "fp32"))
    runs = [program.time_steps(inputs, {}) for _ in range(25)]
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for timings in zip(*runs, strict=True):
        step, name = timings[0][0], timings[0][0].kernel.name
        flops, moved = 0.0, sum(b.numel * b.dtype.itemsize for b in set(step.buffers) if b.constant is None)
        if name in ("linear", "attention", *IN_FP32):
            weights = [a for a in step.arguments if isinstance(a, Weights)]
            flops = (
                graph.flops(nodes[step.node])
                / WINOGRAD_SAVINGS[max((w.winograd for w in weights), default=0)]
            )
            moved = sum(4 * w.matrix.numel() / w.blocking.format.values_per_input_word for w in weights)
        arithmetic = "int16" if (name, precision) == ("attention", "int8") else precision.partition("-")[0]
        arithmetic = "fp32" if name in IN_FP32 else arithmetic
        for index, amount in enumerate(
            (statistics.median(s for _, s in timings), flops / operations[arithmetic], moved / bandwidth)
        ):
            totals[name][index] += amount
    whole = sum(seconds for seconds, _, _ in totals.values())
    rows = [
        {
            "kernel": name,
            "share_of_time": seconds / whole,
            "limit": "arithmetic" if computing > moving else "bandwidth",
            "share_of_peak": max(computing, moving) / seconds,
        }
        for name, (seconds, computing, moving) in sorted(totals.items(), key=lambda item: -item[1][0])
        if seconds > HOT * whole
    ]
    return {"case": case, "precision": precision, "latency_ms": whole * 1e3, "kernels": rows}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=list(workloads.CASES), metavar="CASE")
    parser.add_argument("--precision", action="append", choices=[precision.name for precision in FORMATS])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    operations, bandwidth = peaks.operations_per_second(), peaks.bytes_per_second()
    cases = [
        profile(c, p, operations, bandwidth) for c in options.cases for p in options.precision or ["int16"]
    ]
    if options.json:
        peak = {"operations_per_second": operations, "bytes_per_second": bandwidth}
        print(
            json.dumps(
                {"machine": workloads.machine(), "figures": "measured", **peak, "cases": cases}, indent=2
            )
        )
        return
    print(f"Measured on {workloads.machine()}, {host_target().name}, tile {host_target().tiles[0]}")
    print(
        "Peaks:",
        *(f"{name} {peak / 1e9:.0f} G/s," for name, peak in operations.items()),
        f"{bandwidth / 1e9:.0f} GB/s",
    )
    for case in cases:
        print("\n{case}, {precision}: {latency_ms:.2f} ms".format(**case))
        for row in case["kernels"]:
            print(
                "  {kernel:<16} {share_of_time:4.0%} of the time, {share_of_peak:4.0%} of the {limit}".format(
                    **row
                )
            )


if __name__ == "__main__":
    main()
