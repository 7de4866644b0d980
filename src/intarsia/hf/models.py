"""What any part of Intarsia may ask of, or do to, a transformers model."""

import contextlib
import copy
import importlib
import re
import sys
from pathlib import Path
from typing import Any

from torch import nn


def is_transformers_model(model: object) -> bool:
    utilities = sys.modules.get("transformers.modeling_utils")
    return utilities is not None and isinstance(model, utilities.PreTrainedModel)


def is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2's linear layers, whose weights are [input, output]."""
    utilities = sys.modules.get("transformers.pytorch_utils")
    return utilities is not None and type(module) is utilities.Conv1D


def preload() -> None:
    """Import transformers' slow parts now, for the processes that will be forked from this one."""
    import transformers.modeling_utils  # noqa: F401


def from_pretrained(loader: str, source: str | Path) -> Any:
    """With a class such as `AutoConfig`. Code in the model's repository is never run."""
    import transformers

    return getattr(transformers, loader).from_pretrained(source, trust_remote_code=False)


def sharing_weights(model: nn.Module) -> Any:
    """A copy to try a call on, since some models change their own settings when they run."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def drop_cache(model: nn.Module) -> bool:
    """Stop a transformers model from returning its key-value cache, which is an object and no tensor."""
    configs = [module.config for module in model.modules() if is_transformers_model(module)]
    caching = [config for config in configs if getattr(config, "use_cache", False)]
    for config in caching:
        config.use_cache = False  # type: ignore[union-attr]
    return bool(caching)


def group_experts(model: nn.Module) -> None:
    """Have mixtures of experts use grouped products, where the other ways loop over data or copy weights."""
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        way = getattr(config, "_experts_implementation", None)
        if hasattr(module, "_apply_gate") and way in ("eager", "batched_mm"):
            # PyTorch's grouped product takes only rows of whole multiples of 16 bytes.
            rows = (size * x.itemsize for x in module.parameters() if x.dim() == 3 for size in x.shape[1:])
            if all(nbytes % 16 == 0 for nbytes in rows):
                config._experts_implementation_internal = "grouped_mm"


def position_limit(config: Any) -> int | None:
    limit = getattr(getattr(config, "text_config", None) or config, "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 1 else None


def output_base(module: str) -> type:
    """`ModelOutput`, once the module of a stored output class is imported, if it is transformers' own."""
    if re.fullmatch(r"transformers(\.models\.\w+)?\.modeling_\w+", module):
        # A later transformers may have moved the class.
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    return importlib.import_module("transformers.utils.generic").ModelOutput
