"""MuJoCo's own renderer, one environment at a time."""

import copy
import importlib
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from intarsia.errors import BackendError, InputError, summarize
from intarsia.rollout.physics import mujoco
from intarsia.rollout.protocols import Array
from intarsia.rollout.view import View


class OpenGLRenderer:
    """`effects` are shadows, reflections and multisampling, which are very slow in software."""

    def __init__(
        self,
        model: Any,
        width: int = 128,
        height: int = 128,
        *,
        camera: str | None = None,
        effects: bool = False,
    ) -> None:
        view = self._view = View(model := copy.copy(model), width, height, camera)
        self.fields = view.fields
        model.vis.global_.offwidth, model.vis.global_.offheight = width, height
        if not effects:
            model.vis.quality.shadowsize = model.vis.quality.offsamples = 0
            for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
                view.scene.flags[flag] = False
        try:
            # Without a choice by the user, MuJoCo would want a window.
            is_headless = sys.platform == "linux" and not os.environ.get("MUJOCO_GL")
            platform = importlib.import_module("mujoco.egl") if is_headless else mujoco
            self._gl = platform.GLContext(width, height)
            with self._gl.as_current():
                self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
                mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        except Exception as error:
            raise BackendError(
                f"OpenGL can't start ({summarize(error)}). On Debian, install libegl1, libegl-mesa0, "
                "libopengl0 and libgl1-mesa-dri."
            ) from error
        self._context.readDepthMap = mujoco.mjtDepthMap.mjDEPTH_ZEROFAR
        self._viewport = mujoco.MjrRect(0, 0, width, height)
        self._rgb, self._depth = (np.empty(*view.fields[name]) for name in ("rgb", "depth"))

    def render(self, envs: slice, state: Mapping[str, Array], frames: Mapping[str, Array]) -> None:
        if self._gl is None:
            raise InputError("The renderer was closed with its rollout. Make a new one.")
        view, positions = self._view, {name: state[name] for name in ("qpos", "mocap_pos", "mocap_quat")}
        with self._gl.as_current():
            for row, (rgb, depth) in enumerate(zip(frames["rgb"], frames["depth"], strict=True)):
                for name, values in positions.items():
                    getattr(view.data, name)[...] = values[row]
                view.update()
                mujoco.mjr_render(self._viewport, view.scene, self._context)
                mujoco.mjr_readPixels(self._rgb, self._depth, self._viewport, self._context)
                rgb[...], depth[...] = self._rgb[::-1], self._depth[::-1]
        # The buffer runs from 1 at the near plane to 0 at the far one.
        near, far, depth = view.eye.frustum_near, view.eye.frustum_far, frames["depth"]
        if view.eye.orthographic:
            depth[...] = far - depth * (far - near)
        else:
            depth[...] = near * far / (near + depth * (far - near))

    def close(self) -> None:
        if self._gl is not None:
            with self._gl.as_current():
                self._context.free()
            self._gl.free()
            self._gl = None
