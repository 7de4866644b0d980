"""The time and memory of an LLM engine's steps, from physical terms and a few fitted constants.

The formulas use only arithmetic, so any of their numbers may be an array.
"""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

from intarsia.hardware.catalog import Datasheet
from intarsia.inputs.model_shape import FORMAT_BYTES, ModelShape

Number: TypeAlias = Any

MEMORY_SHARE = 0.92
# For the driver, the engine's graphs, communication buffers and the logits.
_RESERVED_BYTES = 1.25 * 2**30
_ACTIVATION_BYTES_PER_HIDDEN = 20 * 8192
_NO_WINDOW = 1e9


@dataclass(frozen=True)
class Constants:
    """Shares are of a datasheet's peak. `docs/fleet-costs.md` says what each stands for."""

    compute_share: Number
    bandwidth_share: Number
    link_share: Number
    low_precision_share: Number
    expert_compute_share: Number
    expert_bandwidth_share: Number
    cache_bandwidth_share: Number
    attention_share: Number
    activation_passes: Number
    layer_ms: Number
    expert_layer_ms: Number
    rounding_layer_ms: Number
    latent_layer_ms: Number
    unpacking: Number
    dispatch_ms: Number
    sync_ms: Number
    step_ms: Number
    sequence_ms: Number
    launch_ms: Number
    first_token_ms: Number
    stall: Number
    queue: Number
    queue_power: Number
    crowding: Number
    waiting_steps: Number
    prefill_scale: Number = 1.0
    decode_scale: Number = 1.0


@dataclass(frozen=True)
class Shard:
    """One GPU's part of an average layer.

    Times are in ms at the datasheet's peak, and `flop` ones per token.
    """

    layers: Number
    ranks: Number
    doublings: Number
    dense_bytes: Number
    expert_bytes: Number
    head_bytes: Number
    head_flop_ms: Number
    dense_flop_ms: Number
    expert_flop_ms: Number
    dense_doublings: Number
    expert_doublings: Number
    unpacks_dense: Number
    unpacks_experts: Number
    expert_layer_share: Number
    idle_expert_share: Number
    full_bytes: Number
    window_bytes: Number
    state_bytes: Number
    window: Number
    full_pair_ms: Number
    window_pair_ms: Number
    decode_pair_factor: Number
    token_bytes: Number
    exchange_ms: Number
    bytes_per_ms: Number
    free_bytes: Number
    embedding_copies: Number
    heaviest_layer: Number

    def cache_bytes(self, context: Number) -> Number:
        """What one sequence keeps in one layer."""
        return self.full_bytes * context + self.window_bytes * least(context, self.window) + self.state_bytes

    def sequences(self, layers: Number, context: Number, is_whole: bool = True) -> Number:
        """How many fit beside the weights.

        Any stage of a pipeline may have to hold the embedding or the head.
        """
        weights = (self.dense_bytes + self.expert_bytes) * layers * (1 if is_whole else self.heaviest_layer)
        weights = weights + self.head_bytes * (self.embedding_copies if is_whole else 1)
        return (self.free_bytes - weights) / (layers * self.cache_bytes(context))


def peer_bytes_per_ms(gpu: Datasheet) -> float:
    """Between two GPUs of a node. With no link of their own, bytes cross the host's bus twice."""
    return (gpu.peer_gb_per_s or gpu.host_gb_per_s / 2) * 1e6


