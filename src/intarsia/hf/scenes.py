"""What a model sees in a picture: boxes, segments or depth, by its processor's own post-processing."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from intarsia.inputs.arrays import Arrays, to_array, to_tensor

Reading = tuple[dict[str, Any], Arrays]
"""Plain data, and maps of the picture's size."""

# As in transformers' pipelines.
_LEAST_BOX_SCORE, _LEAST_SEGMENT_SCORE = 0.5, 0.9
_OVERLAPS = {"mask_threshold": 0.5, "overlap_mask_area_threshold": 0.5}
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _Outputs(dict[str, Tensor]):
    """Read as a transformers output is."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self.get(name)


def read_scene(
    task: str, processor: Any, config: Any, picture: Any, arrays: Arrays, least: float | None
) -> Reading:
    """`least` is the score that a box or a segment needs."""
    tensors = {name: to_tensor(x) for name, x in arrays.items()}
    outputs = _Outputs({name: x.float() if x.is_floating_point() else x for name, x in tensors.items()})
    sizes = [(picture.height, picture.width)]
    steps = {"ForObjectDetection": "object_detection", "ForDepthEstimation": "depth_estimation"}
    step = next((step for ending, step in steps.items() if task.endswith(ending)), "_segmentation")
    if not any(name.startswith("post_process_") and name.endswith(step) for name in dir(processor)):
        # Such a model's outputs are shown as they are.
        return {}, {}
    if task.endswith("ForObjectDetection"):
        least = _LEAST_BOX_SCORE if least is None else least
        (found,) = processor.post_process_object_detection(outputs, least, torch.tensor(sizes))
        return {"boxes": _boxes(found, config.id2label)}, {}
    if task.endswith("ForDepthEstimation"):
        depth = processor.post_process_depth_estimation(outputs, sizes)[0]["predicted_depth"].reshape(
            sizes[0]
        )
        summary = {"min": depth.min().item(), "median": depth.median().item(), "max": depth.max().item()}
        return {"depth": summary}, {"depth": to_array(depth[None])}
    least = _LEAST_SEGMENT_SCORE if least is None else least
    ids, segments = _segments(processor, outputs, sizes, least)
    rows = [
        {
            "label": config.id2label[segment["label_id"]],
            "score": segment.get("score"),
            "id": segment["id"],
            "share": (ids == segment["id"]).float().mean().item(),
        }
        for segment in segments
    ]
    return {"segments": sorted(rows, key=lambda row: -row["share"])}, {
        "segmentation": to_array(ids.long()[None])
    }


def _boxes(found: Mapping[str, Tensor], names: Mapping[int, str]) -> list[dict[str, Any]]:
    columns = found["labels"].tolist(), found["scores"].tolist(), found["boxes"].int().tolist()
    rows = [
        {"label": names[label], "score": score, "box": dict(zip(_CORNERS, box, strict=True))}
        for label, score, box in zip(*columns, strict=True)
    ]
    return sorted(rows, key=lambda row: -row["score"])


def _segments(processor: Any, outputs: _Outputs, sizes: Any, least: float) -> tuple[Tensor, list[Any]]:
    """Each pixel's id, and what the ids stand for: objects if the model tells them apart, or else classes."""
    for kind in ("panoptic", "instance"):
        if separate := getattr(processor, f"post_process_{kind}_segmentation", None):
            (found,) = separate(outputs, threshold=least, target_sizes=sizes, **_OVERLAPS)
            return found["segmentation"], found["segments_info"]
    (ids,) = processor.post_process_semantic_segmentation(outputs, target_sizes=sizes)
    return ids, [{"id": index, "label_id": index} for index in ids.unique().tolist()]
