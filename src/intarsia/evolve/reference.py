"""The problem's own model, with random weights. It runs only in the judge's process."""

import functools
import secrets
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from intarsia.errors import InputError
from intarsia.evolve.oracle import Answer, Widening
from intarsia.evolve.problem import IN_EVAL, Script, build_model, draw_inputs, load_problem
from intarsia.evolve.runner import is_same, shares_memory, tensors_in, with_tensors
from intarsia.evolve.watch import Operators
from intarsia.files.functions import users_code
from intarsia.graph.copies import HALF, copy_model, named_tensors


class Reference:
    def __init__(self, problem: Script, seed: int | None = None) -> None:
        self.seed = secrets.randbits(31) if seed is None else seed
        torch.manual_seed(self.seed)
        self.problem, self.variables = problem, load_problem(problem)
        self.notes: list[str] = []
        self.in_eval = IN_EVAL[0]
        with users_code(problem.path):
            torch.manual_seed(secrets.randbits(31) if seed is None else seed + 1)
            self.arguments = draw_inputs(self.variables)
            self.inputs = [tensor.detach().contiguous() for tensor in tensors_in(self.arguments)]
            is_repeatable = any(map(self._build, IN_EVAL))
        if not (self.inputs and ... in tree_leaves(self.layout)):
            raise InputError(f"In {problem.path}, Model must take tensors and return tensors.")
        if not is_repeatable:
            raise InputError(
                f"In {problem.path}, Model gives two answers for one input, so no kernel can be "
                f"checked against it. Pass its random numbers and its state as inputs."
            )
        if self.in_eval != IN_EVAL[0]:
            self.notes.append(f"The model is random in training mode, so {self.in_eval} ran in eval mode.")
        dtypes = {tensor.dtype for tensor in (*self.inputs, *self.model.parameters())}
        self._coarsest = next((dtype for dtype in HALF[::-1] if dtype in dtypes), torch.float32)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._run(self.model, [tensor.clone() for tensor in inputs])

    def answer(self, inputs: Sequence[Tensor], planted: str = "") -> Answer:
        def wide(mode: Widening) -> list[Tensor]:
            model, given = self._wide_model, [mode.given(tensor) for tensor in inputs]
            with mode:
                return self._run(model, given)

        def with_specials_as(value: float) -> list[Tensor]:
            return self([x.nan_to_num(value, value, value) if x.is_floating_point() else x for x in inputs])

        def unaffected() -> list[Tensor]:
            low, high = with_specials_as(-30), with_specials_as(30)
            return [torch.where(a == b, a, torch.nan) for a, b in zip(low, high, strict=True)]

        return Answer(self(inputs), wide, self._coarsest, planted, unaffected if planted else None)

    @functools.cached_property
    def _wide_model(self) -> nn.Module:
        return copy_model(self.model, Widening().given, Widening().given)

    def _run(self, model: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            return tensors_in(model(*with_tensors(self.arguments, inputs)))

    def _build(self, in_eval: str) -> bool:
        """Whether the model repeats its answer."""
        self.in_eval = in_eval
        self.model = build_model(self.variables["Model"], self.variables, self.seed, in_eval)
        self.first_weights = {name: weight.clone() for name, weight in self._weights().items()}
        torch.seed()
        for name, weight in self._weights().items():
            noise = torch.randn_like(weight)
            is_variance, is_gain = name.endswith("var"), weight.numel() > 1 and bool((weight == 1).all())
            weight.copy_(weight * noise.mul_(0.2).exp_() if weight.any() or is_variance else noise.mul_(0.1))
            if is_gain and not is_variance:
                weight[torch.rand(weight.shape) < 0.25] *= -1
        self.weights = {name: weight.clone() for name, weight in self._weights().items()}
        given = [tensor.clone() for tensor in self.inputs]
        with torch.no_grad(), Operators() as operators:
            result = self.model(*with_tensors(self.arguments, given))
        self.operators, first = operators.seen, tensors_in(result)
        self.layout: Any = tree_map_only(Tensor, lambda _: ..., result)
        self.changes_inputs = not all(map(is_same, given, self.inputs))
        self.returns_inputs = shares_memory(first, given)
        first, started = [tensor.clone() for tensor in first], time.perf_counter()
        second = self(self.inputs)
        self.seconds = time.perf_counter() - started
        self.nbytes = sum(tensor.nbytes for tensor in (*self.inputs, *second))
        pairs = zip(first, second, strict=True)
        return all(is_same(a, b) or torch.allclose(a, b, 1e-5, 0, True) for a, b in pairs)

    def _weights(self) -> dict[str, Tensor]:
        """What training would change."""
        return {
            name: tensor.data
            for name, tensor in named_tensors(self.model).items()
            if tensor.is_floating_point()
            and (isinstance(tensor, nn.Parameter) or name.endswith(("running_mean", "running_var")))
        }

    @property
    def init_sizes(self) -> set[int]:
        return {leaf for leaf in tree_leaves(self.variables["get_init_inputs"]()) if isinstance(leaf, int)}
