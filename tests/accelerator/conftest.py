import pytest
import stand_in
import torch

from intarsia.hardware.accelerators import choose_device


@pytest.fixture
def device():
    return choose_device(None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("stand_in_only") and not stand_in.is_active():
        pytest.skip("needs the stand-in")
    if stand_in.is_active():
        stand_in.reset()
