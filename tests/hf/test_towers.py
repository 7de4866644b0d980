"""CLIP and SigLIP: whole, and each tower alone."""

import os
import threading

import pytest
import torch
import transformers
from families import optimized, picture, results
from helpers import assert_same, optimize, reloaded, word_tokenizer
from PIL import Image

import intarsia

TEXTS = ["one", "two three", "three two one query"]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 9, "max_position_embeddings": 64, "bos_token_id": 2, "eos_token_id": 3}
VISION = SIZES | {"image_size": 16, "patch_size": 8}


def parts_of(family):
    config = getattr(transformers, f"{family}Config")(text_config=TEXT, vision_config=VISION)
    model, tokenizer = getattr(transformers, f"{family}Model")(config).eval(), word_tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    if family == "Siglip":
        model.logit_scale.data.fill_(2), model.logit_bias.data.fill_(-1)
    return model, tokenizer, transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16})


@torch.no_grad()
@pytest.mark.parametrize(("family", "padding"), [("CLIP", True), ("Siglip", "max_length")])
def test_texts_pictures_and_both(tmp_path, family, padding):
    model, tokenizer, processor = parts_of(family)
    path, cat = (
        optimized(tmp_path / "model", model, tokenizer, processor),
        picture(tmp_path / "a.png", 40, 30),
    )
    texts = tokenizer(TEXTS, padding=padding, max_length=64, truncation=True, return_tensors="pt")
    pixels = processor(images=[Image.open(cat)] * 2, return_tensors="pt")
    by_text, by_picture = model.get_text_features(**texts), model.get_image_features(**pixels)

    assert_same(
        torch.tensor([row["embedding"] for row in results(path, *TEXTS)]), by_text.pooler_output, 1e-5
    )
    (alone,) = results(path, cat)
    assert_same(torch.tensor(alone["embedding"]), by_picture.pooler_output[0], 1e-5)
    task = "zero-shot-image-classification"
    pipeline = transformers.pipeline(task, model=model, tokenizer=tokenizer, image_processor=processor)
    expected = pipeline(cat, candidate_labels=TEXTS, hypothesis_template="{}")
    os.mkfifo(pipe := tmp_path / "texts.txt")
    threading.Thread(target=pipe.write_text, args=["\n".join(TEXTS)], daemon=True).start()
    for at, arguments in ((0, [cat, *TEXTS]), (3, [*TEXTS, cat]), (0, [cat, pipe])):
        found = results(path, *arguments)[at]["labels"]
        assert [row["label"] for row in found] == [row["label"] for row in expected]
        assert [row["score"] for row in found] == pytest.approx([row["score"] for row in expected], abs=1e-4)

    loaded = intarsia.load(path)
    assert_same(loaded.get_text_features(**texts), by_text, 1e-5)
    assert_same(loaded.get_image_features(**pixels), by_picture, 1e-5)
    assert_same(loaded(**texts, **pixels), model(**texts, **pixels), 1e-5)
    assert loaded.stats == {"optimized_calls": 3, "fallbacks": 0}


@torch.no_grad()
def test_a_tower_falls_back_to_its_own_method(tmp_path):
    model, tokenizer, _ = parts_of("CLIP")
    texts, pixels = tokenizer(TEXTS, padding=True, return_tensors="pt"), torch.randn(1, 3, 16, 16)
    fast = optimize(model, kwargs={**texts, "pixel_values": pixels}, on="eager")
    for each in (fast, reloaded(fast, tmp_path, model=model)):
        assert_same(each.get_image_features(pixels), model.get_image_features(pixels), 1e-5)
        with pytest.warns(intarsia.FallbackWarning, match="dimension 0"):
            found = each.get_text_features(texts["input_ids"][:1])
        assert_same(found, model.get_text_features(texts["input_ids"][:1]), 1e-5)
        assert each.stats == {"optimized_calls": 1, "fallbacks": 1}


@torch.no_grad()
def test_siglips_text_model_gets_the_padding_that_it_was_trained_with(tmp_path):
    whole, tokenizer, _ = parts_of("Siglip")
    path = optimized(tmp_path / "text", whole.text_model, tokenizer)
    expected = whole.text_model(**tokenizer(TEXTS, padding="max_length", max_length=64, return_tensors="pt"))
    assert_same(
        torch.tensor([row["embedding"] for row in results(path, *TEXTS)]), expected.pooler_output, 1e-5
    )
