"""A language model's sizes, from its `config.json` alone. It needs no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from intarsia.errors import InputError, suggest
from intarsia.files.settings import read_document
from intarsia.inputs.model_families import FAMILIES, Config

FORMAT_BYTES = {"fp16": 2.0, "fp8": 1.0, "int8": 1.0, "fp4": 0.5625, "int4": 0.5625}
"""For each weight. The 4-bit formats also store a scale for each small group."""
_FORMAT_NAMES = {
    **dict.fromkeys(["bf16", "bfloat16", "float16", "half"], "fp16"),
    **dict.fromkeys(["nvfp4", "mxfp4"], "fp4"),
    **dict.fromkeys(["awq", "gptq", "int4_wo"], "int4"),
    **dict.fromkeys(["fp8_block", "fbgemm_fp8", "float8"], "fp8"),
    **{name: name for name in FORMAT_BYTES},
}
_MOST_LAYERS = 1024


@dataclass(frozen=True)
class Attention:
    """Alike layers that cache each token, or the last `window`.

    The cache can be spread over `kv_heads` GPUs.
    """

    layers: int
    parameters: int
    kv_heads: int
    values_per_token: int
    flops_per_pair: int
    window: int | None = None
    decode_flops_per_pair: int | None = None


@dataclass(frozen=True)
class ModelShape:
    """Counts are of parameters, in all layers together. `dense` holds those that every token uses."""

    family: str
    layers: int
    hidden: int
    heads: int
    vocabulary: int
    is_tied: bool
    max_tokens: int
    attention: tuple[Attention, ...]
    dense: int
    experts: int = 0
    expert_layers: int = 0
    active_share: float = 0.0
    state_values: int = 0
    dense_format: str = "fp16"
    expert_format: str = "fp16"
    needs_bf16: bool = False

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        return self.dense + self.experts + self.embedding * (2 - self.is_tied)

    @property
    def weight_bytes(self) -> float:
        layers = (
            self.dense * FORMAT_BYTES[self.dense_format] + self.experts * FORMAT_BYTES[self.expert_format]
        )
        return layers + 2 * self.embedding * (2 - self.is_tied)

    def stored_as(self, name: str) -> "ModelShape":
        """4-bit mixtures of experts keep their other weights in 16 bits."""
        if (stored := _FORMAT_NAMES.get(name.lower())) is None:
            raise InputError(f"There is no weight format {name!r}. {suggest(name.lower(), _FORMAT_NAMES)}")
        dense = "fp16" if self.experts and stored in ("fp4", "int4") else stored
        return replace(self, dense_format=dense, expert_format=stored)

    def splits_over(self, gpus: int) -> bool:
        """Whether tensor parallelism can divide its heads. Too few key-value heads are copied."""
        return self.heads % gpus == 0 and all(
            kind.kv_heads % gpus == 0 or gpus % kind.kv_heads == 0 for kind in self.attention
        )


def load_shape(model: str, folder: Path = Path()) -> ModelShape:
    """From a `config.json`, a folder with one, or a Hugging Face id. A path is relative to `folder`."""
    path = folder / Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", model) and not model.endswith(".json"):
        path = _download(model)
    document = read_document(path)
    try:
        return shape_of(document)
    except InputError as error:
        raise InputError(f"{model}: {error}") from error


def _download(model: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:
        raise InputError(
            f"{model} is no file or folder, and its config.json can't be fetched from Hugging Face "
            f"({type(error).__name__}). Check the name and your token, or give the path of a config.json."
        ) from error


def shape_of(document: Any) -> ModelShape:
    if not isinstance(document, Mapping):
        raise InputError("this is not a model's configuration, which is a JSON object.")
    text = document["text_config"] if isinstance(document.get("text_config"), Mapping) else document
    family = str(text.get("model_type") or document.get("model_type")).removesuffix("_text")
    if family not in FAMILIES:
        raise InputError(
            f"the architecture {family!r} is not one whose costs are known: {', '.join(FAMILIES)}."
        )
    config = Config(FAMILIES[family], {"tie_word_embeddings": document.get("tie_word_embeddings"), **text})
    if (layers := config.count("num_hidden_layers")) > _MOST_LAYERS:
        raise InputError(f"it has {layers} layers, and the limit is {_MOST_LAYERS}.")
    kinds = _layer_kinds(config, layers)
    attention = tuple(
        _attention(config, kind, kinds.count(kind))
        for kind in dict.fromkeys(kinds)
        if kind != "linear_attention"
    )
    recurrent, state = _linear_attention(config) if "linear_attention" in kinds else (0, 0)
    dense, experts, expert_layers, active_share = _feed_forward(config, layers)
    shape = ModelShape(
        family,
        layers,
        config.count("hidden_size"),
        config.count("num_attention_heads"),
        config.count("vocab_size"),
        bool(config.get("tie_word_embeddings")),
        config.count("max_position_embeddings"),
        attention,
        dense
        + sum(kind.parameters * kind.layers for kind in attention)
        + recurrent * kinds.count("linear_attention"),
        experts,
        expert_layers,
        active_share,
        state * kinds.count("linear_attention"),
        needs_bf16=family.startswith("gemma") or bool(state or config.get("kv_lora_rank")),
    )
    quantization = text.get("quantization_config") or document.get("quantization_config")
    return _quantized(shape, quantization) if quantization else shape


def _layer_kinds(config: Config, layers: int) -> list[str]:
    if kinds := config.get("layer_types"):
        known = ("full_attention", "sliding_attention", "chunked_attention", "linear_attention")
        if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in known for kind in kinds):
            raise InputError(
                f"layer_types must give one of {', '.join(known)} for each of its {layers} layers."
            )
        return kinds
    if config.get("full_attention_interval"):
        period, other = config.count("full_attention_interval"), "linear_attention"
    elif config.get("attention_chunk_size"):
        period, other = 4, "chunked_attention"
    elif config.get("sliding_window") and config.get("use_sliding_window") is not False:
        period, other = config.count("sliding_window_pattern", layers + 1), "sliding_attention"
    else:
        period, other = 1, ""
    full = config.count("max_window_layers", 0, least=0) if other == "sliding_attention" else 0
    return [
        "full_attention" if (index + 1) % period == 0 or index < full else other for index in range(layers)
    ]


def _attention(config: Config, kind: str, layers: int) -> Attention:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if config.get("kv_lora_rank"):
        latent, rotary, plain, value = map(
            config.count, ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
        )
        queries, rank = heads * (plain + rotary), config.count("q_lora_rank", 0)
        parameters = (rank * (hidden + queries) or hidden * queries) + hidden * (latent + rotary)
        parameters += heads * (latent * (plain + value) + value * hidden)
        # Decoding attends in the latent space, which is wider than a head.
        flops = 2 * heads * (plain + rotary + value), 2 * heads * (2 * latent + rotary)
        return Attention(layers, parameters, 1, latent + rotary, flops[0], None, flops[1])
    size, kv_heads = config.count("head_dim", hidden // heads), config.count("num_key_value_heads", heads)
    projections, window = 2, None
    if kind == "full_attention":
        size = config.count("global_head_dim", size)
        if config.get("attention_k_eq_v"):
            projections, kv_heads = 1, config.count("num_global_key_value_heads", kv_heads)
    else:
        window = config.count("sliding_window" if kind == "sliding_attention" else "attention_chunk_size")
    parameters = hidden * size * (heads * (2 + bool(config.get("attn_output_gate"))) + projections * kv_heads)
    return Attention(layers, parameters, kv_heads, 2 * kv_heads * size, 4 * heads * size, window)


def _linear_attention(config: Config) -> tuple[int, int]:
    """One gated delta layer's parameters, and the values of the state that it keeps for a sequence."""
    key_size, value_heads = config.count("linear_key_head_dim"), config.count("linear_num_value_heads")
    keys = config.count("linear_num_key_heads") * key_size
    values = value_heads * config.count("linear_value_head_dim")
    return config.count("hidden_size") * (2 * keys + 3 * values + 2 * value_heads), values * key_size


