"""A recording's text from Whisper, a window at a time, as transformers would give it for the whole."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from intarsia.errors import InputError, suggest
from intarsia.hf.base_processor import BaseProcessor
from intarsia.hf.spectrogram import Spectrogram
from intarsia.inputs.sounds import Sound

# A quarter of an hour of features. More go to disk.
_HELD_BYTES = 2**25
_FRAMES_A_TIMESTAMP = 2


@dataclass(frozen=True)
class Segment:
    """Times are in seconds. The texts of a recording's segments join with nothing between them."""

    start: float
    end: float
    text: str
    tokens: list[int]


@dataclass(frozen=True)
class Window:
    """Of the recording's `seconds`, so many are `done` with it."""

    segments: list[Segment]
    language: str
    done: float
    seconds: float

    @property
    def language_name(self) -> str:
        return LANGUAGES.get(self.language, self.language)


class Transcriber:
    """`settings` are for `generate`. With no `language`, each recording's is found from its first window.

    Every window is read as if it followed the `prompt`.
    """

    def __init__(
        self,
        module: Any,
        processor: BaseProcessor,
        language: str | None,
        settings: Mapping[str, Any],
        prompt: str = "",
    ) -> None:
        self._module, self._extractor, self._tokenizer = module, processor.encoder, processor.tokenizer
        config, limit = module.generation_config, module.config.max_target_positions
        is_multilingual = getattr(config, "is_multilingual", True)
        tokens = getattr(config, "lang_to_id", {}) if is_multilingual else {}
        self._codes = {token: name.strip("<|>") for name, token in tokens.items()}
        self._settings = {"max_length": limit, "num_return_sequences": 1, **settings}
        self._settings["max_length"] = min(self._settings["max_length"], limit)
        if language is not None:
            code = _code_of(language, list(self._codes.values()) or ["en"])
            self._settings |= {"language": f"<|{code}|>"} if tokens else {}
        if prompt:
            try:
                self._settings["prompt_ids"] = ids = self._tokenizer.get_prompt_ids(prompt, "pt").to(
                    module.device
                )
            except ValueError as error:
                raise InputError(f"The prompt can't be used: {error}") from error
            if len(ids) > limit // 2:
                raise InputError(f"The prompt has {len(ids)} tokens, and may have {limit // 2}. Shorten it.")
        self._can_time = hasattr(config, "no_timestamps_token_id")
        self._first_time = config.no_timestamps_token_id + 1 if self._can_time else module.config.vocab_size

    def windows(self, sound: Sound, timed: bool = False) -> Iterator[Window]:
        """A sound that fits one window is one segment, unless it is to be `timed`."""
        with tempfile.SpooledTemporaryFile(_HELD_BYTES) as scratch:
            spectrogram, width = Spectrogram(sound, self._extractor, scratch), self._extractor.nb_max_frames
            settings, start, seconds = dict(self._settings), 0, spectrogram.seconds
            if timed or spectrogram.frames > width:
                if not self._can_time:
                    raise InputError(
                        "Subtitles and long recordings need timestamps, and the model's generation config "
                        "has no no_timestamps_token_id. Give it the generation_config.json of the Whisper "
                        "that it came from."
                    )
                settings["return_timestamps"] = True
            frame_s = self._extractor.hop_length / self._extractor.sampling_rate
            while start < spectrogram.frames:
                result = self._module.generate(
                    spectrogram.window(start).to(self._module.device, self._module.dtype),
                    **settings,
                    force_unique_generate_call=True,
                    return_segments=True,
                    return_dict_in_generate=False,
                )
                (found,) = result["segments"]
                prompt = result["sequences"][:, : found[0]["idxs"][0]]
                language = next(filter(None, map(self._codes.get, prompt[0].tolist())), "")
                # Later windows keep the first one's prompt. With a language, nothing is detected again.
                settings.pop("prompt_ids", None)
                settings |= {"decoder_input_ids": prompt} | (
                    {"language": f"<|{language}|>"} if language else {}
                )
                segments = [self._segment(each, start * frame_s, seconds) for each in found]
                start += self._frames_done(found[-1]["tokens"].tolist()) or width
                yield Window(segments, language or "en", min(start * frame_s, seconds), seconds)

    def _segment(self, found: Mapping[str, Any], offset: float, seconds: float) -> Segment:
        start, end = (round(min(offset + float(found[key]), seconds), 3) for key in ("start", "end"))
        words = [token for token in found["tokens"].tolist() if token < self._first_time]
        return Segment(start, end, self._tokenizer.decode(words, skip_special_tokens=True), words)

    def _frames_done(self, tokens: list[int]) -> int:
        """Two times at the end mean that speech goes on past the window, and is read again from the first."""
        goes_on = len(tokens) > 1 and min(tokens[-2:]) >= self._first_time
        return (tokens[-2] - self._first_time) * _FRAMES_A_TIMESTAMP if goes_on else 0


def _code_of(language: str, codes: list[str]) -> str:
    """From a name, a code, or a code with its region, such as pt-BR."""
    known = {code: code for code in codes} | {name: x for name, x in TO_LANGUAGE_CODE.items() if x in codes}
    word = language.strip().strip("<|>").lower()
    if code := known.get(word) or known.get(word.replace("_", "-").partition("-")[0]):
        return code
    if codes == ["en"]:
        raise InputError(f"This model knows only English, and not {language!r}. Leave the language out.")
    raise InputError(f"This model has no language {language!r}. {suggest(word, known)}")
