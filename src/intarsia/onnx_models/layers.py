"""ONNX's products, normalizations, attention and recurrent layers. `operators` has the conventions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from intarsia.onnx_models.operators import Operators, require


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a = a.mT if transA else a
    y = F.linear(a, b) if transB and b.dim() == 2 else a @ (b.mT if transB else b)
    y = y if alpha == 1 else alpha * y
    return y if c is None or not beta else y + (c if beta == 1 else beta * c)


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    require(spatial and not training_mode, "training mode, or statistics for each pixel")
    return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return F.group_norm(x, x.shape[1], scale, bias, epsilon)


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    # Before opset 21, each group had one scale and one bias.
    scale, bias = (y[:, None].expand(-1, x.shape[1] // len(y)).flatten() for y in (scale, bias))
    return F.group_norm(x, num_groups, scale, bias, epsilon)


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    shape = x.shape[axis:]
    return F.layer_norm(x, shape, scale.expand(shape), None if bias is None else bias.expand(shape), epsilon)


def _rms_norm(x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return F.rms_norm(x, list(x.shape[axis:]), scale.expand(x.shape[axis:]), epsilon)


def _lp_norm(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    norms = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return torch.where(norms == 0, 0, x / norms)


def _local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Tensor:
    require(size % 2, "an even size")
    return F.local_response_norm(x, size, alpha, beta, bias)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
) -> Tensor:
    require(not softcap and not (is_causal and mask is not None), "a cap, or a mask beside causality")
    if is_flat := query.dim() == 3:
        operands = (query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads)
        query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x, heads in operands)
    options = {"is_causal": bool(is_causal), "scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
    y = F.scaled_dot_product_attention(query, key, value, mask, **options)  # type: ignore[arg-type]
    return y.transpose(1, 2).flatten(2) if is_flat else y


def _rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x.transpose(1, 2) if x.dim() == 4 else x.unflatten(2, (num_heads, -1))
    cos, sin = ((table if positions is None else table[positions])[:, :, None] for table in (cos, sin))
    width = rotary_embedding_dim or heads.shape[-1]
    real, imaginary = (
        (heads[..., 0:width:2], heads[..., 1:width:2]) if interleaved else heads[..., :width].chunk(2, -1)
    )
    turned = torch.stack(
        [cos * real - sin * imaginary, sin * real + cos * imaginary], -1 if interleaved else -2
    )
    y = torch.cat([turned.flatten(-2), heads[..., width:]], -1)
    return y.transpose(1, 2) if x.dim() == 4 else y.flatten(2)


def _recurrent(layer: Callable[..., Any], gates: Sequence[int], usual: list[str]) -> Callable[..., Any]:
    """`gates` gives ONNX's place of each of PyTorch's gates."""

    def apply(
        x: Tensor,
        weights: Tensor,
        recurrences: Tensor,
        biases: Tensor | None = None,
        lengths: Tensor | None = None,
        hidden: Tensor | None = None,
        cell: Tensor | None = None,
        *,
        hidden_size: int,
        direction: str = "forward",
        activations: list[str] | None = None,
        linear_before_reset: int = 0,
        input_forget: int = 0,
        layout: int = 0,
    ) -> tuple[Tensor, ...]:
        ways = len(weights)
        require(lengths is None, "a length for each sequence")
        require(activations in (None, usual * ways) and not input_forget and not layout, "these options")
        require(linear_before_reset or layer is not torch.gru, "a reset ahead of the product")
        parameters = [
            torch.cat([part.chunk(len(gates))[gate] for gate in gates])
            for way in range(ways)
            for part in (weights[way], recurrences[way], *(() if biases is None else biases[way].chunk(2)))
        ]
        hidden, cell = (
            x.new_zeros(ways, x.shape[1], hidden_size) if s is None else s for s in (hidden, cell)
        )
        state, x = (
            (hidden, cell) if layer is torch.lstm else hidden,
            x.flip(0) if direction == "reverse" else x,
        )
        y, *last = layer(x, state, parameters, biases is not None, 1, 0.0, False, ways == 2, False)
        y = y.flip(0) if direction == "reverse" else y
        return y.unflatten(2, (ways, hidden_size)).transpose(1, 2), *last

    return apply


def _skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-12,
) -> tuple[Tensor | None, ...]:
    total = x + skip if bias is None else x + bias + skip
    return _layer_norm(total, scale, shift, epsilon=epsilon), None, None, total


def _biased_gelu(form: str) -> Callable[..., Tensor]:
    def apply(x: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.gelu(x if bias is None else x + bias, approximate=form)

    return apply


LAYERS: Operators = {
    "Attention": _attention,
    "BatchNormalization": _batch_norm,
    "GRU": _recurrent(torch.gru, (1, 0, 2), ["Sigmoid", "Tanh"]),
    "Gemm": _gemm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LRN": _local_response_norm,
    "LSTM": _recurrent(torch.lstm, (0, 2, 3, 1), ["Sigmoid", "Tanh", "Tanh"]),
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_norm,
    "RMSNormalization": _rms_norm,
    "RNN": _recurrent(torch.rnn_tanh, (0,), ["Tanh"]),
    "RotaryEmbedding": _rotary,
    "SimplifiedLayerNormalization": _rms_norm,
    "com.microsoft.BiasGelu": _biased_gelu("none"),
    "com.microsoft.FastGelu": _biased_gelu("tanh"),
    "com.microsoft.Gelu": _biased_gelu("none"),
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
}
