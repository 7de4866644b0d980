import contextlib
import gc
import os
import signal
import sys
import tempfile
import uuid
from collections import Counter
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
from caches import SHARED, with_shared_kernels
from hypothesis import HealthCheck, settings

# With torch and transformers loaded, a full collection takes about a second.
gc.set_threshold(200_000)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
ACCELERATOR = Path(__file__).parent / "accelerator"
PLUGIN = ACCELERATOR / "plugin"
# They take long for how few tests they have.
SLOW_FILES = (
    *("test_memory_safety", "test_docs", "test_compare", "test_evolve_search", "test_pipeline_training"),
    *("test_pickling", "test_finetune_command", "test_precisions", "test_fleet_serving", "test_faults"),
)
# After torch's import, which would load the plugin.
sys.path.append(str(PLUGIN))


def pytest_addoption(parser):
    parser.addoption("--accelerator", action="store_true", help="Run tests/accelerator, and nothing else.")


def pytest_ignore_collect(collection_path, config):
    """An accelerator becomes the default device of its whole process, so its tests run apart."""
    if config.getoption("--accelerator"):
        return (collection_path.name.startswith("test_") and collection_path.parent != ACCELERATOR) or None
    return collection_path == ACCELERATOR or None


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no process is left working alone at the end."""
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.stem not in SLOW_FILES, -counts[item.path], item.path))


def pytest_configure(config):
    """Before collection, which may list the backends and so look for the user's evolved kernels."""
    if config.getoption("--accelerator"):
        _ensure_an_accelerator()
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    folder = tempfile.TemporaryDirectory(prefix="intarsia-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ.setdefault(SHARED, f"{folder.name}/shared")
    os.environ["INTARSIA_CACHE_DIR"] = with_shared_kernels(f"{folder.name}/cache")
    _add_to_childrens_path(Path(__file__).parent / "startup")
    os.environ["INTARSIA_DATA_DIR"] = f"{folder.name}/data"
    os.environ.pop("INTARSIA_CACHE_SIZE", None)
    # What zig builds once for a target is shared by all the workers, and by tests with a cache of their own.
    os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", f"{folder.name}/zig")


def _ensure_an_accelerator():
    import stand_in

    stand_in.enable()
    if stand_in.is_active():
        _add_to_childrens_path(PLUGIN)


def _add_to_childrens_path(folder):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))


@pytest.fixture(autouse=True)
def private_data(tmp_path_factory, monkeypatch):
    """One test's evolved kernels and predictors must not reach another's plans."""
    monkeypatch.setenv("INTARSIA_DATA_DIR", str(tmp_path_factory.getbasetemp() / "data" / uuid.uuid4().hex))


@pytest.fixture(autouse=True, scope="session")
def signals_as_at_a_terminal():
    """nohup and a shell's `&` ignore these signals, which the tests' commands would inherit."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def nursery():
    from intarsia.evolve.nursery import Nursery

    with contextlib.closing(Nursery()) as own:
        yield own
