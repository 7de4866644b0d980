"""Which operators a graph may hold, and what is known about them.

An artifact names its operators, so this allow-list is what keeps a file from running code: every entry
is a pure function of tensors. Entries are only ever added, or old artifacts would stop loading.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from intarsia.errors import ArtifactError
from intarsia.graph import narrow, paged


def aten(names: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in names.split())


VIEWS = aten("""
    alias broadcast_to chunk diagonal expand expand_as flatten movedim narrow permute reshape select slice
    split split_with_sizes squeeze t transpose unbind unflatten unfold unsqueeze
""")
LOOKUPS = aten("embedding gather index index_select take")
CONVOLUTIONS = aten("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution")
# The argument whose last dimension is summed over.
PRODUCTS = {
    "aten.addmm": "mat1",
    "aten.baddbmm": "batch1",
    "aten.bmm": "self",
    "aten.linear": "input",
    "aten.matmul": "self",
    "aten.mm": "self",
}
RECURRENT = aten("gru lstm rnn_relu rnn_tanh")
# Rows in groups, each of which meets one matrix of a stack: how mixtures of experts are written.
EXPERTS = "aten._grouped_mm"
OWN = frozenset({narrow.LINEAR, paged.STORE, paged.ATTEND})
RANDOM = aten("""
    bernoulli exponential multinomial native_dropout normal normal_functional poisson rand rand_like randint
    randint_like randn randn_like randperm uniform
""")
ASSERTIONS = aten("_assert_async _assert_scalar _linalg_check_errors")

POINTWISE = aten("""
    __and__ __lshift__ __or__ __rshift__ __xor__ _conj _prelu_kernel _to_copy abs acos acosh add addcdiv
    addcmul angle asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil celu clamp clamp_max clamp_min clone complex conj_physical copy
    copysign cos cosh digamma div elu eq erf erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin fmod
    frac frexp gcd ge gelu glu gt hardshrink hardsigmoid hardswish hardtanh heaviside hypot i0 igamma
    igammac imag isfinite isin isinf isnan isneginf isposinf lcm le leaky_relu lerp lgamma log log10 log1p
    log2 log_sigmoid logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit lt
    masked_fill maximum minimum mish mul nan_to_num ne neg nextafter polar polygamma pow prelu real
    reciprocal relu relu6 remainder round rsqrt rsub selu sgn sigmoid sign signbit silu sin sinc sinh
    softplus softshrink special_entr special_erfcx special_i0e special_i1 special_i1e special_log_ndtr
    special_ndtri special_xlog1py special_zeta sqrt square sub tan tanh threshold trunc where xlogy
""")
_REDUCTIONS = aten("""
    _log_softmax _softmax all amax amin aminmax any argmax argmin argsort bincount count_nonzero cummax
    cummin cumprod cumsum equal histc kthvalue linalg_vector_norm log_softmax logcumsumexp logsumexp max
    mean median min mode nanmedian nansum prod softmax sort std std_mean sum topk trace var var_mean
""")
_LAYERS = aten("""
    _adaptive_avg_pool2d _adaptive_avg_pool3d _cdist_forward _embedding_bag _embedding_bag_forward_only
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _pdist_forward _trilinear _upsample_bicubic2d_aa _upsample_bilinear2d_aa _weight_norm
    _weight_norm_interface adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d
    adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d col2im grid_sampler grid_sampler_2d
    grid_sampler_3d group_norm im2col layer_norm max_pool1d max_pool2d max_pool2d_with_indices
    max_pool3d max_pool3d_with_indices native_group_norm native_layer_norm pixel_shuffle pixel_unshuffle
    rms_norm scaled_dot_product_attention upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
""")
_ALGEBRA = aten("""
    _fft_c2c _fft_c2r _fft_r2c _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd addbmm
    cholesky_inverse cholesky_solve dot fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_irfft
    fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn istft linalg_cholesky_ex linalg_eig
    linalg_householder_product linalg_inv_ex linalg_lstsq linalg_lu_factor_ex linalg_matrix_exp linalg_pinv
    linalg_qr linalg_solve_triangular stft
