"""What a block holds while it computes, found by running each kind of block on a few tokens."""

import contextlib
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from intarsia.errors import InputError, IntarsiaError, summarize
from intarsia.finetune.storage import aligned, allocate, stored_at
from intarsia.finetune.tape import Keeper
from intarsia.training.anatomy import Call
from intarsia.training.stack import Inputs, LayerStack

_LENGTHS = (8, 16)
# While a gradient is computed, this many more values of the largest size are live.
_TEMPORARIES = 2


@dataclass(frozen=True)
class Growth:
    """Bytes for each token, and for each pair of tokens in a row."""

    per_token: float
    per_pair: float

    @classmethod
    def through(cls, sizes: Iterable[int]) -> "Growth":
        short, long = (size / length for size, length in zip(sizes, _LENGTHS, strict=True))
        per_pair = max((long - short) / (_LENGTHS[1] - _LENGTHS[0]), 0)
        return cls(max(long - per_pair * _LENGTHS[1], 0), per_pair)

    def at(self, tokens: int, length: int) -> float:
        return tokens * (self.per_token + self.per_pair * length)


@dataclass(frozen=True)
class Footprint:
    """For each kind of block, the tensors that it `saves` for its backward pass.

    `shared` is masks and such. `hidden_bytes` is a token's share of a block's input, and `kept_bytes` of the
    results that are worth keeping.
    """

    saves: list[list[Growth]]
    shared: Growth
    hidden_bytes: int
    kept_bytes: float
    largest_gradient_bytes: int
    is_random: bool

    def working_bytes(self, tokens: int, length: int) -> float:
        kinds = [[growth.at(tokens, length) for growth in kind] or [0] for kind in self.saves]
        return max(sum(sizes) + _TEMPORARIES * max(sizes) for sizes in kinds) + self.largest_gradient_bytes

    def record_size(self, tokens: int, kept_share: float) -> int:
        """The fp32 elements that hold a block's input, and then that share of its costly results."""
        sizes = (self.hidden_bytes, self.kept_bytes * kept_share)
        return sum(aligned(math.ceil(tokens * size / 4)) for size in sizes)


def kinds_of_block(stack: LayerStack) -> dict[int, int]:
    """The first block of each kind, and how many there are."""
    kinds: dict[object, list[int]] = {}
    for index, block in enumerate(stack.blocks):
        kind = tuple((name, value.shape, value.requires_grad) for name, value in block.named_parameters())
        kinds.setdefault(kind, []).append(index)
    return {indices[0]: len(indices) for indices in kinds.values()}


def zeroed(stack: LayerStack, parameters: Iterable[nn.Parameter]) -> contextlib.AbstractContextManager[None]:
    """Zeros that are only read take none of the host's memory."""
    zeros = {
        parameter: stored_at(allocate(parameter.numel()), 0, parameter.shape, stack.dtype).to(stack.device)
        for parameter in parameters
    }
    return stack.bound(zeros)


def enter(stack: LayerStack, rows: int, length: int, is_padded: bool) -> tuple[torch.Tensor, list[Call]]:
    ids = torch.zeros(rows, length, dtype=torch.long)
    mask = (torch.arange(length) < length - 1).long().expand(rows, -1)
    extras, width = {"attention_mask": mask} if is_padded else {}, stack.embedding.embedding_dim
    embedded = torch.randn(rows, length, width, dtype=stack.dtype, device=stack.device)
    with zeroed(stack, map(stack.parameters.__getitem__, stack.anatomy.stem)), torch.no_grad():
        return stack.stem(Inputs(ids, ids, extras).to(stack.device), embedded)


def measure_footprint(stack: LayerStack) -> Footprint:
    try:
        with stack.private_randomness(), torch.enable_grad():
            return _measure(stack)
    except IntarsiaError:
        raise
    except Exception as error:
        raise InputError(f"{stack.source.name} can't be run a layer at a time: {summarize(error)}") from error


def _measure(stack: LayerStack) -> Footprint:
    entries = [enter(stack, 1, length, is_padded=True) for length in _LENGTHS]
    saves, hidden_bytes, kept_bytes = [], entries[0][0].element_size(), 0.0
    for index in kinds_of_block(stack):
        sizes = []
        for hidden, calls in entries:
            with zeroed(stack, stack.blocks[index].parameters()), _saved(stack.blocks[index]) as saved:
                output = stack.block(index, hidden.detach().requires_grad_(), calls[index])
            sizes.append(list(saved.sizes.values()))
            kept_bytes = max(kept_bytes, 4 * saved.kept / hidden.shape[1])
            hidden_bytes = max(hidden_bytes, output.element_size())
        # Which experts run, or how often a loop does, may depend on the tokens.
        each = zip(*sizes, strict=True) if len(sizes[0]) == len(sizes[1]) else [tuple(map(sum, sizes))]
        saves.append([Growth.through(by_length) for by_length in each])
    shared = (
        sum({id(leaf): leaf.nbytes for leaf in tree_leaves(calls) if isinstance(leaf, torch.Tensor)}.values())
        for _, calls in entries
    )
    parameters = (parameter for block in stack.blocks for parameter in block.parameters())
    trained = [parameter.nbytes for parameter in parameters if parameter.requires_grad]
    return Footprint(
        saves,
        Growth.through(shared),
        hidden_bytes * entries[0][0].shape[-1],
        # A GPU computes a result in less time than it would take to cross the bus.
        kept_bytes if stack.device.type == "cpu" else 0.0,
        max(trained, default=0),
        any(map(_draws_numbers, stack.model.modules())),
    )


@dataclass
class _Saved:
    """The bytes of each storage that autograd keeps, and the elements of the costly results they need."""

    sizes: dict[int, int]
    kept: int = 0


@contextlib.contextmanager
def _saved(block: nn.Module) -> Iterator[_Saved]:
    saved, keeper = _Saved({}), Keeper(torch.empty(0), deque())
    weights = {parameter.untyped_storage().data_ptr() for parameter in block.parameters()}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved.kept = keeper.wanted
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved.sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), keeper:
        yield saved


def _draws_numbers(module: nn.Module) -> bool:
    """Dropout is a module, or a number that one keeps."""
    if isinstance(module, nn.Dropout):
        return module.p > 0
    rates = [value for key, value in vars(module).items() if "drop" in key or "jitter" in key]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
