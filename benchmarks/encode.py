"""`SentenceTransformer.encode` on 1,000 sentences of mixed lengths, against its backends and fastembed.

    python benchmarks/encode.py [--model ID] [--peer-python PATH] [--json]

Its `onnx` and `openvino` backends need an older transformers. For those, make an environment with
`pip install "sentence-transformers[onnx,openvino]" fastembed platformdirs`, and name its Python.
"""

import argparse
import json
import shutil
import sys
import tempfile
import timeit
from functools import partial
from typing import Any

import workloads  # isort: skip
import numpy as np
from arena import Arena

import intarsia

COUNT, OURS = 1000, "intarsia"
ONNX_FILES = (
    "onnx/model.onnx",
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
)


class FastEmbed:
    """It pads each batch and doesn't sort, so it gets its texts by length, in its fastest size of batch."""

    def __init__(self, model: str, samples: list[str]) -> None:
        from fastembed import TextEmbedding
        from huggingface_hub import hf_hub_download

        with tempfile.TemporaryDirectory() as folder:
            for file in ONNX_FILES:
                shutil.copy(hf_hub_download(f"Xenova/{model.rpartition('/')[2]}", file), folder)
            self._model = TextEmbedding(model, specific_model_path=folder)

        def seconds(size: int) -> float:
            return min(timeit.repeat(partial(self.encode, samples, size), number=1, repeat=2))

        self._size = min((4, 8, 16, 32, 64), key=seconds)

    def encode(self, texts: list[str], size: int | None = None) -> np.ndarray:
        order = np.argsort(list(map(len, texts)))
        vectors = self._model.embed([texts[at] for at in order], size or self._size)
        return np.stack(list(vectors))[np.argsort(order)]


def prepare(name: str, model: str, tolerance: float) -> tuple[Any, dict[str, Any]]:
    from sentence_transformers import SentenceTransformer

    texts, plain = workloads.sentences(), SentenceTransformer(model)
    samples, texts = texts[COUNT : COUNT + 32], texts[:COUNT]
    if name == OURS:
        encoder = intarsia.optimize(plain, samples=samples, tolerance=tolerance)
    elif name == "fastembed":
        encoder = FastEmbed(model, texts[::3])
    else:
        backend, *precision = name.split()
        settings = {"ov_config": {"INFERENCE_PRECISION_HINT": "f32"}} if precision else {}
        encoder = SentenceTransformer(model, backend=backend, model_kwargs=settings)
    expected, lengths = plain.encode(texts), list(map(len, plain.tokenizer(texts)["input_ids"]))
    errors = np.linalg.norm(encoder.encode(texts) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    tokens = {"least": min(lengths), "mean": float(np.mean(lengths)), "most": max(lengths)}
    return partial(encoder.encode, texts), {"error": float(errors.max()), "tokens": tokens}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=workloads.MINILM)
    parser.add_argument("--tolerance", type=float, default=1e-3)
    parser.add_argument("--peer-python", default=sys.executable, metavar="PATH")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with Arena(turn_s=0) as arena:
        for name in (OURS, "torch", "onnx", "openvino", "openvino f32", "fastembed"):
            python = sys.executable if name in (OURS, "torch") else options.peer_python
            arena.enter(name, partial(prepare, name, options.model, options.tolerance), python)
        if OURS in arena.failures:
            sys.exit(f"Intarsia failed: {arena.failures[OURS]}")
        race = arena.race(options.rounds)
    rows = {
        name: {
            "per_second": COUNT * 1e3 / race.latency_ms(name).median,
            "speedup": vars(race.speedup(OURS, over=name)),
            **facts,
        }
        for name, facts in arena.facts.items()
    }
    if options.json:
        print(
            json.dumps(
                {
                    "machine": workloads.machine(),
                    "figures": "measured",
                    "contenders": rows,
                    "failures": arena.failures,
                },
                indent=2,
            )
        )
        return
    tokens = "{least} to {most} tokens, {mean:.0f} on average".format(**rows[OURS]["tokens"])
    print(f"{options.model}, {COUNT} sentences of {tokens}, measured on {workloads.machine()}")
    for name, row in rows.items():
        speedup = "Intarsia is {median:.2f} ({low:.2f} to {high:.2f}) times as fast".format(**row["speedup"])
        print(f"  {name:<13} {row['per_second']:5.0f}/s, error {row['error']:.1e}", speedup * (name != OURS))
    for name, failure in arena.failures.items():
        print(f"  {name:<13} failed: {failure}")


if __name__ == "__main__":
    main()