def _feed_forward(config: Config, layers: int) -> tuple[int, int, int, float]:
    """The parameters that every token uses, the experts', their layers, and the share that a token uses."""
    hidden = config.count("hidden_size")
    per_width = hidden * config.family.matrices
    if not (experts := config.count("num_experts", 0, least=0)):
        return (
            layers * per_width * config.count("intermediate_size", config.family.widening * hidden or None),
            0,
            0,
            0,
        )
    width, first = config.count("moe_intermediate_size", 0), config.count("first_k_dense_replace", 0, least=0)
    width, step = width or config.count("intermediate_size"), config.count("decoder_sparse_step", 1)
    plain = config.get("mlp_only_layers") or ()
    sparse = sum(index >= first and (index + 1) % step == 0 and index not in plain for index in range(layers))
    shared = config.count("shared_expert_intermediate_size", 0, least=0)
    shared += width * config.count("n_shared_experts", 0, least=0)
    dense_layers = layers if config.get("enable_moe_block") else layers - sparse
    dense = sparse * (per_width * shared + hidden * experts)
    if dense_layers:
        dense += (
            dense_layers
            * per_width
            * config.count("intermediate_size_mlp", config.count("intermediate_size"))
        )
    if (active := config.count("num_experts_per_tok")) > experts:
        raise InputError(f"each token uses {active} experts, and there are only {experts}.")
    return dense, sparse * experts * per_width * width, sparse, active / experts


def _quantized(shape: ModelShape, settings: Any) -> ModelShape:
    try:
        method = str(settings.get("quant_method") or settings["quant_algo"]).lower()
        if groups := settings.get("config_groups"):
            weights = max(
                (group["weights"] for group in groups.values()), key=lambda scheme: scheme["num_bits"]
            )
            name = f"{'fp' if weights['type'] == 'float' else 'int'}{weights['num_bits']}"
        elif method == "bitsandbytes":
            name = "int4" if settings.get("load_in_4bit") else "int8"
        else:
            name = (
                f"int{settings.get('bits', 4)}"
                if method in ("awq", "gptq")
                else settings.get("quant_algo", method)
            )
        return shape.stored_as(name)
    except (AttributeError, KeyError, TypeError, InputError):
        raise InputError(
            f"its quantization_config is not one whose costs are known: {str(settings)[:80]}."
        ) from None
