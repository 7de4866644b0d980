"""Which dimensions of the inputs may vary: as the user declares, or as the samples show."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from intarsia.errors import InputError, suggest
from intarsia.graph.signature import Signature
from intarsia.graph.sizes import Range
from intarsia.graph.structure import Tree

Axis = tuple[int, int]
"""An input tensor's index, and one of its dimensions."""


@dataclass(frozen=True)
class Dimension:
    """Dimensions of one name vary together. Only `tied` ones are required to be equal.

    A `declared` range is one that the user asked for, where `Dim.AUTO` with no bounds leaves it to export.
    The `root` of `2 * Dim("n") + 1` is `("n", 2, 1)`.
    """

    name: str
    low: int
    high: int | None
    tied: bool
    declared: bool = field(default=False, compare=False)
    root: tuple[str, int, int] | None = field(default=None, compare=False)


def find_dimensions(
    signature: Signature, samples: Sequence[Sequence[torch.Tensor]], dynamic_shapes: Any
) -> dict[Axis, Dimension]:
    """`dynamic_shapes` is what `torch.export` takes, keyed by name. The first sample is the example."""
    example = samples[0]
    declared = dict(_declared(signature, example, dynamic_shapes))
    names: dict[tuple[int, ...], str] = {}
    found = {}
    for index, label in enumerate(signature.labels):
        if len(ranks := {sample[index].dim() for sample in samples}) > 1:
            raise InputError(
                f"{label} has {min(ranks)} dimensions in one sample and {max(ranks)} in another."
            )
        for axis in range(example[index].dim()):
            seen = tuple(sample[index].shape[axis] for sample in samples)
            spec = declared.get((index, axis))
            if spec is None and len(set(seen)) == 1:
                continue
            pattern = seen if len(set(seen)) > 1 else (-axis, *seen)
            plain = re.sub(r"\W+", "_", f"{label}_{axis}").lstrip("_0123456789")
            name = names.setdefault(pattern, plain) or f"size_{index}_{axis}"
            as_seen = Dimension(name, min(seen), max(seen), tied=True)
            dimension = as_seen if spec is None else _as_given(spec, name)
            span = Range(dimension.low, dimension.high, seen[0])
            if outside := [size for size in seen if size not in span]:
                raise InputError(
                    f"Dimension {axis} of {label} is {outside[0]} in a sample, but its range is {span}. "
                    "Widen dynamic_shapes, or leave that sample out."
                )
            found[index, axis] = dimension
    return found


def _as_given(spec: Any, automatic_name: str) -> Dimension:
    is_named, root = type(spec) is torch.export.Dim, None
    name = spec.__name__ if is_named else automatic_name
    high = spec.max if isinstance(spec.max, int) else None
    is_declared = getattr(spec, "type", None) != torch.export.Dim.AUTO.type or bool(spec.min or high)
    if hasattr(spec, "root"):
        root = spec.root.__name__, int(spec.fn(1) - spec.fn(0)), int(spec.fn(0))
    return Dimension(name, max(spec.min or 1, 1), high, is_named, is_declared, root)


def open_end(largest_seen: int) -> int:
    """Where a range with no end is cut off, when it must be."""
    return max(4 * largest_seen, 32)


def close_ranges(
    dimensions: Mapping[Axis, Dimension], samples: Sequence[Sequence[torch.Tensor]]
) -> dict[Axis, Dimension]:
    return {
        (index, axis): replace(d, high=d.high or open_end(max(s[index].shape[axis] for s in samples)))
        for (index, axis), d in dimensions.items()
    }


def resize(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Real data at another size: cropped, or repeated."""
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return tensor


def _declared(
    signature: Signature, example: Sequence[torch.Tensor], dynamic_shapes: Any
) -> Iterator[tuple[Axis, Any]]:
    specs = dynamic_shapes or {}
    for name in specs:
        if name not in signature.arguments and specs[name] is not None:
            hint = suggest(str(name), signature.arguments)
            raise InputError(f"dynamic_shapes names {name!r}, which is not among the inputs. {hint}")
    arguments = signature.arguments.items()
    per_tensor = [spec for name, tree in arguments for spec in _per_tensor(name, tree, specs.get(name))]
    for index, (label, tensor, spec) in enumerate(zip(signature.labels, example, per_tensor, strict=True)):
        if not isinstance(spec, Mapping | tuple | list | None):
            raise InputError(f"dynamic_shapes gives {spec!r} for {label}. Use the form {{0: Dim('batch')}}.")
        for axis, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec or ()):
            if not isinstance(axis, int) or not -tensor.dim() <= axis < tensor.dim():
                raise InputError(
                    f"dynamic_shapes names dimension {axis!r} of {label}, which has {tensor.dim()}."
                )
            if dim is None or isinstance(dim, int) or dim == torch.export.Dim.STATIC:
                continue
            if not isinstance(dim, torch.export.Dim | type(torch.export.Dim.AUTO)):
                raise InputError(
                    f"dynamic_shapes gives {dim!r} for {label}, which is not a torch.export.Dim."
                )
            yield (index, axis % tensor.dim()), dim


def _per_tensor(name: str, tree: Tree, spec: Any) -> list[Any]:
    if tree.kind == "tensor" or spec is None:
        return [spec] * len(tree.paths(name))
    items = [spec.get(key) for key in tree.keys] if isinstance(spec, Mapping) else spec
    if not isinstance(items, tuple | list) or len(items) != len(tree.children):
        raise InputError(f"dynamic_shapes for {name} doesn't have the structure of that argument.")
    pairs = zip(tree.children, items, strict=True)
    return [leaf for child, item in pairs for leaf in _per_tensor(name, child, item)]
