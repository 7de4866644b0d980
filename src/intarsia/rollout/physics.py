"""MuJoCo as a simulator."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

import numpy as np

from intarsia import files
from intarsia.errors import InputError, WorkerError, import_extra
from intarsia.rollout.protocols import Array, Fields, whole
from intarsia.rollout.ring import require_memory

mujoco = import_extra("mujoco", "rollout")
_batch = import_extra("mujoco.batch", "rollout")

_COPIED = ("time", "qpos", "qvel", "sensordata", "mocap_pos", "mocap_quat")
_POSED = ("geom", "site", "cam")
_CONTROL_PERIOD_S = 0.02
_UNSTABLE = [
    int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{quantity}")) for quantity in ("QPOS", "QVEL", "QACC", "CTRL")
]
_FULL = [int(mujoco.mjtWarning.mjWARN_CONTACTFULL), int(mujoco.mjtWarning.mjWARN_CNSTRFULL)]
_CURRENT = int(mujoco.mjtStage.mjSTAGE_VEL)


class MujocoSimulator:
    """`poses` has the position and the rotation matrix of each geom, then each site, then each camera."""

    def __init__(
        self,
        scene: Any = None,
        envs: int = 1,
        *,
        substeps: int | None = None,
        noise: float = 0.01,
        threads: int = 1,
    ) -> None:
        model = self.model = scene if isinstance(scene, mujoco.MjModel) else _load(scene)
        self.envs, self._noise = whole("The number of environments", envs), noise
        usual = max(1, round(_CONTROL_PERIOD_S / model.opt.timestep))
        self.substeps = whole("The number of substeps", usual if substeps is None else substeps)
        self.step_s: float = self.substeps * model.opt.timestep
        require_memory(self.envs * mujoco.MjData(model).nbuffer)
        self._batch = _batch.Batch(model, self.envs, whole("The number of threads", threads), persistent=True)
        limits = np.where(model.actuator_ctrllimited[:, None], model.actuator_ctrlrange, [-np.inf, np.inf])
        self.action_low, self.action_high = limits.T

        self._copied = {name: self._batch.bind(name) for name in _COPIED}
        self._posed = [[self._batch.bind(f"{kind}_x{part}") for part in ("pos", "mat")] for kind in _POSED]
        self.fields: Fields = {
            **{name: (array.shape[1:], array.dtype) for name, array in self._copied.items()},
            "poses": ((model.ngeom + model.nsite + model.ncam, 12), np.float32),
        }

    def reset(self, envs: Array, randoms: Sequence[np.random.Generator]) -> None:
        model, batch = self.model, self._batch
        batch.reset(envs, 0 if model.nkey else -1, mujoco.mjtStage.mjSTAGE_NONE)
        for env, random in zip(envs, randoms, strict=True):
            shift, push = random.uniform(-self._noise, self._noise, (2, model.nv))
            mujoco.mj_integratePos(model, self._copied["qpos"][env], shift, 1)
            self._copied["qvel"][env] += push
        with self._checked(envs):
            batch.forward(envs)

    def step(self, envs: Array, actions: Array) -> None:
        self._batch.ctrl[envs] = actions
        with self._checked(envs):
            self._batch.step(envs, self.substeps, _CURRENT)

    def write(self, envs: slice, state: Mapping[str, Array]) -> None:
        for name, values in self._copied.items():
            state[name][...] = values[envs]
        start = 0
        for positions, rotations in self._posed:
            poses = state["poses"][:, start : (start := start + positions.shape[1])]
            poses[..., :3], poses[..., 3:] = positions[envs], rotations[envs]

    @contextlib.contextmanager
    def _checked(self, envs: Array) -> Iterator[None]:
        """MuJoCo would reset an environment or drop its contacts and go on, and the data would hide it."""
        try:
            yield
        except _batch.SimulationError as error:
            raise WorkerError(str(error)) from error
        counts = self._batch.warning[envs][..., 1]
        for kinds, trouble in (
            (_UNSTABLE, "became unstable. Shorten the scene's timestep, or limit the actions"),
            (_FULL, "has no room for its contacts. Raise the scene's <size memory>"),
        ):
            for env in envs[counts[:, kinds].any(axis=1)]:
                raise WorkerError(f"The simulation of environment {env} {trouble}.")


def _load(scene: str | os.PathLike[str] | None) -> Any:
    if scene is None:
        return mujoco.MjModel.from_xml_string((resources.files("intarsia.rollout") / "tray.xml").read_text())
    if not (path := files.as_path(scene)).is_file():
        raise InputError(f"{path} is not a file. Give a scene in MuJoCo's XML, or none for the example.")
    try:
        if path.suffix.lower() == ".mjb":
            return mujoco.MjModel.from_binary_path(str(path))
        return mujoco.MjModel.from_xml_path(str(path))
    except (ValueError, mujoco.FatalError) as error:
        raise InputError(f"MuJoCo can't load {path}: {' '.join(str(error).split())}") from error
