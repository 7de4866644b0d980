"""What `run` asks of a model's processor. None of this needs torch or transformers."""

import functools
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy import ndarray

from intarsia.errors import InputError
from intarsia.inputs.arrays import Arrays
from intarsia.inputs.items import PLURALS, Item, Modality

SETTINGS_FILE = "intarsia.json"
SCENE_TASKS = ("ForObjectDetection", "ForDepthEstimation", "Segmentation")
"""How the names of the models end whose outputs `scenes` reads."""
_LONG_TEXT = 2**12


@dataclass
class BaseProcessor(ABC):
    """`encoder` prepares inputs. `tokenizer` may be the same object, and turns ids back into text."""

    modality: Modality
    encoder: Any
    tokenizer: Any
    settings: dict[str, Any]

    @property
    @abstractmethod
    def embeds(self) -> bool:
        """Whether it is of sentence-transformers, whose modules make a vector of the model's outputs."""

    @property
    @abstractmethod
    def pads(self) -> bool:
        """Whether texts get their padding after them, where only the model reads it."""

    @abstractmethod
    def arrays(self, items: Sequence[Item]) -> Arrays:
        """One batch, padded if need be."""

    @abstractmethod
    def embed(self, items: Sequence[Item], model: Callable[[Arrays], Arrays]) -> ndarray:
        """What the library's `encode` gives for one batch, with `model` as its transformer."""

    @abstractmethod
    def is_cut(self, item: Item) -> bool:
        """Whether the text or the sound is longer than the model takes."""

    @abstractmethod
    def windows(self, pair: tuple[str, str], overlap: int) -> list[tuple[Any, Arrays]]:
        """The first text with each part of the second: its `tokenizers.Encoding`, and the model's inputs."""

    @property
    def takes_pairs(self) -> bool:
        return bool(self.settings.get("pairs"))

    @property
    def answers_questions(self) -> bool:
        return self.takes_pairs and not self.embeds

    @property
    def most_samples(self) -> int | None:
        """The window of a processor of sounds, if it states one. Some take several windows."""
        return getattr(self.encoder, "n_samples", None) or getattr(self.encoder, "nb_max_samples", None)

    @functools.cached_property
    def most_tokens(self) -> float:
        """The length that texts are cut to. Found by trying, since a model's modules may set their own."""
        words = 2 * (self.settings["max_length"] or _LONG_TEXT)
        item = Item("", "text", "x " * words)
        length = self.arrays([item.after("x") if self.takes_pairs else item])["input_ids"].shape[1]
        return length if length < words else math.inf

    def _check_kind(self, item: Item) -> None:
        if item.modality not in (
            kinds := ("text", "image") if "scoring" in self.settings else (self.modality,)
        ):
            taken = " or ".join(PLURALS[kind] for kind in kinds)
            raise InputError(f"This model takes {taken}, but {item.name} is {item.kind}.")
        if self.takes_pairs and isinstance(item.content, str):
            raise InputError(
                f"This model takes pairs of texts, but {item.name} is one. Give a query and then texts or "
                "files of them, lines with a tab between the two, or --column twice."
            )


def settings_in(files: Mapping[str, bytes]) -> dict[str, Any]:
    """Those of an artifact's processor, which takes much longer to load."""
    return json.loads(files.get(SETTINGS_FILE, b"{}"))


def check_has_tokens(item: Item, ids: Any) -> None:
    if not ids.shape[-1]:
        fix = "Remove the line, or give it some words." if item.place else "Give some words."
        raise InputError(f"{item.name} has no tokens, and this model can't run on none. {fix}")


def lacks_processor(item: Item) -> InputError:
    return InputError(
        f"{item.name} is {item.kind}, but this model has no tokenizer or processor. "
        "Give a tensor file: .npy, .npz, .safetensors or .pt."
    )
