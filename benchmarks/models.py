"""Many architectures, each whole on the native backend, against ONNX Runtime and OpenVINO in fp32.

The models, from the files `*_models.py`, have their real sizes and random weights. Both peers read one
ONNX file, and the one to beat is the faster that gives the model's answer. Each contender has a process
of its own, and they take turns.

    python benchmarks/models.py [MODEL ...] [--onnx-files FOLDER] [--json]
    python benchmarks/models.py --refusals [MODEL ...]
"""

import argparse
import importlib
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import workloads  # isort: skip
import peers
import torch
from arena import ForkedArena
from workloads import Inputs

from intarsia import optimize
from intarsia.backends.native import Native
from intarsia.graph.capture import trace
from intarsia.graph.interpreter import fold_constants
from intarsia.graph.signature import Signature

MODELS = {
    name: build
    for path in sorted(Path(__file__).parent.glob("*_models.py"))
    for name, build in importlib.import_module(path.stem).MODELS.items()
}
PEERS = {"onnxruntime": peers.on_onnxruntime, "openvino": peers.on_openvino}
TOLERANCE, SAMPLES, TURN_S = 1e-3, 2, 0.1
# Slow models get fewer rounds, so that a race takes about this long.
RACE_S, FEWEST_ROUNDS = 6, 3
Prepared = tuple[Callable[[], object] | None, dict[str, Any]]


def another(example: Inputs, seed: int) -> Inputs:
    """Other values of the same kind. An index only shrinks, and masks, offsets and positions stay."""
    random = torch.Generator().manual_seed(seed)

    def vary(x: torch.Tensor) -> torch.Tensor:
        if x.numel() < 2 or x.dtype == torch.bool:
            return x
        if x.is_floating_point():
            return x.mean() + x.std() * torch.randn(x.shape, generator=random)
        if x.max() <= 1 or (x.diff() >= 0).all():
            return x
        return (x * torch.rand(x.shape, generator=random)).to(x.dtype)

    return {name: vary(x) for name, x in example.items()}


def error_of(results: Any, answers: list[Any]) -> float:
    """The largest relative L2 difference of any output."""
    errors = []
    for got, want in zip(results, answers, strict=True):
        got, want = torch.as_tensor(got).double(), torch.as_tensor(want).double()
        errors.append(
            torch.where(got == want, 0, got - want).norm() / want[want.isfinite()].norm().clamp(1e-30)
        )
    return float(torch.stack(errors).nan_to_num(1).max())


def onnx_path(folder: Path, name: str) -> Path:
    return folder / name / "model.onnx"


def export(name: str, folder: Path) -> Prepared:
    """Both peers' fusions were written for the tracing exporter, but that can't take every model."""
    torch.set_num_threads(1)
    model, example = MODELS[name]()
    if hasattr(model, "set_experts_implementation"):
        # ONNX has no grouped product. Traced as a loop, each expert still gets only its own rows.
        model.set_experts_implementation("eager")
    module, tensors = peers.Positional(model, list(example)), tuple(example.values())
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = onnx_path(Path(scratch), name)
        path.parent.mkdir()
        write = partial(
            torch.onnx.export, module, tensors, str(path), input_names=list(example), verbose=False
        )
        try:
            write(dynamo=False, opset_version=20)
        except Exception as failure:
            print(f"{name}: tracing failed, so torch.export is used: {str(failure)[:200]}", file=sys.stderr)
            write(dynamo=True)
        path.parent.rename(folder / name)
    return None, {}


def refusals(name: str) -> Prepared:
    model, example = MODELS[name]()
    graph = fold_constants(trace(model, Signature.of(model), [example], None).reference.entry.graph)
    refusal = Native().refusal
    found = Counter(f"{node.kind}: {why}" for node in graph.nodes if (why := refusal(node, graph)))
    return None, {"nodes": len(graph.nodes), "refused": dict(found)}


def ours(name: str, budget_s: float) -> Prepared:
    model, example = MODELS[name]()
    unseen, *samples = (another(example, seed) for seed in range(1, 2 + SAMPLES))
    fast = optimize(
        model, (), example, samples=samples, tolerance=TOLERANCE, backends=["native"], budget_s=budget_s
    )
    answers, plan = [x.numpy() for x in peers.tensors_in(model(**unseen))], fast.plan
    # Neighbours that differ only in their precision run as one call.
    backends = [piece.backend for piece in plan.pieces]
    pieces = [backend for n, backend in enumerate(backends) if not n or backend != backends[n - 1]]
    shares = Counter[str]()
    for piece in plan.pieces:
        shares[piece.precision] += piece.flops / max(sum(other.flops for other in plan.pieces), 1)
    return partial(fast, **unseen), {
        "pieces": backends if plan.needs_model else pieces,
        "is_whole": pieces == ["native"] and not plan.needs_model,
        "precisions": dict(shares),
        "error": error_of(peers.tensors_in(fast(**unseen)), answers),
        "refused": [f"{r.operator}: {r.reason}" for r in (*plan.refusals, *plan.guards)],
        "planned_ms": plan.latency_ms,
        "unseen": {key: x.numpy() for key, x in unseen.items()},
        "answers": answers,
    }


