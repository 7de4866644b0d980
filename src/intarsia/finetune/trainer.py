"""`intarsia.StreamingTrainer`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from intarsia.finetune.budget import Load
from intarsia.finetune.engine import Engine
from intarsia.finetune.forecast import describe
from intarsia.finetune.setup import Options, Setup
from intarsia.training.trainer import Trainer

# Python, PyTorch and transformers take less. The rest is the caller's own data, which isn't in the budget.
_MOST_BASE_BYTES = 768 * 2**20


class StreamingTrainer(Trainer[Engine]):
    """Fine-tunes a Hugging Face causal language model with AdamW, within a budget of host memory.

    The results are those of ordinary training. `lr` and `weight_decay` may be set between steps.
    """

    def __init__(
        self,
        model_id_or_folder: str | os.PathLike[str],
        lr: float = 1e-5,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        memory: int | str = "2GiB",
        offload_dir: str | Path | None = None,
        *,
        device: str | torch.device | None = None,
        precision: str | None = None,
        freeze: str | Sequence[str] = (),
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
    ) -> None:
        super().__init__(lr, weight_decay)
        options = Options(
            memory, offload_dir, max_grad_norm, device, precision, freeze, lora_rank, lora_alpha
        )
        setup = Setup(model_id_or_folder, options)
        room = setup.room(_MOST_BASE_BYTES)
        self._open = Engine(setup, room, setup.arrange(Load(), room))

    @property
    def plan(self) -> dict[str, Any]:
        """Where the state is kept, and the predicted peak, for the largest batch so far."""
        return describe(self._engine.setup, self._engine.layout)
