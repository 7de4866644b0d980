"""Finding out how a model's forward pass uses its parts, by running it with stand-ins for the large ones."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_ROWS, _LENGTH = 2, 3
_LARGEST_REAL_PARAMETER = 2**16


class Unsupported(Exception):
    """Why the parts don't add up to the model."""


class Call(NamedTuple):
    """A block's arguments after the hidden state: masks, positions and the like."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Anatomy:
    """`stem` and `tail` name parameters. Logits are the head's output times `scale`, kept under `cap`."""

    blocks: Sequence[nn.Module]
    returns_tuples: bool = False
    stem: Sequence[str] = ()
    tail: Sequence[str] = ()
    tail_modules: Sequence[nn.Module] = ()
    tail_scale: float = 1.0
    scale: float = 1.0
    cap: float | None = None

    def run_tail(self, hidden: torch.Tensor) -> torch.Tensor:
        for module in self.tail_modules:
            hidden = module(hidden)
        return hidden if self.tail_scale == 1 else hidden * self.tail_scale

    def logits(self, raw: torch.Tensor) -> torch.Tensor:
        scaled = raw if self.scale == 1 else raw * self.scale
        return scaled if self.cap is None else torch.tanh(scaled / self.cap) * self.cap


def run_stem(
    model: Any, anatomy: Anatomy, inputs: Mapping[str, torch.Tensor], rows: torch.Tensor
) -> tuple[torch.Tensor, list[Call]]:
    calls: list[Call] = []

    def record(hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        calls.append(Call(args, kwargs))
        if len(calls) == len(anatomy.blocks):
            raise _Reached(hidden)
        return _as_output(hidden, anatomy)

    try:
        with _standing_in(dict.fromkeys(anatomy.blocks, record)), _Lookup(model, rows):
            model(**inputs, use_cache=False)
    except _Reached as reached:
        return reached.args[0], calls
    raise Unsupported("it skipped a block")


def dissect(model: Any) -> Anatomy:
    """Raises `Unsupported` unless the parts give the model's own logits and loss."""
    config = model.config.get_text_config()
    depth = getattr(config, "num_hidden_layers", None)
    modules = model.get_decoder().modules()
    lists = [module for module in modules if isinstance(module, nn.ModuleList) and len(module) == depth]
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not lists or not isinstance(embedding, nn.Embedding) or type(head) is not nn.Linear:
        raise Unsupported("it is not an embedding, a list of blocks and a linear head")
    if getattr(config, "output_router_logits", False) or getattr(config, "layerdrop", 0):
        raise Unsupported("its config.json turns on output_router_logits or layerdrop")
    blocks = list(max(lists, key=lambda listed: sum(map(torch.numel, listed.parameters()))))
    inside = [id(parameter) for block in blocks for parameter in block.parameters()]
    if len(set(inside)) < len(inside):
        raise Unsupported("its blocks share weights")
    for parameter in model.parameters():
        is_real = parameter.numel() <= _LARGEST_REAL_PARAMETER
        values = torch.rand(parameter.shape if is_real else (), dtype=parameter.dtype)
        parameter.data = values.expand(parameter.shape)
    try:
        return _dissect(model, Anatomy(blocks))
    except Exception as first:
        try:
            return _dissect(model, Anatomy(blocks, returns_tuples=True))
        except Unsupported:
            raise
        except Exception:
            raise first from None


class _Reached(Exception):
    pass


class _Lookup(TorchFunctionMode):
    """Answers the embedding's lookup with given rows, so that its module can scale them as usual."""

    def __init__(self, model: Any, rows: torch.Tensor) -> None:
        super().__init__()
        self._table, self._rows = model.get_input_embeddings().weight, rows
        self.asked: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.embedding and args[1] is self._table:
            self.asked.append(args[0])
            return self._rows.clone()
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _standing_in(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward


def _as_output(hidden: torch.Tensor, anatomy: Anatomy) -> Any:
    # If a further result reaches another block, it shows there as an argument of no known kind.
    return (hidden, object(), object(), object()) if anatomy.returns_tuples else hidden


class _Trial:
    """One run of the whole model. Each block returns new random values, and the head returns `raw`."""

    def __init__(self, model: Any, anatomy: Anatomy, raw: torch.Tensor) -> None:
        self._anatomy, self._raw, self._depth = anatomy, raw, 0
        self.outputs: list[torch.Tensor] = []
        self.tail_modules: list[nn.Module] = []
        self.head_input: torch.Tensor | None = None
        table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
        self.ids = torch.randint(len(table), (_ROWS, _LENGTH))
        self.rows = torch.randn(_ROWS, _LENGTH, table.shape[1], dtype=table.dtype, requires_grad=True)
        forwards: dict[nn.Module, Callable[..., Any]] = {head: self._head}
        forwards |= {block: partial(self._block, index) for index, block in enumerate(anatomy.blocks)}
        with contextlib.ExitStack() as stack:
            for module in model.modules():
                if not any(part in forwards for part in module.modules()):
                    stack.enter_context(module.register_forward_pre_hook(self._enter))
                    stack.enter_context(module.register_forward_hook(self._leave))
            stack.enter_context(_standing_in(forwards))
            lookup = stack.enter_context(_Lookup(model, self.rows))
            self.result = model(input_ids=self.ids, labels=self.ids, use_cache=False)
        if len(lookup.asked) != 1 or not torch.equal(lookup.asked[0], self.ids):
            raise Unsupported("it doesn't look each token up once")

    def _block(self, index: int, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if index != len(self.outputs) or (index and hidden is not self.outputs[-1]):
            raise Unsupported("a block doesn't take the output of the one before")
        if hidden.shape[:-1] != self.ids.shape or not _is_constant((*args, *kwargs.values())):
            raise Unsupported("more than one hidden state passes between its blocks")
        if not index:
            self.first_input = hidden
        self.outputs.append(torch.randn_like(hidden, requires_grad=True))
        self.random_state = torch.get_rng_state()
        return _as_output(self.outputs[-1], self._anatomy)

    def _head(self, hidden: torch.Tensor) -> torch.Tensor:
        self.head_input = hidden
        return self._raw

    def _enter(self, module: nn.Module, _: object) -> None:
        if not self._depth and len(self.outputs) == len(self._anatomy.blocks) and self.head_input is None:
            self.tail_modules.append(module)
        self._depth += 1

    def _leave(self, *_: object) -> None:
        self._depth -= 1


def _dissect(model: Any, anatomy: Anatomy) -> Anatomy:
    raw = 20 * torch.randn(_ROWS, _LENGTH, model.get_output_embeddings().out_features, dtype=torch.float64)
    # The first shows the scale, and the second the cap.
    raw[0, -1, :2] = torch.tensor([2.0**-20, 2.0**40])
    trial = _Trial(model, anatomy, raw)
    if (wanted := trial.head_input) is None or len(trial.outputs) < len(anatomy.blocks):
        raise Unsupported("it doesn't call every block and then its head")
    small, large = trial.result.logits[0, -1, :2].tolist()
    anatomy = replace(anatomy, tail_modules=trial.tail_modules)
    torch.set_rng_state(trial.random_state)
    tail = anatomy.run_tail(trial.outputs[-1]).detach().double()
    tail_scale = float(wanted.detach().double().norm() / tail.norm())
    names = {parameter: name for name, parameter in model.named_parameters()}
    stem, after = _leaves(trial.first_input) - {trial.rows}, _leaves(wanted) - {trial.outputs[-1]}
    others = *anatomy.blocks, model.get_input_embeddings()
    elsewhere = {parameter for part in others for parameter in part.parameters()}
    if stem & after or (stem | after) & elsewhere or not stem | after <= names.keys():
        raise Unsupported("what comes before or after its blocks reaches into other parts")
    anatomy = replace(
        anatomy,
        stem=[name for parameter, name in names.items() if parameter in stem],
        tail=[name for parameter, name in names.items() if parameter in after],
        tail_scale=1.0 if math.isclose(tail_scale, 1, rel_tol=1e-6) else tail_scale,
        scale=1.0 if math.isclose(small * 2**20, 1, rel_tol=1e-6) else small * 2**20,
        cap=large if large < 2**20 else None,
    )
    logits = anatomy.logits(raw)
    loss = functional.cross_entropy(logits[:, :-1].flatten(0, 1), trial.ids[:, 1:].flatten())
    rounding = 8 * torch.finfo(wanted.dtype).eps
    for ours, theirs, part, tolerance in [
        (tail * tail_scale, wanted, "what lies between its blocks and its head", rounding),
        (logits, trial.result.logits, "what it does to its logits", 1e-5),
        (loss, trial.result.loss, "its loss", 1e-5),
    ]:
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs.double(), tolerance, tolerance):
            raise Unsupported(f"{part} can't be reproduced")
    return anatomy


def _is_constant(value: object) -> bool:
    """A dict or a list may be one block's note to another."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    if isinstance(value, torch.Tensor):
        return not value.requires_grad
    return value is None or isinstance(value, int | float | str)


def _leaves(tensor: torch.Tensor) -> set[torch.Tensor]:
    """The tensors that a gradient would flow into."""
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(tensor).node]
    for node in nodes:
        nodes += {earlier for earlier, _ in node.next_functions} - {None, *nodes}
    return {node.variable for node in nodes if hasattr(node, "variable")}
