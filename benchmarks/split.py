"""One model on unequal devices: splits, replicas, adaptation, the predictor and the solver.

Name the parts to run, or all of them do. `link` makes two network namespaces, and needs root.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import secrets
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial

import torch
import workloads
from parts import make_parser, run_parts

import intarsia
from intarsia.hardware.links import Link
from intarsia.placement.split.problem import HOST, Operator, Problem, Value
from intarsia.placement.split.solver import solve
from intarsia.timing import alternate

FIRST, SECOND = (f"cores:{core}" for core in sorted(os.sched_getaffinity(0))[:2])
UNEQUAL = {FIRST: ["native"], SECOND: ["onnxruntime"]}
ROUNDS, TURN_S = 7, 1.5


def optimize(work: workloads.Workload, devices: list[str], **options):
    options = {"objective": "throughput", "budget_s": 100, **options}
    return intarsia.optimize(
        work.model, (), work.samples[0], samples=work.samples[1:9], devices=devices, **options
    )


def pipeline_of(fast):
    return fast._entry_points["forward"]._pipeline


def interval_ms(fast, inputs: list[dict]) -> float:
    """The time between the results of `map`, once its pipeline has filled."""
    count = max(int(TURN_S * fast.plan.throughput_per_s), 16)
    ends = [time.perf_counter() for _ in fast.map(itertools.islice(itertools.cycle(inputs), count + 8))]
    return 1e3 * (ends[-5] - ends[3]) / count


def slowest_stage_ms(fast, inputs: list[dict]) -> float:
    """The busiest device's time for one request, when no other request is under way."""
    pipeline, entry, times = pipeline_of(fast), fast._entry_points["forward"].entry, []
    tensors = entry.signature.flatten(entry.signature.name((), inputs[0]))
    for _ in range(max(int(TURN_S * 1e3 / fast.plan.latency_ms), 5)):
        request = pipeline.submit(tensors, entry.sizes_for(tensors), lambda _: None)
        request.future.result()
        devices = request.deployed.devices
        times.append(
            max(sum(ms for n, ms in request.stage_ms.items() if devices[int(n)] == d) for d in devices)
        )
    return statistics.fmean(times)


@torch.no_grad()
def worst_error(fast, work: workloads.Workload) -> float:
    errors = []
    for inputs, result in zip(work.unseen[:8], fast.map(work.unseen[:8]), strict=True):
        errors.append(float((result[0] - (expected := work.model(**inputs)[0])).norm() / expected.norm()))
    return max(errors)


def against_one_device(work: workloads.Workload, devices: list[str], **options) -> dict:
    """The plan beside the best device that can serve alone, which has a module and a worker of its own."""
    with optimize(work, devices, **options) as fast:
        (chosen,) = fast.plan.spread.held.values()
        alone = [
            own for own in fast.plan.spread.layouts if own.name.endswith(" alone") and own.predicted_per_s
        ]
        best = max(alone, key=lambda own: own.throughput_per_s or own.predicted_per_s).name.split()[0]
        backends = options.get("backends", {})
        # Behind a slow link, the best single device is the source. `estimated_alone` shows the other.
        with optimize(
            work, [best], backends=backends.get(best) if isinstance(backends, dict) else backends
        ) as one:
            turns = {"plan": interval_ms, "stage": slowest_stage_ms}
            turns = {name: partial(turn, fast, work.unseen) for name, turn in turns.items()}
            race = alternate(turns | {"one": partial(interval_ms, one, work.unseen)}, ROUNDS)
        per_s = 1e3 / race.latency_ms("plan").median
        planned_ms = Counter()
        for stage in chosen.routes[0].stages:
            planned_ms[stage.device] += stage.ms
        return {
            "layout": chosen.name,
            "stages": [f"{s.device}: {s.ms:.1f} ms" for route in chosen.routes for s in route.stages],
            "error": worst_error(fast, work),
            "per_s": per_s,
            "of_predicted": per_s / chosen.predicted_per_s,
            "drift": race.latency_ms("stage").median / max(planned_ms.values()),
            "of_slowest_stage": race.speedup("plan", "stage").median if len(chosen.routes) == 1 else None,
            "best_single": best,
            "over_best_single": race.speedup("plan", "one").median,
            "estimated_alone": {own.name: own.predicted_per_s for own in alone},
        }


