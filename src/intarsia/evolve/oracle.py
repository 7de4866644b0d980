"""The right answer in float64, and how far from it an honest kernel may land.

The tolerance is derived by Monte Carlo arithmetic: the reference runs again in float64 with noise of the
size of fp32's rounding on each operator's result. Whatever that moves, rounding may move too.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from intarsia.contracts.formula import same
from intarsia.evolve.watch import MOVING, Mode, operator_name
from intarsia.graph.copies import HALF

ROUNDING = 2.0**-24
# In roundings: for any operator, and at most on top of that for a long sum, whose error grows as its root.
_ANY_OPERATOR, _LONGEST_SUM = 8, 128
_MARGIN, _MOST_PAIRS = 8, 6
_SUBNORMAL_SLACK = 100 * 2.0**-149
_EXACT = MOVING | frozenset(
    """abs amax amin ceil clamp clamp_max clamp_min embedding flip floor gather hardtanh index index_select
    masked_fill max max_pool2d_with_indices max_pool3d_with_indices maximum min minimum neg relu round
    sign sort topk tril triu where""".split()  # noqa: SIM905
)
Wide = Callable[["Widening"], list[Tensor]]


class Widening(Mode):
    """Runs everything in float64. With a `sign`, it adds noise, which the other sign mirrors."""

    def __init__(self, sign: int = 0, seed: int = 0, coarsest: torch.dtype = torch.float32) -> None:
        super().__init__()
        self._sign, self._turn = sign, seed * 7919
        self._least = _ANY_OPERATOR * ROUNDING + (torch.finfo(coarsest).eps / 4 if coarsest in HALF else 0)

    def given(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.clone()
        return self._shake(tensor.to(torch.float64, copy=True), 0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(_widen, (args, kwargs or {}))
        # A new tensor must be wide from the start, or a later write to it would go to a copy.
        result = tree_map(_widen, func(*args, **kwargs))
        if not self._sign or func.is_view or (name := operator_name(func)) in _EXACT:
            return result
        first = tree_leaves(result)[:1]
        if first and isinstance(first[0], Tensor) and first[0].is_floating_point():
            self._shake(first[0], _terms(name, [arg for arg in args if isinstance(arg, Tensor)], first[0]))
        return result

    def _shake(self, tensor: Tensor, terms: float) -> Tensor:
        if self._sign and tensor.numel():
            table, self._turn = _noise(), self._turn * 31 + 17
            noise = table.roll(self._turn % len(table))[: tensor.numel()]
            self._turn %= 2**31
            factors = 1 + noise * self._sign * (self._least + ROUNDING * min(math.sqrt(terms), _LONGEST_SUM))
            repeated = factors.repeat(-(-tensor.numel() // len(factors)))
            tensor.mul_(repeated[: tensor.numel()].view(tensor.shape))
        return tensor


@functools.cache
def _noise() -> Tensor:
    """Of prime length, so that it lines up with no row."""
    return torch.randn(65_521, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.double()
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


def _terms(name: str, operands: Sequence[Tensor], result: Tensor) -> float:
    """About how many numbers are added up for each result."""
    if name.endswith(("mm", "mv")):
        return operands[-2].shape[-1]
    if name == "convolution":
        return operands[1].numel() / max(result.shape[1], 1)
    if any(word in name for word in ("norm", "softmax", "cum", "attention")):
        return max(result.shape, default=1)
    return max((operand.numel() for operand in operands), default=0) / max(result.numel(), 1)


class Answer:
    """`planted` says which special value is in the inputs, if any.

    `unaffected` gives the results that don't depend on that value, and NaN for the others.
    """

    def __init__(
        self,
        eager: Sequence[Tensor],
        wide: Wide,
        coarsest: torch.dtype,
        planted: str = "",
        unaffected: Callable[[], Sequence[Tensor]] | None = None,
    ) -> None:
        self._unaffected = unaffected and functools.cache(unaffected)
        self._wide, self._coarsest, self._planted, self._pairs = wide, coarsest, planted, 0
        self.kinds = [(result.dtype, result.shape) for result in eager]
        self.exact = [_flat(result) for result in wide(Widening())]
        # Where PyTorch itself leaves the exact answer, say by overflowing, no kernel is held to it.
        self._spread = list(map(_distance, map(_flat, eager), self.exact))

    def allows(self, results: Sequence[Tensor]) -> bool:
        """A quick look, which skips the noisy runs if the results are nowhere near."""
        if [(result.dtype, result.shape) for result in results] != self.kinds:
            return False
        for result, exact in zip(map(_flat, results), self.exact, strict=True):
            if exact.is_floating_point() and _distance(result, exact).nan_to_num(0, 0).mean() > 1e-3:
                return False
        return not self.fault(results)

    def fault(self, results: Sequence[Tensor], places: Sequence[Tensor] | None = None) -> str:
        """What is wrong with the results, or nothing. With `places`, they are samples from there."""
        for index, result in enumerate(map(_flat, results)):
            at = slice(None) if places is None else places[index]
            wrong, allowed = self._compare(index, result, at)
            count, before = int(wrong.sum()), math.inf
            # One draw of the noise can be small by chance, so draw again for as long as that helps.
            while count and self._pairs < _MOST_PAIRS and (count < 0.9 * before or count <= 8):
                self._add_noisy_pair()
                wrong, allowed = self._compare(index, result, at)
                count, before = int(wrong.sum()), count
            if count:
                exact = self.exact[index][at]
                excess = torch.where(wrong, _distance(result, exact) / allowed, -1)
                worst = int(excess.nan_to_num(1e30).argmax())
                has_limit = math.isfinite(exact[worst]) and allowed[worst].item() > 1e-30
                limit = f" within {allowed[worst]:.2g}" if has_limit else ""
                which = f" of result {index}" if len(results) > 1 else ""
                return (
                    f"{count:,} of {len(result):,} values{which} are wrong, such as "
                    f"{result[worst]:.8g} where float64 gives {exact[worst]:.8g}{limit}"
                )
        return ""

    def _add_noisy_pair(self) -> None:
        self._pairs += 1
        for sign in (1, -1):
            noisy = self._wide(Widening(sign, self._pairs, self._coarsest))
            for spread, result, exact in zip(self._spread, noisy, self.exact, strict=True):
                torch.maximum(spread, _distance(_flat(result), exact), out=spread)

    def _compare(self, index: int, result: Tensor, at: Tensor | slice) -> tuple[Tensor, Tensor]:
        exact, spread, dtype = self.exact[index], self._spread[index], self.kinds[index][0]
        if not (dtype.is_floating_point or dtype.is_complex):
            return (result != exact[at]) & (spread[at] == 0), torch.zeros(len(result))
        rounding = max(_ANY_OPERATOR * ROUNDING, torch.finfo(dtype).eps / 4)
        errors = exact.abs().float().nan_to_num_(0, 0).mul_(rounding).add_(spread)
        # A result that is small by cancellation has the error of its neighbours.
        usual = float(errors.nan_to_num(0, 0).mean()) if len(errors) else 0
        allowed = errors[at].add_(usual).mul_(_MARGIN).add_(_SUBNORMAL_SLACK)
        exact = exact[at]
        wrong = _distance(result, exact) > allowed
        # Outside the reference's domain any answer will do, and Inf may turn to NaN on its way.
        if wrong.any():
            must_match = exact.isnan() if self._planted == "nan" else exact.isinf() & ~result.isnan()
            wrong &= exact.isfinite() | (must_match & bool(self._planted))
        # The reference may spread NaN through a factor of zero, as masked attention does. A kernel needn't.
        if self._unaffected and wrong.any():
            spared = _flat(self._unaffected()[index])[at]
            usual = float(spared.abs().nan_to_num(0, 0).max())
            strays = _distance(result, spared) > _MARGIN * _LONGEST_SUM * rounding * usual
            wrong &= exact.isfinite() | strays
        return wrong, allowed


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)


def _distance(got: Tensor, exact: Tensor) -> Tensor:
    """In fp32. It is zero between equal specials, and infinite between unequal ones."""
    if not (exact.is_floating_point() or exact.is_complex()):
        return (got != exact).float()
    distance = (got - exact).abs().float()
    if not math.isfinite(distance.sum()):
        distance.nan_to_num_(math.inf, math.inf).masked_fill_(same(got, exact), 0)
    return distance
