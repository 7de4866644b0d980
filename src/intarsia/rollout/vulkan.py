"""A Vulkan renderer through wgpu, which draws each shape once for many environments."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Mapping
from importlib import resources
from typing import Any

import numpy as np

from intarsia.errors import BackendError, CapacityError, InputError, import_extra, summarize
from intarsia.rollout.drawing import Drawing, constants
from intarsia.rollout.protocols import Array, whole
from intarsia.rollout.ring import require_memory
from intarsia.rollout.view import View

wgpu = import_extra("wgpu", "rollout")

_MOST_ROWS, _ROW_ALIGNMENT, _PIXEL_BYTES, _POSE_BYTES = 4096, 256, 4, 48
_FORMATS, _DEPTH_FORMAT = ("rgba8unorm", "r32float"), "depth32float"
_BUNDLES_KEPT = 1024
_RANKS = {"DiscreteGPU": 0, "CPU": 2}
_MIXING = {"src_factor": "src-alpha", "dst_factor": "one-minus-src-alpha", "operation": "add"}


@functools.cache
def _device() -> Any:
    try:
        # Mesa complains if this is unset, although nothing here opens a window.
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())
        # Its OpenGL backend would disturb MuJoCo's. This fails if the program has used wgpu already.
        with contextlib.suppress(RuntimeError):
            extras = import_extra("wgpu.backends.wgpu_native.extras", "rollout")
            extras.set_instance_extras(backends=["Vulkan"])
        found = wgpu.gpu.enumerate_adapters_sync()
        if adapters := [adapter for adapter in found if adapter.info["backend_type"] == "Vulkan"]:
            best = min(adapters, key=lambda adapter: _RANKS.get(adapter.info["adapter_type"], 1))
            return best.request_device_sync(required_features=["clip-distances"])
        problem = "there is no adapter"
    except (RuntimeError, ValueError, wgpu.GPUError) as error:
        problem = summarize(error)
    raise BackendError(
        f"Vulkan can't start: {problem}. Install your GPU's driver or Debian's mesa-vulkan-drivers, or "
        "use the OpenGL renderer."
    )


class VulkanRenderer:
    """An environment always has the same tile of a page, so its pixels don't depend on its group."""

    def __init__(
        self, model: Any, envs: int, width: int = 128, height: int = 128, *, camera: str | None = None
    ) -> None:
        view = self._view = View(model, width, height, camera)
        self.fields, self._envs = view.fields, whole("The number of environments", envs)
        # A pass clears its whole page, so a page is no larger than the smallest usual group.
        self._tiles = min(-(-envs // 4), _MOST_ROWS // height)
        self._row_bytes = -(-width * _PIXEL_BYTES // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        self._frame_bytes = height * self._row_bytes
        self._pose_bytes = _POSE_BYTES * (model.ngeom + model.nsite + model.ncam)
        drawing, self._device = Drawing(view), _device()
        self.adapter: str = self._device.adapter.info["device"]
        require_memory(2 * envs * self._frame_bytes)
        limits = self._device.limits
        if (
            2 * envs * self._frame_bytes > limits["max-buffer-size"]
            or envs * self._pose_bytes > limits["max-storage-buffer-binding-size"]
        ):
            raise CapacityError(
                f"{self.adapter} has no buffer for {envs:,} environments of this size. Use fewer."
            )

        self._draws, self._owned = drawing.draws, list[Any]()
        instances = [
            np.stack(np.meshgrid(range(envs), draw.items, indexing="ij"), axis=-1) for draw in self._draws
        ]
        self._instances = self._buffer("VERTEX", np.concatenate(instances, axis=None).astype(np.uint32))
        self._vertices = self._buffer("VERTEX", drawing.vertices)
        self._indices = self._buffer("INDEX", drawing.indices)
        self._poses = self._buffer("STORAGE", envs * self._pose_bytes)
        # One buffer for colours and depths, since each mapping is a round trip through two threads.
        self._readback = self._buffer("MAP_READ", 2 * envs * self._frame_bytes)
        self._pages = [self._page(kind) for kind in (*_FORMATS, _DEPTH_FORMAT)]
        self._targets = [page.create_view() for page in self._pages]
        uniforms, self._overrides = constants(view, self._tiles)
        tables = self._buffer("UNIFORM", uniforms), self._buffer("STORAGE", drawing.items), self._poses
        source = (resources.files("intarsia.rollout") / "scene.wgsl").read_text()
        shader = self._device.create_shader_module(code=source)
        kinds = {draw.is_translucent for draw in self._draws}
        self._pipelines = {kind: self._pipeline(shader, tables, kind) for kind in kinds}
        self._bundle = functools.lru_cache(_BUNDLES_KEPT)(self._record)

    def render(self, envs: slice, state: Mapping[str, Array], frames: Mapping[str, Array]) -> None:
        if not self._owned:
            raise InputError("The renderer was closed with its rollout. Make a new one.")
        if self._readback.map_state != "unmapped":  # Ctrl-C cut the last call short.
            self._readback = self._buffer("MAP_READ", self._readback.size)
        if envs.stop > self._envs or state["poses"][0].nbytes != self._pose_bytes:
            raise BackendError("The renderer was made for another scene, or for fewer environments.")
        queue, encoder = self._device.queue, self._device.create_command_encoder()
        queue.write_buffer(self._poses, envs.start * self._pose_bytes, state["poses"])
        count, view = envs.stop - envs.start, self._view
        for page in range(envs.start - envs.start % self._tiles, envs.stop, self._tiles):
            drawn = range(max(page, envs.start), min(page + self._tiles, envs.stop))
            self._draw_page(encoder, drawn)
            for target, first in zip(self._pages, (0, count), strict=False):
                offset = (first + drawn.start - envs.start) * self._frame_bytes
                encoder.copy_texture_to_buffer(
                    {"texture": target, "origin": (0, drawn.start % self._tiles * view.height, 0)},
                    {"buffer": self._readback, "offset": offset, "bytes_per_row": self._row_bytes},
                    (view.width, len(drawn) * view.height, 1),
                )
        queue.submit([encoder.finish()])

        self._readback.map_sync("READ", 0, size := 2 * count * self._frame_bytes)
        pixels = np.frombuffer(self._readback.read_mapped(0, size, copy=False), np.uint8)
        self._unpack(pixels.reshape(2, count, view.height, -1, _PIXEL_BYTES)[..., : view.width, :], frames)
        del pixels
        self._readback.unmap()

    def close(self) -> None:
        self._bundle.cache_clear()
        while self._owned:
            self._owned.pop().destroy()

    @staticmethod
    def _unpack(pixels: Array, frames: Mapping[str, Array]) -> None:
        (colours, depths), rgb = pixels, frames["rgb"]
        # NumPy copies long strided runs several times faster than runs of three bytes.
        for channel in range(3):
            rgb[..., channel] = colours[..., channel]
        frames["depth"][...] = depths.view(np.float32)[..., 0]

    def _draw_page(self, encoder: Any, envs: range) -> None:
        *colours, depths = self._targets
        backgrounds = (0, 0, 0, 1), (self._view.eye.frustum_far, 0, 0, 0)
        drawing = encoder.begin_render_pass(
            color_attachments=[
                {"view": colour, "clear_value": background, "load_op": "clear", "store_op": "store"}
                for colour, background in zip(colours, backgrounds, strict=True)
            ],
            depth_stencil_attachment={
                "view": depths,
                "depth_clear_value": 0,
                "depth_load_op": "clear",
                "depth_store_op": "store",
            },
        )
        drawing.execute_bundles([self._bundle(envs)])
        drawing.end()

    def _record(self, envs: range) -> Any:
        """Once for these environments: every call into wgpu gives up the GIL, and must win it back."""
        drawing = self._device.create_render_bundle_encoder(
            color_formats=_FORMATS, depth_stencil_format=_DEPTH_FORMAT
        )
        drawing.set_vertex_buffer(0, self._vertices)
        drawing.set_vertex_buffer(1, self._instances)
        drawing.set_index_buffer(self._indices, "uint32")
        current = None
        for draw in self._draws:
            if current != (current := draw.is_translucent):
                pipeline, bindings = self._pipelines[current]
                drawing.set_pipeline(pipeline)
                drawing.set_bind_group(0, bindings)
            first = draw.items.start * self._envs + envs.start * len(draw.items)
            drawing.draw_indexed(draw.indices, len(envs) * len(draw.items), draw.first_index, 0, first)
        return drawing.finish()

    def _buffer(self, usage: str, content: Array | int) -> Any:
        if isinstance(content, np.ndarray):
            self._owned.append(self._device.create_buffer_with_data(data=content, usage=usage))
        else:
            self._owned.append(self._device.create_buffer(size=int(content), usage=f"{usage}|COPY_DST"))
        return self._owned[-1]

    def _page(self, kind: str) -> Any:
        size = self._view.width, self._tiles * self._view.height, 1
        page = self._device.create_texture(size=size, format=kind, usage="RENDER_ATTACHMENT|COPY_SRC")
        self._owned.append(page)
        return page

    def _pipeline(self, shader: Any, tables: tuple[Any, ...], is_translucent: bool) -> tuple[Any, Any]:
        def attribute(location: int, kind: str, offset: int) -> dict[str, Any]:
            return {"shader_location": location, "format": kind, "offset": offset}

        corner = [attribute(0, "float32x3", 0), attribute(1, "float32x3", 12), attribute(2, "float32", 24)]
        colour, depth = (dict[str, Any](format=kind) for kind in _FORMATS)
        if is_translucent:
            colour["blend"], depth["write_mask"] = {"color": _MIXING, "alpha": _MIXING}, 0
        pipeline = self._device.create_render_pipeline(
            layout="auto",
            vertex={
                "module": shader,
                "entry_point": "place",
                "constants": self._overrides,
                "buffers": [
                    {"array_stride": 28, "step_mode": "vertex", "attributes": corner},
                    {"array_stride": 8, "step_mode": "instance", "attributes": [attribute(3, "uint32x2", 0)]},
                ],
            },
            primitive={"topology": "triangle-list", "cull_mode": "back"},
            depth_stencil={
                "format": _DEPTH_FORMAT,
                "depth_write_enabled": not is_translucent,
                "depth_compare": "greater-equal",
            },
            fragment={
                "module": shader,
                "entry_point": "shade",
                "constants": self._overrides,
                "targets": [colour, depth],
            },
        )
        entries = [{"binding": number, "resource": {"buffer": table}} for number, table in enumerate(tables)]
        bindings = self._device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        return pipeline, bindings
