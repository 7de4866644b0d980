"""The answers of `run` that come from `generate`: translations, transcripts, and texts that beams find."""

import functools
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.utils.rnn import pad_sequence

from intarsia import files, progress
from intarsia.api.answering import Answerer, Task
from intarsia.api.continuations import open_chat
from intarsia.api.module_runner import ModuleRunner
from intarsia.api.predictions import Prediction
from intarsia.errors import InputError, warn_of_fallback
from intarsia.hf.chat import Chat
from intarsia.hf.processor import Processor
from intarsia.inputs.items import Item

if TYPE_CHECKING:
    from intarsia.hf.transcription import Transcriber, Window

_MOST_ROWS = 16
# transformers stops at the first of these if a model names no limit, which would cut most translations.
_UNSTATED_LENGTH, _NEW_TOKENS = 20, 512
# Below this, sampling is greedy in effect, and the scaled logits may overflow.
_COLDEST = 1e-5

Pieces = Generator[str, None, Prediction]


@dataclass(frozen=True)
class Wishes:
    """What the command's flags say. Where they are silent, the model's own settings hold."""

    most_tokens: int | None = None
    beams: int | None = None
    temperature: float | None = None
    seed: int | None = None

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"num_return_sequences": 1}
        if self.beams:
            settings |= {"num_beams": self.beams} | ({"do_sample": False} if self.beams > 1 else {})
        if self.temperature is not None and self.temperature >= _COLDEST:
            return settings | {
                "do_sample": True,
                "temperature": self.temperature,
                "num_beams": self.beams or 1,
            }
        return settings | ({} if self.temperature is None else {"do_sample": False})

    def reseed(self) -> None:
        if self.seed is not None:
            torch.manual_seed(self.seed % 2**63)


class _Piecewise(Task):
    def __init__(self, pieces: Pieces) -> None:
        self._pieces, self._unread = pieces, ""
        self._outcome: Prediction | Exception | None = None

    @property
    def has_ended(self) -> bool:
        return self._outcome is not None

    def wait(self) -> None:
        try:
            self._unread += next(self._pieces)
        except StopIteration as end:
            self._outcome = end.value
        except Exception as error:
            self._outcome = error

    def read(self) -> str:
        text, self._unread = self._unread, ""
        return text

    def result(self) -> Prediction:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome

    def cancel(self) -> None:
        self._pieces.close()


class _FromGenerate(Answerer):
    def __init__(self, runner: ModuleRunner, wishes: Wishes) -> None:
        self._runner, self._wishes = runner, wishes
        self._module: Any = runner.module

    @property
    def _processor(self) -> Processor:
        if (processor := self._runner.processor) is None or processor.tokenizer is None:
            raise InputError(
                "This artifact has no tokenizer. Write it with `intarsia optimize`, or give a tensor file."
            )
        return processor

    def takes(self, item: Item) -> bool:
        return item.modality != "tensors" and item.modality == self._runner.settings.get("modality")


class Transcripts(_FromGenerate):
    def __init__(self, runner: ModuleRunner, wishes: Wishes, language: str | None, timed: bool) -> None:
        super().__init__(runner, wishes)
        self._language, self._timed = language, timed
        if language is not None:
            # A wrong one is the command's fault, and not each recording's.
            _ = self._transcriber

    @functools.cached_property
    def _transcriber(self) -> "Transcriber":
        from intarsia.hf.transcription import Transcriber

        # Whisper adds its prompt's length to this limit.
        limit = {"max_length": self._wishes.most_tokens} if self._wishes.most_tokens else {}
        return Transcriber(self._module, self._processor, self._language, self._wishes.settings() | limit)

    def start(self, item: Item) -> Task:
        return _Piecewise(self._pieces(item, self._transcriber.windows(item.content, self._timed)))

    def _pieces(self, item: Item, windows: Iterable["Window"]) -> Pieces:
        self._wishes.reseed()
        text, segments, language = "", [], ""
        for window in windows:
            piece, language = "".join(each.text for each in window.segments), window.language
            segments += [{"start": x.start, "end": x.end, "text": x.text.strip()} for x in window.segments]
            yield piece if text.strip() else piece.lstrip()
            text += piece
            if self._timed and window.done < window.seconds:
                progress.say(f"{window.done:,.0f} of {window.seconds:,.0f} s done")
        return Prediction(item, {}, {"text": text.strip(), "language": language, "segments": segments}, False)


@dataclass(eq=False)
class _Source:
    tensor: torch.Tensor
    new: list[int] | None = None


