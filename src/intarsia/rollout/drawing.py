"""A scene as the tables that `scene.wgsl` reads. None of them changes from step to step."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from intarsia.errors import InputError, warn_of_fallback
from intarsia.rollout import shapes
from intarsia.rollout.physics import mujoco
from intarsia.rollout.protocols import Array
from intarsia.rollout.view import View

_MOST_LIGHTS = 8


@dataclass(frozen=True)
class Draw:
    """One shape, for all the `items` that have it, in every environment."""

    is_translucent: bool
    first_index: int
    indices: int
    items: range


class Drawing:
    def __init__(self, view: View) -> None:
        model, by_shape = view.model, dict[tuple[bool, str, int], list[list[float]]]()
        starts = {int(mujoco.mjtObj.mjOBJ_GEOM): 0, int(mujoco.mjtObj.mjOBJ_SITE): model.ngeom}
        for geom in view.scene.geoms[: view.scene.ngeom]:
            if geom.objtype in starts:
                kind = mujoco.mjtGeom(geom.type).name.removeprefix("mjGEOM_").lower()
                # Every mesh is followed by its convex hull.
                mesh = geom.dataid // 2
                number = {"mesh": mesh, "sdf": mesh, "hfield": geom.dataid}.get(kind, 0)
                pose = starts[geom.objtype] + geom.objid
                item = [*_size(view, geom, kind), *_colour(model, geom), pose, geom.emission, 0, 0]
                by_shape.setdefault((bool(geom.rgba[3] < 1), kind, number), []).append(item)
        if not by_shape:
            raise InputError("The scene has no geom to draw.")
        _warn_of_omissions(model)

        self.draws: list[Draw] = []
        items: list[list[float]] = []
        vertices, indices = list[Array](), list[Array]()
        for (is_translucent, kind, number), instances in sorted(by_shape.items()):
            corners = shapes.triangles(model, kind, number).reshape(-1, 7).astype(np.float32)
            distinct, which = np.unique(corners, axis=0, return_inverse=True)
            span = range(len(items), len(items) + len(instances))
            self.draws.append(Draw(is_translucent, sum(map(len, indices)), len(corners), span))
            indices.append(which.reshape(-1) + sum(map(len, vertices)))
            vertices.append(distinct)
            items += instances
        self.items = np.array(items, np.float32)
        self.vertices, self.indices = np.concatenate(vertices), np.concatenate(indices).astype(np.uint32)


def constants(view: View, tiles: int) -> tuple[Array, dict[str, int]]:
    """The shader's `Constants`, and its overrides."""
    model, eye, lights = view.model, view.eye, np.zeros((2, _MOST_LIGHTS, 4))
    head, ambient, light_count = np.zeros(3), np.zeros(3), 0
    for light in view.scene.lights[: min(view.scene.nlight, _MOST_LIGHTS)]:
        ambient += light.ambient
        if light.headlight:
            head += light.diffuse
        else:
            lights[:, light_count, :3] = -light.dir, light.diffuse
            light_count += 1
    half_height = (eye.frustum_top - eye.frustum_bottom) / 2
    half_width = eye.frustum_width or half_height * view.width / view.height
    camera = model.ngeom + model.nsite + view.camera.fixedcamid if view.camera.fixedcamid >= 0 else -1
    rows = [
        *([*axis, 0] for axis in (np.cross(eye.forward, eye.up), eye.up, -eye.forward, eye.pos)),
        [eye.frustum_center, eye.frustum_bottom + half_height, half_width, half_height],
        [eye.frustum_near, eye.frustum_far, eye.orthographic, tiles],
        [*ambient, 0],
        [*head, model.ngeom + model.nsite + model.ncam],
    ]
    overrides = {"camera_pose": camera, "light_count": light_count}
    return np.concatenate([rows, *lights]).astype(np.float32), overrides


def _size(view: View, geom: Any, kind: str) -> list[float]:
    """The scale along each axis, and how far a capsule's ends move."""
    x, y, z = geom.size
    match kind:
        case "plane":
            x, y = (size or 2 * view.eye.frustum_far for size in view.model.geom_size[geom.objid, :2])
            return [x, y, 1, 0]
        case "capsule":
            return [x, x, x, z]
        case "mesh" | "sdf" | "hfield":
            return [1, 1, 1, 0]
    return [x, y, z, 0]


def _colour(model: Any, geom: Any) -> Array:
    """A texture counts with its mean."""
    colour = geom.rgba.copy()
    if geom.matid >= 0 and (number := model.mat_texid[geom.matid, mujoco.mjtTextureRole.mjTEXROLE_RGB]) >= 0:
        start, channels = model.tex_adr[number], model.tex_nchannel[number]
        pixels = model.tex_data[start : start + model.tex_height[number] * model.tex_width[number] * channels]
        colour[:3] *= pixels.reshape(-1, channels).mean(axis=0)[:3] / 255
    return colour


def _warn_of_omissions(model: Any) -> None:
    counts = {"textures": model.ntex, "tendons": (model.wrap_type == mujoco.mjtWrap.mjWRAP_SITE).sum()}
    counts |= {"flexes": model.nflex, "skins": model.nskin}
    if missing := [name for name, count in counts.items() if count]:
        warn_of_fallback(
            f"The Vulkan renderer leaves out this scene's {' and '.join(missing)}. The OpenGL one draws them."
        )
