"""The memory that a library takes on one thread, for a program that must reserve it at compile time."""

import contextlib
import ctypes
from collections.abc import Sequence

from intarsia.errors import BackendError, NotCoveredError
from intarsia.graph.paged import PAGE
from intarsia.native import abi
from intarsia.native.host import host
from intarsia.native.memory import CACHE_LINE, round_up
from intarsia.standalone.builds import Linked
from intarsia.standalone.project import Needs
from intarsia.standalone.sources import Contents
from intarsia.standalone.step_trial import StepTrial

_BINDING = [field.name for field in abi.words("Binding")]
# More than a session holds besides its pages and what it has for each token of the vocabulary.
_BUFFER_BYTES = 2**14


def needs_of(contents: Contents) -> Needs:
    methods = contents.portable.methods
    usual = methods[0].variants[0].graph.typical_sizes
    checks = (
        _scratch_bytes(contents, check.method, [tensor.shape for tensor in check.inputs])
        + sum(round_up(answer.nbytes, CACHE_LINE) for answer in check.answers)
        for check in contents.checks.checks
        if check.method < len(methods)
    )
    return Needs(
        *_table_sizes(contents),
        memory_bytes=_scratch_bytes(contents, 0, [port.kind.shape_at(usual) for port in methods[0].inputs]),
        check_memory_bytes=max(_session_bytes(contents), *checks),
        weights_bytes=contents.weights_bytes,
        checks_bytes=contents.checks.nbytes,
    )


def _session_bytes(contents: Contents) -> int:
    """At least what `measure_session` of `c/generation.c` gives for the self-test's text."""
    if not (generation := contents.portable.generation):
        return 0
    inputs, first = StepTrial.of(generation).inputs(), len(contents.portable.methods)
    work = max(
        _scratch_bytes(contents, number, [inputs[port.name].shape for port in method.inputs])
        for number, method in enumerate(generation.methods, first)
    )
    page_bytes, (table_bytes, pointers) = 4 * generation.page_words, _table_sizes(contents)
    slots = (inputs["cache"].nbytes + work + table_bytes + 8 * pointers + CACHE_LINE) // page_bytes + 1
    return round_up(
        12 * generation.vocabulary + _BUFFER_BYTES + slots * (page_bytes + 4 * PAGE + 4), CACHE_LINE
    )


def _table_sizes(contents: Contents) -> tuple[int, int]:
    """Of the `Preamble` of `c/runtime.c`: its bytes but for the pointers, and those."""
    images = contents.builds[0].images
    tensors = max(len(each.graph.inputs) + len(each.graph.outputs) for each in contents.portable.variants)
    words = len(_BINDING) + max(image.size_count for image in images)
    return 8 * words, tensors + max(1, *(len(image.links) for image in images))


def _scratch_bytes(contents: Contents, method: int, shapes: Sequence[Sequence[int]]) -> int:
    """For whichever of the method's graphs takes these shapes."""
    own, most = contents.portable.all_methods[method].variants, 0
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
