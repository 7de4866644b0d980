"""A model's arguments for users' items."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from intarsia.graph.entry import Entry
from intarsia.graph.signature import Call, Signature
from intarsia.hf.base_processor import lacks_processor
from intarsia.hf.processor import Processor
from intarsia.inputs.items import Item


def call_for(items: Sequence[Item], processor: Processor | None, entry: Entry) -> Call:
    given = inputs_for(items, processor, entry.signature)
    return fitted(
        given if isinstance(given, dict) else dict(zip(entry.signature.labels, given, strict=False)), entry
    )


def fitted(tensors: Mapping[str, torch.Tensor], entry: Entry) -> Call:
    """With the constants that the entry was captured with, and in its dtypes and on its device."""
    arguments = entry.signature.arguments
    constants = {name: tree.constant for name, tree in arguments.items() if tree.kind == "constant"}
    dtypes = dict(zip(entry.signature.labels, entry.input_dtypes, strict=True))
    return constants | {name: _fit(x, dtypes.get(name)).to(entry.graph.device) for name, x in tensors.items()}


def inputs_for(items: Sequence[Item], processor: Processor | None, signature: Signature) -> Any:
    """The model's arguments for a batch of items, or for one tensor file: a tuple, or a dict."""
    names, first = {parameter.name for parameter in signature.parameters}, items[0]
    if first.modality == "tensors":
        # A file's only tensor is the model's input, whatever it is called.
        unnamed = (
            isinstance(first.content, dict) and len(first.content) == 1 and names.isdisjoint(first.content)
        )
        return tuple(first.content.values()) if unnamed else first.content
    if processor is None:
        raise lacks_processor(first)
    names.update(signature.arguments)
    return {name: tensor for name, tensor in processor.encode(items).items() if name in names}


def _fit(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """NumPy's floats are fp64 and a processor's are fp32, whatever the model's are."""
    if dtype is None or dtype.is_floating_point != tensor.is_floating_point():
        return tensor
    return tensor.to(dtype) if dtype.is_floating_point or dtype == torch.int64 else tensor
