"""What a device does with a region: make it runnable, or time it on made-up weights."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from intarsia import backends
from intarsia.backends.base import FULL_PRECISION
from intarsia.distributed.switchboard import Header, Named, finish_queued_work
from intarsia.errors import BackendError
from intarsia.graph.codec import decode_dtype, decode_graph
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph
from intarsia.runtime.cover_times import time_covers
from intarsia.runtime.executable import EAGER, Choice, Cover, Executable
from intarsia.timing import take_turn, time_in_sequence

_ONCE_S = 0.003


def grant(region: Graph, wishes: Sequence[Choice]) -> Cover:
    """Eager for each node that its backend refuses."""
    found = {name: backends.find(name) for name in {wish.backend for wish in wishes}}
    return tuple(
        EAGER if found[wish.backend].refusal(node, region) else wish
        for node, wish in zip(region.nodes, wishes, strict=True)
    )


def made_up(data: Header, given: Named, device: torch.device) -> tuple[Graph, list[torch.Tensor]]:
    """A region and its inputs. Speed doesn't depend on floating values, so those aren't sent."""

    def tensor(name: str, shape: Sequence[int], is_weight: bool) -> torch.Tensor:
        if name in given:
            return given[name]
        values = torch.empty(shape, dtype=decode_dtype(data["graph"]["types"][name][0]), device=device)
        if is_weight and len(shape) < 2:
            return values.uniform_(0.5, 1)  # It may be a variance.
        limit = math.prod(shape[1:]) ** -0.5 if is_weight and values.numel() else 1
        return values.uniform_(-limit, limit)

    weights = {name: tensor(name, data["graph"]["types"][name][1], True) for name in data["weights"]}
    region = decode_graph(data["graph"], weights, device)
    return region, [tensor(name, region.types[name].shape_at(data["sizes"]), False) for name in region.inputs]


def offers(region: Graph, names: Sequence[str]) -> dict[str, Any]:
    """For each backend, its precisions here and a guess at its time to compile, or why it can't."""
    found: dict[str, Any] = {}
    for name in names:
        try:
            backend = backends.find(name)
        except BackendError as error:
            found[name] = {"reason": str(error)}
            continue
        able = [node for node in region.nodes if not backend.refusal(node, region)]
        offered = (p for node in able for p in (FULL_PRECISION, *backend.precisions(node, region)))
        precisions = list(dict.fromkeys(offered))
        found[name] = {"precisions": precisions, "compile_s": backend.compile_seconds(region)}
    return found


def time_choices(
    region: Graph,
    inputs: Sequence[torch.Tensor],
    sizes: Mapping[str, int],
    choices: Sequence[Choice],
    seconds: float,
) -> list[float | str]:
    """For each choice, its milliseconds or why it has none."""
    covers = {str(choice): grant(region, [choice] * len(region.nodes)) for choice in choices}
    expected = Interpreter(region)(inputs, sizes)
    outcomes = time_covers(region, covers, inputs, sizes, seconds, _finished, expected)
    return [outcomes[str(choice)] for choice in choices]


def time_once(
    region: Graph, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int], choice: Choice
) -> float:
    """Rough and unchecked, for when there are thousands of regions."""
    run = Executable(region, grant(region, [choice] * len(region.nodes)))
    call = _finished(partial(run, inputs, sizes), region.device)
    call()
    return take_turn(call, _ONCE_S)


def time_parts(
    region: Graph, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int], cuts: Sequence[int]
) -> list[float]:
    """The milliseconds of the runs of nodes between these cuts, on PyTorch's own operators."""
    values, calls = dict(zip(region.inputs, inputs, strict=True)), []
    for start, end in pairwise(cuts):
        part = region.region(region.nodes[start:end])
        call = partial(Interpreter(part), [values[name] for name in part.inputs], sizes)
        values.update(zip(part.outputs, call(), strict=True))
        calls.append(_finished(call, region.device))
    return [statistics.median(times) for times in time_in_sequence(calls, 0.02)]


def _finished(call: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """It waits for its own stream, and not for those of the channels."""

    def call_and_wait() -> None:
        call()
        finish_queued_work(device)

    return call_and_wait