def peer(name: str, path: Path, unseen: dict[str, Any], answers: list[Any]) -> Prepared:
    call = PEERS[name](str(path))({key: torch.from_numpy(x) for key, x in unseen.items()})
    if (error := error_of(call(), answers)) > TOLERANCE:
        raise ValueError(f"its error is {error:.1e}. If the model has changed, delete {path.parent}")
    return call, {}


def measure(name: str, options: argparse.Namespace, export_failure: str | None) -> dict[str, Any]:
    with ForkedArena(TURN_S) as arena:
        arena.enter("intarsia", partial(ours, name, options.budget))
        row = {"model": name, **arena.facts.get("intarsia", {}), "failures": arena.failures}
        if arena.failures:
            return row
        check = onnx_path(options.onnx_files, name), row.pop("unseen"), row.pop("answers")
        if export_failure:
            arena.failures["ONNX export"] = export_failure
        else:
            arena.enter_together({rival: partial(peer, rival, *check) for rival in PEERS})
        affordable = int(RACE_S * 1e3 / (4 * row.pop("planned_ms")))
        try:
            race = arena.race(max(min(options.rounds, affordable), FEWEST_ROUNDS))
        except (EOFError, OSError):
            arena.failures["race"] = "a contender's process died"
            return row
    row["latency_ms"] = {contender: vars(race.latency_ms(contender)) for contender in race.rounds_ms}
    if speedups := {rival: race.speedup("intarsia", over=rival) for rival in PEERS if rival in arena.facts}:
        row["fastest_peer"] = min(speedups, key=lambda rival: speedups[rival].median)
        row["speedup"] = vars(speedups[row["fastest_peer"]])
    return row


def describe(row: dict[str, Any]) -> str:
    line = f"{row['model']:<20}"
    if "pieces" in row:
        pieces = ", ".join(f"{count} {backend}" for backend, count in Counter(row["pieces"]).items())
        line += f" {pieces:<10} {row['error']:.1e}"
    for contender in ("intarsia", *PEERS) if "latency_ms" in row else ():
        line += f" {row['latency_ms'].get(contender, {}).get('median', float('nan')):11.2f}"
    if "speedup" in row:
        line += "  {median:.2f} ({low:.2f} to {high:.2f})".format(**row["speedup"])
    line += "  " + ", ".join(f"{share:.0%} {name}" for name, share in row.get("precisions", {}).items())
    notes = [*row.get("refused", ()), *(f"{who} failed: {why}" for who, why in row["failures"].items())]
    return "\n    ".join([line, *notes])


def list_refusals(names: list[str], say: Callable[[str], None]) -> dict[str, Any]:
    rows = []
    for name in names:
        with ForkedArena(None) as arena:
            arena.enter(name, partial(refusals, name))
        rows.append(row := {"model": name, **arena.facts.get(name, {"failure": arena.failures.get(name)})})
        refused = sum(row.get("refused", {}).values())
        say(f"{name}: " + (row.get("failure") or f"{refused} of {row['nodes']} nodes are refused"))
        for reason, count in row.get("refused", {}).items():
            say(f"  {count:4} {reason}")
    return {"models": rows}


def race_all(names: list[str], options: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    folder, rows = options.onnx_files, []
    folder.mkdir(parents=True, exist_ok=True)
    # All exports come first, since nothing may run beside a timing.
    with ForkedArena(None) as exports:
        exports.enter_together(
            {n: partial(export, n, folder) for n in names if not onnx_path(folder, n).exists()}
        )
    say(f"Measured on {workloads.machine()}. Times are in ms, and intervals of 95%.")
    times = " ".join(f"{contender:>11}" for contender in ("intarsia", *PEERS))
    say(f"{'model':<20} {'pieces':<10} {'error':<7} {times}  speed-up")
    for name in names:
        started = time.monotonic()
        rows.append(measure(name, options, exports.failures.get(name)))
        rows[-1]["took_s"] = time.monotonic() - started
        say(describe(rows[-1]))
    whole = sum(row.get("is_whole", False) and row["error"] <= TOLERANCE for row in rows)
    summary: dict[str, Any] = {"models": len(rows), "whole_within_tolerance": whole}
    say(f"\n{whole} of {len(rows)} are one native piece within {TOLERANCE:g}.")
    if speedups := {row["model"]: row["speedup"]["median"] for row in rows if "speedup" in row}:
        slowest = min(speedups, key=speedups.__getitem__)
        mean = statistics.geometric_mean(speedups.values())
        summary |= {"raced": len(speedups), "geometric_mean": mean, "least": speedups[slowest]}
        say(f"Over {len(speedups)}: geometric mean {mean:.2f}, least {speedups[slowest]:.2f} ({slowest})")
    return {"machine": workloads.machine(), "figures": "measured", "summary": summary, "models": rows}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--refusals", action="store_true", help="only capture, and list what native refuses")
    parser.add_argument(
        "--onnx-files", type=Path, metavar="FOLDER", help="keep the exports here between runs"
    )
    parser.add_argument("--budget", type=float, default=60, help="seconds for each of Intarsia's plans")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(MODELS)}")
    names = options.models or list(MODELS)
    say = partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        options.onnx_files = options.onnx_files or Path(scratch)
        report = list_refusals(names, say) if options.refusals else race_all(names, options, say)
    if options.json:
        print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