def weight_bytes(work: workloads.Workload) -> int:
    return sum(parameter.nbytes for parameter in work.model.parameters())


def unequal(cases: list[str]) -> dict:
    """The second core has another backend, and room for only 70% of the weights."""
    results = {}
    for case in cases:
        work = workloads.load(case)
        memory = {SECOND: int(0.7 * weight_bytes(work))}
        results[case] = against_one_device(work, [FIRST, SECOND], backends=UNEQUAL, memory=memory)
    return results


def equal(cases: list[str]) -> dict:
    return {
        case: against_one_device(workloads.load(case), [FIRST, SECOND], backends=["native"]) for case in cases
    }


class Camera(torch.nn.Module):
    """A 720p frame in, and an embedding out."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, frame: torch.Tensor) -> tuple[torch.Tensor]:
        pixels = torch.nn.functional.interpolate(frame.float(), (224, 224), mode="bilinear")
        return (self.model(pixels / 64 - 2).pooler_output,)


@contextlib.contextmanager
def two_hosts(rate: str) -> Iterator[list[list[str]]]:
    """For each of two network namespaces with a shaped link between them, the prefix that enters it."""
    names = [f"intarsia{os.getpid()}{side}" for side in "ab"]

    def ip(arguments: str) -> None:
        subprocess.run(["ip", *arguments.split()], check=True)

    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            for step in (f"address add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {step}")
            ip(f"netns exec {name} tc qdisc add dev wire root tbf rate {rate} burst 64kb latency 50ms")
        yield [["ip", "netns", "exec", name] for name in names]


def link(_: list[str]) -> dict:
    workloads.load("dinov2-small")  # The namespaces can't download it.
    os.environ["INTARSIA_WORKER_KEY"] = secrets.token_hex(16)
    with two_hosts("100mbit") as (board, server):
        serve = [
            sys.executable,
            "-m",
            "intarsia",
            "worker",
            "--host",
            "10.77.0.2",
            "--json",
        ]
        with subprocess.Popen([*server, *serve], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as worker:
            try:
                address = json.loads(worker.stdout.readline())["address"]
                inside = [*board, sys.executable, __file__, "--behind", address]
                return json.loads(subprocess.check_output(inside, env=os.environ | {"HF_HUB_OFFLINE": "1"}))
            finally:
                worker.terminate()


def behind_the_link(address: str) -> dict:
    work = workloads.load("dinov2-small")

    def frames(crops: list[dict]) -> list[dict]:
        large = (torch.nn.functional.interpolate(own["pixel_values"], (720, 1280)) for own in crops)
        return [{"frame": ((pixels + 2) * 64).clamp(0, 255).byte()} for pixels in large]

    work = workloads.Workload(Camera(work.model).eval(), frames(work.samples), frames(work.unseen[:8]))
    backends = {FIRST: ["eager"], f"{SECOND}@{address}": ["native"]}
    return {"camera": against_one_device(work, list(backends), backends=backends, source=FIRST, budget_s=150)}


def adaptive(cases: list[str]) -> dict:
    """Open-loop arrivals. The fixed plans are the adaptive module's own two, held still."""
    work = workloads.load(cases[0])
    memory = {SECOND: int(0.7 * weight_bytes(work))}
    with optimize(work, [FIRST, SECOND], objective="adaptive", backends=UNEQUAL, memory=memory) as fast:
        pipeline, draw = pipeline_of(fast), random.Random(0)
        both = dict(pipeline._layouts)
        policies = {"adaptive": both, **{name: {name: routes} for name, routes in both.items()}}
        means: dict[str, list[list[float]]] = {name: [] for name in policies}
        switches = []
        for number in range(ROUNDS):
            rates = {}
            for name in both:
                pipeline.use(policies[name])
                rates[name] = 1e3 / interval_ms(fast, work.unseen)
            # The high load is too much for the latency plan, and within the other's reach.
            low, high = 0.3 * rates["latency"], 0.65 * rates["latency"] + 0.35 * rates["throughput"]
            phases = [
                [draw.uniform(0.8, 1.2) / rate for _ in range(int(4 * rate))] for rate in (low, high, low)
            ]
            for name in (list(policies) * 2)[number % 3 :][:3]:
                pipeline.use(policies[name])
                means[name].append(replay(fast, work.unseen, phases))
                switches += [pipeline.monitor.switches] if pipeline.monitor else []
    results = {}
    for phase, label in enumerate(("low", "high", "low again")):
        ms = {name: statistics.median(own[phase] for own in rounds) for name, rounds in means.items()}
        better = min(both, key=ms.__getitem__)
        ratios = [
            ours[phase] / theirs[phase] for ours, theirs in zip(means["adaptive"], means[better], strict=True)
        ]
        results[label] = {f"{name}_ms": own for name, own in ms.items()} | {
            "over_better": statistics.median(ratios)
        }
    return results | {"switches": {"median": statistics.median(switches)}}


