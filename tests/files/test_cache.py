"""The cache's size limit, and the data folder for what is not cache."""

import os
import shutil
import subprocess
import sys

import filelock
import pytest
import torch
from helpers import graph_of

from intarsia import IntarsiaError, files
from intarsia.files.leftovers import scratch_folder
from intarsia.native import library
from intarsia.native.c_kernel import Interface
from intarsia.native.targets import runnable_targets

KIB = 1024
READER = """
import sys
from intarsia import files
for turn in range(150):
    name = files.digest(turn % 40)
    path = files.cached_file("kernels", f"{name}.so", lambda path: path.write_text(name * 300))
    assert path.read_text() == name * 300
    files.remember("pieces", files.digest(turn, sys.argv[1]), name)
    assert files.recall("pieces", files.digest(turn, sys.argv[1])) in (None, name)
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INTARSIA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("INTARSIA_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("INTARSIA_CACHE_SIZE", "1MiB")
    return tmp_path / "cache"


def built(number, used=None):
    path = files.cached_file(
        "onnx", f"{files.digest(number)}.onnx", lambda path: path.write_bytes(bytes(100 * KIB))
    )
    if used is not None:
        os.utime(path, (used, used))
    return path


def old_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(600 * KIB))
    for aged in (path, path.parent):
        os.utime(aged, (1, 1))
    return path


def test_the_least_recently_used_entries_go_first(cache):
    files.remember("pieces", key := files.digest("often"), 1)
    os.utime(files.cache_folder("pieces") / f"{key}.json", (1, 1))
    paths = [built(number, used=10 + number) for number in range(8)]
    assert files.recall("pieces", key) == 1 and built(0) == paths[0]
    paths += [built(number, used=10 + number) for number in range(8, 20)]
    assert [number for number, path in enumerate(paths) if path.exists()] == [0, *range(12, 20)]
    assert files.recall("pieces", key) == 1
    assert len(list(paths[0].parent.iterdir())) <= 3 * 9
    assert sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) <= 1024 * KIB


def test_many_small_entries_keep_to_the_limit(cache, monkeypatch):
    monkeypatch.setenv("INTARSIA_CACHE_SIZE", "256KiB")
    for number in range(150):
        files.remember("pieces", files.digest(number), "x" * 4000)
        assert sum(path.stat().st_size for path in cache.rglob("*.json")) <= 256 * KIB
    assert files.recall("pieces", files.digest(149))


def test_eviction_spares_work_scratch_and_whatever_is_in_use(cache, monkeypatch):
    name, comparisons = files.digest("a"), files.cache_folder("compare")
    abandoned = old_file(comparisons / files.digest("b") / "cells.json")
    with (
        scratch_folder(files.cache_folder("scratch")) as scratch,
        filelock.FileLock(comparisons / f"{name}.lock"),
    ):
        places = (
            f"evolved/{name}.json",
            f"predictors/{name}.safetensors",
            f"compare/{name}/cells.json",
            "mine/a.txt",
        )
        spared = [built(0), old_file(scratch / name), *(old_file(cache / "v1" / place) for place in places)]
        monkeypatch.setenv("INTARSIA_CACHE_SIZE", "0")
        spared.append(built(1))
        assert all(path.exists() for path in spared) and not abandoned.parent.exists()


def test_processes_share_a_cache_that_is_always_full(cache, monkeypatch):
    monkeypatch.setenv("INTARSIA_CACHE_SIZE", "64KiB")
    readers = [subprocess.Popen([sys.executable, "-c", READER, name]) for name in "abc"]
    assert [reader.wait() for reader in readers] == [0, 0, 0]
    assert len(list(files.cache_folder("pieces").iterdir())) < 16


def test_a_limit_that_is_no_size_is_refused(cache, monkeypatch):
    monkeypatch.setenv("INTARSIA_CACHE_SIZE", "lots")
    with pytest.raises(IntarsiaError, match="INTARSIA_CACHE_SIZE is 'lots'"):
        files.recall("pieces", "key")


def add_kernel(source):
    graph = graph_of(torch.nn.ReLU(), torch.ones(2, 3))
    assert library.add(graph, [], source, Interface([], [], []), runnable_targets()[0].name)


def sources():
    return [evolved.kernel._text for evolved in library.kernels()]


def test_an_evolved_kernel_outlives_the_cache(cache):
    add_kernel("// found")
    shutil.rmtree(cache, ignore_errors=True)
    assert sources() == ["// found"]


def test_work_in_the_cache_moves_to_the_data_folder(cache, tmp_path, monkeypatch):
    add_kernel("// found")
    version, data = library.version(), tmp_path / "data"
    predictor = old_file(cache / "v1/predictors" / f"{files.digest('pair')}.safetensors")
    (data / "evolved").rename(cache / "v1/evolved")

    # Where it can't be moved, it stays in use.
    monkeypatch.setenv("INTARSIA_DATA_DIR", str(predictor / "no folder"))
    assert sources() == ["// found"] and predictor.exists()
    with pytest.raises(IntarsiaError, match="Set INTARSIA_DATA_DIR"):
        add_kernel("// lost")

    monkeypatch.setenv("INTARSIA_DATA_DIR", str(data))
    assert library.version() == version and not any(path.is_file() for path in cache.glob("v1/evolved/*"))
    shutil.rmtree(cache)
    assert sources() == ["// found"]
    assert (data / "predictors" / predictor.name).read_bytes() == bytes(600 * KIB)


def test_an_older_kernel_in_the_cache_replaces_no_newer_one(cache, tmp_path):
    add_kernel("// older")
    files.cache_folder("scratch")
    os.utime(next((tmp_path / "data/evolved").rename(cache / "v1/evolved").iterdir()), (1, 1))
    add_kernel("// newer")
    assert sources() == ["// newer"]
