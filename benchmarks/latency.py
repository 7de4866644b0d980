"""Latency of Intarsia's plans against ONNX Runtime, OpenVINO and Inductor.

Each contender lives in a process of its own, uses all cores, and takes turns with the others. At each
tolerance, the peer to beat is the fastest that meets it on inputs that no plan was chosen on.

    python benchmarks/latency.py [CASE ...] [--tolerance 1e-3,1e-5,5e-2] [--json]
    python benchmarks/latency.py --artifact minilm.intarsia minilm-1x16 minilm-1x128 minilm-1x512

A CASE may also be any text encoder, as in intfloat/e5-small-v2@4x64. Those with random weights count in
the summary only if there are no others.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import workloads  # isort: skip
import peers
import torch
from arena import Arena

import intarsia

TURN_S = 0.2


def ours(work: workloads.Workload, options: argparse.Namespace, tolerance: float) -> peers.Runner:
    if options.artifact:
        return peers.called(intarsia.load(options.artifact))
    first, *samples = work.samples
    fast = intarsia.optimize(
        work.model, (), first, samples=samples, tolerance=tolerance, budget_s=options.budget
    )
    print(fast.plan, file=sys.stderr)
    return peers.called(fast)


def prepare(
    case: str, answers: Path, build: Callable[[workloads.Workload], peers.Runner]
) -> tuple[Any, dict[str, Any]]:
    """One contender's call, and how its answers compare with the model's."""
    work, error, agreeing = workloads.load(case), 0.0, []
    # The model's answers are the same for every contender, and slow to get.
    if not answers.exists():
        torch.save([dict(work.model(**inputs)) for inputs in work.unseen], answers)
    runner = build(work)
    for inputs, wanted in zip(work.unseen, torch.load(answers, mmap=True), strict=True):
        for got, (name, want) in zip(runner(inputs)(), wanted.items(), strict=True):
            got, want = torch.as_tensor(got).double(), want.double()
            if name == "logits":
                got, want = got - got.mean(-1, keepdim=True), want - want.mean(-1, keepdim=True)
                agreeing += (got.argmax(-1) == want.argmax(-1)).flatten().tolist()
            error = max(error, float(((got - want).norm() / want.norm()).nan_to_num(1)))
    top1 = {"top1_agreement": statistics.mean(agreeing), "top1_rows": len(agreeing)} if agreeing else {}
    return runner(work.unseen[0]), {"error": error, **top1}


def measure(case: str, options: argparse.Namespace) -> dict[str, Any]:
    plans = {f"intarsia {t:g}": partial(ours, options=options, tolerance=t) for t in options.tolerance}
    rivals = {name: build for name, build in peers.PEERS.items() if not name.startswith(tuple(options.skip))}
    with Arena(TURN_S) as arena, tempfile.TemporaryDirectory() as folder:
        builds = {
            name: partial(prepare, case, Path(folder, "answers.pt"), build)
            for name, build in (plans | rivals).items()
        }
        for name in [name for name in builds if name in plans or "autotuned" in name]:
            arena.enter(name, builds.pop(name))
        arena.enter_together(builds)
        if failed := plans.keys() & arena.failures.keys():
            sys.exit(f"Intarsia failed: {arena.failures[failed.pop()]}")
        race = arena.race(options.rounds)
    rows = {
        name: {"latency_ms": vars(race.latency_ms(name)), **facts}
        for name in plans | rivals
        if (facts := arena.facts.get(name))
    }
    verdicts = []
    for name, tolerance in zip(plans, options.tolerance, strict=True):
        within = {
            p: race.speedup(name, over=p) for p in rivals if p in rows and rows[p]["error"] <= tolerance
        }
        if not within:
            sys.exit(f"No peer meets {tolerance:g} on {case}. Skip fewer of them.")
        best = min(within, key=lambda peer: within[peer].median)
        verdicts.append(
            {
                "tolerance": tolerance,
                "within_tolerance": rows[name]["error"] <= tolerance,
                "fastest_peer": best,
                "speedup": vars(within[best]),
            }
        )
    return {"case": case, "contenders": rows, "failures": arena.failures, "verdicts": verdicts}


def show(case: dict[str, Any]) -> None:
    print(f"\n{case['case']:<22} {'ms (95% interval)':>26}  {'error':>7}  top-1")
    for name, row in case["contenders"].items():
        latency = "{median:.2f} ({low:.2f} to {high:.2f})".format(**row["latency_ms"])
        top1 = "{top1_agreement:.1%} of {top1_rows}".format(**row) if "top1_rows" in row else ""
        print(f"  {name:<20} {latency:>26}  {row['error']:.1e}  {top1}")
    for name, failure in case["failures"].items():
        print(f"  {name:<20} failed: {failure}")
    for verdict in case["verdicts"]:
        speedup = "{median:.2f} ({low:.2f} to {high:.2f})".format(**verdict["speedup"])
        note = "" if verdict["within_tolerance"] else ", but OVER THE TOLERANCE"
        print(f"  At {verdict['tolerance']:g}: {speedup} times {verdict['fastest_peer']}{note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=[*workloads.CASES, *workloads.UNTRAINED], metavar="CASE")
    parser.add_argument("--tolerance", type=lambda text: list(map(float, text.split(","))), default=[1e-3])
    parser.add_argument("--budget", type=float, default=120, help="seconds for each of Intarsia's plans")
    parser.add_argument("--artifact", help="time this artifact, instead of optimizing for each case")
    parser.add_argument("--skip", action="append", default=[], metavar="PEER", help="or its first word")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", action="store_true")
    options, cases = parser.parse_args(), []
    for case in options.cases:
        cases.append(measure(case, options))
        if not options.json:
            show(cases[-1])
    summary, counted = [], [case for case in cases if case["case"] not in workloads.UNTRAINED] or cases
    for index, tolerance in enumerate(options.tolerance):
        speedups = [case["verdicts"][index]["speedup"]["median"] for case in counted]
        summary.append(
            {
                "tolerance": tolerance,
                "cases": [case["case"] for case in counted],
                "geometric_mean": statistics.geometric_mean(speedups),
                "least": min(speedups),
            }
        )
    if options.json:
        print(
            json.dumps(
                {"machine": workloads.machine(), "figures": "measured", "summary": summary, "cases": cases},
                indent=2,
            )
        )
        return
    print(f"\nSpeed-up over the fastest peer, measured on {workloads.machine()}")
    print("  Of", ", ".join(summary[0]["cases"]))
    for row in summary:
        print("  At {tolerance:g}: geometric mean {geometric_mean:.2f}, least {least:.2f}".format(**row))


if __name__ == "__main__":
    main()
