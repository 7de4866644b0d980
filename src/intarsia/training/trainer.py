"""What the public trainers have in common."""

import os
import warnings
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

import torch

from intarsia import files
from intarsia.errors import InputError
from intarsia.training import checkpoints
from intarsia.training.arguments import choose_dtype, number
from intarsia.training.steps import Outcome


class Learner(Protocol):
    steps: int

    def step(self, given: object, lr: float, weight_decay: float) -> Outcome: ...

    def evaluate(self, given: object) -> tuple[float, int]:
        """The mean loss, and the count of labels behind it."""

    def save(self, folder: Path, dtype: torch.dtype) -> None: ...

    def save_checkpoint(self, folder: Path, run: dict[str, Any]) -> Path: ...

    def restore(self, checkpoint: checkpoints.Checkpoint) -> None: ...

    def close(self) -> None: ...


L = TypeVar("L", bound=Learner)


class Trainer(Generic[L]):
    def __init__(self, lr: float, weight_decay: float) -> None:
        self.lr, self.weight_decay = number("lr", lr), number("weight_decay", weight_decay)
        self.grad_norm: float | None = None
        """The last step's, before clipping."""
        self._open: L | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def steps(self) -> int:
        """Those taken so far, skipped ones too."""
        return self._engine.steps

    def step(self, batch: Any) -> float:
        """One update with AdamW, on a batch or a list of them. Returns the step's mean loss."""
        outcome = self._engine.step(batch, number("lr", self.lr), number("weight_decay", self.weight_decay))
        self.grad_norm = outcome.grad_norm
        if outcome.is_skipped:
            warnings.warn(outcome.explain_skip(self.steps), RuntimeWarning, stacklevel=2)
        return outcome.loss

    def evaluate(self, batch: Any) -> float:
        """The same loss, without dropout or an update."""
        return self._engine.evaluate(batch)[0]

    def save(self, folder: str | os.PathLike[str], *, precision: str = "fp32") -> None:
        """The model alone. That of a language model is a folder for `from_pretrained`."""
        self._engine.save(files.as_path(folder), choose_dtype(precision, torch.device("cpu")))

    def save_checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """The weights, the moments and the random state. The folder's last one stays until this is whole."""
        self._engine.save_checkpoint(files.as_path(folder), {})

    def load_checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Go on from the newest complete checkpoint in `folder`."""
        if (checkpoint := checkpoints.latest(files.as_path(folder))) is None:
            raise InputError(f"There is no complete checkpoint in {folder}.")
        self._engine.restore(checkpoint)

    def close(self) -> None:
        """What wasn't saved is lost."""
        engine, self._open = self._open, None
        if engine is not None:
            engine.close()

    @property
    def _engine(self) -> L:
        if self._open is None:
            raise InputError("This trainer is closed. Use it, and save, inside its `with` block.")
        return self._open
