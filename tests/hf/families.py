"""Tiny models of several families, and their commands."""

import numpy as np
from clocks import Priced
from helpers import in_process
from PIL import Image

from intarsia.timing import timed_by


def optimized(folder, *parts, flags=()):
    """The artifact that the command makes of these, once they are saved there."""
    for part in parts:
        part.save_pretrained(folder)
    path = folder.with_suffix(".intarsia")
    with timed_by(Priced()):
        plan = in_process("optimize", folder, "-o", path, "--backends", "eager", "--budget", 1000, *flags)
    assert not plan["needs_model"], plan["notes"]
    return path


def results(*arguments):
    return in_process("run", *arguments)["results"]


def picture(path, width, height):
    blocks = np.random.default_rng(width).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(blocks).resize((width, height), Image.Resampling.BICUBIC).save(path)
    return str(path)
