"""Rotary embeddings of the `dynamic` kind, which stretch once a text passes the model's limit."""

import copy
import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def stretches(config: Any) -> bool:
    settings = getattr(config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [each for each in settings.values() if isinstance(each, dict)]
    return any(each.get("rope_type") == "dynamic" for each in (settings, *by_layer_type))


def stretch_without_branches(model: nn.Module) -> None:
    """Export can't follow their branch on the largest position. Any other call runs as before."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        is_dynamic = "dynamic" in (kinds.values() if isinstance(kinds, dict) else [kinds])
        if is_dynamic and hasattr(module, "original_max_seq_len") and "forward" not in vars(module):
            module.forward = partial(_forward, module)


def _forward(module: Any, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
    from transformers import ROPE_INIT_FUNCTIONS

    forward, of_layer = type(module).forward, {} if layer_type is None else {"layer_type": layer_type}
    kind = module.rope_type if layer_type is None else module.rope_type[layer_type]
    if kind != "dynamic" or not torch.compiler.is_exporting():
        return forward(module, x, position_ids, **of_layer)
    prefix, length = f"{layer_type}_" if layer_type else "", position_ids.max() + 1
    stretched, _ = ROPE_INIT_FUNCTIONS[kind](module.config, x.device, seq_len=length, **of_layer)
    usual = getattr(module, f"{prefix}original_inv_freq")
    stand_in = copy.copy(module)
    vars(stand_in)[f"{prefix}inv_freq"] = torch.where(length > module.original_max_seq_len, stretched, usual)
    # The branch is in a decorator.
    return inspect.unwrap(forward)(stand_in, x, position_ids, **of_layer)
