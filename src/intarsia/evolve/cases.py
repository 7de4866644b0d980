"""The hidden inputs: the problem's own, and the contracts' at several scales and at other shapes."""

import contextlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from intarsia.contracts.edges import edges_of
from intarsia.contracts.generators import FILLS
from intarsia.contracts.integers import is_integer
from intarsia.errors import InputError
from intarsia.evolve.oracle import Answer
from intarsia.evolve.reference import Reference
from intarsia.files.functions import users_code
from intarsia.graph.dimensions import Axis, resize

Group = tuple[Axis, ...]
"""Dimensions of the inputs that change together."""
_DESCRIPTIONS = {
    "given": "the problem's inputs",
    "normal": "signed inputs",
    "small": "small inputs",
    "large": "large inputs",
    "offset": "inputs with a large offset",
    "nan": "inputs with a NaN",
    "inf": "inputs with an Inf",
    "negative_inf": "inputs with a -Inf",
    "subnormal": "subnormal inputs",
    "edges": "integers at the edges of their type",
}
_ODD_SIZES = (19, 37, 23, 29, 31)
_CHEAP_S, _CHEAP_BYTES = 0.01, 2**22
_AFFORDABLE_S, _AFFORDABLE_BYTES = 0.25, 2**27


@dataclass(frozen=True)
class Case:
    kind: str
    inputs: Sequence[Tensor]
    answer: Answer
    is_other_shape: bool

    def __str__(self) -> str:
        where = f" at another shape, {shapes_text(self.inputs)}" if self.is_other_shape else ""
        return _DESCRIPTIONS[self.kind] + where


def shapes_text(tensors: Sequence[Tensor]) -> str:
    shown = " and ".join(str(list(tensor.shape)) for tensor in tensors[:4])
    return f"{shown} and more" if len(tensors) > 4 else shown


