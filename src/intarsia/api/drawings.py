"""Results drawn on their pictures: boxes, segments, depth or the best label."""

import itertools
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from intarsia import files
from intarsia.api.predictions import Outcome, Prediction
from intarsia.errors import InputError

_MASK_OPACITY, _DEPTH_OPACITY = 0.5, 0.8


def write_drawings(path: Path, outcomes: Iterable[Outcome]) -> Path:
    """Several pictures are numbered in their order: `FILE.0.png`, `FILE.1.png`."""
    pictures = filter(_is_picture_or_failure, outcomes)
    first = list(itertools.islice(pictures, 2))
    is_single, count = len(first) == 1, 0
    for number, outcome in enumerate(itertools.chain(first, pictures)):
        if isinstance(outcome, Prediction):
            with files.atomic_path(path if is_single else path.with_suffix(f".{number}.png")) as scratch:
                draw(outcome).save(scratch, "PNG")
            count += 1
    if not count:
        raise InputError(f"{path} would show results on pictures, but no input is one. Use .jsonl for -o.")
    return path if is_single else path.with_suffix(".*.png")


def check_spares(path: Path, inputs: Sequence[Path]) -> None:
    for file in inputs:
        is_numbered = re.fullmatch(rf"{re.escape(path.stem)}\.\d+\.png", file.name)
        if is_numbered and file.parent.resolve() == path.parent.resolve():
            raise InputError(f"{file} is an input, and a drawing may replace it. Name another file with -o.")


def draw(prediction: Prediction) -> Image.Image:
    picture, reading, maps = prediction.item.content.copy(), prediction.reading, prediction.tensors
    if "boxes" in reading:
        # The surest comes last, and so lies on top.
        for row in reversed(reading["boxes"]):
            _draw_box(picture, row)
    elif "segments" in reading:
        picture = _with_segments(picture, reading["segments"], maps["segmentation"][0])
    elif "depth" in reading:
        picture = _with_depth(picture, maps["depth"][0])
    elif "labels" in reading:
        _draw_caption(picture, reading["labels"][0], 0, 0)
    else:
        raise InputError(
            f"This model gives no boxes, segments, depth or labels to draw on {prediction.item.name}. "
            "Write its outputs to .jsonl or .npz."
        )
    return picture


def _is_picture_or_failure(outcome: Outcome) -> bool:
    return not isinstance(outcome, Prediction) or outcome.item.modality == "image"


def _draw_box(picture: Image.Image, row: Mapping[str, Any]) -> None:
    box = row["box"]
    (left, right), (top, bottom) = (sorted((box[f"{axis}min"], box[f"{axis}max"])) for axis in "xy")
    width = max(2, max(picture.size) // 300)
    ImageDraw.Draw(picture).rectangle((left, top, right, bottom), outline=_colour(row["label"]), width=width)
    _draw_caption(picture, row, left, top)


def _with_segments(picture: Image.Image, rows: Sequence[Mapping[str, Any]], ids: np.ndarray) -> Image.Image:
    tints = np.array(picture)
    for row in rows:
        tints[ids == row["id"]] = _colour(row["label"])
    tints[1:][ids[1:] != ids[:-1]] = tints[:, 1:][ids[:, 1:] != ids[:, :-1]] = 255
    picture = Image.blend(picture, Image.fromarray(tints), _MASK_OPACITY)
    for row in rows:
        # The middle one of its pixels lies inside it, which their mean may not.
        if len(pixels := np.argwhere(ids == row["id"])):
            line = pixels[pixels[:, 0] == pixels[len(pixels) // 2, 0]]
            top, left = line[len(line) // 2].tolist()
            _draw_caption(picture, row, left, top)
    return picture


def _with_depth(picture: Image.Image, depth: np.ndarray) -> Image.Image:
    import matplotlib

    levels = (depth - depth.min()) / (np.ptp(depth) or 1)
    tints = matplotlib.colormaps["inferno"](levels, bytes=True)[..., :3]
    return Image.blend(picture, Image.fromarray(tints), _DEPTH_OPACITY)


def _draw_caption(picture: Image.Image, row: Mapping[str, Any], left: int, top: int) -> None:
    """At this corner, or as near to it as the picture's edges allow."""
    text = " ".join(row["label"].split()) + ("" if row["score"] is None else f" {row['score']:.2f}")
    canvas, font = ImageDraw.Draw(picture), ImageFont.load_default(max(10, max(picture.size) // 45))
    *_, width, height = map(round, canvas.textbbox((0, 0), text, font))
    left, top = max(0, min(left, picture.width - width - 4)), max(0, min(top, picture.height - height - 3))
    canvas.rectangle((left, top, left + width + 4, top + height + 2), fill=_colour(row["label"]))
    canvas.text((left + 2, top), text, "black", font)


def _colour(label: str) -> tuple[int, ...]:
    """The same for a label in every picture, and light enough for black letters."""
    hue = zlib.crc32(label.encode()) % 360
    return ImageColor.getrgb(f"hsv({hue},65%,100%)")
