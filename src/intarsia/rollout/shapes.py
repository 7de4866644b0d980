"""Triangles for MuJoCo's geoms. They run counter-clockwise when seen from outside.

A vertex is a position, a normal, and the end of a capsule that it moves with: -1, 0 or 1.
"""

import itertools
from typing import Any

import numpy as np

from intarsia.rollout.protocols import Array


def triangles(model: Any, kind: str, number: int) -> Array:
    """Three vertices for each. Primitives have size 1, and `number` picks a mesh or a height field."""
    slices, stacks = model.vis.quality.numslices, model.vis.quality.numstacks
    rise = np.linspace(0, np.pi / 2, max(stacks // 2, 1) + 1)
    dome = np.stack([np.cos(rise), np.sin(rise)] * 2 + [np.ones_like(rise)], axis=1)
    match kind:
        case "plane":
            a, b, c, d = [-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]
            return _flat(np.array([[a, b, c], [a, c, d]]))
        case "box":
            top = triangles(model, "plane", 0)[..., :3] + [0, 0, 1]
            sides = itertools.product((top, top * [-1, 1, -1]), range(3))
            return _flat(np.concatenate([np.roll(side, turn, axis=-1) for side, turn in sides]))
        case "sphere" | "ellipsoid" | "capsule":
            bowl = (dome * [1, -1, 1, -1, -1])[::-1]
            return _lathed(np.concatenate([bowl, dome]), slices, kind == "capsule")
        case "cylinder":
            top = np.array([[1, 1, 1, 0, 0], [1, 1, 0, 1, 0], [0, 1, 0, 1, 0]])
            return _lathed(np.concatenate([(top * [1, -1, 1, -1, 1])[::-1], top]), slices, False)
        case "hfield":
            return _terrain(model, number)
    faces = slice(start := model.mesh_faceadr[number], start + model.mesh_facenum[number])
    corners = model.mesh_vert[model.mesh_vertadr[number] + model.mesh_face[faces]]
    found = _flat(corners)
    smooth = model.mesh_normal[model.mesh_normaladr[number] + model.mesh_facenormal[faces]]
    # Across a sharp edge, a vertex's normal says little about its faces.
    is_smooth = (smooth * found[..., 3:6]).sum(axis=-1) > 0.8
    found[..., 3:6][is_smooth] = smooth[is_smooth]
    return found


def _flat(corners: Array) -> Array:
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    normals = normals / np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-30)
    return np.concatenate(
        [corners, normals[:, None].repeat(3, axis=1), np.zeros((len(corners), 3, 1))], axis=2
    )


def _lathed(outline: Array, slices: int, has_ends: bool) -> Array:
    """The outline runs upwards, in rows of radius, height, the normal's two parts, and the end."""
    angle = 2 * np.pi * (np.arange(slices + 1) % slices) / slices
    (radius, height, outward, upward, end), x, y = outline.T[..., None], np.cos(angle), np.sin(angle)
    columns = radius * x, radius * y, height, outward * x, outward * y, upward, end * has_ends
    found = _cells(np.stack(np.broadcast_arrays(*columns), axis=-1).round(9))
    places = found[..., :3] + found[..., 6:] * [0, 0, 1]
    return found[_flat(places)[:, 0, 3:6].any(axis=1)]


def _terrain(model: Any, number: int) -> Array:
    rows, columns, start = model.hfield_nrow[number], model.hfield_ncol[number], model.hfield_adr[number]
    half_x, half_y, top, base = model.hfield_size[number]
    heights = top * model.hfield_data[start : start + rows * columns].reshape(rows, columns)
    across = np.meshgrid(np.linspace(-half_x, half_x, columns), np.linspace(-half_y, half_y, rows))
    # A border that repeats the edge at the base's depth makes the four walls.
    grid = [np.pad(coordinate, 1, "edge") for coordinate in across]
    grid.append(np.pad(heights, 1, constant_values=-base))
    return _flat(_cells(np.stack(grid, axis=-1)))


def _cells(grid: Array) -> Array:
    a, b, c, d = grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]
    return np.stack([a, b, c, a, c, d], axis=2).reshape(-1, 3, grid.shape[-1])
