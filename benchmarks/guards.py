"""What obeying the kernel contracts costs: each backend with its guards, raced against itself without.

    python benchmarks/guards.py [--backends A,B] [--json]

The model is all-MiniLM-L6-v2 with dynamic shapes, at batch 1 and 128 tokens.
"""

import argparse
import json
from dataclasses import asdict
from functools import partial

import torch

from intarsia.api.jobs import job_from_source
from intarsia.cli.output import working
from intarsia.graph.interpreter import fold_constants
from intarsia.hf.sources import load_source
from intarsia.inputs import builtin
from intarsia.placement.job import capture_whole
from intarsia.runtime.executable import Choice, Executable, obey, probe
from intarsia.timing import alternate, take_turn

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = {"batch": 1, "length": 128}


@torch.no_grad()
def measure(names: list[str], rounds: int) -> dict[str, dict[str, object]]:
    source = load_source(MODEL)
    entry = capture_whole(job_from_source(source, []), bounded=False).entry
    text = " ".join(item.content for item in builtin.samples("text"))
    tokens = source.processor.tokenizer(
        text, truncation=True, max_length=SIZES["length"], return_tensors="pt"
    )
    graph, inputs, results = fold_constants(entry.graph), entry.signature.flatten(dict(tokens)), {}
    for name in names:
        cover = (Choice(name),) * len(graph.nodes)
        faults = probe(graph, cover)
        modules = {
            "bare": Executable(graph, cover),
            "guarded": Executable(graph, *obey(graph, cover, faults)),
        }
        race = alternate(
            {k: partial(take_turn, partial(m, inputs, SIZES), 0.04) for k, m in modules.items()}, rounds
        )
        results[name] = {
            "faulty_nodes": len(faults),
            "time_ratio": asdict(race.speedup("bare", over="guarded")),
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backends", default="native,onnxruntime,openvino,inductor")
    parser.add_argument("--rounds", type=int, default=61)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with working():
        results = measure(options.backends.split(","), options.rounds)
    if options.json:
        print(json.dumps({"model": MODEL, "figures": "measured", "backends": results}, indent=2))
        return
    print("backend      nodes guarded or moved  measured time with guards / without (95% interval)")
    for name, result in results.items():
        ratio = "{median:.3f} ({low:.3f} to {high:.3f})".format(**result["time_ratio"])
        print(f"{name:<12} {result['faulty_nodes']:<23} {ratio}")


if __name__ == "__main__":
    main()
