"""A causal language model built without its weights, and where a checkpoint stores them."""

import copy
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from intarsia.errors import InputError


def is_causal_config(config: Any) -> bool:
    import transformers

    return not config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def build_hollow(config: Any, dtype: torch.dtype) -> Any:
    """Under `torch.device("meta")`, buffers such as rotary frequencies would get no values either."""
    import transformers

    thread = threading.current_thread()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        is_ours = threading.current_thread() is thread and not parameter.is_meta
        return nn.Parameter(parameter.to("meta")) if is_ours else None

    register: Callable[..., Any] = nn.modules.module.register_module_parameter_registration_hook
    with register(to_meta):
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=False
        ).train()


def sources_by_name(model: Any, stored: Mapping[str, object]) -> dict[str, list[str]]:
    """By transformers' own renaming rules. Experts that it stacks are stored one by one."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    stacking = [("MergeModulelist", 0), ("Concatenate", 1)]
    keys_by_place: dict[str, dict[tuple[int, ...], str]] = {}
    for key in stored:
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        place: tuple[int, ...] = ()
        if name not in state and key in state:
            name = key
        elif pattern is not None:
            rule = next(rule for rule in converters if pattern in rule.source_patterns)
            steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
            if steps != stacking[: len(steps)]:
                raise InputError(f"transformers rearranges {key} as it loads it, so it can't be streamed.")
            place = (*map(int, re.findall(r"\.(\d+)(?=\.)", key)), rule.source_patterns.index(pattern))
        keys_by_place.setdefault(name, {})[place] = key
    return {name: [keys[place] for place in sorted(keys)] for name, keys in keys_by_place.items()}
