"""Models like CLIP, which embed texts and pictures apart, and score each text against each picture."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from intarsia.hf.models import is_transformers_model
from intarsia.hf.readout import cosine_logits
from intarsia.inputs.arrays import to_array

TOWERS = {"text": "get_text_features", "image": "get_image_features"}
"""The method for each kind of input, which is also the name of its entry point."""


class Tower(nn.Module):
    def __init__(self, model: nn.Module, method: str) -> None:
        super().__init__()
        self.model, self.forward, self.training = model, getattr(model, method), False


def has_towers(model: object) -> bool:
    return is_transformers_model(model) and all(hasattr(model, method) for method in TOWERS.values())


def scoring_of(model: Any, inputs: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """How the model turns the cosine of two embeddings into a logit. None if that isn't what it does."""
    with torch.no_grad():
        output = model(**inputs)
    if not all(hasattr(output, name) for name in ("image_embeds", "text_embeds", "logits_per_image")):
        return None
    scale = model.logit_scale.exp() if hasattr(model, "logit_scale") else 1 / getattr(model, "temperature", 1)
    scoring = {
        "scale": torch.as_tensor(scale).item(),
        "bias": torch.as_tensor(getattr(model, "logit_bias", 0)).item(),
        "independent": hasattr(model, "logit_bias"),
    }
    if output.image_embeds.dim() != 2 or output.text_embeds.dim() != 2:
        return None
    pictures, texts, logits = (
        to_array(x.float()) for x in (output.image_embeds, output.text_embeds, output.logits_per_image)
    )
    rounding = max(1e-4, 8 * torch.finfo(model.dtype).eps) * (scoring["scale"] + abs(scoring["bias"]))
    return scoring if abs(cosine_logits(scoring, pictures, texts) - logits).max() <= rounding else None
