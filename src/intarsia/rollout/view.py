"""What both renderers share: the camera, the frames' size, and MuJoCo's list of what is visible."""

from typing import Any

import numpy as np

from intarsia.errors import InputError, suggest
from intarsia.rollout.physics import mujoco
from intarsia.rollout.protocols import Fields, whole

_MOST_PIXELS = 4096
_FREE = "free"
# Room for what is neither a geom nor a site, such as the segments of tendons.
_SPARE_GEOMS = 2000
_STAGES = mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight, mujoco.mj_flex, mujoco.mj_tendon


class View:
    """Through the named camera, or else the scene's first, or else MuJoCo's free one."""

    def __init__(self, model: Any, width: int, height: int, camera: str | None) -> None:
        if not isinstance(model, mujoco.MjModel):
            raise InputError(f"A renderer takes a simulator's .model, not {type(model).__name__}.")
        self.model, self.width, self.height = model, whole("The width", width), whole("The height", height)
        if max(width, height) > _MOST_PIXELS:
            raise InputError(f"A frame may have {_MOST_PIXELS} pixels a side, not {max(width, height)}.")
        self.fields: Fields = {"rgb": ((height, width, 3), np.uint8), "depth": ((height, width), np.float32)}
        names = [model.camera(number).name for number in range(model.ncam)]
        if camera is not None and camera not in (*names, _FREE):
            raise InputError(f"The scene has no camera {camera!r}. {suggest(camera, {*names, _FREE} - {''})}")
        self.camera = mujoco.MjvCamera()
        mujoco.mjv_defaultFreeCamera(model, self.camera)
        if camera in names or (camera is None and names):
            self.camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
            self.camera.fixedcamid = 0 if camera is None else names.index(camera)
        self.data, self._options = mujoco.MjData(model), mujoco.MjvOption()
        self._options.flags[mujoco.mjtVisFlag.mjVIS_RANGEFINDER] = False
        self.scene = mujoco.MjvScene(model, model.ngeom + model.nsite + 4 * model.nwrap + _SPARE_GEOMS)
        self.update()
        # The frustum never changes, and the pose is of use only for the free camera.
        self.eye = mujoco.mjv_averageCamera(*self.scene.camera)

    def update(self) -> None:
        """From the positions in `data`."""
        for stage in _STAGES:
            stage(self.model, self.data)
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(
            self.model, self.data, self._options, None, self.camera, everything, self.scene
        )
