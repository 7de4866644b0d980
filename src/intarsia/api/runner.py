"""What `run` asks of a model, whether that is a loaded module or its build in the cache."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from intarsia.hf.base_processor import BaseProcessor
from intarsia.inputs.arrays import Arrays
from intarsia.inputs.items import Item


@dataclass(frozen=True)
class Batching:
    """Which calls may be joined, and how their rows come apart again.

    With `ignores_padding`, no answer for a token depends on other rows, or on what `attention_mask` hides
    after it. The inputs and outputs `by_token` then have the mask's length as their second dimension.
    """

    keywords: Sequence[str]
    most_rows: int | None
    has_state: bool
    ignores_padding: bool
    inputs_by_token: Sequence[str]
    outputs_by_token: Sequence[str]


class Runner(ABC):
    """`settings` are the processor's, and `config` has the model's labels."""

    batching: Batching
    settings: Mapping[str, Any]
    device = "cpu"
    is_spread = generates = is_tower = False

    @property
    @abstractmethod
    def processor(self) -> BaseProcessor | None: ...

    @property
    @abstractmethod
    def config(self) -> Any: ...

    @abstractmethod
    def run(self, inputs: Arrays, is_padded: bool) -> Arrays:
        """With `is_padded`, nobody reads an output at a padded position."""

    @abstractmethod
    def run_tensors(self, item: Item) -> Arrays:
        """The outputs for a tensor file."""

    def towers(self) -> Mapping[str, "Runner"]:
        """For each kind of input, if the model is one like CLIP."""
        return {}
