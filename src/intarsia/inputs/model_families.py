"""The architectures whose shapes are understood, and how their configurations name and omit things."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from intarsia.errors import InputError

_OTHER_NAMES = {
    "num_hidden_layers": ("n_layer",),
    "hidden_size": ("n_embd", "n_embed"),
    "num_attention_heads": ("n_head",),
    "intermediate_size": ("n_inner", "ffn_dim"),
    "max_position_embeddings": ("n_positions", "max_sequence_length", "seq_length"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "num_experts_per_tok": ("top_k_experts", "experts_per_token"),
    "shared_expert_intermediate_size": ("shared_intermediate_size",),
    "decoder_sparse_step": ("interleave_moe_layer_step",),
}
# Each changes the costs in a way that the shape leaves out.
_NOT_UNDERSTOOD = ("hidden_size_per_layer_input", "num_kv_shared_layers", "index_topk", "add_cross_attention")


@dataclass(frozen=True)
class Family:
    """`matrices` counts those of a feed-forward block.

    `widening` gives its width where that may be omitted.
    """

    defaults: Mapping[str, Any] = field(default_factory=dict)
    matrices: int = 3
    widening: int = 0


_TIED = {"tie_word_embeddings": True}
_GEMMA = {**_TIED, "head_dim": 256}
_GEMMA_3 = {
    **_GEMMA,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}
_GATED_DELTA = {"attn_output_gate": True, "full_attention_interval": 4}
_QWEN = {"use_sliding_window": False}

FAMILIES = {
    **dict.fromkeys(
        [
            "llama",
            "mistral",
            "ministral",
            "ministral3",
            "mixtral",
            "phi3",
            "granite",
            "olmo",
            "olmo2",
            "olmo3",
            "olmoe",
            "glm4",
            "glm4_moe",
            "minimax_m2",
            "deepseek_v2",
            "deepseek_v3",
            "kimi_k2",
            "gpt_oss",
            "internlm2",
        ],
        Family(),
    ),
    **dict.fromkeys(
        ["qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen3_moe", "qwen3_vl_moe"], Family(_QWEN)
    ),
    **dict.fromkeys(["qwen3", "qwen3_vl"], Family({**_QWEN, "head_dim": 128})),
    **dict.fromkeys(["qwen3_next", "qwen3_5", "qwen3_5_moe"], Family(_GATED_DELTA)),
    "smollm3": Family({**_QWEN, **_TIED}),
    "llama4": Family({"n_shared_experts": 1}),
    "cohere": Family(_TIED),
    "gemma": Family(_GEMMA),
    "gemma2": Family({**_GEMMA, "sliding_window_pattern": 2}),
    "gemma3": Family(_GEMMA_3),
    "gemma4": Family(_GEMMA),
    "gpt2": Family(_TIED, 2, 4),
    "opt": Family(_TIED, 2),
    "bloom": Family({**_TIED, "max_position_embeddings": 2048}, 2, 4),
    "starcoder2": Family(_TIED, 2),
    **dict.fromkeys(["gptj", "gpt_neox", "phi"], Family({}, 2, 4)),
}


class Config:
    """A value that is missing, and has no default in its family, is an error and never a guess."""

    def __init__(self, family: Family, values: Mapping[str, Any]) -> None:
        self.family, self._values = family, {**values, **_of_full_layers(values)}
        if strange := [key for key in _NOT_UNDERSTOOD if values.get(key)]:
            raise InputError(f"it sets {strange[0]}, whose costs are not known.")

    def get(self, key: str) -> Any:
        given = (self._values.get(name) for name in (key, *_OTHER_NAMES.get(key, ())))
        return next((value for value in given if value is not None), self.family.defaults.get(key))

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        if (value := self.get(key)) is None and default is not None:
            return default
        if type(value) is not int or not least <= value < 2**31:
            found = "is missing" if value is None else f"is {repr(value)[:40]}"
            raise InputError(f"{key} {found}, and must be a whole number of at least {least}.")
        return value


def _of_full_layers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Newer configurations give the sizes of the layers with full attention layer by layer."""
    if not (by_layer := values.get("per_layer_config")):
        return {}
    names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    try:
        kinds, (first, *others) = {values["layer_types"][int(n)] for n in by_layer}, by_layer.values()
        if kinds == {"full_attention"} and all(other == first for other in others):
            return {names[key]: value for key, value in first.items()}
    except (AttributeError, LookupError, TypeError, ValueError):
        pass
    raise InputError("its per_layer_config changes layers in a way whose costs are not known.")
