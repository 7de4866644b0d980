"""One sentence a request, from many clients and from one, against direct calls and against other servers."""

import argparse
import importlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import workloads  # isort: skip
import llama_peer
import numpy as np
from arena import Arena
from generation import Files, medians
from serving_clients import embedding_request, relative_errors
from serving_servers import OURS, Figures, Peer, Server, described_use, llama_server, ours

import intarsia
from intarsia.timing import Estimate, alternate

CLIENTS, COUNT, ALONE, TOLERANCE = 32, 1000, 100, 1e-3
ENCODE, EXPORT = "encode", "Model.encode"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"


def artifact(work: Path) -> Path:
    if not (path := work / "minilm.intarsia").exists():
        llama_peer.run(sys.executable, "-m", "intarsia", "optimize", workloads.MINILM, "-o", path)
    return path


def original() -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(workloads.MINILM)


def sentences(plain: Any) -> list[str]:
    """Those that fit the model, since one server cuts the others where another refuses them."""
    texts = workloads.sentences()
    rows = zip(texts, plain.tokenizer(texts)["input_ids"], strict=True)
    return [text for text, ids in rows if len(ids) <= plain.max_seq_length][:COUNT]


def prepare_direct(name: str, path: Path, export: str, texts: list[str]) -> tuple[Any, Figures]:
    if name == ENCODE:
        encode = intarsia.load(path, model=original()).encode
    else:
        intarsia.export(path, export)
        sys.path.insert(0, export)
        encode = importlib.import_module("model").Model().encode

    def seconds(given: str | list[str]) -> float:
        began = time.perf_counter()
        encode(given)
        return time.perf_counter() - began

    def turn() -> Figures:
        rate = len(texts) / seconds(texts)
        return {"per_second": rate, "alone_ms": 1e3 * statistics.median(map(seconds, texts[:ALONE]))}

    return turn, {"embeddings": encode(texts)}


def peers(files: Files, infinity_pythons: list[str]) -> dict[str, Peer]:
    found, program = {}, llama_peer.build(files.work, "llama-server")
    slots = [f"-np {count} -c {512 * count}" for count in (8, 1, 2, 4, 16, 32)]
    for form in ("F16", "Q8_0"):
        llama_peer.convert(files.work, files.model, file := files / f"{form}.gguf")
        flags = f"--embeddings --cache-ram 0 --threads-http {CLIENTS + 2}"
        choices = [slots, ["-kvu", "-no-kvu"], ["-b 512 -ub 512", "-b 256 -ub 256", "-b 2048 -ub 2048"]]
        found[f"llama-server {form}"] = llama_server(program, file, flags, choices)
    for python in infinity_pythons:
        found |= _infinity(files, str(Path(python).absolute()))
    return found


def _infinity(files: Files, python: str) -> dict[str, Peer]:
    """Its ONNX engine takes OpenVINO wherever that is installed. So each of the two needs an environment."""
    command = [python, "-I", "-c", "from infinity_emb.cli import cli; cli()", "v2", "--device", "cpu"]
    command += ["--url-prefix", "/v1", "--served-model-name", "minilm", "--log-level", "error"]
    command += ["--no-model-warmup", "--no-trust-remote-code", "--no-bettertransformer"]
    sizes = [f"--batch-size {size}" for size in (4, 2, 8, 16, 32)]

    def plain(name: str, *flags: str) -> tuple[str, Peer]:
        threads = ["", "OMP_WAIT_POLICY=passive", "OMP_NUM_THREADS=1"]
        whole = [*command, "--model-id", workloads.MINILM, "--engine", *flags]
        return f"infinity {name}", Peer(whole, [sizes, threads], files / f"infinity {name}.log")

    def onnx(name: str, file: str) -> tuple[str, Peer]:
        """With optimum 2, it finds an ONNX file only in its own folder. A fused one goes in the cache."""
        from huggingface_hub import hf_hub_download

        (folder := files / file).mkdir(exist_ok=True)
        for each in (f"onnx/{file}.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"):
            if not (copy := folder / Path(each).name).exists():
                shutil.copy(hf_hub_download(ONNX_MODEL, each), copy)
        whole = ["env", "-C", folder, f"HF_HUB_CACHE={folder}.cache", *command, "--model-id", "."]
        whole += ["--engine", "optimum", "--pooling-method", "mean"]
        fused = ["--onnx-disable-optimize", "--no-onnx-disable-optimize"]
        return f"infinity {name}", Peer(whole, [fused, sizes], files / f"infinity {name}.log")

    providers = "import onnxruntime; print(onnxruntime.get_available_providers())"
    if "OpenVINO" in subprocess.check_output([python, "-I", "-c", providers], text=True):
        return dict([onnx("openvino", "model")])
    return dict(
        [
            plain("torch", "torch", "--dtype", "float32"),
            plain("torch bf16", "torch", "--dtype", "bfloat16"),
            plain("ctranslate2", "ctranslate2"),
            onnx("onnx", "model"),
            onnx("onnx int8", "model_quantized"),
        ]
    )