def replay(fast, inputs: list[dict], phases: list[list[float]]) -> list[float]:
    """Each phase's median latency, counted from when a request was due."""
    latencies: list[list[float]] = [[] for _ in phases]
    due, feed = time.perf_counter(), itertools.cycle(inputs)
    for own, gaps in zip(latencies, phases, strict=True):
        for gap in gaps:
            due += gap
            time.sleep(max(due - time.perf_counter(), 0))
            future = fast.submit(**next(feed))
            future.add_done_callback(lambda _, own=own, due=due: own.append(time.perf_counter() - due))
    pipeline_of(fast).drain()
    return [1e3 * statistics.median(own) for own in latencies]


def predictor(_: list[str]) -> dict:
    from split_predictor import evaluate

    return evaluate([FIRST, SECOND], {FIRST: ["eager"], SECOND: ["native"]})


def solver(_: list[str]) -> dict:
    """A chain with skips, in which each device is the faster one for some operators."""
    results = {}
    for objective, seed in itertools.product(("latency", "throughput"), range(3)):
        draw, count = random.Random(seed), 1500
        times = [draw.lognormvariate(-2, 1) for _ in range(count)]
        problem = Problem(
            ["a", "b"],
            [Operator((ms, ms * draw.lognormvariate(0.2, 0.5))) for ms in times],
            [
                Value(
                    n,
                    tuple({min(n + step, count - 1) for step in (1, draw.choice([1, 1, 3, 12]))}),
                    2 ** draw.randint(12, 22),
                )
                for n in range(count - 1)
            ],
            dict.fromkeys(itertools.permutations(range(HOST, 2), 2), Link(0.02, 1e7, 0.005)),
        )
        started = time.perf_counter()
        solved = solve(problem, objective)
        results[f"{objective}, seed {seed}"] = {
            "seconds": time.perf_counter() - started,
            "gap": 1 - solved.bound_ms / solved.ms,
        }
    return results


PARTS = {part.__name__: part for part in (unequal, equal, link, adaptive, predictor, solver)}


def main() -> None:
    parser = make_parser(__doc__, PARTS)
    parser.add_argument("--cases", default="minilm-1x128,resnet-50")
    parser.add_argument("--behind", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.behind:
        print(json.dumps(behind_the_link(options.behind)))
    else:
        run_parts(options, {name: partial(part, options.cases.split(",")) for name, part in PARTS.items()})


if __name__ == "__main__":
    main()
