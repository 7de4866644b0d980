"""A MuJoCo rollout as files that NumPy opens. They are streamed, so a long run takes no more memory."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from intarsia import files
from intarsia.errors import CapacityError, InputError
from intarsia.rollout.protocols import Array
from intarsia.rollout.ring import Record
from intarsia.units import format_bytes

VERSION = 1
INDEX, PREVIEW, REPORT = "rollout.json", "preview.gif", "report.html"
_ARRAYS = ("frames", "depth", "states", "actions", "sensors", "episode_starts")
_PREVIEW_STEPS, _PREVIEW_ENVS, _PREVIEW_SIDE = 150, 4, 256
# Browsers slow down a GIF whose frames are any shorter.
_LEAST_FRAME_MS = 20


def states(record: Record) -> Array:
    return np.concatenate([record["qpos"], record["qvel"]], axis=1)


def arrays(record: Record) -> dict[str, Array]:
    values = record["rgb"], record["depth"], states(record), record["action"], record["sensordata"]
    return dict(zip(_ARRAYS, (*values, record["first"]), strict=True))


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose files move into `folder` if the block succeeds. They replace none."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        except OSError as error:
            raise files.disk_error(f"Can't write in {folder}", error) from error
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another rollout is writing to {folder}. Choose another folder.") from None
        except OSError:
            pass  # NFS locks only what is open for writing, which a folder never is.
        for name in (INDEX, PREVIEW, REPORT, *(f"{array}.npy" for array in _ARRAYS)):
            if (folder / name).exists():
                raise InputError(
                    f"{folder} holds {name} already, which a rollout would replace. "
                    "Choose another folder, or delete the earlier files."
                )
        yield stack.enter_context(files.atomic_files(folder, INDEX, lambda _: False))


class Writer(contextlib.ExitStack):
    """Each array is indexed by step, then by environment."""

    def __init__(self, folder: Path, steps: int, step_s: float) -> None:
        super().__init__()
        self._folder, self._steps = folder, steps
        self._stride = max(1, round(_LEAST_FRAME_MS / (1e3 * step_s)))
        self._frame_ms = max(_LEAST_FRAME_MS, round(1e3 * step_s * self._stride))
        self._files: dict[str, BinaryIO] = {}
        self._pictures: list[Image.Image] = []

    def add(self, record: Record) -> None:
        found = arrays(record)
        if not self._files:
            self._open(found)
        for name, values in found.items():
            self._files[name].write(values.reshape(-1).data)
        if record.step % self._stride == 0 and len(self._pictures) < _PREVIEW_STEPS:
            picture = Image.fromarray(np.hstack(list(record["rgb"][:_PREVIEW_ENVS])))
            picture.thumbnail((_PREVIEW_ENVS * _PREVIEW_SIDE, _PREVIEW_SIDE))
            self._pictures.append(picture)

    def write_preview(self) -> None:
        first, *rest = (picture.quantize(method=Image.Quantize.FASTOCTREE) for picture in self._pictures)
        first.save(self._folder / PREVIEW, save_all=True, append_images=rest, duration=self._frame_ms, loop=0)

    def _open(self, found: dict[str, Array]) -> None:
        needed = self._steps * sum(array.nbytes for array in found.values())
        if needed > (free := shutil.disk_usage(self._folder).free):
            raise CapacityError(
                f"The output would take {format_bytes(needed)}, and the disk has {format_bytes(free)} free. "
                "Use fewer steps, fewer environments or smaller frames."
            )
        for name, values in found.items():
            file = self._files[name] = self.enter_context((self._folder / f"{name}.npy").open("wb"))
            header = {"descr": values.dtype.str, "fortran_order": False}
            np.lib.format.write_array_header_1_0(file, header | {"shape": (self._steps, *values.shape)})
