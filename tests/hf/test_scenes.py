"""Detection, segmentation and depth, against transformers' pipelines."""

import numpy as np
import pytest
import torch
import transformers
from families import optimized, picture, results
from helpers import assert_same
from PIL import Image

import intarsia
from intarsia.graph.substitutes import free_sizes
from intarsia.hf.scenes import read_scene

VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
LABELS = {"id2label": dict(enumerate(["ant", "bee", "cat"]))}


@pytest.fixture
def pictures(tmp_path):
    return [picture(tmp_path / f"{w}.png", w, h) for w, h in ((150, 90), (70, 100), (80, 80))]


def changed(drawing, original):
    return (np.asarray(Image.open(drawing)) != np.asarray(Image.open(original))).any(-1)


def test_boxes_in_pictures_of_any_proportions(tmp_path, pictures):
    sizes = {"intermediate_size": 16, "image_size": [32, 48], "patch_size": 8, "num_detection_tokens": 4}
    model = transformers.YolosForObjectDetection(transformers.YolosConfig(**VIT, **sizes, **LABELS)).eval()
    torch.nn.init.normal_(model.vit.embeddings.detection_tokens)
    processor = transformers.YolosImageProcessorPil(size={"shortest_edge": 48, "longest_edge": 96})
    path = optimized(tmp_path / "model", model, processor)
    pipeline = transformers.pipeline("object-detection", model=model, image_processor=processor)
    found = results(path, *pictures, "--threshold", 0.1, "-o", tmp_path / "out.png")
    for row, name in zip(found, pictures, strict=True):
        expected = sorted(pipeline(name, threshold=0.1), key=lambda box: -box["score"])
        assert expected and row["boxes"] == [
            box | {"score": pytest.approx(box["score"], abs=1e-5)} for box in expected
        ]
    for number, (row, name) in enumerate(zip(found, pictures, strict=True)):
        marks = changed(tmp_path / f"out.{number}.png", name)
        box = row["boxes"][0]["box"]
        assert marks[max(box["ymin"], 0) : box["ymax"] + 1, max(box["xmin"], 0) : box["xmax"] + 1].any()
        assert not marks.all()
    assert results(path, pictures[0], "--threshold", 1, "-o", tmp_path / "none.png")[0]["boxes"] == []
    assert not changed(tmp_path / "none.png", pictures[0]).any()
    with pytest.raises(intarsia.IntarsiaError, match="is an input"):
        results(path, tmp_path / "out.0.png", pictures[0], "-o", tmp_path / "out.png")


def test_segments(tmp_path, pictures):
    stage = {"depths": [1], "hidden_sizes": [8], "num_attention_heads": [1], "decoder_hidden_size": 8}
    config = transformers.SegformerConfig(num_encoder_blocks=1, **stage, **LABELS, initializer_range=0.5)
    model = transformers.SegformerForSemanticSegmentation(config).eval()
    processor = transformers.SegformerImageProcessorPil(size={"height": 32, "width": 32})
    path = optimized(tmp_path / "model", model, processor)
    pipeline = transformers.pipeline("image-segmentation", model=model, image_processor=processor)
    masks = {row["label"]: np.asarray(row["mask"]) > 0 for row in pipeline(pictures[0])}
    (row,) = results(path, pictures[0], "-o", tmp_path / "out.npz")
    ids = np.load(tmp_path / "out.npz")["segmentation"][0]
    assert len(masks) > 1 and {segment["label"] for segment in row["segments"]} == masks.keys()
    for segment in row["segments"]:
        assert ((ids == segment["id"]) == masks[segment["label"]]).all()
        assert segment["share"] == pytest.approx(masks[segment["label"]].mean())
    results(path, pictures[0], "-o", tmp_path / "out.png")
    assert changed(tmp_path / "out.png", pictures[0]).mean() > 0.9


def test_objects_of_one_class_are_segments_of_their_own():
    masks = torch.full((1, 3, 4, 4), -9.0)
    masks[0, 0, :1], masks[0, 1, 1:], masks[0, 2] = 9, 9, 9
    # Two bees, and a query that finds nothing.
    outputs = {"logits": 9 * torch.eye(4)[None, [1, 1, 3]].numpy(), "pred_masks": masks.numpy()}
    processor, config = transformers.DetrImageProcessorPil(), transformers.PreTrainedConfig(**LABELS)
    reading, maps = read_scene(
        "DetrForSegmentation", processor, config, Image.new("RGB", (6, 4)), outputs, None
    )
    assert [(row["label"], row["share"]) for row in reading["segments"]] == [("bee", 0.75), ("bee", 0.25)]
    large, small = (row["id"] for row in reading["segments"])
    assert maps["segmentation"].tolist() == [[[small] * 6, *[[large] * 6] * 3]]


def test_depth_from_a_model_that_treats_squares_apart_and_casts_its_sizes(tmp_path, pictures):
    backbone = transformers.Dinov2Config(**VIT, image_size=56, out_indices=[1], reshape_hidden_states=False)
    neck = {
        "reassemble_factors": [1],
        "neck_hidden_sizes": [8],
        "fusion_hidden_size": 8,
        "head_hidden_size": 8,
    }
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone, reassemble_hidden_size=16, **neck, initializer_range=0.3
    )
    config.depth_estimation_type = "metric"
    model = transformers.DepthAnythingForDepthEstimation(config).eval()
    processor = transformers.DPTImageProcessorPil(
        size={"height": 56, "width": 56}, keep_aspect_ratio=True, ensure_multiple_of=14
    )
    path = optimized(tmp_path / "model", model, processor)
    pipeline = transformers.pipeline("depth-estimation", model=model, image_processor=processor)
    found = results(path, *pictures, "-o", tmp_path / "out.pt")
    for number, (row, name) in enumerate(zip(found, pictures, strict=True)):
        expected = pipeline(name)["predicted_depth"]
        assert_same(torch.load(tmp_path / "out.pt")[f"depth.{number}"][0], expected, 1e-5)
        assert row["depth"]["max"] == pytest.approx(expected.max().item(), rel=1e-4)
    results(path, pictures[1], "-o", tmp_path / "out.png")
    assert changed(tmp_path / "out.png", pictures[1]).mean() > 0.9


def test_what_keeps_those_sizes_free_spares_a_model_that_uses_int_as_a_dtype():
    sizes = {"intermediate_size": 16, "vocab_size": 9, "sep_token_id": 3, "attention_type": "original_full"}
    model = transformers.BigBirdForQuestionAnswering(transformers.BigBirdConfig(**VIT, **sizes)).eval()
    expected = model(ids := torch.tensor([[2, 5, 3, 6, 3]]))
    with free_sizes(model):
        assert_same(model(ids), expected, 0)
