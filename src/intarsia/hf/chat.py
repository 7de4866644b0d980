"""Continuing a prompt with a loaded artifact, through its own tokenizer."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from transformers import TextStreamer

from intarsia.errors import InputError, warn_of_fallback
from intarsia.hf.processor import Processor, check_has_tokens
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


def continue_texts(
    module: OptimizedModule,
    items: Sequence[Item],
    write: Callable[[str], None],
    most_tokens: int,
    temperature: float | None,
    raw: bool,
) -> list[dict[str, Any]]:
    """A model with a chat template gets each prompt as a user's message, unless it is to be `raw`."""
    if not module._identity.processor_files:
        raise InputError(
            "This artifact has no tokenizer. Write it with `intarsia optimize`, or give a tensor file."
        )
    processor, answers = Processor.from_files(module._identity.processor_files), []
    settings: dict[str, Any] = {"num_beams": 1}
    if temperature is not None:
        if not math.isfinite(temperature):
            raise InputError(f"The temperature must be a number such as 0.7, not {temperature}.")
        samples = temperature >= _COLDEST
        settings |= {"do_sample": samples} | ({"temperature": temperature} if samples else {})
    # A prompt that can't be taken is refused before any answer is streamed.
    for ids in [_encode(processor, item, raw).to(module.device) for item in items]:
        room = (processor.settings["max_length"] or math.inf) - ids.shape[1]
        if room <= 0:
            raise InputError(
                f"The prompt has {ids.shape[1]} tokens, which leaves the model no room to answer. Shorten it."
            )
        stream = _Stream(processor.tokenizer, write)
        output = module.generate(
            ids,
            attention_mask=ids.new_ones(ids.shape),
            max_new_tokens=min(most_tokens, room),
            streamer=stream,
            **settings,
        )
        new = output[0, ids.shape[1] :]
        if len(new) == room < most_tokens:
            warn_of_fallback(f"The answer stops after {room} tokens, at the model's limit.")
        answers.append(
            {"text": processor.tokenizer.decode(new, skip_special_tokens=True), "new_tokens": len(new)}
        )
    return answers


def _encode(processor: Processor, item: Item, raw: bool) -> Any:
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
