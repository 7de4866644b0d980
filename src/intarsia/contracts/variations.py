"""Ways to run one case that must not change its result."""

import contextlib
import datetime
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from intarsia.contracts.language import Protocol
from intarsia.contracts.operations import Operation
from intarsia.contracts.signatures import Kernel
from intarsia.errors import BackendError

_MOST_ARRIVAL_ORDERS = 6


def vary(
    protocol: Protocol, kernel: Callable[[], Kernel], operation: Operation, inputs: Sequence[Tensor]
) -> Iterator[tuple[str, Any]]:
    """Each result with how it was got, the plainest first. `kernel()` builds for the current thread count."""
    kind, amounts = protocol.vary, protocol.amounts

    def run(given: Sequence[Tensor] = inputs) -> Any:
        return kernel()(*(x.clone() for x in given))

    if kind == "threads":
        for count in amounts:
            with _threads(count):
                result = run()
            yield f"on {count} threads", result
    elif kind == "arrival":
        yield from _collectives(amounts[0], kernel(), inputs)
    else:
        yield "", run()
    if kind == "calls":
        yield from ((f"call {number}", run()) for number in range(2, amounts[0] + 1))
    elif kind == "scale":
        for power in amounts:
            yield f"scaled by 2**{power} and back", run([inputs[0] * 2.0**power, *inputs[1:]]) * 2.0**-power
    elif kind == "order":
        for seed in range(1, amounts[0]):
            yield f"in order {seed + 1}", run(_shuffled(operation, inputs, seed))


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _shuffled(operation: Operation, inputs: Sequence[Tensor], seed: int) -> list[Tensor]:
    """The same terms in another order."""
    if any("n" in operand.shape and operand.is_constant for operand in operation.operands):
        return list(inputs)  # Compiled weights can't move with their terms.
    shuffled = list(inputs)
    for index, operand in enumerate(operation.operands):
        if "n" in operand.shape:
            axis, random = operand.shape.index("n"), torch.Generator().manual_seed(seed)
            order = torch.randperm(inputs[index].shape[axis], generator=random)
            shuffled[index] = inputs[index].index_select(axis, order)
    return shuffled


def _collectives(ranks: int, kernel: Kernel, inputs: Sequence[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """All-reduce each rank's result: first in series, then with ranks computing while others already wait."""
    groups = _process_groups(ranks)

    def compute(rank: int) -> Tensor:
        return kernel(inputs[0].roll(rank, -1) * (rank + 1), *(x.clone() for x in inputs[1:])).contiguous()

    def reduce(results: Iterator[tuple[int, Tensor]]) -> Tensor:
        pending = {rank: (result, groups[rank].allreduce([result])) for rank, result in results}
        for _, work in pending.values():
            work.wait()
        return pending[0][0].clone()

    yield "in series", reduce(iter([(rank, compute(rank).clone()) for rank in range(ranks)]))
    for order in itertools.islice(itertools.permutations(range(ranks)), _MOST_ARRIVAL_ORDERS):
        overlapped = reduce((rank, compute(rank)) for rank in order)
        yield f"overlapped, with ranks arriving as {list(order)}", overlapped


@functools.cache
def _process_groups(ranks: int) -> list[Any]:
    """Real gloo ranks, joined over loopback, all in this process."""
    distributed: Any = torch.distributed
    if not distributed.is_available() or not distributed.is_gloo_available():
        raise BackendError("this PyTorch has no gloo collectives")
    store = distributed.HashStore()

    def join(rank: int) -> Any:
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = datetime.timedelta(seconds=20)
        return distributed.ProcessGroupGloo(store, rank, ranks, options)

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(join, range(ranks)))
