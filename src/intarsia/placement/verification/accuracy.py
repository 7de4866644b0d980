"""How close the answers must be. Only this module computes with the tolerance."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from intarsia.graph.precisions import named

Metric: TypeAlias = Callable[[Any, Any], Any]

USUAL_ERROR = 1e-3
_FULL_PRECISION_ERROR = 1e-5
# The share of the tolerance that a plan may use on the inputs that it was chosen on.
MARGIN = 0.8
MARGIN_WITHOUT_SAMPLES = 0.5
# People's texts diverge more than the model's own, of which most of a step's are made.
_KL_MARGIN, _HELD_OUT_KL_MARGIN = 0.75, 0.85
# Other blocks and tiles change an error by about this much, with the same arithmetic.
LEAST_ROOM = 1.1


@dataclass(frozen=True)
class Accuracy:
    """With `is_default`, the user asked for none, and a half model on an accelerator gets its own error.

    With `is_own_error`, it has. That is no limit that the user asked for, and so needs no margin.
    `max_kl`, in nats a token, takes the tolerance's place for a model that generates.
    """

    tolerance: float
    metric: Metric | None = None
    is_default: bool = False
    is_own_error: bool = False
    max_kl: float | None = None

    def __str__(self) -> str:
        return f"{self.tolerance:g}"

    def allows(self, error: float) -> bool:
        return error <= self.tolerance

    def rules_out(self, precision: str) -> bool:
        return not self.may_err_by(named(precision).least_error)

    def may_err_by(self, relative_error: float) -> bool:
        """What a metric makes of a relative error is unknown."""
        if self.max_kl:
            return relative_error**2 <= self.max_kl
        return self.metric is not None or self.allows(relative_error)

    def harm(self, error: float, kl: float) -> float:
        """The measure of a step in which the effects of its roundings add up."""
        return kl if self.max_kl else error**2

    @property
    def most_harm(self) -> float:
        """On held-out texts."""
        return _HELD_OUT_KL_MARGIN * self.max_kl if self.max_kl else self.tolerance**2

    @property
    def harm_limit(self) -> float:
        """On the texts that a step is chosen on."""
        return _KL_MARGIN * self.max_kl if self.max_kl else (MARGIN * self.tolerance) ** 2

    def limit(self, has_held_out: bool) -> float:
        """The most error on the inputs that a plan is chosen on."""
        if self.is_own_error:
            return self.tolerance
        return self.tolerance * (MARGIN if has_held_out else MARGIN_WITHOUT_SAMPLES)

    def headroom(self, error: float) -> float:
        """The factor by which this error may grow."""
        return self.tolerance / error if error else math.inf

    def or_own_error(self, error: float) -> tuple["Accuracy", list[str]]:
        """That of a half model which errs by so much itself, and a note if this changes it."""
        if not self.tolerance < LEAST_ROOM * error < math.inf:
            return self, []
        note = (
            f"No tolerance was given, and in its half precision the model itself is {error:.1e} from fp32. "
            "So the plan is allowed that error, and a tenth more for the order of additions."
        )
        return Accuracy(float(f"{LEAST_ROOM * error:.3g}"), is_own_error=True), [note]

    def for_a_step(self) -> "Accuracy":
        """A metric is for the whole model's outputs only."""
        return replace(
            self, tolerance=USUAL_ERROR if self.metric else self.tolerance, metric=None, is_default=False
        )

    def for_one_of(self, parts: int) -> "Accuracy":
        """The parts' errors add like independent noise."""
        return Accuracy(MARGIN * self.for_a_step().tolerance / math.sqrt(parts or 1))

    def at_full_precision(self) -> "Accuracy":
        return replace(self, tolerance=min(self.tolerance, _FULL_PRECISION_ERROR))
