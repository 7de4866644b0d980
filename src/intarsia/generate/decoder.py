"""What the scheduler asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


@dataclass(eq=False)
class Context:
    """What a model remembers of one sequence, in `memory` that is freed with it.

    Shortening `length` forgets the last tokens. It `is_long` if its text passes the model's `rope_switch`.
    """

    length: int = 0
    memory: list[Any] = field(default_factory=list)
    source: "Context | None" = None
    is_long: bool = False


class Run(NamedTuple):
    """New tokens of one sequence. The logits of the last are `wanted`. Positions default to their places."""

    context: Context
    tokens: Sequence[int]
    wanted: int = 1
    positions: Sequence[int] | None = None


class Decoder(ABC):
    """Unless it `is_paged`, it runs sequences one by one, and only a whole prompt quickly."""

    vocabulary: int
    most_tokens: int | None
    rope_switch: int | None
    is_paged = False

    @abstractmethod
    def step(self, runs: Sequence[Run]) -> np.ndarray:
        """Adds the tokens to their contexts, and gives the wanted logits as rows of a new array."""

    @abstractmethod
    def fork(self, context: Context, length: int) -> Context:
        """A context that starts as the first tokens of another."""

    def has_room_for(self, runs: Sequence[Run]) -> bool:
        return True

    def memory_bytes(self, contexts: Sequence[Context]) -> int:
        """What a paged model holds for these together."""
        return 0

    def is_long(self, tokens: int) -> bool:
        return self.rope_switch is not None and tokens > self.rope_switch
