"""Checkpoints. One is a folder that appears whole, by a rename, or not at all.

Tensors go by the model's own names, so a run can resume with another memory budget or another pipeline.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeInt

from intarsia import files
from intarsia.errors import InputError
from intarsia.files.settings import validate
from intarsia.training.tensors import Fill, Spec, fill_from, read_index, write_tensors

FORMAT = 1
KINDS = ("weights", "exp_avg", "exp_avg_sq")
_STATE, _UNFINISHED = "state.json", ".unfinished-checkpoint"


@dataclass(frozen=True)
class State:
    """`updates` counts each parameter's own steps, and `run` holds what the command keeps."""

    step: NonNegativeInt
    model: str
    updates: dict[str, NonNegativeInt]
    run: dict[str, Any]
    format: int = FORMAT


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            document = json.loads(files.read_text(folder / _STATE))
            is_newer = document["format"] > FORMAT
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"The checkpoint {folder} is damaged: its {_STATE} can't be read.") from error
        if is_newer:
            raise InputError(f"{folder} has format {document['format']}. Upgrade Intarsia to read it.")
        self.state = validate(document, State, str(folder / _STATE))
        self._stored = read_index(sorted(folder.glob("*.safetensors")))

    def check(self, model: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        if model != self.state.model:
            raise InputError(
                f"{self.folder} was trained from another model. Give the one that it started from."
            )
        if shapes.keys() != self.state.updates.keys():
            odd = min(shapes.keys() ^ self.state.updates.keys())
            raise InputError(f"{self.folder} trained other parameters, as {odd} shows. Use its settings.")
        for kind in KINDS:
            for name, shape in shapes.items():
                self._check_shape(f"{kind}/{name}", shape)

    def fill(self, key: str, start: int, out: torch.Tensor) -> None:
        self._stored[key].read(start, out)

    def read(self, key: str, like: torch.Tensor) -> torch.Tensor:
        self._check_shape(key, like.shape)
        self.fill(key, 0, (values := torch.empty(like.shape, dtype=like.dtype)).view(-1))
        return values.to(like.device)

    def restore_random_state(self, device: torch.device, rank: int = 0) -> None:
        for kind in {"cpu", device.type}:
            if stored := self._stored.get(f"random/{kind}/{rank}"):
                stored.read(0, state := torch.empty(stored.spec.size, dtype=torch.uint8))
                if kind == "cpu":
                    torch.set_rng_state(state)
                else:
                    torch.get_device_module(device).set_rng_state(state, device)

    def _check_shape(self, key: str, shape: tuple[int, ...]) -> None:
        if key not in self._stored or self._stored[key].spec.shape != shape:
            raise InputError(
                f"{self.folder} lacks {key} in the right shape. It is damaged, or of other settings."
            )


def latest(folder: Path) -> Checkpoint | None:
    return Checkpoint(folders[-1]) if (folders := _complete(folder)) else None


def begin(folder: Path) -> Path:
    discard_unfinished(folder)
    scratch_of(folder).mkdir(parents=True)
    return scratch_of(folder)


def discard_unfinished(folder: Path) -> None:
    shutil.rmtree(scratch_of(folder), ignore_errors=True)


def scratch_of(folder: Path) -> Path:
    return folder / _UNFINISHED


def write_share(
    scratch: Path,
    shapes: Mapping[str, tuple[int, ...]],
    fill: Fill,
    device: torch.device,
    rank: int = 0,
    extras: Mapping[str, torch.Tensor] | None = None,
) -> None:
    """One process's tensors. `fill` is asked for `kind/name`, and `extras` are buffers and the like."""
    states = {f"random/cpu/{rank}": torch.get_rng_state()}
    if device.type != "cpu":
        states[f"random/{device.type}/{rank}"] = torch.get_device_module(device).get_rng_state(device)
    states |= {f"extras/{name}": tensor for name, tensor in (extras or {}).items()}
    specs = {f"{kind}/{name}": Spec(torch.float32, shape) for kind in KINDS for name, shape in shapes.items()}
    specs |= {key: Spec(state.dtype, tuple(state.shape)) for key, state in states.items()}
    write_tensors(
        scratch / f"share-{rank}.safetensors",
        specs,
        lambda key, start, out: (fill_from(states) if key in states else fill)(key, start, out),
    )


def commit(folder: Path, state: State) -> Path:
    """Make the scratch folder the newest checkpoint, and only then remove the others."""
    scratch, earlier = scratch_of(folder), _complete(folder)
    (scratch / _STATE).write_text(json.dumps(vars(state)))
    files.sync(scratch / _STATE, scratch)
    # They are numbered in the order of writing, as a loop of one's own may save a step twice.
    number = _number(earlier[-1]) + 1 if earlier else 1
    final = scratch.rename(folder / f"checkpoint-{number}-step-{state.step}")
    files.sync(folder)
    for old in earlier:
        shutil.rmtree(old.rename(scratch))
    return final


@contextlib.contextmanager
def writing(folder: Path, is_leader: bool = True) -> Iterator[None]:
    """A failed write gives its space back, and says what still stands."""
    try:
        yield
    except BaseException as error:
        if is_leader:
            discard_unfinished(folder)
        if not isinstance(error, OSError):
            raise
        earlier = _complete(folder)
        kept = f" {earlier[-1].name} is intact, and a run can resume from it." if earlier else ""
        raise files.disk_error(f"Can't write a checkpoint in {folder}", error, kept) from error


def _number(path: Path) -> int:
    return int(match[1]) if (match := re.fullmatch(r"checkpoint-(\d+)-step-\d+", path.name)) else 0


def _complete(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("checkpoint-*") if _number(path)), key=_number)
