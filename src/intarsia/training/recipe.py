"""How a command trains: its batches, its learning rate over time, and its evaluations."""

import math
from dataclasses import dataclass
from pathlib import Path

from intarsia.errors import InputError, suggest

SCHEDULES = {
    "constant": lambda _: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


@dataclass(frozen=True)
class Recipe:
    """A step takes `accumulate` batches. `checkpoint_every` is automatic if None, and never if 0.

    With no `length`, examples keep their own.
    """

    data: Path
    steps: int | None
    epochs: float | None
    batch_size: int
    accumulate: int
    length: int | None
    lr: float
    weight_decay: float
    schedule: str
    warmup: int
    seed: int
    eval_data: Path | None
    eval_fraction: float
    eval_every: int | None
    checkpoint_every: int | None

    def __post_init__(self) -> None:
        if self.schedule not in SCHEDULES:
            raise InputError(f"There is no schedule {self.schedule!r}. {suggest(self.schedule, SCHEDULES)}")
        if self.steps is not None and self.epochs is not None:
            raise InputError("Give --steps or --epochs, and not both.")
        if self.eval_data and self.eval_fraction:
            raise InputError("Give --eval-data or --eval-fraction, and not both.")
        if self.eval_every and not (self.eval_data or self.eval_fraction):
            raise InputError("--eval-every needs held-out data. Give --eval-data or --eval-fraction.")
        for name in ("lr", "weight_decay", "eval_fraction", "epochs"):
            if not math.isfinite(value := getattr(self, name) or 0):
                raise InputError(f"--{name.replace('_', '-')} is {value}, and must be finite.")

    def lr_at(self, step: int, steps: int) -> float:
        """Steps count from 0, and none has a rate of 0."""
        if step < self.warmup:
            return self.lr * (step + 1) / self.warmup
        return self.lr * SCHEDULES[self.schedule]((step - self.warmup) / max(steps - self.warmup, 1))
