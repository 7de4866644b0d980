"""Checking the batches that users pass."""

from collections.abc import Mapping, Sequence

import torch

from intarsia.errors import InputError, suggest
from intarsia.training.stack import Inputs, LayerStack

IGNORED = -100
_KEYS = ("input_ids", "labels", "attention_mask", "position_ids")


def read_batches(given: object, stack: LayerStack) -> list[Inputs]:
    batches = [given] if isinstance(given, Mapping) else given if isinstance(given, Sequence) else ()
    if not batches or not all(isinstance(batch, Mapping) for batch in batches):
        raise InputError("A batch is a dict with input_ids and labels, or a list of one or more such dicts.")
    return [_read(batch, stack) for batch in batches]


def count_targets(batches: Sequence[Inputs]) -> int:
    return sum(int((batch.targets >= 0).sum()) for batch in batches)


def _read(batch: Mapping[str, object], stack: LayerStack) -> Inputs:
    for key in batch:
        if key not in _KEYS:
            raise InputError(f"A batch can't have the key {key!r}. {suggest(str(key), _KEYS)}")
    tensors = {key: _as_integers(key, value) for key, value in batch.items() if value is not None}
    if missing := [key for key in _KEYS[:2] if key not in tensors]:
        raise InputError(
            f"The batch has no {missing[0]}. To learn every token, pass input_ids as labels too."
        )
    shape = tensors["input_ids"].shape
    if "position_ids" in tensors and tensors["position_ids"].shape == (1, *shape[1:]):
        tensors["position_ids"] = tensors["position_ids"].expand(shape)
    for key, tensor in tensors.items():
        if tensor.shape != shape or len(shape) != 2 or not tensor.numel():
            raise InputError(
                f"{key} has the shape {list(tensor.shape)}. All of a batch's tensors need one shape: "
                "[rows, length], and neither of them 0."
            )
    ids, labels = tensors.pop("input_ids"), tensors.pop("labels")
    _check_range("input_ids", ids, stack.embedding.num_embeddings)
    _check_range("labels", labels[labels != IGNORED], stack.head.out_features)
    if limit := stack.max_length:
        if "position_ids" in tensors:
            _check_range("position_ids", tensors["position_ids"], limit)
        elif shape[1] > limit:
            raise InputError(f"The batch is {shape[1]} tokens long, and the model has {limit} positions.")
    return Inputs(ids, torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED), tensors)


def _as_integers(key: str, value: object) -> torch.Tensor:
    try:
        tensor = torch.as_tensor(value).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{key} is not a tensor, nor rows of one length. Pad them.") from error
    if tensor.is_floating_point() and tensor.numel() and key != "attention_mask":
        raise InputError(f"{key} holds {tensor.dtype}, and must hold integers.")
    return tensor.long()


def _check_range(key: str, values: torch.Tensor, end: int) -> None:
    if len(outside := values[(values < 0) | (values >= end)]):
        hint = f" Mask a label with {IGNORED}." if key == "labels" else ""
        raise InputError(f"{key} holds {int(outside[0])}, outside the model's 0 to {end - 1}.{hint}")
