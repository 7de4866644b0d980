"""The memory that a library takes on one thread, for a program that must reserve it at compile time."""

import contextlib
import ctypes
from collections.abc import Sequence

from intarsia.errors import BackendError, NotCoveredError
from intarsia.native import abi
from intarsia.native.host import host
from intarsia.native.memory import CACHE_LINE, round_up
from intarsia.standalone.builds import Linked
from intarsia.standalone.project import Needs
from intarsia.standalone.sources import Contents

_BINDING = [field.name for field in abi.words("Binding")]


def needs_of(contents: Contents) -> Needs:
    """The tables are the `Preamble` of `c/runtime.c`."""
    methods, images = contents.portable.methods, contents.builds[0].images
    usual = methods[0].variants[0].graph.typical_sizes
    checks = (
        _scratch_bytes(contents, check.method, [tensor.shape for tensor in check.inputs])
        + sum(round_up(answer.nbytes, CACHE_LINE) for answer in check.answers)
        for check in contents.checks.checks
    )
    tensors = max(len(each.graph.inputs) + len(each.graph.outputs) for each in contents.portable.variants)
    return Needs(
        table_bytes=8 * (len(_BINDING) + max(image.size_count for image in images)),
        table_pointers=tensors + max(1, *(len(image.links) for image in images)),
        memory_bytes=_scratch_bytes(contents, 0, [port.kind.shape_at(usual) for port in methods[0].inputs]),
        check_memory_bytes=max(checks),
        weights_bytes=contents.weights_bytes,
        checks_bytes=contents.checks.nbytes,
    )


def _scratch_bytes(contents: Contents, method: int, shapes: Sequence[Sequence[int]]) -> int:
    """For whichever of the method's graphs takes these shapes."""
    own, most = contents.portable.methods[method].variants, 0
    for variant, image in zip(contents.portable.variants, contents.builds[0].images, strict=True):
        if any(variant is each for each in own):
            with contextlib.suppress(NotCoveredError):
                sizes = variant.entry.sizes_at(shapes[: len(variant.entry.input_dtypes)])
                most = max(most, _bound(image, [sizes[name] for name in variant.graph.typical_sizes]))
    return round_up(most, CACHE_LINE)


def _bound(image: Linked, symbols: Sequence[int]) -> int:
    binding = (ctypes.c_int64 * (len(_BINDING) + image.size_count))()
    if host().bind_program(image.code, (ctypes.c_int64 * len(symbols))(*symbols), 1, binding):
        raise BackendError(f"The model's program refuses its own usual sizes, {list(symbols)}.")
    return int(binding[_BINDING.index("scratch_bytes")])
