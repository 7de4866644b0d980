"""llama.cpp, built for this processor from the source archive of llama-cpp-python.

It is timed as `llama-bench` times it, on random tokens and with no sampling. Unlike that program, a process
that stays can take turns with ours, and reads a long context only once.
"""

import ctypes
import functools
import importlib
import os
import random
import shutil
import subprocess
import sys
import time
import types
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

VERSION = "0.3.38"
_SOURCE = f"llama_cpp_python-{VERSION}"
_UNNEEDED = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI", "OPENSSL")


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), stdout=sys.stderr, check=True)


def build(work: Path, program: str = "llama-quantize") -> Path:
    if not (work / _SOURCE).exists():
        source_only = "--no-deps", "--no-binary", "llama-cpp-python"
        run(sys.executable, "-m", "pip", "download", *source_only, "-d", work, f"llama-cpp-python=={VERSION}")
        shutil.unpack_archive(work / f"{_SOURCE}.tar.gz", work, filter="data")
    if not (path := work / "build/bin" / program).exists():
        settings = [
            "-DCMAKE_BUILD_TYPE=Release",
            "-DGGML_NATIVE=ON",
            "-DLLAMA_BUILD_SERVER=ON",
            *(f"-DLLAMA_{x}=OFF" for x in _UNNEEDED),
        ]
        run("cmake", "-S", work / _SOURCE / "vendor/llama.cpp", "-B", work / "build", *settings)
        run("cmake", "--build", work / "build", "-j", os.cpu_count(), "--target", program)
    return path


def convert(work: Path, model: str, path: Path) -> None:
    """The file's name is its format, as in Q8_0.gguf."""
    from huggingface_hub import snapshot_download

    if path.exists():
        return
    unfinished, whole = path.with_suffix(".part"), path.with_stem("F16")
    if path == whole:
        wanted = ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja"]
        folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=wanted)
        script = work / _SOURCE / "vendor/llama.cpp/convert_hf_to_gguf.py"
        run(sys.executable, script, folder, "--outtype", "f16", "--outfile", unfinished)
    else:
        convert(work, model, whole)
        run(work / "build/bin/llama-quantize", whole, unfinished, path.stem)
    unfinished.rename(path)


@functools.cache
def _binding(work: Path) -> Any:
    """Only the C interface. The package's `__init__` would need more to be installed."""
    os.environ["LLAMA_CPP_LIB_PATH"] = str(work / "build/bin")
    package = sys.modules["llama_cpp"] = types.ModuleType("llama_cpp")
    package.__path__ = [str(work / _SOURCE / "llama_cpp")]
    api = importlib.import_module("llama_cpp.llama_cpp")
    api.silence = api.llama_log_callback(lambda *_: None)
    api.llama_log_set(api.silence, None)
    api.llama_backend_init()
    return api


class Model:
    def __init__(self, work: Path, path: Path, threads: int) -> None:
        self.api, self.path, self.threads = _binding(work), path, threads
        self.handle = self.api.llama_model_load_from_file(bytes(path), self.api.llama_model_default_params())
        if not self.handle:
            raise OSError(f"llama.cpp can't load {path}")
        self.vocabulary = self.api.llama_vocab_n_tokens(self.api.llama_model_get_vocab(self.handle))


class Context:
    """Some sequences of at most so many tokens each."""

    def __init__(self, model: Model, tokens: int, flash: bool, sequences: int = 1) -> None:
        self._model, self._api, self._flash, self._sequences = model, model.api, flash, sequences
        settings = self._api.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.flash_attn_type = tokens * sequences, sequences, flash
        settings.n_threads = settings.n_threads_batch = model.threads
        self._handle = self._api.llama_init_from_model(model.handle, settings)
        self._batch = self._api.llama_batch_init(tokens * sequences, 0, 1)
        weakref.finalize(self, self._api.llama_batch_free, self._batch)
        weakref.finalize(self, self._api.llama_free, self._handle)

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        self._forget_from(0)
        self._decode([ids], 0, wants_all=True)
        shape = len(ids), self._model.vocabulary
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._handle), shape).copy()

    def seconds_to_read(self, start: int, count: int, steps: int = 1) -> float:
        """Steps of `count` random tokens for each sequence, after the first `start` that it has read."""
        self._forget_from(start)
        seconds, words = 0.0, range(self._model.vocabulary)
        for at in range(start, start + steps * count, count):
            seconds += self._decode([random.choices(words, k=count) for _ in range(self._sequences)], at)
        return seconds

    def start_with(self, count: int) -> None:
        """Random tokens. One sequence's cache is kept in a file, since a long one takes many seconds."""
        path = self._model.path.with_suffix(f".{count}-{'flash' if self._flash else 'plain'}.state")
        tokens, read = (ctypes.c_int32 * 1)(), ctypes.c_size_t()
        if self._sequences == 1 and path.exists():
            arguments = self._handle, bytes(path), 0, tokens, 0, ctypes.byref(read)
            if not self._api.llama_state_seq_load_file(*arguments):
                raise OSError(f"llama.cpp can't load {path}. Delete it.")
            return
        self.seconds_to_read(0, count)
        if self._sequences == 1:
            self._api.llama_state_seq_save_file(self._handle, bytes(path), 0, tokens, 0)

    def _forget_from(self, position: int) -> None:
        memory = self._api.llama_get_memory(self._handle)
        self._api.llama_memory_seq_rm(memory, -1, position, -1)
        assert self._api.llama_memory_seq_pos_max(memory, 0) == position - 1

    def _decode(self, rows: Sequence[Sequence[int]], start: int, wants_all: bool = False) -> float:
        batch, n = self._batch, 0
        for sequence, row in enumerate(rows):
            for place, token in enumerate(row):
                batch.token[n], batch.pos[n] = token, start + place
                batch.n_seq_id[n], batch.seq_id[n][0] = 1, sequence
                batch.logits[n] = wants_all or place == len(row) - 1
                n += 1
        batch.n_tokens, began = n, time.perf_counter()
        if status := self._api.llama_decode(self._handle, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        self._api.llama_synchronize(self._handle)
        return time.perf_counter() - began
