"""A model's generation config as requests to the engine."""

import json
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from intarsia.errors import InputError, IntarsiaError, summarize
from intarsia.generate.engine import Request, Rule
from intarsia.generate.sampling import Sampling
from intarsia.runtime.module import OptimizedModule

# Below this, sampling is greedy in effect, and the scaled logits may overflow.
_COLDEST = 1e-5
# As transformers takes them where a config is silent.
_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
# A request gives one text, whose length its caller sets, and whose ending a reply watches for.
_FIXED = {
    **{"num_beams": 1, "num_return_sequences": 1, "stop_strings": None, "max_time": None},
    **{"cache_implementation": None, "output_attentions": False, "output_hidden_states": False},
}
# With only these, nothing has to be asked of transformers.
_UNDERSTOOD = {
    *_DEFAULTS,
    *_FIXED,
    *("do_sample", "eos_token_id", "bos_token_id", "pad_token_id", "max_length", "max_new_tokens"),
    *("use_cache", "transformers_version", "_from_model_config", "_commit_hash"),
}
_IN_THE_SAMPLER = (
    *("RepetitionPenaltyLogitsProcessor", "TemperatureLogitsWarper"),
    *("TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper"),
)


class Decoding:
    """`settings` take the place of the config's, under its names. A temperature of 0 is greedy."""

    def __init__(self, module: OptimizedModule, seed: int | None = None, **settings: Any) -> None:
        self._module, self._seed = module, seed
        self._given = given = _without_none(settings)
        if (temperature := given.get("temperature")) is not None:
            if not 0 <= temperature < math.inf:
                raise InputError(f"The temperature must be a number such as 0.7, not {temperature}.")
            given["do_sample"] = temperature >= _COLDEST
            given["temperature"] = float(temperature) if given["do_sample"] else 1.0
        config: dict[str, Any] = (
            _DEFAULTS | _without_none(json.loads(module._identity.generation_json)) | given
        )
        self._sampling = Sampling(repetition_penalty=config["repetition_penalty"])
        if config.get("do_sample"):
            self._sampling = Sampling(**{name: config[name] for name in _DEFAULTS})
        idle = {name for name in ("min_length", "min_new_tokens") if not config.get(name)}
        self._asks_for_more = not config.keys() <= _UNDERSTOOD | idle
        self.stops: list[int] = _as_list(config.get("eos_token_id"))
        self.stop_strings: list[str] = _as_list(config.get("stop_strings"))
        self.seconds: float = config.get("max_time", math.inf)

    def request(self, prompt: Sequence[int], most_tokens: int, rules: Sequence[Rule] = ()) -> Request:
        """The `rules` come before the config's own. What a seed gives doesn't depend on other requests."""
        sampling = self._sampling
        processors = self._processors(prompt, most_tokens) if self._asks_for_more else []
        if any(type(each).__name__ not in _IN_THE_SAMPLER for each in processors):
            # Their order matters, so all of them run, and the sampler only draws.
            rules = [*rules, partial(_process, processors, list(prompt), self._module.device)]
            sampling = Sampling(temperature=float(sampling.temperature > 0))
        if self._seed is not None:
            # With the same draws, all the prompts of a file would lean the same way.
            sampling = replace(sampling, seed=random.Random(f"{self._seed} {list(prompt)}").getrandbits(63))
        return Request(prompt, most_tokens, sampling, self.stops, rules)

    def _processors(self, prompt: Sequence[int], most_tokens: int) -> list[Any]:
        """Those that `generate` would use. It hands them to a loop of the caller's."""

        def loop(model: Any, input_ids: Any, logits_processor: Any, **unused: Any) -> list[Any]:
            return list(logits_processor)

        ids = torch.tensor([prompt], device=self._module.device)
        settings = self._given | _FIXED | {"max_new_tokens": most_tokens, "custom_generate": loop}
        try:
            return self._module.generate(ids, attention_mask=torch.ones_like(ids), **settings)
        except (IntarsiaError, ValueError) as error:
            raise InputError(
                f"The model's generation config can't be obeyed: {summarize(error)} "
                "Change generation_config on the loaded artifact, and save it."
            ) from error


@torch.no_grad()
def _process(
    processors: Sequence[Any], prompt: list[int], device: torch.device, new: Sequence[int], logits: np.ndarray
) -> None:
    ids, scores = torch.tensor([[*prompt, *new]], device=device), torch.from_numpy(logits)[None].to(device)
    for processor in processors:
        scores = processor(ids, scores)
    logits[:] = scores[0].float().cpu().numpy()


def _without_none(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
