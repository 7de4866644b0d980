"""What talks to NVIDIA's drivers without PyTorch: `devices`, `lease` and the renderers."""

import ctypes.util
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import command, command_json

pytestmark = pytest.mark.gpu
SHAPES = Path(__file__).parents[1] / "scenes/shapes.xml"
RADIUS, HEIGHT, SIDE = 0.5, 2, 96
BALL = f"""<mujoco><visual><quality numslices="128" numstacks="128"/></visual><worldbody>
<camera pos="0 0 {HEIGHT}" fovy="60"/><geom type="plane" size="0 0 1" rgba="0 0 1 1"/>
<geom size="{RADIUS}" pos=".3 .2 0" rgba="1 0 0 1"/></worldbody></mujoco>"""


@pytest.fixture
def rollout():
    for package in ("mujoco", "wgpu"):
        pytest.importorskip(package)
    if not all(map(ctypes.util.find_library, ("vulkan", "EGL"))):
        pytest.skip("needs the loaders of Vulkan and EGL")
    from intarsia import rollout

    return rollout


def make(rollout, renderer, scene=None, size=(SIDE, SIDE), camera=None, **settings):
    simulator = rollout.MujocoSimulator(scene, 5)
    if renderer == "vulkan":
        drawer = rollout.VulkanRenderer(simulator.model, 5, *size, camera=camera)
    else:
        drawer = rollout.OpenGLRenderer(simulator.model, *size, camera=camera)
    return rollout.Rollout(simulator, drawer, **settings)


def test_devices_lists_the_card():
    found, name = command_json("devices"), torch.cuda.get_device_name(0)
    assert (found["devices"][1]["name"], found["devices"][1]["model"]) == ("cuda:0", name)
    for adapter in found["vulkan"]:
        if route := adapter["cuda_in_graphics"]:
            assert route["cuda_attribute"] is not None, "CUDA knows no card of this adapter's name"


@pytest.mark.skipif(not torch.version.cuda, reason="needs nvidia-smi")
def test_a_leased_command_computes_on_that_card_alone(tmp_path):
    script = "import os, torch; print(torch.ones(3).cuda().sum().item(), torch.cuda.device_count(), end=' ');"
    script += "print(os.environ['CUDA_VISIBLE_DEVICES'] == f'GPU-{torch.cuda.get_device_properties(0).uuid}')"
    lease = "lease", "cuda:0", "--state", tmp_path, "--", sys.executable, "-c", script
    done = command(*lease)
    assert done.stdout == "3.0 1 True\n", done.stderr
    assert "hidden" in command(*lease, CUDA_VISIBLE_DEVICES="").stderr


@pytest.mark.parametrize("renderer", ["vulkan", "opengl"])
def test_a_picture_is_what_rays_give(rollout, renderer):
    import mujoco

    with make(rollout, renderer, mujoco.MjModel.from_xml_string(BALL)) as run:
        seen = {name: run.reset()[name].copy() for name in ("rgb", "depth")}
    across = ((np.arange(SIDE) + 0.5) * 2 / SIDE - 1) * np.tan(np.pi / 6)
    rays = np.stack([*np.meshgrid(across, -across), np.full((SIDE, SIDE), -1)], axis=-1)
    to_centre = np.array([0.3, 0.2, -HEIGHT])
    lengths, along = (rays**2).sum(-1), rays @ to_centre
    reach = along**2 - lengths * (to_centre @ to_centre - RADIUS**2)
    depth = np.where(reach > 0, (along - np.sqrt(reach.clip(0))) / lengths, HEIGHT)
    assert np.isclose(seen["depth"], depth, 2e-2).mean() > 0.99
    assert (seen["rgb"].argmax(-1) == np.where(reach > 0, 0, 2)).mean() > 0.99


@pytest.mark.parametrize("camera", ["fixed", "flat", "lens", "riding", "free"])
def test_the_renderers_agree(rollout, camera):
    def last(renderer):
        with make(rollout, renderer, SHAPES, (100, 75), camera) as run:
            return run.step(0)

    ours, theirs = last("vulkan"), last("opengl")
    assert np.isclose(ours["depth"], theirs["depth"], 1e-2).mean() > 0.998
    assert abs(ours["rgb"].astype(int) - theirs["rgb"]).mean() < 6 < ours["rgb"].std()


@pytest.mark.parametrize("renderer", ["vulkan", "opengl"])
@pytest.mark.parametrize("loop", ["data", "rl"])
def test_overlap_gives_the_serial_runs_bits(rollout, renderer, loop):
    given = "rollout", "--steps", 20, "--size", "64x48", "--renderer", renderer, "--loop", loop, "--mode"
    serial, overlapped = (command_json(*given, mode) for mode in ("serial", "overlap"))
    assert overlapped["mode"] == "overlap" and overlapped["frames_sha256"] == serial["frames_sha256"]
