"""An image file as a viewer shows it, in the 8-bit RGB that processors take."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from intarsia.errors import InputError

# Pillow goes by a file's content, and hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM")
_SUBFILE_TYPE, _BITS, _PHOTOMETRIC = 254, 258, 262
_REDUCED = 1
_TWELVE_BITS = 4095
_NEARLY_WHITE = 240


def read_picture(path: Path) -> Image.Image:
    with Image.open(path, formats=_FORMATS) as file:
        _check_one_frame(file, path)
        tags = dict(getattr(file, "tag_v2", {}))
        _scale_clear_colour(file)
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):
        image = _narrowed(image, tags, path)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        screen = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    if not image.has_transparency_data:
        return image.convert("RGB")
    on_white = _on_ground(image, "white")
    if np.asarray(on_white).min() < _NEARLY_WHITE:
        return on_white
    # White ink is meant for a dark ground.
    on_black = _on_ground(image, "black")
    return on_black if np.ptp(np.asarray(on_black)) > 255 - _NEARLY_WHITE else on_white


def _check_one_frame(file: Any, path: Path) -> None:
    """A camera's JPEG and a scanner's TIFF may also hold previews, which are no pictures of their own."""
    count = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)
    if file.format == "TIFF" and count > 1:
        kinds = [file.tag_v2.get(_SUBFILE_TYPE, 0) for _ in ImageSequence.Iterator(file)]
        pages = [number for number, kind in enumerate(kinds) if not kind & _REDUCED]
        count = len(pages)
        file.seek(pages[0] if pages else 0)
    if count > 1:
        raise InputError(
            f"{path} holds {count} pages or frames, and an input is one picture. Save each as a file."
        )


def _scale_clear_colour(file: Any) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not the colour that stands for clear."""
    if file.format != "PNG" or (clear := file.info.get("transparency")) is None:
        return
    stored = file.tile[0].args
    if stored == "RGB;16B":
        file.info["transparency"] = tuple(level >> 8 for level in clear)
    elif stored in ("L;2", "L;4") and clear < (levels := 2 ** int(stored[-1])):
        file.info["transparency"] = clear * 255 // (levels - 1)


def _narrowed(image: Image.Image, tags: dict[int, Any], path: Path) -> Image.Image:
    """A grey picture of more than 8 bits, which Pillow would clip instead of scaling."""
    levels = np.asarray(image)
    low, high = levels.min(), levels.max()
    if image.mode.startswith("I;16"):
        white = 2 ** tags.get(_BITS, (16,))[0] - 1
        # Cameras and scanners store 10 or 12 bits in 16, which would look black.
        is_plain = white == _TWELVE_BITS or high > _TWELVE_BITS or low == high
    else:
        white = 1 if image.mode == "F" and high <= 1 else 255
        is_plain = low >= 0 and high <= white and (white == 1 or bool((levels % 1 == 0).all()))
    if not is_plain:
        raise InputError(
            f"{path} has grey levels from {low:g} to {high:g}, and doesn't say which are black and white. "
            "Save it with 8 bits, or as floats from 0 to 1."
        )
    grey = np.rint(levels * (255 / white)).astype(np.uint8)
    narrowed = Image.fromarray(255 - grey if tags.get(_PHOTOMETRIC) == 0 else grey)
    if (clear := image.info.get("transparency")) is not None:
        narrowed.putalpha(Image.fromarray(levels != clear))
    return narrowed


def _on_ground(image: Image.Image, colour: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image.convert("RGBA")).convert("RGB")