class Load:
    def __init__(self, texts: list[str], expected: np.ndarray) -> None:
        self._requests, self._expected = [embedding_request("minilm", text) for text in texts], expected

    def crowd(self, server: Server, count: int = COUNT) -> Figures:
        run = server.load(self._requests[:count], CLIENTS)
        found = np.stack([reply.embedding() for reply in run.replies])
        return {
            "per_second": len(found) / run.seconds,
            "clients_cores": run.cores,
            "others_cores": run.others,
            "error": float(relative_errors(found, self._expected[:count]).max()),
        }

    def trial(self, server: Server, _: int) -> Figures:
        self.crowd(server, 4 * CLIENTS)
        return self.crowd(server)

    def turn(self, server: Server) -> Figures:
        figures, alone = self.crowd(server), server.load(self._requests[:ALONE], 1).replies
        found = np.stack([reply.embedding() for reply in alone])
        return figures | {
            "alone_ms": 1e3 * statistics.median(reply.seconds for reply in alone),
            "error": max(figures["error"], float(relative_errors(found, self._expected[:ALONE]).max())),
        }


def _finalists(tuned: dict[str, Figures]) -> list[str]:
    """The two fastest, and the fastest within our tolerance."""
    ranked = sorted(tuned, key=lambda name: -tuned[name]["per_second"])
    exact = [name for name in ranked if tuned[name]["error"] <= TOLERANCE]
    return list(dict.fromkeys(ranked[:2] + exact[:1]))


def measure(options: argparse.Namespace) -> Iterator[Figures]:
    files, path, plain = Files(options.work, workloads.MINILM), artifact(options.work), original()
    texts = sentences(plain)
    expected = plain.encode(texts)
    load, others = Load(texts, expected), peers(files, options.infinity)
    tuned, failures = {}, {}
    for name, peer in others.items():
        try:
            tuned[name] = files.recall(f"{name}.serving", partial(peer.tune, load.trial))
        except (OSError, ValueError) as failure:
            failures[name] = str(failure)
    finalists, turns, errors = _finalists(tuned), dict[str, Callable[[], Any]](), {}
    with ExitStack() as stack:
        export = stack.enter_context(tempfile.TemporaryDirectory())
        for name in (ENCODE, EXPORT):
            arena = stack.enter_context(Arena(turn_s=None))
            arena.enter(name, partial(prepare_direct, name, path, f"{export}/minilm", texts))
            if arena.failures:
                sys.exit(f"A direct call failed: {arena.failures}")
            errors[name] = {"error": float(relative_errors(arena.facts[name]["embeddings"], expected).max())}
            turns[name] = lambda arena=arena, name=name: arena.race(1).rounds_ms[name][0]
        servers = {OURS: ours(path)} | {x: others[x].serving(tuned[x]["settings"]) for x in finalists}
        for name, starting in servers.items():
            load.crowd(server := stack.enter_context(starting))
            turns[name] = partial(load.turn, server)
        rounds = alternate(turns, options.rounds).rounds_ms
    rows = {}
    for name, each in rounds.items():
        rows[name] = tuned.get(name, {}) | medians(each) | errors.get(name, {})
        if name != OURS:
            pairs = list(zip(rounds[OURS], each, strict=True))
            rows[name]["speedup"] = vars(Estimate.of([a["per_second"] / b["per_second"] for a, b in pairs]))
            rows[name]["added_ms"] = vars(Estimate.of([a["alone_ms"] - b["alone_ms"] for a, b in pairs]))
    slower = {name: figures for name, figures in tuned.items() if name not in finalists}
    yield {"contenders": rows, "not_raced": slower, "failures": failures}


def described(row: Figures) -> Iterator[str]:
    yield f"MiniLM, {CLIENTS} clients that send one sentence each. Errors are against sentence-transformers."
    for name, each in (row["contenders"] | row["not_raced"]).items():
        line = f"  {name:<21} {each['per_second']:5.0f}/s, error {each['error']:.1e}"
        if "clients_cores" in each:
            line += f", {described_use(each)}"
        if "speedup" in each:
            line += "; ours is {median:.2f} ({low:.2f} to {high:.2f}) times as fast".format(**each["speedup"])
        yield line + "; from its trial, not raced" * (name in row["not_raced"])
        if "settings" in each:
            yield f"  {'':<21} {' '.join(each['settings'])}"
    yield from (f"  {name:<21} failed: {failure}" for name, failure in row["failures"].items())
    yield "One client alone, the median wait"
    for name, each in row["contenders"].items():
        added = "; ours takes {median:+.2f} ms ({low:+.2f} to {high:+.2f})"
        yield f"  {name:<21} {each['alone_ms']:5.2f} ms" + (
            added.format(**each["added_ms"]) if name != OURS else ""
        )