def shard_of(shape: ModelShape, gpu: Datasheet, tp: int, ranks: int = 1, cache_format: str = "fp16") -> Shard:
    """With several data-parallel `ranks` of attention, the experts are spread over all their GPUs."""

    def peak(stored: str) -> float:
        return {"fp8": gpu.fp8_tflops, "fp4": gpu.fp4_tflops}.get(stored) or gpu.fp16_tflops

    def total(windowed: bool, amount: Any) -> float:
        kinds = [attention for attention in shape.attention if bool(attention.window) == windowed]
        return sum(attention.layers * amount(attention) for attention in kinds) / layers

    def cached(attention: Any) -> float:
        return attention.values_per_token * FORMAT_BYTES[cache_format] / min(tp, attention.kv_heads)

    def pair_ms(attention: Any) -> float:
        return attention.flops_per_pair / tp / (gpu.fp16_tflops * 1e9)

    layers, gpus, token_bytes = shape.layers, tp * ranks, 2 * shape.hidden
    exchanged = 4 * (tp - 1) / tp + 2 * (ranks - 1) / tp
    dense_peak, expert_peak = peak(shape.dense_format), peak(shape.expert_format)
    decode_factors = [(kind.decode_flops_per_pair or 0) / kind.flops_per_pair for kind in shape.attention]
    activation_bytes = _ACTIVATION_BYTES_PER_HIDDEN * shape.hidden / tp**0.5
    return Shard(
        layers=layers,
        ranks=ranks,
        doublings=math.log2(gpus),
        dense_bytes=shape.dense * FORMAT_BYTES[shape.dense_format] / layers / tp,
        expert_bytes=shape.experts * FORMAT_BYTES[shape.expert_format] / layers / gpus,
        head_bytes=2 * shape.embedding / tp,
        head_flop_ms=2 * shape.embedding / tp / (gpu.fp16_tflops * 1e9),
        dense_flop_ms=2 * shape.dense / layers / tp / (dense_peak * 1e9),
        expert_flop_ms=2 * shape.experts * shape.active_share / layers / tp / (expert_peak * 1e9),
        dense_doublings=math.log2(dense_peak / gpu.fp16_tflops),
        expert_doublings=math.log2(expert_peak / gpu.fp16_tflops),
        unpacks_dense=shape.dense_format != "fp16" and dense_peak == gpu.fp16_tflops,
        unpacks_experts=shape.expert_format != "fp16" and expert_peak == gpu.fp16_tflops,
        expert_layer_share=shape.expert_layers / layers,
        idle_expert_share=1 - shape.active_share,
        full_bytes=total(False, cached),
        window_bytes=total(True, cached),
        state_bytes=4 * shape.state_values / layers / tp,
        window=max((attention.window or 0 for attention in shape.attention), default=0) or _NO_WINDOW,
        full_pair_ms=total(False, pair_ms),
        window_pair_ms=total(True, pair_ms),
        decode_pair_factor=max(decode_factors, default=0) or 1,
        token_bytes=token_bytes,
        exchange_ms=exchanged * token_bytes / peer_bytes_per_ms(gpu),
        bytes_per_ms=gpu.memory_gb_per_s * 1e6,
        free_bytes=MEMORY_SHARE * gpu.memory_bytes - _RESERVED_BYTES - activation_bytes,
        embedding_copies=2 - shape.is_tied,
        heaviest_layer=layers / (shape.expert_layers or layers),
    )


def layer_ms(
    s: Shard, c: Constants, decodes: Number, context: Number, tokens: Number, prompt: Number
) -> Number:
    """For sequences that each decode a token, and for `tokens` of prompts that are `prompt` long."""
    rows, bandwidth = decodes + tokens, s.bytes_per_ms * c.bandwidth_share
    dense_ms = rows * s.dense_flop_ms / (c.compute_share * c.low_precision_share**s.dense_doublings)
    expert_share = c.compute_share * c.expert_compute_share * c.low_precision_share**s.expert_doublings
    touched = 1 - s.idle_expert_share ** (rows * s.ranks)
    # A format that the GPU can't compute in is unpacked as it is read.
    dense_read_ms = s.dense_bytes * (1 + c.unpacking * s.unpacks_dense) / bandwidth
    expert_bytes = touched * s.expert_bytes * (1 + c.unpacking * s.unpacks_experts)
    expert_read_ms = expert_bytes / (bandwidth * c.expert_bandwidth_share)
    attention_share = c.compute_share * c.attention_share

    def attending_ms(length: Number) -> Number:
        return (s.full_pair_ms * length + s.window_pair_ms * least(length, s.window)) / attention_share

    cache_ms = (s.cache_bytes(context) + s.state_bytes) / (bandwidth * c.cache_bandwidth_share)
    return (
        _overlap(dense_read_ms, dense_ms)
        + _overlap(expert_read_ms, rows * s.expert_flop_ms / expert_share)
        + decodes * _overlap(cache_ms, s.decode_pair_factor * attending_ms(context))
        + tokens * attending_ms(prompt / 2)
        + rows * (c.activation_passes * s.token_bytes / bandwidth + s.exchange_ms / c.link_share)
        + c.layer_ms
        + c.expert_layer_ms * s.expert_layer_share
        + c.rounding_layer_ms * (s.dense_doublings > 0)
        + c.latent_layer_ms * (s.decode_pair_factor > 1)
        + c.dispatch_ms * (s.ranks > 1)
        + c.sync_ms * s.doublings
    )


