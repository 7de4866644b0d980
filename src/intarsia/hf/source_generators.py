"""`generate` for a model with an encoder."""

import inspect
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin
from transformers.utils import ModelOutput

from intarsia.errors import NotCoveredError
from intarsia.generate.decoder import Context
from intarsia.generate.pages import PagedDecoder
from intarsia.generate.rows import PagedCache
from intarsia.hf.generator import CACHE_FIELD, Generator


@dataclass
class Encoded(BaseModelOutput):  # type: ignore[misc]
    """In place of states it has each row's number among the `sources`, which is repeated for beams."""

    sources: tuple[Context, ...] | None = None

    def by_row(self) -> list[Context]:
        assert self.sources
        return [self.sources[number] for number in self.last_hidden_state.tolist()]


class _Encoder(nn.Module):
    """It keeps the last call's sources, since one is read again for its language, or by another loop."""

    def __init__(self, decoder: PagedDecoder, name: str, reads_mask: bool) -> None:
        super().__init__()
        self._decoder, self._name, self._reads_mask = decoder, name, reads_mask
        self._known: dict[object, Context] = {}

    def forward(self, attention_mask: Tensor | None = None, **inputs: Any) -> Encoded:
        rows = list(inputs[self._name].detach().cpu().contiguous())
        if self._reads_mask and attention_mask is not None and not attention_mask.all():
            rows = _without_padding(inputs[self._name].cpu().contiguous(), attention_mask.cpu() != 0)
        keys = [(row.dtype, row.shape, row.flatten().view(torch.uint8).numpy().tobytes()) for row in rows]
        self._known = {key: self._known[key] for key in keys if key in self._known}
        for key, row in zip(keys, rows, strict=True):
            if key not in self._known:
                self._known[key] = self._decoder.encode(row[None])
        sources = tuple(self._known[key] for key in keys)
        return Encoded(last_hidden_state=torch.arange(len(rows), device="cpu"), sources=sources)


def _without_padding(ids: Tensor, mask: Tensor) -> list[Tensor]:
    if ids.is_floating_point() or ids.shape != mask.shape or (mask[:, 1:] > mask[:, :-1]).any():
        raise NotCoveredError("attention_mask hides more of the source than padding on the right of a text")
    return [row[:length] for row, length in zip(ids, mask.sum(1).tolist(), strict=True)]


class SourceGenerator(Generator):
    base_model_prefix = "model"
    inputs = ("inputs", "input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask")
    uncovered: tuple[str, ...] = (*Generator.uncovered, "assistant_model")
    mask_name, counts_padding = "decoder_attention_mask", True
    _encoder_reads_mask = True

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.main_input_name = module.main_input_name
        self._encoder = _Encoder(self._engine.decoder, self.main_input_name, self._encoder_reads_mask)

    def get_encoder(self) -> nn.Module:
        return self._encoder

    def sources_in(self, model_kwargs: dict[str, Any]) -> list[Context]:
        return model_kwargs["encoder_outputs"].by_row()

    def check_covered(self, given: dict[str, Any]) -> None:
        super().check_covered(given)
        source = given.get("inputs") if given.get("inputs") is not None else given.get(self.main_input_name)
        if source is None:
            raise NotCoveredError(f"generate was given no {self.main_input_name}")
        # Whisper cuts its own windows. Any other source is refused here or never.
        if self._encoder_reads_mask:
            self._encoder(given.get("attention_mask"), **{self.main_input_name: source})

    def forward(  # type: ignore[override]
        self,
        decoder_input_ids: Tensor,
        attention_mask: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: Encoded | None = None,
        logits_to_keep: int = 0,
        cache: PagedCache | None = None,
        past_key_values: PagedCache | None = None,
        use_cache: bool = True,
        **others: Any,
    ) -> Any:
        ids, mask, held = (
            decoder_input_ids,
            decoder_attention_mask,
            cache or past_key_values or self._new_cache(),
        )
        assert isinstance(held, PagedCache)
        held.sources = (encoder_outputs or self._encoder(attention_mask, **others)).by_row()
        places = torch.arange(held.get_seq_length() + ids.shape[1])[None] if self.counts_padding else None
        wanted = min(logits_to_keep or ids.shape[1], ids.shape[1])
        # Padding has no logits.
        real = wanted if mask is None else int(mask[:, -wanted:].all(0).sum()) or 1
        output = super().forward(ids, mask, places, real, held, use_cache=use_cache)
        if real < wanted:
            output.logits = nn.functional.pad(output.logits, (0, 0, wanted - real, 0))
        return output

    forward.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]


class _WhisperWindows(SourceGenerator):
    """What Whisper's own `generate` calls for each window."""

    uncovered = (*SourceGenerator.uncovered, "return_token_timestamps")
    counts_padding = _encoder_reads_mask = False
    # It reads the strides of the convolutions, which no config sets.
    model = SimpleNamespace(
        encoder=SimpleNamespace(
            conv1=SimpleNamespace(stride=(1,)), conv2=SimpleNamespace(stride=(2,)), forward=lambda: None
        )
    )

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """With no cache in the result, which Whisper would take apart by layer."""
        result = super().generate(*args, **kwargs)
        return replace(result, **{CACHE_FIELD: None}) if isinstance(result, ModelOutput) else result


class WhisperGenerator(WhisperGenerationMixin, _WhisperWindows):  # type: ignore[misc]
    """With languages, tasks, timestamps and long recordings, all as transformers has them."""
