"""The self-test's calls, with PyTorch's answers. The inputs are made up, so that no sample leaks."""

import contextlib
import io
import math
import struct
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from intarsia.contracts.judge import Judge
from intarsia.errors import InputError, NotCoveredError, ToleranceError
from intarsia.graph.entry import Entry
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.reference import repeatable
from intarsia.native.host_target import host_target
from intarsia.native.memory import CACHE_LINE
from intarsia.native.packing import with_tokens
from intarsia.native.program import Program
from intarsia.runtime import spot_checks
from intarsia.runtime.packing_trial import Call, padded_calls
from intarsia.runtime.padding import have_tokens, shows_padding
from intarsia.standalone.description import Generation, Method, Portable, Variant
from intarsia.standalone.step_trial import StepTrial

FILE = "checks.npz"
# A graph's first call is always kept, and its others while they take less than this.
_MOST_BYTES = 8 * 2**20
# The order of additions alone may make this error.
_LEAST_LIMIT = 1e-5
# A tolerance above this is in the units of a metric, and a test against it could hardly fail.
_MOST_LIMIT = 0.25
# Twice this error would pass any answer.
_FAULT = 0.5
# Other tiles round differently, which changes an error by up to these factors: of many values, and of few.
_ROOM, _ROOM_FOR_FEW, _FEW = 1.25, 4, 256
# Where values are rounded to 8 bits, the least difference grows until it is another draw of the same noise.
_ROOM_FOR_NOISE = 2
# Made-up ids stay under the first of each pair, and floats are about as large as the second.
_MAGNITUDES = ((64, 1.0), (8, 1 / 8), (1, 1 / 64), (0, 1.0))
_ZIP_HEADER_BYTES, _ZIP_PADDING = 30, 0xD935

Patterns = Sequence[Sequence[torch.Tensor]]
"""For each call, the values that repeat through each input."""


@dataclass(frozen=True)
class Check:
    """`error` is the plan's on this machine. Each answer's error is relative to its scale.

    The `names` are those of its inputs and answers in the file.
    """

    method: int
    names: Sequence[str]
    inputs: Sequence[torch.Tensor]
    answers: Sequence[torch.Tensor]
    scales: Sequence[float]
    centred: Sequence[bool]
    error: float
    limit: float
    ignores_padding: bool = False


@dataclass(frozen=True)
class Stored:
    """For each check, where in the file its inputs and then its answers start."""

    checks: Sequence[Check] = ()
    places: Sequence[Sequence[int]] = ()
    nbytes: int = 0


def make_checks(portable: Portable) -> list[Check]:
    """Made-up inputs may be harder than real ones. Where all of a graph's are, they get wider limits."""
    limit, checks = min(max(portable.tolerance, _LEAST_LIMIT), _MOST_LIMIT), list[Check]()
    for number, method in enumerate(portable.methods):
        for variant in method.variants:
            found = _best_checks(number, method, variant, portable.rounds, limit)
            held = [check for check in found if check.limit == limit]
            _require_tolerance(variant, (held or found) if variant.is_verified else found, portable.tolerance)
            checks += held or found
            for call in padded_calls(variant.entry) if variant.packed else ():
                if packed := _checks_of(number, method, variant, [call], portable.rounds, limit, packs=True):
                    checks += packed
                    break
    if not checks:
        raise InputError("The model refuses all made-up inputs, so a library of it could not be tested.")
    if portable.generation:
        checks.append(_check_of_step(len(portable.methods), portable.generation, limit))
    return checks


