"""Racing several ways to run one region, in the caller's process or in a worker's."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from intarsia.contracts.judge import ROUNDING, Judge
from intarsia.errors import summarize
from intarsia.graph.ir import Graph
from intarsia.runtime.executable import Cover, Executable
from intarsia.timing import race

Tensors = Sequence[torch.Tensor]


def time_covers(
    region: Graph,
    covers: Mapping[str, Cover],
    inputs: Tensors,
    sizes: Mapping[str, int],
    seconds: float,
    finished: Callable[[Callable[[], object], torch.device], Callable[[], object]],
    expected: Tensors | None = None,
) -> dict[str, float | str]:
    """Each cover's milliseconds, or why it has none. One that doesn't round must give what is `expected`."""
    calls, outcomes = {}, dict[str, float | str]()
    for name, cover in covers.items():
        try:
            call = partial(Executable(region, cover), inputs, sizes)
            actual = call()
        except Exception as error:
            outcomes[name] = f"it fails with {summarize(error)}"
            continue
        rounds = any(choice.rounds for choice in cover)
        if expected and not rounds and Judge([expected]).score(expected, actual).error > ROUNDING:
            outcomes[name] = "its result differs from PyTorch's"
        else:
            calls[name] = finished(call, region.device)
    if calls:
        result = race(calls, seconds)
        outcomes |= {name: result.latency_ms(name).median for name in calls}
    return outcomes
