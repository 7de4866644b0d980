"""Whether plans that were made with no samples hold their tolerance on real and hard inputs.

Each model goes through `intarsia optimize`. Its artifact then runs on inputs that no plan has seen, and
each answer is compared with that of the model in PyTorch. It exits with 1 if any is over the tolerance.

    python benchmarks/accuracy.py [MODEL ...] [--against CHECKOUT] [--json]

With --against, another checkout of Intarsia does the same, and the two plans race on some of those inputs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import workloads  # isort: skip
import recordings
import torch
import transformers
from arena import SOURCE, Arena

import intarsia

MODELS = {
    workloads.MINILM: ("text", "AutoModel"),
    "microsoft/resnet-50": ("image", "AutoModelForImageClassification"),
    "facebook/dinov2-small": ("image", "AutoModel"),
    "openai/whisper-tiny": ("audio", "AutoModelForSpeechSeq2Seq"),
    "distilbert/distilgpt2": ("text", "AutoModelForCausalLM"),
}
TOLERANCE = 1e-3
TURN_S = 0.3
TIMED = {"text": 12, "image": 12, "audio": 3}


def calls_for(name: str) -> list[tuple[str, workloads.Inputs]]:
    """Each input's kind and tensors, from the model's own tokenizer or processor."""
    modality, config = MODELS[name][0], transformers.AutoConfig.from_pretrained(name)
    if modality == "text":
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        encode = partial(tokenizer, padding=True, truncation=True, max_length=512, return_tensors="pt")
    elif modality == "image":
        encode = partial(transformers.AutoImageProcessor.from_pretrained(name), return_tensors="pt")
    else:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)

        def encode(sounds: list[Any]) -> workloads.Inputs:
            features = extractor(sounds, sampling_rate=recordings.RATE, return_tensors="pt")
            return {**features, "decoder_input_ids": torch.tensor([[config.decoder_start_token_id]])}

    return [(kind, dict(encode(batch))) for kind, batch in recordings.batches(modality)]


def error(result: dict[str, Any], reference: dict[str, Any]) -> float:
    errors = []
    for name, want in reference.items():
        got, want = result[name].double(), want.double()
        if name == "logits":
            got, want = got - got.mean(-1, keepdim=True), want - want.mean(-1, keepdim=True)
        errors.append(float(((got - want).norm() / want.norm()).nan_to_num(1)))
    return max(errors)


def prepare(name: str, source: Path) -> tuple[Any, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.intarsia")
        command = [sys.executable, "-m", "intarsia", "optimize", name, "-o", path]
        folders = {"PYTHONPATH": str(source), "INTARSIA_CACHE_DIR": folder, "INTARSIA_DATA_DIR": folder}
        subprocess.run(command, env=os.environ | folders, check=True)
        fast = intarsia.load(path)
    model = getattr(transformers, MODELS[name][1]).from_pretrained(name).eval()
    model.config.use_cache = False
    calls = calls_for(name)
    errors = [(kind, error(fast(**inputs), model(**inputs))) for kind, inputs in calls]
    facts = {
        "inputs": len(errors),
        "over_tolerance": sum(found > TOLERANCE for _, found in errors),
        "worst_error": max(found for _, found in errors),
        "worst_by_kind": dict(sorted(errors, key=lambda pair: pair[1])),
        "plan_error": fast.plan.error,
    }
    timed = [inputs for _, inputs in calls[:: len(calls) // TIMED[MODELS[name][0]]]]
    return lambda: [fast(**inputs) for inputs in timed], facts


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    sources = {"ours": SOURCE} | ({"other": options.against / "src"} if options.against else {})
    with Arena(TURN_S) as arena:
        for label, source in sources.items():
            arena.enter(label, partial(prepare, name, source), source=source)
        if arena.failures:
            sys.exit(f"{name} failed: {arena.failures}")
        row = {"model": name, **arena.facts["ours"]}
        if options.against:
            slowdown = arena.race(options.rounds).speedup("other", over="ours")
            row |= {"other": arena.facts["other"], "time_against_other": vars(slowdown)}
    return row


def describe(facts: dict[str, Any]) -> str:
    kind = max(facts["worst_by_kind"], key=facts["worst_by_kind"].get)
    return (
        f"{facts['over_tolerance']} of {facts['inputs']} over; worst {facts['worst_error']:.1e} ({kind}); "
        f"the plan says {facts['plan_error']:.1e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="MODEL")
    parser.add_argument("--against", type=lambda text: Path(text).resolve(), metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--json", action="store_true")
    options, rows = parser.parse_args(), []
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(MODELS)}")
    for name in options.models:
        rows.append(row := measure(name, options))
        if not options.json:
            print(f"{name}: {describe(row)}", flush=True)
        if not options.json and options.against:
            ratio = "{median:.3f} ({low:.3f} to {high:.3f})".format(**row["time_against_other"])
            print(
                f"  The other checkout: {describe(row['other'])}\n  Ours takes {ratio} of its time",
                flush=True,
            )
    if options.json:
        print(json.dumps({"machine": workloads.machine(), "figures": "measured", "models": rows}, indent=2))
    else:
        print(f"\nAt a tolerance of {TOLERANCE:g}, measured on {workloads.machine()}")
    sys.exit(any(row["over_tolerance"] for row in rows))


if __name__ == "__main__":
    main()
