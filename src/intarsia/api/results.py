"""Writing outcomes to a file as they come. An earlier file stays until the new one is whole."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from intarsia import files
from intarsia.api import subtitles
from intarsia.api.predictions import Outcome
from intarsia.errors import InputError
from intarsia.inputs import tensor_files
from intarsia.inputs.arrays import widened
from intarsia.inputs.items import Failure, files_among, is_piped_in

_SUFFIXES = (".jsonl", ".png", *subtitles.SUFFIXES, *tensor_files.SUFFIXES)

Writer = Callable[[Path, Iterable[Outcome]], Path]
"""Returns the file that it wrote."""


def writer_for(path: Path, arguments: Sequence[str], columns: Sequence[str]) -> Writer:
    if path.suffix not in _SUFFIXES:
        raise InputError(
            f"Can't write results to {path}: its name must end in one of {', '.join(_SUFFIXES)}."
        )
    # In a folder, a tensor file of this name is more likely an earlier run's.
    inputs = files_among(arguments, columns, in_folders=path.suffix not in tensor_files.SUFFIXES)
    if path.exists() and (
        any(file.exists() and path.samefile(file) for file in inputs)
        or ("-" in arguments and is_piped_in(path))
    ):
        raise InputError(f"{path} is an input, and the results would replace it. Name another file with -o.")
    if path.suffix == ".png":
        from intarsia.api import drawings

        drawings.check_spares(path, inputs)
        return drawings.write_drawings
    if path.suffix in subtitles.SUFFIXES:
        return subtitles.write_subtitles
    return write_lines if path.suffix == ".jsonl" else _write_tensors


def write_lines(path: Path, outcomes: Iterable[Outcome]) -> Path:
    with files.atomic_path(path) as scratch, scratch.open("wb") as file:
        file.writelines(json_line(outcome, with_outputs=True) + b"\n" for outcome in outcomes)
    return path


def json_line(outcome: Outcome, with_outputs: bool) -> bytes:
    """In ASCII, since some readers end a line at U+2028, and a terminal may lack characters.

    `with_outputs` adds the values of outputs that have no other reading.
    """
    if isinstance(outcome, Failure):
        return json.dumps({"input": outcome.label, "error": outcome.message}).encode()
    item, tensors = outcome.item, outcome.tensors
    result = {
        "input": _in_ascii(item.content if item.modality == "text" else item.label),
        # The round trip turns NaN, which JSON lacks, into null.
        **{key: _in_ascii(orjson.loads(orjson.dumps(value))) for key, value in outcome.reading.items()},
        "shapes": _in_ascii(
            {name: tensor.shape for name, tensor in tensors.items()} | {**outcome.other_shapes}
        ),
    }
    arrays: dict[str, Any] = {}
    # A tensor file may hold a whole batch, whatever the model calls its outputs.
    if "embedding" in tensors and not (with_outputs and item.modality == "tensors"):
        arrays["embedding"] = _array(tensors["embedding"][0])
    elif with_outputs and not outcome.reading:
        arrays["outputs"] = {name: _array(tensor) for name, tensor in tensors.items()}
    return orjson.dumps(result | arrays, option=orjson.OPT_SERIALIZE_NUMPY)


def _in_ascii(value: Any) -> orjson.Fragment:
    return orjson.Fragment(json.dumps(value, separators=(",", ":")))


def _array(array: np.ndarray) -> np.ndarray | float:
    """As orjson takes it."""
    if np.iscomplexobj(array):
        array = np.stack([array.real, array.imag], -1)
    return np.ascontiguousarray(widened(array)) if array.ndim else widened(array).item()


def _write_tensors(path: Path, outcomes: Iterable[Outcome]) -> Path:
    tensors = (None if isinstance(outcome, Failure) else outcome.tensors for outcome in outcomes)
    return tensor_files.write_tensors(path, tensors)
