"""The PIM compiler's gains, its predictor and its speed. All but the last are simulated.

python benchmarks/pim.py gains|llm|predictor|speed [--json]
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from intarsia.inputs.model_shape import load_shape
from intarsia.pim import predictor
from intarsia.pim.compiler import compile_kernel
from intarsia.pim.decode_step import decode
from intarsia.pim.kernels import make_kernel
from intarsia.pim.search import Search
from intarsia.pim.target import BUILT_IN, load_target
from intarsia.units import format_table

EXAMPLES = Path(__file__).parent.parent / "examples/pim"
# The kernels and shapes of DCC's evaluation.
KERNELS = {"attacc": ("attention", "gemv", "reduce"), "hbm-pim": ("gemv", "reduce", "add", "relu")}
HEADS = list(itertools.product((1, 4), (32, 64), (512, 4096)))
SHAPES = {
    "attention": [{"b": b, "h": h, "l": n, "d": 128} for b, h, n in HEADS],
    "gemv": [{"b": b, "h": h, "n": n, "k": 128} for b, h, n in HEADS],
    "other": [{"b": b, "n": n} for b, n in itertools.product((1, 2, 4), (1024, 2048, 4096))],
}
# The last two kinds were not among those that the predictor was trained on.
UNSEEN = (
    ("gemv", {"b": 8, "h": 8, "n": 4096, "k": 2048}),
    ("attention", {"b": 4, "h": 64, "r": 4, "l": 4096, "d": 160}),
    ("reduce", {"b": 512, "n": 100_000}),
    ("add", {"b": 64, "n": 100_000}),
    ("y[o,i] += w[o,c,k] * x[c,i+k]", {"o": 64, "i": 2048, "c": 64, "k": 9}),
    ("y[b,n] = a[b,n] * g[n] + s[n]", {"b": 512, "n": 8192}),
)


def gains():
    for name, kernels in KERNELS.items():
        target = load_target(name)
        for kernel in kernels:
            shapes = SHAPES.get(kernel, SHAPES["other"])
            found = [compile_kernel(make_kernel(kernel, own), target).to_dict() for own in shapes]
            row = {"target": name, "kernel": kernel}
            for peer in ("fixed_layout", "compute_only", "gpu"):
                ratios = [own[f"gain_over_{peer}"] for own in found]
                row[f"over_{peer}"] = statistics.geometric_mean(ratios)
            fixed = [own["gain_over_fixed_layout"] for own in found]
            yield row | {"least_over_fixed": min(fixed), "most_over_fixed": max(fixed)}


def llm():
    for model in ("gpt3-13b", "llama-33b"):
        shape = load_shape(str(EXAMPLES / f"{model}.json"))
        for step in decode(model, shape, load_target("attacc"), (1, 4), (512, 2048)).steps:
            yield {
                "model": model,
                "batch": step.batch,
                "length": step.length,
                "attention_over_fixed": step.attention_fixed_ms / step.attention_ms,
                "everything_over_fixed": step.everything_fixed_ms / step.everything_ms,
                "attention_over_gpu": step.gpu_ms / step.attention_ms,
                "everything_over_gpu": step.gpu_ms / step.everything_ms,
            }


def picks():
    """Each figure is the pick's speed as a share of the best draft's."""
    for name in BUILT_IN:
        target, random, shares = load_target(name), np.random.default_rng(7), []
        seen = list(predictor.training_nests(target))
        for text, largest in UNSEEN * 15:
            shape = {v: round(most ** random.uniform(0.5 * (most > 100), 1)) for v, most in largest.items()}
            for nest in make_kernel(text, shape).variants(target)[0]:
                assert nest not in seen
                search = Search(nest, target)
                ranked = search.ranked()
                pick = search.time(ranked[0]).total if len(ranked) else search.fixed.total
                lowest_bound = search.time(search.drafts.bound.argmin()).total
                search.time_shortlist()
                shortlist = search.times[search.best()].total
                search.time_all()
                best = search.times[search.best()].total
                shares.append([best / own for own in (pick, shortlist, lowest_bound)])
        (pick, shortlist, lowest_bound), worst = np.mean(shares, axis=0), np.min(shares, axis=0)
        yield {
            "target": name,
            "nests": len(shares),
            "pick": pick,
            "worst_pick": worst[0],
            "shortlist": shortlist,
            "worst_shortlist": worst[1],
            "lowest_bound": lowest_bound,
        }


def speed():
    """Measured seconds for the whole command: with an empty cache, with a trained predictor, and again."""

    def seconds(cache, *arguments):
        started = time.perf_counter()
        command = [sys.executable, "-m", "intarsia", "pim", "compile", *arguments]
        subprocess.run(
            command, env=os.environ | {"INTARSIA_CACHE_DIR": cache}, capture_output=True, check=True
        )
        return time.perf_counter() - started

    for name, kernels in KERNELS.items():
        for kernel in kernels:
            given = kernel, "--target", name
            with tempfile.TemporaryDirectory() as cache:
                cold = seconds(cache, *given)
                trained, again = (seconds(cache, *given, "--shape", "b=2") for _ in range(2))
            yield {"target": name, "kernel": kernel, "cold_s": cold, "trained_s": trained, "again_s": again}


def main():
    parts = {"gains": gains, "llm": llm, "predictor": picks, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    rows, figures = list(parts[given.part]()), "measured" if given.part == "speed" else "simulated"
    cells = [[f"{own:.3f}" if isinstance(own, float) else str(own) for own in row.values()] for row in rows]
    table = "\n".join([f"The figures are {figures}.", *format_table([list(rows[0]), *cells], indent="")])
    print(json.dumps({"figures": figures, "rows": rows}, indent=2) if given.json else table)


if __name__ == "__main__":
    main()