""")
_REARRANGEMENTS = aten("""
    _unique2 as_strided as_strided_scatter bucketize cat constant_pad_nd diagonal_scatter flip index_add
    index_copy index_put index_reduce masked_scatter masked_select nonzero pad put reflection_pad1d
    reflection_pad2d reflection_pad3d repeat repeat_interleave replication_pad1d replication_pad2d
    replication_pad3d roll scatter scatter_add scatter_reduce searchsorted select_scatter slice_scatter
    stack tril triu unique_consecutive unique_dim view view_as_complex view_as_real
""")
_FACTORIES = aten("""
    arange bartlett_window blackman_window empty empty_like empty_permuted empty_strided eye fill full
    full_like hamming_window hann_window kaiser_window linspace new_empty new_full new_ones new_zeros ones
    ones_like scalar_tensor tril_indices triu_indices zeros zeros_like
""")
_SCALARS = aten("_local_scalar_dense is_nonzero item sym_numel sym_size")

ALLOWED = frozenset().union(
    *(VIEWS, LOOKUPS, CONVOLUTIONS, PRODUCTS, RECURRENT, [EXPERTS], RANDOM, ASSERTIONS),
    *(POINTWISE, _REDUCTIONS, _LAYERS, _ALGEBRA, _REARRANGEMENTS, _FACTORIES, _SCALARS),
)

# Arithmetic on numbers that only the data decides, such as the result of `tensor.item()`.
PYTHON: Mapping[str, Callable[..., Any]] = {
    f"python.{function.__name__}": function
    for function in (
        *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod),
        *(operator.neg, operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
        *(operator.and_, operator.or_, operator.pow, math.floor, math.ceil, math.trunc, round),
        *(torch.sym_float, torch.sym_int, torch.sym_not, torch.sym_min, torch.sym_max, torch.sym_ite),
        torch._sym_sqrt,  # type: ignore[attr-defined]
    )
}

# PyTorch's other namespaces hold operators that read files, open sockets or trust raw pointers.
_PYTORCH_NAMESPACES = """
    aten c10d c10d_functional cuda debug_mode_ops debugprims export flex_lib fsdp higher_order inductor
    inductor_prims mkl mkldnn mkldnn_prepacked onednn onnx onnx_symbolic prepacked prim prims profiler
    python quantization quantized quantized_decomposed rngprims sparse static_runtime streams symm_mem
"""


def is_custom(op: str) -> bool:
    """Whether the operator is one that a user or a library registered with `torch.library`."""
    namespace = op.partition(".")[0]
    return namespace not in _PYTORCH_NAMESPACES.split() and not namespace.startswith("_")


def is_allowed(op: str) -> bool:
    return op in PYTHON or is_custom(op) or op.rpartition(".")[0] in ALLOWED


@functools.cache
def resolve(op: str) -> Callable[..., Any]:
    """The function behind an operator's name. It takes the node's arguments as keywords."""
    if not is_allowed(op):
        raise ArtifactError(f"The operator {op!r} is not on Intarsia's allow-list, so it is not run.")
    if op in PYTHON:
        return lambda operands: PYTHON[op](*operands)
    found: object = torch.ops
    for part in op.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, torch._ops.OpOverload):
        name = op.rpartition(".")[0].replace(".", "::")
        fix = "Import the module that defines it first." if is_custom(op) else "Upgrade PyTorch."
        raise ArtifactError(f"The operator {name} ({op}) is not registered in this process. {fix}")
    if found._schema.is_mutable and op != f"{paged.STORE}.default":
        raise ArtifactError(f"The operator {op!r} writes to its arguments, which no graph may do.")
    return found


@functools.cache
def defaults(op: str) -> Mapping[str, Any]:
    schema = getattr(resolve(op), "_schema", None)
    return {argument.name: argument.default_value for argument in schema.arguments} if schema else {}


def index_arguments(op: str) -> list[str]:
    """The names of the operator's arguments that are tensors of indices."""
    arguments = getattr(getattr(resolve(op), "_schema", None), "arguments", ())
    return [
        a.name
        for a in arguments
        if a.name in ("index", "indices") and "Tensor" in str(a.type) and not is_custom(op)
    ]
