import contextlib
import gc
import os
import signal
import tempfile
import uuid

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
from hypothesis import HealthCheck, settings

# With torch and transformers loaded, a full collection takes about a second.
gc.set_threshold(200_000)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--accelerator", action="store_true", help="Run tests/accelerator, and nothing else.")


def pytest_ignore_collect(collection_path, config):
    """An accelerator becomes the default device of its whole process, so its tests run apart."""
    is_for_accelerator = collection_path.parent.name == "accelerator"
    if collection_path.name.startswith("test_") and is_for_accelerator != config.getoption("--accelerator"):
        return True
    return None


def pytest_configure(config):
    """Before collection, which may list the backends and so look for the user's evolved kernels."""
    if not config.getoption("--accelerator"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    folder = tempfile.TemporaryDirectory(prefix="intarsia-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ["INTARSIA_CACHE_DIR"] = f"{folder.name}/cache"
    os.environ["INTARSIA_DATA_DIR"] = f"{folder.name}/data"
    os.environ.pop("INTARSIA_CACHE_SIZE", None)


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
    from intarsia.evolve.processes import Nursery

    with contextlib.closing(Nursery()) as own:
        yield own
