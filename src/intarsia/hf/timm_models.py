"""timm's models, with that library's own preprocessing and labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from intarsia.errors import InputError, summarize
from intarsia.graph.signature import Signature

_DATA_KEYS = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")


class MissingError(InputError):
    """timm is not at hand."""


def import_timm() -> Any:
    try:
        import timm
    except Exception as error:
        raise MissingError(
            f"This model needs timm and torchvision, which can't be imported ({summarize(error)}). Run "
            '`pip install ".[timm]"` in Intarsia\'s folder, with a torchvision that is built for your torch.'
        ) from error
    return timm


def is_timm_config(config: Mapping[str, Any]) -> bool:
    """As timm saves it. One that transformers' wrapper saved names that in `architectures`."""
    return "architecture" in config and not config.get("architectures")


def open_model(name: str) -> Any:
    source = "local-dir" if Path(name).is_dir() else "hf-hub"
    return import_timm().create_model(f"{source}:{name}", pretrained=True).eval()


def labels_of(model: Any) -> list[str]:
    """Those of the checkpoint, or of the ImageNet that has so many classes."""
    data, config = import_timm().data, model.pretrained_cfg
    if names := config.get("label_names"):
        known = data.CustomDatasetInfo(names, config.get("label_descriptions"))
        named = {index: known.index_to_description(index) for index in known.label_indices()}
    elif subset := data.infer_imagenet_subset(model):
        named = dict(enumerate(data.ImageNetInfo(subset).label_descriptions()))
    else:
        named = {}
    return [named.get(index, f"LABEL_{index}") for index in range(model.num_classes)]


class Transform:
    """Called as a transformers image processor is. `argument` is the model's name for its input."""

    def __init__(self, data_config: Mapping[str, Any], argument: str) -> None:
        known = {key: data_config[key] for key in _DATA_KEYS}
        self.settings = {"data_config": known, "argument": argument}
        self._transform = import_timm().data.create_transform(**known)
        self._mode = "L" if known["input_size"][0] == 1 else "RGB"

    @classmethod
    def of(cls, model: Any) -> "Transform":
        return cls(
            import_timm().data.resolve_model_data_config(model), Signature.of(model).positional_names[0]
        )

    def __call__(self, images: Sequence[Any], return_tensors: str) -> dict[Any, torch.Tensor]:
        pixels = [self._transform(image.convert(self._mode)) for image in images]
        return {self.settings["argument"]: torch.stack(pixels)}

    def save_pretrained(self, folder: str) -> None:
        """Its settings are all there is to it."""
