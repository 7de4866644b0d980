"""The cases of latency.py and encode.py, and text generation, in turns against another checkout of Intarsia.

    python benchmarks/regression.py CHECKOUT [CASE ...] [--backends eager,native] [--json]

Each side makes its own plan, and runs its own copy of those scripts. A ratio above 1 means we are slower.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import workloads  # isort: skip
import encode
import latency
import torch
from arena import Arena

import intarsia
from intarsia import files
from intarsia.timing import Estimate

ROOT = Path(__file__).resolve().parents[1]
TOLERANCE = 1e-3
CONTEXTS, NEW_TOKENS = (32, 1024), 32
TURN_S = dict.fromkeys(workloads.CASES, latency.TURN_S) | {"encode": 0, "generation": None}


def prepare(case: str, source: Path, folder: Path, options: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    assert Path(intarsia.__file__).is_relative_to(source)
    # Neither side may recall the other's plan.
    os.environ["INTARSIA_CACHE_DIR"] = str(files.cache_root() / "checkouts" / files.digest(source))
    backends = options.backends.split(",")
    intarsia.optimize = partial(intarsia.optimize, backends=backends, budget_s=options.budget)
    if case == "encode":
        return encode.prepare(encode.OURS, workloads.MINILM, TOLERANCE)
    settings = argparse.Namespace(artifact=None, budget=options.budget, model=workloads.SMOLLM)
    if case != "generation":
        return latency.prepare(
            case,
            folder / f"{files.digest(source)}.pt",
            partial(latency.ours, options=settings, tolerance=TOLERANCE),
        )
    settings.artifact = str(folder / "model.intarsia")
    command = ["-m", "intarsia", "optimize", settings.model, "-o", settings.artifact]
    command += ["--backends", options.backends, "--budget", str(2 * options.budget)]
    subprocess.run([sys.executable, *command], env=os.environ | {"PYTHONPATH": str(source)}, check=True)
    return prepare_generation(intarsia.load(settings.artifact))


def prepare_generation(fast: Any) -> tuple[Any, dict[str, Any]]:
    """Fresh random prompts keep prefixes from helping, and a penalty does that for drafts."""
    import transformers

    generate = partial(fast.generate, do_sample=False, eos_token_id=-1, repetition_penalty=2.0)

    def turn() -> dict[str, float]:
        times = {}
        for context in CONTEXTS:
            prompt, stamps = torch.randint(fast.config.vocab_size, (1, context)), []
            clock = SimpleNamespace(put=lambda _, to=stamps: to.append(time.perf_counter()), end=list)
            began = time.perf_counter()
            generate(
                prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKENS, streamer=clock
            )
            # The first stamp is the prompt's.
            times[f"first {context}"] = 1e3 * (stamps[1] - began)
            times[f"next {context}"] = 1e3 * (stamps[-1] - stamps[1]) / (NEW_TOKENS - 1)
        return times

    tokenizer = transformers.AutoTokenizer.from_pretrained(workloads.SMOLLM)
    inputs = tokenizer(" ".join(workloads.sentences()[:2]), return_tensors="pt")
    result = generate(**inputs, max_new_tokens=NEW_TOKENS, return_dict_in_generate=True, output_logits=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(workloads.SMOLLM, dtype=torch.float32)
    pair = torch.cat(result.logits), model(result.sequences[:, :-1]).logits[0, -NEW_TOKENS:]
    got, want = (logits.double() - logits.mean(-1, keepdim=True) for logits in pair)
    turn()
    return turn, {"error": float((got - want).norm() / want.norm())}


def measure(case: str, options: argparse.Namespace) -> dict[str, dict[str, float]]:
    with Arena(TURN_S[case]) as arena, tempfile.TemporaryDirectory() as folder:
        for name, source in {"ours": ROOT / "src", "other": options.checkout / "src"}.items():
            arena.enter(name, partial(prepare, case, source, Path(folder), options), source=source)
        if arena.failures:
            sys.exit(f"{case} failed: {arena.failures}")
        rounds = arena.race(options.rounds if TURN_S[case] else options.rounds // 3).rounds_ms
    ratios: dict[str, list[float]] = {}
    for ours, other in zip(rounds["ours"], rounds["other"], strict=True):
        for part, ms in ours.items() if case == "generation" else [("", ours)]:
            ratios.setdefault(f"{case} {part}".strip(), []).append(ms / (other[part] if part else other))
    errors = {f"{name}_error": facts["error"] for name, facts in arena.facts.items()}
    return {name: vars(Estimate.of(each)) | errors for name, each in ratios.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve(), metavar="CHECKOUT")
    parser.add_argument("cases", nargs="*", default=list(TURN_S), metavar="CASE")
    parser.add_argument("--backends", default="eager,native")
    parser.add_argument("--budget", type=float, default=60, help="seconds for each plan")
    parser.add_argument("--rounds", type=int, default=27, help="a third as many for encode and generation")
    parser.add_argument("--json", action="store_true")
    options, rows = parser.parse_args(), {}
    if unknown := set(options.cases) - TURN_S.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(TURN_S)}")
    line = "{median:.3f} ({low:.3f} to {high:.3f}); error {ours_error:.1e}, against {other_error:.1e}"
    for case in options.cases:
        rows |= (measured := measure(case, options))
        for name, row in () if options.json else measured.items():
            print(f"{name:<22} {line.format(**row)}", flush=True)
    if options.json:
        print(json.dumps({"machine": workloads.machine(), "figures": "measured", "cases": rows}, indent=2))
    else:
        print(f"\nOur time as a share of the other's, measured on {workloads.machine()}")


if __name__ == "__main__":
    main()
