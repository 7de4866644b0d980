"""Made-up inputs with their answers, by which a plan is checked where it was not made."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from intarsia import backends, files
from intarsia.backends.base import Compiled
from intarsia.contracts.judge import Judge
from intarsia.graph.copies import widen
from intarsia.graph.entry import Entry, SpotCheck
from intarsia.graph.index_checks import checked_indices
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph
from intarsia.graph.reference import repeatable
from intarsia.hardware import cpu
from intarsia.hardware.accelerators import device_key
from intarsia.runtime.executable import Cover

_CALLS = 3
# A larger input repeats so many values. It is a prime, so that the rows of a tensor still differ.
_PATTERN = 1021
# These two say which values of an output are stored, and so belong to the artifact's format.
_MOST_ANSWERED, _FEWEST_COLUMNS = 1024, 32
# Two machines' fp32 may differ by this much.
_ROUNDING = 1e-5
REFUSALS = (ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError)


def machine_of(cover: Cover, device: torch.device) -> str:
    """Changes with all that may change a cover's answers."""
    versions = {name: backends.find(name).version() for name in {choice.backend for choice in cover}}
    if device.type != "cpu":
        return files.digest(device_key(device), versions)
    return files.digest(cpu().model, sorted(cpu().features), versions)


def record(
    entry: Entry, like: Sequence[Tensor], sizes: Mapping[str, int], run: Compiled, least: float, room: float
) -> SpotCheck:
    """Made-up inputs may be easier or harder than real ones, so the limit is `room` times the error here.

    The check has no calls if they fail, or err under `least` and so miss the products that are rounded.
    """
    check = _make_up(entry, like, sizes, math.inf)
    if not check.inputs or not least <= (error := _error(entry, check, run)) < math.inf:
        return replace(check, inputs=[], answers=[], limit=0.0)
    return replace(check, limit=max(room * error, _ROUNDING))


def improvised(entry: Entry, limit: float) -> SpotCheck:
    """For an entry that was stored with none."""
    sizes = entry.graph.typical_sizes
    kinds = (entry.graph.types[name] for name in entry.graph.inputs)
    like = [torch.full(k.shape_at(sizes), -1 if k.dtype.is_signed else 1, dtype=k.dtype) for k in kinds]
    return _make_up(entry, like, sizes, limit)


def excess(entry: Entry, check: SpotCheck, run: Compiled) -> str:
    """How `run` fails a check that has calls, or nothing."""
    error = _error(entry, check, run)
    return "" if error <= check.limit else f"it errs by {error:.1e} on made-up inputs, over {check.limit:.1e}"


def patterns_like(like: Sequence[Tensor]) -> list[list[Tensor]]:
    """For a few calls, values with the sign and the order of magnitude of these."""
    random = torch.Generator().manual_seed(0)
    return [[_pattern(x, random, is_plain=False) for x in like] for _ in range(_CALLS)]


def repeated(graph: Graph, patterns: Sequence[Tensor], sizes: Mapping[str, int]) -> list[Tensor]:
    """The graph's inputs at these sizes, each filled with its pattern."""
    inputs = []
    for pattern, name in zip(patterns, graph.inputs, strict=True):
        count = math.prod(shape := graph.types[name].shape_at(sizes))
        inputs.append(pattern.repeat(count // (len(pattern) or 1) + 1)[:count].view(shape).to(graph.device))
    return inputs


def _make_up(entry: Entry, like: Sequence[Tensor], sizes: Mapping[str, int], limit: float) -> SpotCheck:
    """Only the sign and the order of magnitude of `like` are used."""
    random, empty = torch.Generator().manual_seed(0), SpotCheck(dict(sizes), [], [], limit)
    for is_plain in (False, True):
        check = replace(empty, inputs=[[_pattern(x, random, is_plain) for x in like] for _ in range(_CALLS)])
        with contextlib.suppress(*REFUSALS), checked_indices(entry.graph.device):
            answers = _answers(entry, check, Interpreter(entry.graph))
            # safetensors has no such type.
            storable = all(x.dtype != torch.complex128 for x in (*like, *answers))
            return replace(check, answers=answers) if storable else empty
    return empty


def _error(entry: Entry, check: SpotCheck, run: Compiled) -> float:
    logits = [index for index, name in enumerate(entry.result.names()) if name.endswith("logits")]
    try:
        return Judge([check.answers], logits).score(check.answers, _answers(entry, check, run)).error
    except REFUSALS:
        return math.inf


def _pattern(like: Tensor, random: torch.Generator, is_plain: bool) -> Tensor:
    """With `is_plain`, integers are zero, which even a particular model may take."""
    count, values = min(like.numel(), _PATTERN), like.detach().flatten().cpu()
    if like.is_complex():
        return torch.randn(count, generator=random, dtype=like.dtype, device="cpu")
    values = values.double().nan_to_num(0, 0, 0)
    if like.is_floating_point():
        drawn, magnitudes = torch.randn(count, generator=random, device="cpu"), values[values != 0].abs()
        # The median passes over outliers, and the root mean square counts the zeros of a sparse input.
        usual = min(magnitudes.median(), values.square().mean().sqrt()) if len(magnitudes) else torch.ones(())
        scale = 2.0 ** usual.log2().round()
        return ((drawn if (values < 0).any() else drawn.abs()) * scale).to(like.dtype)
    if is_plain or not count or values.max() <= 1:
        # Zeros and ones are a mask or a switch.
        return torch.full((count,), not is_plain and bool(values.any()), dtype=like.dtype, device="cpu")
    # An id below one that was looked up is in range.
    end = 2 ** min(int(values.max().log2()), 62)
    return torch.randint(end, (count,), generator=random, device="cpu").to(like.dtype)


def _answers(entry: Entry, check: SpotCheck, run: Compiled) -> list[Tensor]:
    """For each output, some of its values in all the calls."""
    graph, results = entry.graph, list[list[Tensor]]()
    for patterns in check.inputs:
        inputs = repeated(graph, patterns, check.sizes)
        with repeatable(graph.device):
            results.append(list(map(_thinned, run(inputs, check.sizes))))
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _thinned(output: Tensor) -> Tensor:
    """Rows stay rows, since logits are centred along them."""
    rows = output.reshape(-1, output.shape[-1]) if output.dim() and output.numel() else output.reshape(1, -1)
    rows = rows[:, :: rows.shape[1] // max(_MOST_ANSWERED // len(rows), _FEWEST_COLUMNS) + 1]
    return widen(rows[:: rows.numel() // _MOST_ANSWERED + 1]).to("cpu", copy=True)