def step_ms(
    s: Shard,
    c: Constants,
    layers: Number,
    decodes: Number,
    context: Number,
    tokens: Number = 0,
    prompt: Number = 0,
) -> Number:
    """A step with prompts runs outside the recorded graphs, so launching kernels may be its limit."""
    head_read_ms = s.head_bytes / (s.bytes_per_ms * c.bandwidth_share)
    head_ms = _overlap(head_read_ms, decodes * s.head_flop_ms / c.compute_share)
    around_ms = head_ms + c.step_ms + decodes * c.sequence_ms
    decoding_ms = layers * layer_ms(s, c, decodes, context, 0, 0) + around_ms
    launching_ms = (tokens > 0) * layers * c.launch_ms * (1 + s.expert_layer_share)
    both_ms = _overlap(layers * layer_ms(s, c, decodes, context, tokens, prompt) + around_ms, launching_ms)
    return c.decode_scale * decoding_ms + c.prefill_scale * (both_ms - decoding_ms)


def closed_loop(
    s: Shard, c: Constants, batch: Number, prompt: Number, output: Number
) -> tuple[Number, Number]:
    """The times to the first token and between the others, with `batch` always under way on a rank."""
    context = prompt + output / 2
    running = least(batch, most(s.sequences(s.layers, context), 1))
    decoding_ms = step_ms(s, c, s.layers, running, context)
    mixed_ms = step_ms(s, c, s.layers, running - 1, context, prompt, prompt)
    # Prompts that wait together share a step.
    crowded_ms = step_ms(s, c, s.layers, running, context, prompt + 8192, prompt)
    marginal_ms = (crowded_ms - decoding_ms) / (1 + 8192 / prompt)
    stalls_ms = c.stall * (running - 1) * most(mixed_ms - decoding_ms, marginal_ms) ** 0.5 * marginal_ms**0.5
    # Ranks step together, so another's prompt stalls this one too, unless both have one.
    tpot_ms = decoding_ms + stalls_ms * s.ranks**0.5 / output
    # Short answers keep requests in step, so that their next prompts come together.
    together = least(c.queue * (1024 / output) ** c.crowding, 0.5)
    queue_ms = together * (running - 1) ** c.queue_power * marginal_ms
    ttft_ms = c.first_token_ms + mixed_ms + c.waiting_steps * decoding_ms + queue_ms
    return ttft_ms + (batch / running - 1) * (ttft_ms + output * tpot_ms), tpot_ms


def static_batch(
    s: Shard, c: Constants, batch: Number, prompt: Number, output: Number
) -> tuple[Number, Number]:
    """The same, for one batch that arrives at once. What doesn't fit in memory runs in further waves."""
    context = prompt + output / 2
    running = least(batch, most(s.sequences(s.layers, context), 1))
    ttft_ms = step_ms(s, c, s.layers, 0, 0, batch * prompt, prompt)
    return ttft_ms, batch / running * step_ms(s, c, s.layers, running, context)


def least(a: Number, b: Number) -> Number:
    return b + (a < b) * (a - b)


def most(a: Number, b: Number) -> Number:
    return b + (a > b) * (a - b)


def _overlap(a: Number, b: Number) -> Number:
    """Near the larger, as a roofline is, but with the knee rounded as it is in practice."""
    return (a * a + b * b) ** 0.5
