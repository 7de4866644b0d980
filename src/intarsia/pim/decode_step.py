"""What processing-in-memory buys for one decoding step of a whole language model, in fp16."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from intarsia import progress
from intarsia.errors import CapacityError
from intarsia.inputs.model_families import FAMILIES
from intarsia.inputs.model_shape import Attention, ModelShape
from intarsia.pim.compiler import compile_kernel
from intarsia.pim.kernels import ATTENTION, Kernel, make_kernel
from intarsia.pim.target import Target
from intarsia.pim.tiling import ceil_div
from intarsia.units import format_bytes, format_table

# A core reads its bank once for each sequence, so larger batches gain nothing from one program.
_MOST_SEQUENCES = 8


@dataclass(frozen=True)
class Step:
    """Milliseconds for one token of each sequence. `best` gives each kernel to the faster side."""

    batch: int
    length: int
    fits: bool
    gpu_ms: float | None = None
    attention_ms: float | None = None
    attention_fixed_ms: float | None = None
    everything_ms: float | None = None
    everything_fixed_ms: float | None = None
    best_ms: float | None = None
    gain_over_gpu: float | None = None


@dataclass(frozen=True)
class _Cost:
    """In nanoseconds, for all the layers that are alike."""

    gpu: float
    tuned: float
    fixed: float | None


@dataclass(frozen=True)
class Decoding:
    model: str
    target: Target
    steps: Sequence[Step]
    notes: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        facts = {"model": self.model, "target": self.target.name, "figures": "simulated"}
        return {**facts, "steps": list(map(asdict, self.steps)), "notes": list(self.notes)}

    def __str__(self) -> str:
        rows = [
            ["batch", "length", "GPU", "attention", "(fixed)", "everything", "(fixed)", "best mix", "gain"]
        ]
        for step in self.steps:
            batch, length, fits, *ms, gain = asdict(step).values()
            figures = [f"{time:.3g}" if time and time < 100 else f"{time:.0f}" if time else "" for time in ms]
            rows.append([str(batch), str(length), *figures, f"{gain:.2f}x" if fits else "doesn't fit"])
        title = (
            f"{self.model} on {self.target.name}: simulated milliseconds for a decoding step, on the GPU "
            "alone, with attention in memory, and with the weights there too"
        )
        return "\n".join([title, "", *format_table(rows), "", *self.notes])


def decode(
    model: str, shape: ModelShape, target: Target, batches: Sequence[int], lengths: Sequence[int]
) -> Decoding:
    steps = [_step(shape, target, batch, length) for batch, length in itertools.product(batches, lengths)]
    notes = [
        "The GPU's times are its roofline. Both sides leave out normalisation, activations and launches.",
        f"Weights and cache are in fp16, and must fit in {format_bytes(target.capacity_bytes)}.",
    ]
    if not _is_plain(shape):
        notes.append(
            "Its layers' weights stay on the GPU: only plain attention and feed-forward ones are compiled."
        )
    if _is_latent(shape):
        notes.append("Its latent attention stays on the GPU.")
    if max(lengths) > shape.max_tokens:
        notes.append(f"The model itself takes at most {shape.max_tokens:,} tokens.")
    return Decoding(model, target, steps, notes)


def _step(shape: ModelShape, target: Target, batch: int, length: int) -> Step:
    cached = sum(a.layers * a.values_per_token * min(length, a.window or length) for a in shape.attention)
    if 2 * (shape.parameters + batch * (cached + shape.state_values)) > target.capacity_bytes:
        return Step(batch, length, fits=False)
    progress.say(f"Compiling for batch {batch} and length {length}")
    attention = [_attention(layers, shape, target, batch, length) for layers in shape.attention]
    weights = list(_weights(shape, target, batch))
    weights_on_gpu = sum(cost.gpu for cost in weights)

    def in_memory_ms(costs: Sequence[_Cost], rest: float) -> tuple[float, float | None]:
        """Tuned, and in the fixed layout."""
        fixed = [cost.fixed for cost in costs]
        tuned_ms = (sum(cost.tuned for cost in costs) + rest) / 1e6
        return tuned_ms, (sum(filter(None, fixed)) + rest) / 1e6 if all(fixed) else None

    gpu = sum(cost.gpu for cost in attention) + weights_on_gpu
    best = sum(min(cost.gpu, cost.tuned) for cost in attention + weights)
    in_memory = *in_memory_ms(attention, weights_on_gpu), *in_memory_ms(attention + weights, 0)
    return Step(batch, length, True, gpu / 1e6, *in_memory, best / 1e6, gpu / best)


def _is_latent(shape: ModelShape) -> bool:
    return any(attention.decode_flops_per_pair for attention in shape.attention)


def _is_plain(shape: ModelShape) -> bool:
    return not (shape.experts or shape.state_values or _is_latent(shape))


def _attention(layers: Attention, shape: ModelShape, target: Target, batch: int, length: int) -> _Cost:
    length = min(length, layers.window or length)
    if layers.decode_flops_per_pair:
        pairs = layers.layers * batch * length
        return _on_gpu(target, pairs * layers.decode_flops_per_pair, pairs * layers.values_per_token)
    size, queries = layers.values_per_token // (2 * layers.kv_heads), ceil_div(shape.heads, layers.kv_heads)
    sizes = {"b": batch, "h": layers.kv_heads, "r": queries, "l": length, "d": size}
    return _compiled(make_kernel(ATTENTION, sizes), target, layers.layers)


def _weights(shape: ModelShape, target: Target, batch: int) -> Iterator[_Cost]:
    matrices = [(1, shape.vocabulary, shape.hidden)]
    if _is_plain(shape):
        for attention in shape.attention:
            mixed = attention.flops_per_pair // 4
            matrices += [
                (attention.layers, attention.parameters // shape.hidden - mixed, shape.hidden),
                (attention.layers, shape.hidden, mixed),
            ]
        count = FAMILIES[shape.family].matrices
        feed_forward = shape.dense - sum(kind.layers * kind.parameters for kind in shape.attention)
        width = feed_forward // (shape.layers * shape.hidden * count)
        matrices += [(shape.layers, (count - 1) * width, shape.hidden), (shape.layers, shape.hidden, width)]
    else:
        touched = shape.experts * (1 - (1 - shape.active_share) ** batch) + 2 * batch * shape.state_values
        active = shape.dense + shape.experts * shape.active_share
        yield _on_gpu(target, 2 * batch * active, shape.dense + touched)
    runs = ceil_div(batch, _MOST_SEQUENCES)
    for layers, rows, columns in matrices:
        whole = make_kernel("gemv", {"b": batch, "n": rows, "k": columns})
        part = make_kernel("gemv", {"b": ceil_div(batch, runs), "n": rows, "k": columns})
        cost = _compiled(part, target, layers * runs)
        yield _Cost(layers * whole.roofline_ns(target), cost.tuned, cost.fixed)


def _compiled(kernel: Kernel, target: Target, times: int) -> _Cost:
    try:
        compiled = compile_kernel(kernel, target)
    except CapacityError as error:
        raise CapacityError(f"At {dict(kernel.shape)}: {error}") from error
    fixed = times * compiled.fixed.total if compiled.fixed else None
    return _Cost(times * kernel.roofline_ns(target), times * compiled.time.total, fixed)


def _on_gpu(target: Target, flops: float, values: float) -> _Cost:
    return _Cost(*[target.roofline_ns(flops, 2 * values)] * 3)
