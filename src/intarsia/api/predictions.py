"""Running a loaded artifact on users' inputs, from the processor to the labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from intarsia.errors import InputError, IntarsiaError, summarize
from intarsia.graph.entry import Entry
from intarsia.graph.signature import Call, Signature
from intarsia.graph.structure import flatten
from intarsia.hf.processor import Processor
from intarsia.hf.readout import read_out
from intarsia.inputs.items import Item
from intarsia.runtime.module import OptimizedModule
from intarsia.runtime.plan import WHOLE


@dataclass(frozen=True)
class Prediction:
    tensors: Mapping[str, torch.Tensor]
    reading: dict[str, Any]
    was_cut: bool


def predict(module: OptimizedModule, items: Sequence[Item], truncate: bool = False) -> Iterator[Prediction]:
    """One item at a time, so that no time goes to padding. Only `truncate` lets a sound be cut."""
    entry, files = module._entry_points[WHOLE].entry, module._identity.processor_files
    raw = any(item.modality != "tensors" for item in items)
    processor = Processor.from_files(files) if files and raw else None
    cuts = [_is_cut(item, processor, truncate) for item in items]
    for item, was_cut in zip(items, cuts, strict=True):
        call = call_for(item, processor, entry)
        args, kwargs = entry.signature.unname(call)
        flat: list[torch.Tensor] = []
        try:
            tree = flatten(output := module(*args, **kwargs), flat)
            embedding = (
                processor.embedding(item, output) if processor and item.modality != "tensors" else None
            )
        except IntarsiaError:
            raise
        except Exception as error:
            raise InputError(f"The model fails on {item.name} with {summarize(error)}") from error
        tensors = {name: tensor.cpu() for name, tensor in zip(tree.names(), flat, strict=True)}
        if processor is None or item.modality == "tensors":
            yield Prediction(tensors, {}, was_cut)
        elif embedding is not None:
            yield Prediction({"embedding": embedding}, {}, was_cut)
        else:
            yield Prediction(tensors, read_out(processor, module.config, call, tensors), was_cut)


def _is_cut(item: Item, processor: Processor | None, truncate: bool) -> bool:
    if processor is None or item.modality == "tensors" or not processor.is_cut(item):
        return False
    if item.modality == "audio" and not truncate:
        most = processor.most_samples
        part = f"first {most / processor.encoder.sampling_rate:g} s" if most else "start"
        raise InputError(
            f"{item.name} lasts {len(item.content.samples) / item.content.rate:g} s, and this model takes "
            f"only its {part}. Split the sound, or add --truncate to leave out the rest."
        )
    return True


def call_for(item: Item, processor: Processor | None, entry: Entry) -> Call:
    signature = entry.signature
    dtypes = dict(zip(signature.labels, entry.input_dtypes, strict=True))
    constants = {name: tree.constant for name, tree in signature.arguments.items() if tree.kind == "constant"}
    given = inputs_for([item], processor, signature)
    call = given if isinstance(given, dict) else dict(zip(signature.labels, given, strict=False))
    return constants | {name: _fit(x, dtypes.get(name)).to(entry.graph.device) for name, x in call.items()}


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
        raise InputError(
            f"{first.name} is {first.modality}, but this model has no tokenizer or processor. "
            "Give a tensor file: .npy, .npz, .safetensors or .pt."
        )
    return {name: tensor for name, tensor in processor.encode(items).items() if name in names}


def _fit(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """NumPy's floats are fp64 and a processor's are fp32, whatever the model's are."""
    if dtype is None or dtype.is_floating_point != tensor.is_floating_point():
        return tensor
    return tensor.to(dtype) if dtype.is_floating_point or dtype == torch.int64 else tensor
