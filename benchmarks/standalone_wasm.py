"""The contenders of `standalone.py` under Node: a `wasm32` export, and onnxruntime-web in fp32.

Each has one thread. Ours runs with Node's defaults. The peer also runs with V8's optimizing compiler
from the start, on the model as it is published for transformers.js and with its transformer fusions.
"""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import intarsia

DRIVER = Path(__file__).with_suffix(".mjs")
PEER, PUBLISHED = "onnxruntime-web@1.31.1", "Xenova/all-MiniLM-L6-v2"
# Node's options, and a file.
CONTENDERS = {
    "intarsia": ((), "wasm32"),
    "onnxruntime-web, fused": ((), "model.onnx"),
    "onnxruntime-web, fused, --no-liftoff": (("--no-liftoff",), "model.onnx"),
    "onnxruntime-web, published, --no-liftoff": (("--no-liftoff",), "published.onnx"),
}


def prepare(artifact: Path, folder: Path) -> None:
    """`folder` has the inputs and `model.onnx` already."""
    intarsia.export(artifact, folder / "wasm32", "wasm32")
    shutil.copyfile(hf_hub_download(PUBLISHED, "onnx/model.onnx"), folder / "published.onnx")
    options = ["--silent", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", folder]
    subprocess.run(["npm", "install", *options, PEER], check=True)
    inputs = np.load(folder / "inputs.npz")
    calls = [
        {name: {"data": x.ravel().tolist(), "shape": x.shape} for name, x in zip(inputs, call, strict=True)}
        for call in zip(*inputs.values(), strict=True)
    ]
    (folder / "inputs.json").write_text(json.dumps(calls))


def commands(folder: Path, turn_s: float) -> dict[str, list[Any]]:
    return {
        name: ["node", *options, DRIVER, folder, file, _answers(folder, name), str(turn_s)]
        for name, (options, file) in CONTENDERS.items()
    }


def results(folder: Path, name: str) -> dict[str, Any]:
    """What the contender answered as it started. The published file has only the first output."""
    calls = json.loads(_answers(folder, name).read_text())
    return {
        output: np.stack([np.reshape(call[output]["data"], call[output]["shape"]) for call in calls])
        for output in calls[0]
    }


def _answers(folder: Path, name: str) -> Path:
    return folder / f"answers-{list(CONTENDERS).index(name)}.json"
