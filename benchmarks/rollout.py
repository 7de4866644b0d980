"""Rollouts: overlap against serial and against its ceiling, `auto` where overlap is useless, and memory.

python benchmarks/rollout.py [overlap|small|auto|memory] [--renderer vulkan|opengl] [--json]

A software renderer's threads are fixed when it starts, so each setting has a process of its own.
"""

import argparse
import contextlib
import functools
import hashlib
import json
import os
import statistics
import time

from intarsia import rollout, timing
from intarsia.hardware.memory import resident_bytes
from intarsia.processes.child import Child
from intarsia.rollout.policies import sweeping
from intarsia.units import format_table

STEPS, ROUNDS = 60, 7
LOOPS = {"data": "generate", "rl": "interact"}
# Environments, a frame's side, substeps and steps.
LOPSIDED = {
    "tiny": (2, 16, 1, 1000),
    "small": (8, 32, 5, 200),
    "mostly physics": (4, 16, 100, 60),
    "mostly drawing": (8, 192, 1, 60),
}


def make(renderer, mode, envs, side, substeps):
    simulator = rollout.MujocoSimulator(None, envs, substeps=substeps)
    if renderer == "vulkan":
        drawer = rollout.VulkanRenderer(simulator.model, envs, side, side)
    else:
        drawer = rollout.OpenGLRenderer(simulator.model, side, side)
    return rollout.Rollout(simulator, drawer, mode=mode, episode_steps=50)


def one_run(renderer, threads, request):
    """A new rollout each time, so that `auto` pays for its trials. The policy looks at frames if it may."""
    if threads is not None:
        os.environ["LP_NUM_THREADS"] = str(threads)
    loop, mode, *sizes, steps = request
    with make(renderer, mode, *sizes) as run:
        sweep = sweeping(run.simulator, 0)

        def policy(seen):
            return sweep(seen) * (seen["rgb"][:, ::8, ::8].mean(axis=(1, 2)) / 255 if loop == "rl" else 1)

        run.reset()
        started = time.perf_counter()
        for record in getattr(run, LOOPS[loop])(steps, policy):
            last = record
        ms = 1e3 * (time.perf_counter() - started) / steps
        return run.stats() | {
            "ms": ms,
            "last": hashlib.sha256(last["rgb"].tobytes() + last["qpos"].tobytes()).hexdigest(),
        }


@contextlib.contextmanager
def processes(renderer):
    """With no threads of its own, Mesa draws on one core."""
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(contextlib.closing(Child(functools.partial(one_run, renderer, threads))))
            for threads in (0, None)
        ]


def race(contenders):
    runs = {name: [] for name in contenders}

    def turn(name):
        child, request = contenders[name]
        runs[name].append(child.ask(request, 600))
        return runs[name][-1]["ms"]

    raced = timing.alternate({name: functools.partial(turn, name) for name in contenders}, ROUNDS)
    assert len({run["last"] for own in runs.values() for run in own}) == 1, "the modes' results differ"
    return raced, runs


def sides_ms(run):
    return [run["busy"][side] * run["ms"] for side in ("simulator", "renderer")]


def overlap(renderer, envs=64, side=96):
    with processes(renderer) as (one_core, all_cores):
        substeps = 10
        for _ in range(4):
            simulating, rendering = sides_ms(
                one_core.ask(["data", "serial", envs, side, substeps, STEPS], 600)
            )
            substeps = max(1, round(substeps * rendering / simulating))
        for loop in LOOPS:
            sizes = envs, side, substeps, STEPS
            contenders = {mode: (one_core, [loop, mode, *sizes]) for mode in ("serial", "overlap", "auto")}
            contenders |= {
                f"{mode}_all_cores": (all_cores, [loop, mode, *sizes])
                for mode in ("serial", "overlap", "auto")
            }
            raced, runs = race(contenders)
            simulating, rendering = map(statistics.median, zip(*map(sides_ms, runs["serial"]), strict=True))
            ceiling, gain = (
                (simulating + rendering) / max(simulating, rendering),
                raced.speedup("overlap", "serial"),
            )
            yield {
                "loop": loop,
                "substeps": substeps,
                "simulating_ms": simulating,
                "rendering_ms": rendering,
                "ceiling": ceiling,
                "share_of_ceiling": gain.median / ceiling,
                **{
                    f"{name}_over_serial": raced.speedup(name, "serial").median
                    for name in list(contenders)[1:]
                },
                "overlap_low": gain.low,
                "overlap_high": gain.high,
            }


def auto(renderer):
    with processes(renderer) as (_, all_cores):
        for case, sizes in LOPSIDED.items():
            for loop in LOOPS:
                raced, runs = race({mode: (all_cores, [loop, mode, *sizes]) for mode in ("serial", "auto")})
                gain, overlapped = (
                    raced.speedup("auto", "serial"),
                    sum(run["mode"] == "overlap" for run in runs["auto"]),
                )
                yield {
                    "case": case,
                    "loop": loop,
                    "auto_over_serial": gain.median,
                    "low": gain.low,
                    "high": gain.high,
                    "runs_overlapped": overlapped,
                }


def memory(renderer):
    for loop, method in LOOPS.items():
        with make(renderer, "overlap", 2, 16, 1) as run:
            records = getattr(run, method)(100_000, sweeping(run.simulator, 0))
            marks = (1_000, 10_000, 50_000, 100_000)
            yield {"loop": loop} | {
                f"mib_at_{own.step + 1}": resident_bytes() / 2**20 for own in records if own.step + 1 in marks
            }


def main():
    parts = {
        "overlap": overlap,
        "small": functools.partial(overlap, envs=32, side=64),
        "auto": auto,
        "memory": memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, nargs="?", default="overlap")
    parser.add_argument("--renderer", choices=("vulkan", "opengl"), default="vulkan")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    rows = list(parts[given.part](given.renderer))
    cells = [
        [key, *(f"{row[key]:.2f}" if isinstance(row[key], float) else str(row[key]) for row in rows)]
        for key in rows[0]
    ]
    print(
        json.dumps({"figures": "measured", "rows": rows}, indent=2)
        if given.json
        else "\n".join(format_table(cells, ""))
    )


if __name__ == "__main__":
    main()
