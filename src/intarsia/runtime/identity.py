"""What an optimized module keeps of its model, so that it can stand in for it."""

import copy
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

# Options of a transformers model that default to its config's value.
_OPTIONS = ("return_dict", "use_cache", "output_attentions", "output_hidden_states")
# What pipelines read from a model, besides its config.
# As PEFT and loralib name them.
_MERGE_MARKS = {"merged_adapters": list, "merged": bool}
_PLAIN_ATTRIBUTES = (
    "name_or_path",
    "main_input_name",
    "input_modalities",
    "output_modalities",
    "base_model_prefix",
)


def is_transformers_model(model: object) -> bool:
    utilities = sys.modules.get("transformers.modeling_utils")
    return utilities is not None and isinstance(model, utilities.PreTrainedModel)


def sharing_weights(model: nn.Module) -> Any:
    """A copy to try a call on, since some models change their own settings when they run."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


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
    """`processor_files` are the tokenizer's or processor's files, by name. Only transformers has a config."""

    class_name: str
    dtype: torch.dtype
    device: torch.device
    config_json: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    processor_files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    generation_json: str = ""
    merges: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, model: nn.Module, example: list[torch.Tensor], processor_files: Mapping[str, bytes]
    ) -> "Identity":
        tensors = [*model.parameters(), *model.buffers(), *example, torch.empty(0)]
        dtype = next(tensor.dtype for tensor in tensors if tensor.is_floating_point())
        basics = (type(model).__name__, dtype, tensors[0].device)
        if not is_transformers_model(model):
            return cls(*basics)
        config: Any = model.config
        options = {name: getattr(config, name, name == "return_dict") for name in _OPTIONS}
        attributes = {name: getattr(model, name) for name in _PLAIN_ATTRIBUTES if hasattr(model, name)}
        generates = model.can_generate() and model.generation_config is not None  # type: ignore[operator]
        generation = model.generation_config.to_json_string() if generates else ""  # type: ignore[union-attr, operator]
        identity = cls(
            *basics, config.to_json_string(use_diff=False), options, attributes, processor_files, generation
        )
        # A custom config class can't be rebuilt from JSON, so a live module keeps the real one.
        identity.__dict__["config"] = config
        return identity

    @classmethod
    def from_json(cls, data: Mapping[str, Any], processor_files: Mapping[str, bytes]) -> "Identity":
        if not isinstance(dtype := vars(torch).get(data["dtype"]), torch.dtype):
            raise ValueError(f"{data['dtype']!r} is not a dtype")
        attributes = {name: value for name, value in data["attributes"].items() if name in _PLAIN_ATTRIBUTES}
        device = torch.device(data["device"])
        return cls(
            data["class_name"],
            dtype,
            device,
            data["config"],
            data["options"],
            attributes,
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

    @cached_property
    def config(self) -> Any:
        import transformers

        data, known = json.loads(self.config_json), transformers.CONFIG_MAPPING
        kind = known[data["model_type"]] if data.get("model_type") in known else transformers.PreTrainedConfig
        config = kind.from_dict(data)
        config.name_or_path = self.attributes.get("name_or_path", "")
        return config

    @cached_property
    def generation_config(self) -> Any:
        import transformers

        return transformers.GenerationConfig.from_dict(json.loads(self.generation_json))

    @property
    def attribute_names(self) -> tuple[str, ...]:
        generation = ("generation_config",) * bool(self.generation_json)
        return ("config", "can_generate", *generation, *self.attributes) if self.config_json else ()

    def attribute(self, name: str) -> Any:
        if name == "can_generate":
            return lambda: bool(self.generation_json)
        return getattr(self, name) if name.endswith("config") else self.attributes[name]

    def without_neutral_options(self, kwargs: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """The keywords that change what is computed, and whether the caller wants the result as a tuple."""
        if self.options.keys().isdisjoint(kwargs):
            return kwargs, False
        as_tuple = kwargs.get("return_dict") is False and self.options["return_dict"]
        neutral = {name for name, value in self.options.items() if kwargs.get(name) in (None, value)}
        neutral |= {"return_dict"} if as_tuple else set()
        return {name: value for name, value in kwargs.items() if name not in neutral}, as_tuple


def drop_cache(model: nn.Module) -> bool:
    """Stop a transformers model from returning its key-value cache, which is an object and no tensor."""
    configs = [module.config for module in model.modules() if is_transformers_model(module)]
    caching = [config for config in configs if getattr(config, "use_cache", False)]
    for config in caching:
        config.use_cache = False  # type: ignore[union-attr]
    return bool(caching)
