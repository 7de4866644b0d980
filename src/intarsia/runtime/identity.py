"""What an optimized module keeps of its model, so that it can stand in for it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from intarsia.graph.codec import decode_dtype

# As PEFT and loralib name them.
_MERGE_MARKS = {"merged_adapters": list, "merged": bool}


def merges_of(model: nn.Module) -> dict[str, Any]:
    """Which adapters are folded into the weights, by the path of the attribute that says so."""
    return {
        f"{path}.{name}": value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, _MERGE_MARKS.get(name, ()))
    }


def restore_merges(model: nn.Module, merges: Mapping[str, Any]) -> None:
    """For a model that has just been given the weights that these describe."""
    for key in merges.keys() & merges_of(model).keys():
        path, _, name = key.rpartition(".")
        setattr(model.get_submodule(path), name, copy.copy(merges[key]))


@dataclass(frozen=True)
class Identity:
    """The fields from `config_json` to `generation_json` are for `hf` to fill and to read.

    `processor_files` are the tokenizer's or processor's files, by name.
    """

    class_name: str
    dtype: torch.dtype
    device: torch.device
    config_json: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    processor_files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    generation_json: str = ""
    merges: Mapping[str, Any] = field(default_factory=dict)
    # A custom class can't be rebuilt from `config_json`, so a module that was never saved keeps the object.
    live_config: Any = field(default=None, repr=False)

    @classmethod
    def of(cls, model: nn.Module, example: Sequence[torch.Tensor]) -> "Identity":
        tensors = [*model.parameters(), *model.buffers(), *example, torch.empty(0)]
        dtype = next(tensor.dtype for tensor in tensors if tensor.is_floating_point())
        return cls(type(model).__name__, dtype, tensors[0].device)

    @classmethod
    def from_json(cls, data: Mapping[str, Any], processor_files: Mapping[str, bytes]) -> "Identity":
        return cls(
            data["class_name"],
            decode_dtype(data["dtype"]),
            torch.device(data["device"]),
            data["config"],
            data["options"],
            dict(data["attributes"]),
            processor_files,
            data.get("generation_config", ""),
            dict(data.get("merges", {})),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "class_name": self.class_name,
            "dtype": str(self.dtype).removeprefix("torch."),
            "device": str(self.device),
            "config": self.config_json,
            "options": self.options,
            "attributes": self.attributes,
            "generation_config": self.generation_json,
            "merges": self.merges,
        }
