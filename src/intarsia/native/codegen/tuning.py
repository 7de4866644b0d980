"""The choices that a search makes for each nest. Each is relative to a default, so it carries over."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from intarsia import files
from intarsia.native.ir.nests import Loops, Nest
from intarsia.native.ir.values import Apply, reads, terms


@dataclass(frozen=True)
class Tuning:
    """`joins` shares a loop with the nests before, and `chunk` scales that loop's step.

    `vectorize` and `tile` pick from ranked lists. `block` scales a task's rows, and `depth` how much of the
    fold they do at a time. None leaves a choice to the generator.
    """

    joins: bool | None = None
    chunk: float = 1
    vectorize: int = 0
    tile: int = 0
    block: float = 1
    depth: float = 1
    swaps: bool = False
    unroll: int = 1
    threads: str | None = None


Schedule = Mapping[str, Mapping[str, Any]]
"""The fields of `Tuning` that differ from the defaults, by the nest's `likeness`."""

OPTIONS: Mapping[str, tuple[Any, ...]] = {
    "joins": (None, True, False),
    "chunk": (1, 0.25, 0.5, 2, 4),
    "vectorize": (0, 1, 2, 3),
    "tile": (0, 1, 2, 3),
    "block": (1, 0.25, 0.5, 2, 4),
    "depth": (1, 0.5, 2, 4, 16),
    "swaps": (False, True),
    "unroll": (1, 2, 4),
    "threads": (None, "one", "static", "dynamic"),
}


def likeness(nest: Nest, loops: Loops) -> str:
    """Equal for nests that do the same, in the same pattern of memory, at sizes within a factor of four."""
    nest = nest.merged()
    templates = [term.template for term in terms(nest.body or nest.result) if isinstance(term, Apply)]
    strides = [[min(abs(loops.typical(step)), 2) for step in read.strides] for read in reads(nest.whole.term)]
    sizes = [int(math.log(max(loops.typical(size), 1), 4)) for size in nest.shape]
    return files.digest(nest.fold, nest.is_scan, nest.kept, templates, strides, sizes)[:12]
