"""What a library takes from a transformers model's generation config, and what it lacks of that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# As in transformers, where a config is silent.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
# Settings that change the text, unless they are zero, empty, or have this value.
_LACKING = dict.fromkeys(("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1) | (
    dict.fromkeys(
        (
            *("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
            *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings"),
            *("forced_eos_token_id", "forced_decoder_ids", "exponential_decay_length_penalty"),
            *("epsilon_cutoff", "eta_cutoff", "top_h", "penalty_alpha", "watermarking_config"),
        )
    )
)


@dataclass(frozen=True)
class Settings:
    """The `sampling` applies if the model `samples`, but its penalty always. `start` is a first prompt."""

    stops: Sequence[int]
    start: Sequence[int]
    samples: bool
    sampling: Mapping[str, float]

    @classmethod
    def of(cls, config: Mapping[str, Any], has_encoder: bool) -> "Settings":
        def tokens(name: str) -> list[int]:
            value = config.get(name)
            return [] if value is None else [int(x) for x in (value if isinstance(value, list) else [value])]

        first = tokens("decoder_start_token_id")[:1] or tokens("bos_token_id") or [0]
        sampling = {
            name: type(usual)(usual if config.get(name) is None else config[name])
            for name, usual in _SAMPLING.items()
        }
        start = [*first, *tokens("forced_bos_token_id")] if has_encoder else []
        return cls(tokens("eos_token_id"), start, bool(config.get("do_sample")), sampling)


def notes_on(config: Mapping[str, Any]) -> list[str]:
    if lacking := [name for name, usual in _LACKING.items() if config.get(name) not in (None, 0, [], usual)]:
        return [f"The library generates without the model's {', '.join(lacking)}, so its text may differ."]
    return []
