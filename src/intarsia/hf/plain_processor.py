"""A text model's processor from the files of an export, with neither transformers nor torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy import ndarray

from intarsia.hf.base_processor import BaseProcessor, check_has_tokens
from intarsia.inputs.arrays import Arrays
from intarsia.inputs.items import Item
from intarsia.standalone.model_text import Text, Tokenizer

# Where transformers takes out spaces as it decodes, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class PlainProcessor(BaseProcessor):
    def __init__(self, text: Text, settings: Mapping[str, Any]) -> None:
        super().__init__("text", text.tokenizer, _Vocabulary(text.tokenizer), dict(settings))
        self.text = text

    @property
    def embeds(self) -> bool:
        return not self.settings.keys().isdisjoint(("sentences", "head"))

    @property
    def pads(self) -> bool:
        return self.text.settings["skips_padding"]

    def arrays(self, items: Sequence[Item]) -> Arrays:
        inputs = self.text.inputs(self._contents(items))
        check_has_tokens(items[0], inputs["input_ids"])
        return inputs

    def embed(self, items: Sequence[Item], model: Callable[[Arrays], Arrays]) -> ndarray:
        return self.text.embed(self._contents(items), model)

    def is_cut(self, item: Item) -> bool:
        tokenizer = self.text.tokenizer
        (whole,) = tokenizer.encodings(self.text.prompted(self._contents([item])), is_cut=False)
        return bool(cut := tokenizer.settings["truncation"]) and len(whole) > cut["max_length"]

    def windows(self, pair: tuple[str, str], overlap: int) -> list[tuple[Any, Arrays]]:
        tokenizer = self.text.tokenizer
        (first,) = tokenizer.encodings([pair], overlap=overlap)
        return [(window, tokenizer.arrays([window])) for window in (first, *first.overflowing)]

    def _contents(self, items: Sequence[Item]) -> list[Any]:
        for item in items:
            self._check_kind(item)
        return [item.content for item in items]


class _Vocabulary:
    """As much of a transformers tokenizer as it takes to read a model's outputs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend, settings = tokenizer.backend, tokenizer.settings
        self._spaced = _SPACED if settings["joins_punctuation"] else ()
        self.all_special_ids = settings["special_ids"]
        self.unk_token_id, self.cls_token_id, self.mask_token_id = (
            settings[f"{name}_token_id"] for name in ("unk", "cls", "mask")
        )

    def convert_ids_to_tokens(self, ids: Sequence[int]) -> list[str | None]:
        return list(map(self._backend.id_to_token, ids))

    def decode(self, ids: Sequence[int]) -> str:
        text = self._backend.decode(ids, skip_special_tokens=False)
        for spaced in self._spaced:
            text = text.replace(spaced, spaced.strip())
        return text
