"""MiniLM's latency on an idle machine, and beside as many busy processes as there are cores.

A fair share of the cores is then a half, so the least slowdown of a mean is 2. Each contender lives in a
process of its own, and idle and busy turns alternate.

    python benchmarks/contention.py [CASE] [--artifact minilm.intarsia] [--json]
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import workloads  # isort: skip
import peers
from arena import Arena

import intarsia
from intarsia.timing import Estimate

# Long enough for many of the scheduler's turns.
TURN_S = 0.4
STATISTICS = {"median": statistics.median, "mean": statistics.mean}


def ours(work: workloads.Workload, options: argparse.Namespace) -> peers.Runner:
    if options.artifact:
        return peers.called(intarsia.load(options.artifact))
    first, *samples = work.samples
    fast = intarsia.optimize(
        work.model, (), first, samples=samples, backends=["native"], budget_s=options.budget
    )
    print(fast.plan, file=sys.stderr)
    return peers.called(fast)


def prepare(case: str, build: Callable[[workloads.Workload], peers.Runner]) -> tuple[Any, dict[str, Any]]:
    work = workloads.load(case)
    call = build(work)(work.unseen[0])

    def turn() -> list[float]:
        call()
        ends = [time.perf_counter()]
        while ends[-1] < ends[0] + TURN_S:
            call()
            ends.append(time.perf_counter())
        return [(end - start) * 1e3 for start, end in itertools.pairwise(ends)]

    return turn, {}


@contextlib.contextmanager
def busy_processes() -> Iterator[None]:
    # Each ends by itself if this process is killed.
    spin = f"import os\nprint(flush=True)\nwhile os.getppid() == {os.getpid()}: sum(range(10**5))"
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-S", "-c", spin], stdout=subprocess.PIPE)
            )
            stack.callback(process.kill)
            process.stdout.readline()
        yield


def measure(options: argparse.Namespace) -> dict[str, Any]:
    builds = {"intarsia": partial(ours, options=options), "onnxruntime": peers.PEERS["onnxruntime"]}
    rounds = []
    with Arena(None) as arena:
        for name, build in builds.items():
            arena.enter(name, partial(prepare, options.case, build))
        if arena.failures:
            sys.exit(f"A contender failed: {arena.failures}")
        for _ in range(options.rounds):
            idle = arena.race(1).rounds_ms
            with busy_processes():
                rounds.append((idle, arena.race(1).rounds_ms))
    rows: dict[str, Any] = {name: {} for name in builds}
    for name, (label, statistic) in itertools.product(builds, STATISTICS.items()):
        idle_ms, busy_ms = (
            [statistic(turns[name][0]) for turns in side] for side in zip(*rounds, strict=True)
        )
        rows[name][label] = {
            "idle_ms": statistics.median(idle_ms),
            "busy_ms": statistics.median(busy_ms),
            "slowdown": vars(Estimate.of([busy / idle for idle, busy in zip(idle_ms, busy_ms, strict=True)])),
        }
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", nargs="?", default="minilm-1x128", metavar="CASE")
    parser.add_argument("--budget", type=float, default=20, help="seconds for Intarsia's plan")
    parser.add_argument("--artifact", help="time this artifact, instead of optimizing")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    rows = measure(options)
    if options.json:
        about = {"machine": workloads.machine(), "figures": "measured", "case": options.case}
        print(json.dumps({**about, "contenders": rows}, indent=2))
        return
    print(f"{options.case}, measured on {workloads.machine()}")
    print(f"{'':<21} {'idle ms':>8} {'busy ms':>8}  slowdown (95% interval)")
    for name, label in itertools.product(rows, STATISTICS):
        row = rows[name][label]
        slowdown = "{median:.2f} ({low:.2f} to {high:.2f})".format(**row["slowdown"])
        print(f"{name:<13} {label:<7} {row['idle_ms']:8.2f} {row['busy_ms']:8.2f}  {slowdown}")


if __name__ == "__main__":
    main()