def store(checks: Sequence[Check], path: Path) -> Stored:
    """As numpy's `savez` would, but with each array at a multiple of 64, so that C can use it in place."""
    places = []
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for number, check in enumerate(checks):
            starts = []
            for name, tensor in zip(check.names, (*check.inputs, *check.answers), strict=True):
                member, content = zipfile.ZipInfo(f"{number}/{name}.npy"), io.BytesIO()
                gap = -(file.tell() + _ZIP_HEADER_BYTES + len(member.filename.encode()) + 4) % CACHE_LINE
                member.extra = struct.pack("<HH", _ZIP_PADDING, gap) + bytes(gap)
                np.save(content, tensor.contiguous().numpy(force=True))
                archive.writestr(member, content.getvalue())
                starts.append(file.tell() - tensor.nbytes)
            places.append(starts)
    return Stored(checks, places, path.stat().st_size)


def _check_of_step(number: int, generation: Generation, limit: float) -> Check:
    trial = StepTrial.of(generation)
    expected = trial.pytorchs_logits()
    judge = Judge([[expected]], [0])
    if not (error := judge.score([expected], [trial.native_logits()]).error) < _FAULT:
        raise ToleranceError(
            f"On a made-up text, the step's logits are off by {error:.1e}. So its library can't be verified, "
            "and nothing was written."
        )
    inputs = {"ids": trial.ids} | ({} if trial.source is None else {"source": trial.source})
    names = [*(f"generate/inputs/{name}" for name in inputs), "generate/outputs/logits"]
    measures = [judge.scale(0, expected)], [judge.is_centred(0, expected)]
    return Check(
        number, names, [*inputs.values()], [expected], *measures, error, max(limit, _ROOM_FOR_NOISE * error)
    )


def _best_checks(number: int, method: Method, variant: Variant, rounds: bool, limit: float) -> list[Check]:
    """Those that hold the limit and reach the rounded products, which rows outside the envelopes bypass."""
    has_envelopes = variant.rounds and not variant.narrow_products

    def merit(checks: Sequence[Check]) -> tuple[bool, bool, bool]:
        held = [check.error for check in checks if check.limit == limit]
        return bool(checks), bool(held), not has_envelopes or max(held, default=0) > _LEAST_LIMIT

    best: list[Check] = []
    for patterns in _patterns(variant, method):
        found = _checks_of(number, method, variant, _calls(method, variant, patterns), rounds, limit)
        if all(merit(best := max(best, found, key=merit))):
            break
    return best


def _patterns(variant: Variant, method: Method) -> Iterator[Patterns]:
    """The plan's own, and then others of ever smaller values."""
    if (stored := variant.entry.spot_check) and stored.inputs:
        yield stored.inputs
    for ids, size in _MAGNITUDES:
        like = []
        for port, name in zip(method.inputs, variant.graph.inputs, strict=True):
            kind = variant.graph.types[name]
            value = -size if kind.dtype.is_floating_point else ids if port.fill is None else port.fill
            like.append(torch.full(kind.shape_at(variant.graph.typical_sizes), value, dtype=kind.dtype))
        yield spot_checks.patterns_like(like)


def _checks_of(
    number: int,
    method: Method,
    variant: Variant,
    offered: Iterable[Call],
    rounds: bool,
    limit: float,
    packs: bool = False,
) -> list[Check]:
    calls, answers, nbytes, count = list[Call](), [], 0, len(method.outputs)
    for inputs, sizes in offered:
        with contextlib.suppress(*spot_checks.REFUSALS), repeatable(variant.graph.device):
            expected = [answer.clone() for answer in Interpreter(variant.graph)(inputs, sizes)]
            if not all(expected[count:]):
                continue
            del expected[count:]
            nbytes += sum(tensor.nbytes for tensor in (*inputs, *expected))
            if (calls or packs) and nbytes > _MOST_BYTES:
                break
            calls.append((inputs, sizes))
            answers.append(expected)
    if not calls:
        return []
    logits = [index for index, port in enumerate(method.outputs) if port.name.endswith("logits")]
    graph = variant.packed if packs and variant.packed else variant.graph
    program = Program(graph, variant.precisions, host_target(rounds))
    if packs:
        results = [_run_packed(variant.entry, program, calls[0], answers[0])]
    else:
        results = [program(*call)[:count] for call in calls]
    judge, is_first = Judge(answers, logits), variant is method.variants[0]
    names = [f"{method.name}/inputs/{port.name}" for port in method.inputs]
    names += [f"{method.name}/outputs/{port.name}" for port in method.outputs]
    checks, usual_room = [], _ROOM_FOR_NOISE if variant.narrow_products else _ROOM
    for (inputs, _), expected, actual in zip(calls, answers, results, strict=True):
        error = judge.score(expected, actual).error
        room = usual_room if min(answer.numel() for answer in expected) >= _FEW else _ROOM_FOR_FEW
        scales = [judge.scale(index, answer) for index, answer in enumerate(expected)]
        centred = [judge.is_centred(index, answer) for index, answer in enumerate(expected)]
        allowed = max(limit, room * error)
        checks.append(
            Check(number, names, inputs, expected, scales, centred, error, allowed, packs and is_first)
        )
    return checks


