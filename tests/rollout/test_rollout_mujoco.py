"""Rollouts with MuJoCo and real graphics drivers, and the command."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

import mujoco
import numpy as np
import pytest
from helpers import command, command_json, in_process
from PIL import Image

from intarsia.errors import BackendError, InputError, WorkerError
from intarsia.hardware.graphics import find_graphics, graphics_lines
from intarsia.hardware.memory import resident_bytes
from intarsia.rollout import MujocoSimulator, OpenGLRenderer, Rollout, RolloutEnv, VulkanRenderer, dataset

SHAPES = Path(__file__).parents[1] / "scenes/shapes.xml"


def make(renderer, scene=None, envs=5, size=(40, 30), camera=None, **settings):
    simulator = MujocoSimulator(scene, envs, substeps=settings.pop("substeps", None))
    try:
        drawer = renderer(simulator.model, *[envs] * (renderer is VulkanRenderer), *size, camera=camera)
    except BackendError as error:
        pytest.skip(str(error))
    return Rollout(simulator, drawer, **settings)


@pytest.fixture
def drivers():
    for renderer in (VulkanRenderer, OpenGLRenderer):
        make(renderer).close()


@pytest.mark.parametrize("renderer", [VulkanRenderer, OpenGLRenderer])
@pytest.mark.parametrize("loop", ["generate", "interact"])
def test_overlap_gives_the_serial_runs_bits(renderer, loop):
    def policy(seen):
        return np.sin(seen["qpos"][:, 3:6] * 99 if loop == "generate" else seen["rgb"].sum(axis=(1, 2)))

    def run(mode):
        with make(
            renderer, mode=mode, episode_steps=5, task=lambda s: (0, s["qpos"][:, 0] > 0.01)
        ) as rollout:
            records = [{k: v.copy() for k, v in own.items()} for own in getattr(rollout, loop)(9, policy)]
        return {name: np.stack([own[name] for own in records]) for name in records[0]}

    serial, overlapped = run("serial"), run("overlap")
    assert all(serial[name].tobytes() == overlapped[name].tobytes() for name in serial)
    assert serial["terminated"].any() and serial["truncated"].any()
    assert len({frame.tobytes() for frame in serial["depth"].reshape(45, -1)}) == 45


def test_the_states_are_plain_mujocos_and_each_frame_is_of_its_own_step():
    with make(VulkanRenderer, envs=2, mode="overlap") as rollout, make(OpenGLRenderer) as other:
        data = mujoco.MjData(model := rollout.simulator.model)
        for record in rollout.generate(8, lambda seen: [0.2, -0.1, seen.step]):
            if record.step == 0:
                data.qpos, data.qvel = record["qpos"][1], record["qvel"][1]
            np.testing.assert_allclose(record["qpos"][1], data.qpos, atol=1e-6)
            frames = {name: np.empty_like(record[name]) for name in ("rgb", "depth")}
            other.renderer.render(record.envs, record, frames)
            assert np.isclose(record["depth"], frames["depth"], 1e-3).mean() > 0.998
            data.ctrl = record["action"][1]
            mujoco.mj_step(model, data, 10)


@pytest.mark.parametrize("camera", ["fixed", "flat", "lens", "riding", "free"])
def test_the_renderers_agree_on_every_shape_and_camera(camera):
    def last(renderer):
        with make(renderer, SHAPES, size=(100, 75), camera=camera) as rollout:
            return rollout.step(0)

    ours, theirs = last(VulkanRenderer), last(OpenGLRenderer)
    assert np.isclose(ours["depth"], theirs["depth"], 1e-2).mean() > 0.998
    assert abs(ours["rgb"].astype(int) - theirs["rgb"]).mean() < 6 < ours["rgb"].std()


@pytest.mark.parametrize("renderer", [VulkanRenderer, OpenGLRenderer])
def test_depth_is_the_distance_along_the_cameras_axis(renderer):
    scene = "<camera pos='0 0 2'/><geom type='plane' size='0 0 1'/>"
    scene += "<geom type='box' size='.1 .1 .5' pos='.2 .2 0'/>"
    with make(
        renderer, mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{scene}</worldbody></mujoco>")
    ) as own:
        depth = own.reset()["depth"][-1]
    assert depth[[0, -1, 10], [0, -1, 24]] == pytest.approx([2, 2, 1.5], 1e-4)


def test_it_is_a_gymnasium_vector_environment():
    from gymnasium.wrappers.vector import RecordEpisodeStatistics

    rollout = make(VulkanRenderer, mode="overlap", episode_steps=3, task=lambda _: (2, False))
    env = RecordEpisodeStatistics(RolloutEnv(rollout, ["rgb", "qpos"]))
    start, _ = env.reset(seed=3)
    steps = [env.step(env.action_space.sample()) for _ in range(4)]
    assert all(own[0] in env.observation_space for own in steps)
    assert [own[1][0] for own in steps] == [2, 2, 2, 0] and (steps[2][4]["episode"]["r"] == 6).all()
    assert (env.reset(seed=3)[0]["qpos"] == start["qpos"]).all() and (
        env.reset()[0]["qpos"] != start["qpos"]
    ).any()
    env.close()


def test_an_unstable_simulation_is_an_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scene = "<worldbody><body><joint name='j'/><geom size='.1'/></body></worldbody>"
    scene += "<actuator><motor joint='j'/></actuator>"
    with make(VulkanRenderer, mujoco.MjModel.from_xml_string(f"<mujoco>{scene}</mujoco>")) as rollout:
        with pytest.raises(WorkerError, match="environment 3 became unstable"):
            rollout.step([[0], [0], [0], [9e9], [0]])
        rollout.reset()
        assert rollout.step(0).step == 1


@pytest.mark.parametrize("loop", ["generate", "interact"])
def test_memory_stays_flat(loop):
    with make(VulkanRenderer, envs=2, size=(8, 8), substeps=1, mode="overlap") as rollout:
        records = getattr(rollout, loop)(1201, lambda _: 0)
        sizes = [resident_bytes() for own in records if own.step % 200 == 0]
    # A leak shows in every stretch, and an allocator's new block in one.
    assert np.median(np.diff(sizes[1:])) < 2**15


def test_a_renderer_survives_ctrl_c_and_says_when_it_is_closed(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with make(VulkanRenderer, mode="serial") as rollout:
        frames = rollout.reset(seed=1)["rgb"].copy()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(rollout.renderer, "_unpack", interrupt)
            next(rollout.generate(5, lambda _: 0))
        assert (rollout.reset(seed=1)["rgb"] == frames).all()
    with pytest.raises(InputError, match="closed with its rollout"):
        Rollout(rollout.simulator, rollout.renderer).reset()


def test_the_command_saves_what_it_hashes(drivers, tmp_path):
    (tmp_path / "agent.py").write_text("def act(seen): return seen['rgb'].mean(axis=(1, 2)) / 999")
    given = "rollout", "--steps", 7, "--envs", 3, "--size", "32x24", "--episode-steps", 3
    given += "--policy", f"{tmp_path}/agent.py:act"
    facts = command_json(*given, "--mode", "overlap", "-o", folder := tmp_path / "out")
    serial = in_process(*given, "--mode", "serial")
    frames, states, actions, starts = (
        np.load(folder / f"{own}.npy") for own in ("frames", "states", "actions", "episode_starts")
    )
    assert (facts["mode"], serial["mode"]) == ("overlap", "serial") and 0 < facts["busy"]["renderer"] <= 1
    assert facts["frames_sha256"] == serial["frames_sha256"] == hashlib.sha256(frames).hexdigest()
    assert facts["states_sha256"] == serial["states_sha256"] == hashlib.sha256(states).hexdigest()
    assert frames.shape == (7, 3, 24, 32, 3) and list(np.flatnonzero(starts[:, 0])) == [0, 4]
    np.testing.assert_allclose(actions, frames.mean(axis=(2, 3)) / 999)
    assert json.loads((folder / "rollout.json").read_text()) == {"version": 1, **facts}
    with Image.open(folder / "preview.gif") as preview:
        assert preview.n_frames > 1
    assert "step 6" in (folder / "report.html").read_text()

    (tmp_path / "broken.py").write_text("def act(seen): return 1 / (3 - seen.step)")
    with pytest.raises(InputError, match=r"ZeroDivisionError.*line 1"):
        in_process("rollout", "--policy", f"{tmp_path}/broken.py:act", "-o", tmp_path / "failed")
    assert not any((tmp_path / "failed").iterdir())
    with pytest.raises(InputError, match=r"holds rollout\.json already"):
        in_process("rollout", "--steps", 2, "-o", folder)
    assert (np.load(folder / "frames.npy") == frames).all()


def test_a_rollout_replaces_no_file_and_shares_no_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with dataset.new_folder(tmp_path) as scratch:
        (scratch / "actions.npy").write_text("first")
        with pytest.raises(InputError, match="Another rollout"):
            in_process("rollout", "--steps", 2, "-o", tmp_path)
    with pytest.raises(InputError, match=r"holds actions\.npy already"):
        in_process("rollout", "--steps", 2, "-o", tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "notes.txt": "mine",
        "actions.npy": "first",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["none.xml"], "is not a file"),
        ([__file__], "MuJoCo can't load"),
        (["--camera", "abov"], "Did you mean 'above'"),
        (["--size", "0x4"], "at least 1"),
        (["--loop", "rl", "--groups", 9], "9 groups of 8"),
    ],
)
def test_bad_arguments_are_explained(drivers, arguments, message):
    with pytest.raises(InputError, match=message):
        in_process("rollout", *arguments)


def test_without_a_vulkan_driver_it_says_that_it_uses_opengl(drivers):
    done = command("rollout", "--steps", 1, "--envs", 1, VK_ICD_FILENAMES=os.devnull)
    assert done.returncode == 0 and "Drawing with OpenGL. Vulkan can't start" in done.stderr


def test_devices_lists_the_adapter_that_draws():
    with make(VulkanRenderer) as rollout:
        assert rollout.renderer.adapter in [own["name"] for own in find_graphics()["vulkan"]]


NVIDIA_STAND_IN = r"""
#include <string.h>
int vkCreateInstance() { return 0; }
int vkEnumeratePhysicalDevices(void *instance, int *count, long *out) {
    *count = 2;
    if (out) out[0] = 1, out[1] = 2;
    return 0;
}
void vkGetPhysicalDeviceProperties(long gpu, int *out) {
    out[2] = 0x10de, out[4] = 2;
    strcpy((char *)(out + 5), gpu == 1 ? "New" : "Old");
}
int vkEnumerateDeviceExtensionProperties(long gpu, void *layer, int *count, char *out) {
    *count = gpu == 1 ? 2 : 1;
    if (out && gpu == 1) strcpy(out + 260, "VK_NV_external_compute_queue");
    return 0;
}
int cuInit() { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *gpu, int number) { *gpu = number; return 0; }
int cuDeviceGetName(char *name, int size, int gpu) { strcpy(name, gpu ? "Old" : "New"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int gpu) { *value = attribute == 138; return gpu; }
"""


def test_the_nvidia_probe_asks_for_both_parts_of_the_route(tmp_path, monkeypatch):
    for name in ("libvulkan.so.1", "libcuda.so.1"):
        build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name]
        subprocess.run(build, input=NVIDIA_STAND_IN, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    found = find_graphics()
    assert [set(own["cuda_in_graphics"].values()) for own in found["vulkan"]] == [{True}, {False}]
    assert (
        "not offered, for lack of VK_NV_external_compute_queue and CUDA's" in list(graphics_lines(found))[-1]
    )