class Rewritings(_FromGenerate):
    """Of texts or pictures. Those that are waiting run as one batch."""

    def __init__(self, runner: ModuleRunner, wishes: Wishes) -> None:
        super().__init__(runner, wishes)
        config, self._waiting = self._module.generation_config, list[_Source]()
        own = config.max_new_tokens or ((config.max_length or 0) > _UNSTATED_LENGTH and config.max_length - 1)
        self._most_tokens = wishes.most_tokens or own or _NEW_TOKENS
        if limit := self._module._engine.decoder.most_tokens:
            self._most_tokens = min(self._most_tokens, limit - 1)
        # What a seed gives must not depend on the other inputs.
        self.width = (
            1 if wishes.seed is not None else max(_MOST_ROWS // (wishes.beams or config.num_beams or 1), 1)
        )

    def start(self, item: Item) -> Task:
        _check_text(item)
        self._waiting.append(
            source := _Source(self._processor.encode([item])[self._module.main_input_name][0])
        )
        return _Piecewise(self._pieces(item, source))

    def _pieces(self, item: Item, source: _Source) -> Pieces:
        if source.new is None:
            batch, self._waiting = dict.fromkeys([source, *self._waiting]), []
            try:
                self._generate(list(batch))
            except Exception:
                if len(batch) == 1:
                    raise
                # Each then runs alone, so that only the one at fault fails.
                self._generate([source])
        assert source.new is not None
        text = self._processor.tokenizer.decode(source.new, skip_special_tokens=True)
        if len(source.new) == self._most_tokens != self._wishes.most_tokens:
            warn_of_fallback(f"An answer stops after {self._most_tokens:,} tokens, which is its limit.")
        yield text
        was_cut = item.modality == "text" and self._processor.is_cut(item)
        return Prediction(item, {}, {"text": text, "new_tokens": len(source.new)}, was_cut)

    def _generate(self, sources: Sequence[_Source]) -> None:
        rows = [each.tensor for each in sources]
        inputs = {"inputs": torch.stack(rows) if rows[0].is_floating_point() else pad_sequence(rows, True)}
        if not rows[0].is_floating_point():
            inputs["attention_mask"] = pad_sequence(list(map(torch.ones_like, rows)), True)
        output = _generate(self._module, self._wishes, inputs, self._most_tokens)
        for source, row in zip(sources, output[:, 1:].tolist(), strict=True):
            source.new = _up_to_a_stop(row, self._module)


class SearchedContinuations(_FromGenerate):
    """A causal model's, with beams. A chat template is used unless the prompt is to be `raw`."""

    def __init__(self, runner: ModuleRunner, wishes: Wishes, raw: bool) -> None:
        super().__init__(runner, wishes)
        self._raw = raw

    @functools.cached_property
    def _chat(self) -> Chat:
        return open_chat(self._runner, None)

    def start(self, item: Item) -> Task:
        _check_text(item)
        return _Piecewise(self._pieces(item))

    def _pieces(self, item: Item) -> Pieces:
        chat = self._chat
        prompt = chat.prompt_of_text(item.content)
        if chat.has_template and not self._raw:
            prompt = chat.prompt_of_messages([{"role": "user", "content": item.content}])
        if not 0 < len(prompt) < chat.limit:
            raise InputError(
                f"{item.name} has {len(prompt):,} tokens. Give at least one, and leave room to answer."
            )
        ids = torch.tensor([prompt], device=self._module.device)
        most_tokens = int(min(self._wishes.most_tokens or _NEW_TOKENS, chat.limit - len(prompt)))
        inputs = {"inputs": ids, "attention_mask": torch.ones_like(ids)}
        new = _generate(self._module, self._wishes, inputs, most_tokens)[0, len(prompt) :].tolist()
        yield (text := self._processor.tokenizer.decode(new, skip_special_tokens=True))
        return Prediction(item, {}, {"text": text, "new_tokens": len(new)}, False)


def _generate(module: Any, wishes: Wishes, inputs: dict[str, torch.Tensor], most_tokens: int) -> torch.Tensor:
    wishes.reseed()
    return module.generate(
        **inputs, **wishes.settings(), max_new_tokens=most_tokens, return_dict_in_generate=False
    )


def _up_to_a_stop(tokens: list[int], module: Any) -> list[int]:
    stops = module.generation_config.eos_token_id
    stops = stops if isinstance(stops, list) else [stops]
    return tokens[: next((count for count, token in enumerate(tokens, 1) if token in stops), None)]


def _check_text(item: Item) -> None:
    if isinstance(item.content, tuple):
        raise InputError(f"{item.name} is a pair, and this model reads one text. Give --column once.")
    if item.modality == "text" and (fault := files.fault_in_text(item.content)):
        raise InputError(f"{item.name}: {fault}.")