def _run_packed(
    entry: Entry, program: Program, call: Call, expected: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Its results at the padding mean nothing, and so they replace those that are `expected` there."""
    assert entry.padding_mask is not None
    inputs, sizes = call
    results, is_padding = (
        program(inputs, with_tokens(sizes, inputs[entry.padding_mask])),
        inputs[entry.padding_mask] == 0,
    )
    for answer, result, by_token in zip(
        expected, results, have_tokens(entry, entry.graph.outputs), strict=True
    ):
        if by_token:
            answer[is_padding] = result[is_padding]
    return results


def _require_tolerance(variant: Variant, checks: Sequence[Check], tolerance: float) -> None:
    """For a cover that the plan never ran, these calls are all the evidence."""
    error = max((check.error for check in checks), default=0.0 if variant.is_verified else math.inf)
    if math.isinf(error):
        raise ToleranceError(
            "On made-up inputs the model fails, or the native backend differs from it in an integer or a "
            "special value. So its library can't be verified, and nothing was written."
        )
    # What is still rounded was verified, and may err more on made-up inputs.
    recorded = variant.entry.spot_check.limit if variant.entry.spot_check and variant.rounds else 0
    if not variant.is_verified and error > max(tolerance, recorded):
        raise ToleranceError(
            f"On the native backend the error is {error:.1e}, which is over the tolerance of {tolerance:g}, "
            "so nothing was written. Raise the tolerance if that error will do."
        )


def _calls(method: Method, variant: Variant, patterns: Patterns) -> Iterator[Call]:
    """Some that go to this variant: at its usual sizes, at its least, and at others."""
    entry, ranges = variant.entry, variant.graph.ranges
    usual = variant.graph.typical_sizes
    least = {name: span.low for name, span in ranges.items()}
    others = {name: size + (size + 1 in ranges[name]) for name, size in usual.items()}
    earlier = method.variants[: [each is variant for each in method.variants].index(True)]
    for pattern, wanted in zip(patterns, (usual, least, others), strict=False):
        sizes = wanted if _takes(variant, spot_checks.repeated(entry.graph, pattern, wanted)) else usual
        inputs = spot_checks.repeated(entry.graph, pattern, sizes)
        if entry.unpadded:
            inputs[entry.unpadded[0]].fill_(entry.unpadded[1])
        for mask, real in (each.entry.unpadded for each in earlier if each.entry.unpadded):
            inputs[mask].fill_(real)[..., (inputs[mask].shape[-1] + 1) // 2 :] = not real
        if _takes(variant, inputs) and not any(_takes(each, inputs) for each in earlier):
            yield inputs, sizes


def _takes(variant: Variant, inputs: Sequence[torch.Tensor]) -> bool:
    entry = variant.entry
    try:
        entry.sizes_at([tensor.shape for tensor in inputs[: len(entry.input_dtypes)]])
    except NotCoveredError:
        return False
    return not shows_padding(entry, inputs)
