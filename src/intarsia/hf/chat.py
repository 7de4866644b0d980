"""Continuing a prompt with a loaded artifact, through its own tokenizer."""

import math
from collections.abc import Callable
from typing import Any

from transformers import TextStreamer

from intarsia.errors import InputError, warn_of_fallback
from intarsia.hf.base_processor import BaseProcessor, check_has_tokens
from intarsia.inputs.items import Item
from intarsia.runtime.module import OptimizedModule
from intarsia.units import printable

# Below this, sampling is greedy in effect, and the scaled logits may overflow.
_COLDEST = 1e-5


class _Stream(TextStreamer):  # type: ignore[misc]
    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._write = write

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write("\t".join(map(printable, text.split("\t"))) + ("\n" if stream_end else ""))


class Chat:
    """A model with a chat template gets each prompt as a user's message, unless it is to be `raw`."""

    def __init__(
        self,
        module: OptimizedModule,
        write: Callable[[str], None],
        most_tokens: int,
        temperature: float | None,
        raw: bool,
    ) -> None:
        self._module, self._write, self._most_tokens, self._raw = module, write, most_tokens, raw
        self._settings: dict[str, Any] = {"num_beams": 1}
        if temperature is not None:
            if not math.isfinite(temperature):
                raise InputError(f"The temperature must be a number such as 0.7, not {temperature}.")
            samples = temperature >= _COLDEST
            self._settings |= {"do_sample": samples} | ({"temperature": temperature} if samples else {})

    def answer(self, processor: BaseProcessor | None, item: Item) -> dict[str, Any]:
        if processor is None:
            raise InputError(
                "This artifact has no tokenizer. Write it with `intarsia optimize`, or give a tensor file."
            )
        if not isinstance(item.content, str):
            raise InputError(f"{item.name} is a pair, and a prompt is one text. Give --column once.")
        ids = _encode(processor, item, self._raw).to(self._module.device)
        room = (processor.settings["max_length"] or math.inf) - ids.shape[1]
        if room <= 0:
            raise InputError(
                f"The prompt has {ids.shape[1]} tokens, which leaves the model no room to answer. Shorten it."
            )
        output = self._module.generate(
            ids,
            attention_mask=ids.new_ones(ids.shape),
            max_new_tokens=min(self._most_tokens, room),
            streamer=_Stream(processor.tokenizer, self._write),
            **self._settings,
        )
        new = output[0, ids.shape[1] :]
        if len(new) == room < self._most_tokens:
            warn_of_fallback(f"The answer stops after {room} tokens, at the model's limit.")
        return {"text": processor.tokenizer.decode(new, skip_special_tokens=True), "new_tokens": len(new)}


def _encode(processor: BaseProcessor, item: Item, raw: bool) -> Any:
    tokenizer, prompt = processor.tokenizer, item.content
    if tokenizer.chat_template and not raw:
        message = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            message, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    check_has_tokens(item, inputs["input_ids"])
    return inputs["input_ids"]