class Cases:
    """Each is made when it is first needed, and then kept for the next candidate."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._made: dict[tuple[int, str], Case | None] = {}
        self._added: range | None = None
        self.is_cheap = reference.seconds < _CHEAP_S and reference.nbytes < _CHEAP_BYTES

    @property
    def given(self) -> Case:
        case = self._case(0, "given")
        assert case is not None
        return case

    def at(self, shape: int, every_kind: bool) -> Iterator[Case]:
        # A fast path for round sizes meets only the problem's own shape, so that gets what it can afford.
        is_affordable = self._reference.seconds < _AFFORDABLE_S and self._reference.nbytes < _AFFORDABLE_BYTES
        few = ["given", "normal"]
        if shape == 0 and is_affordable:
            few += ["large", "offset", "nan", "edges"]
        kinds = _DESCRIPTIONS if every_kind else few
        return filter(None, (self._case(shape, kind) for kind in kinds))

    def refuse_if_trivial(self) -> None:
        """A problem that zeros or its own input would pass can't tell a kernel from none."""
        tricks = {
            "zeros": lambda case: [torch.zeros(shape, dtype=dtype) for dtype, shape in case.answer.kinds],
            "its input": lambda case: case.inputs[:1],
        }
        for name, trick in tricks.items():
            cases = (case for case in self.at(0, every_kind=True) if not case.kind.endswith(("nan", "inf")))
            if all(case.answer.allows(trick(case)) for case in cases):
                raise InputError(
                    f"{self._reference.problem.path} can't be judged: a kernel that returns {name} "
                    f"would pass on every input. Its Model computes nothing else."
                )

    @cached_property
    def groups(self) -> dict[Group, int]:
        """The dimensions that the reference lets vary, each with a small odd size."""
        inputs, fixed = self._reference.inputs, self._reference.init_sizes
        by_size: dict[int, list[Axis]] = {}
        for index, tensor in enumerate(inputs):
            for axis, size in enumerate(tensor.shape):
                # A kernel may rely on the sizes that its constructor is given, but hardly on the batch.
                if size > 1 and (size not in fixed or (axis == 0 and tensor.dim() > 1)):
                    by_size.setdefault(size, []).append((index, axis))
        found: dict[Group, int] = {}
        for size, axes in by_size.items():
            parts = dict.fromkeys(tuple(other for other in axes if other[1] == axis) for _, axis in axes)
            if not self._vary(found, tuple(axes), size) and len(parts) > 1:
                for part in parts:
                    self._vary(found, part, size)
        return found

    @cached_property
    def shapes(self) -> list[list[Tensor]]:
        """The problem's own comes first, and the smallest next."""
        inputs = self._reference.inputs
        near = {}
        for group, size in self.groups.items():
            index, axis = group[0]
            near[group] = max(inputs[index].shape[axis] - 1, size)
        others = [self.groups] if self.groups else []
        if self.is_cheap and near != self.groups and self._runs(near):
            others.append(near)
        return [inputs, *map(self._resized, others)]

    def add_shapes(self) -> range:
        """For a solution that declines to vary all groups at once: shapes that vary one each."""
        if self._added is None:
            singles = [{group: size} for group, size in self.groups.items() if len(self.groups) > 1]
            start = len(self.shapes)
            self.shapes.extend(self._resized(sizes) for sizes in singles if self._runs(sizes))
            self._added = range(start, len(self.shapes))
        return self._added

    def _vary(self, found: dict[Group, int], group: Group, size: int) -> bool:
        index, axis = group[0]
        is_batch = axis == 0 and self._reference.inputs[index].dim() > 2
        smaller = [3 if is_batch else _ODD_SIZES[len(found) % len(_ODD_SIZES)], size // 2 | 1, size - 2 | 1]
        if size > 3:
            choices = [other for other in dict.fromkeys(smaller) if 1 < other < size]
        else:
            choices = [5 - size] if axis == 0 else []
        for wanted in choices:
            if self._runs(found | {group: wanted}):
                found[group] = wanted
                return True
        return False

    def _runs(self, sizes: Mapping[Group, int]) -> bool:
        try:
            return all(result.numel() for result in self._reference(self._resized(sizes)))
        except Exception:
            return False

    def _resized(self, sizes: Mapping[Group, int]) -> list[Tensor]:
        by_axis = {axis: size for group, size in sizes.items() for axis in group}
        return [
            resize(tensor, [by_axis.get((index, axis), size) for axis, size in enumerate(tensor.shape)])
            for index, tensor in enumerate(self._reference.inputs)
        ]

    def _case(self, shape: int, kind: str) -> Case | None:
        if (shape, kind) not in self._made:
            self._made[shape, kind] = self._make(shape, kind)
        return self._made[shape, kind]

    def _make(self, shape: int, kind: str) -> Case | None:
        inputs = list(self.shapes[shape] if shape else self._reference.inputs)
        if kind == "given":
            with users_code(self._reference.problem.path):
                return Case(kind, inputs, self._reference.answer(inputs), bool(shape))
        if kind == "edges":
            return self._at_edges(inputs, bool(shape))
        floats = [index for index, x in enumerate(inputs) if x.is_floating_point() and x.numel()]
        is_planted = kind.endswith(("nan", "inf"))
        if not floats or (kind == "subnormal" and (len(floats) > 1 or self._reference.weights)):
            return None
        random = torch.Generator().manual_seed(secrets.randbits(31))
        for index in floats:
            original, fill = inputs[index], "normal" if kind == "small" or is_planted else kind
            values = FILLS[fill](tuple(original.shape), original.dtype, random, 0)
            inputs[index] = (values / 32 if kind == "small" else values).to(original.dtype)
        if is_planted:
            flat = inputs[floats[0]].view(-1)
            flat[secrets.randbelow(len(flat))] = float(kind.replace("negative_", "-"))
        try:
            answer = self._reference.answer(inputs, kind if is_planted else "")
        except Exception:
            return None  # The reference itself refuses such values.
        are_tiny = (x.is_floating_point() and x.any() and x.abs().max() < 1e-30 for x in answer.exact)
        if kind == "subnormal" and not all(are_tiny):
            return None
        return Case(kind, inputs, answer, bool(shape))

    def _at_edges(self, inputs: list[Tensor], is_other_shape: bool) -> Case | None:
        """Each integer input gets such values, unless the reference refuses them, as it does for indices."""
        case, random = None, torch.Generator().manual_seed(secrets.randbits(31))
        for index, given in enumerate(inputs):
            if is_integer(given.dtype):
                # The least integer divided by -1 would end this process.
                edges = edges_of(given.dtype)[1:]
                values = edges[torch.randint(len(edges), given.shape, generator=random)].to(given)
                changed = [*(case.inputs if case else inputs)]
                changed[index] = values
                with contextlib.suppress(Exception):
                    case = Case("edges", changed, self._reference.answer(changed), is_other_shape)
        return case
