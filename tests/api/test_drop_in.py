"""Optimized modules inside transformers and sentence-transformers."""

import logging
import warnings

import numpy as np
import pytest
import torch
import transformers
from helpers import MINILM, assert_same, optimize, reloaded, tiny_bert
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import intarsia
from intarsia.api.jobs import job_from_source
from intarsia.api.module_runner import ModuleRunner
from intarsia.api.predictions import predict
from intarsia.hf.sources import load_source
from intarsia.inputs import builtin
from intarsia.inputs.items import Item
from intarsia.placement.assembly import assemble
from intarsia.placement.job import make_goal

TEXTS = [
    "Good.",
    "The train to Lyon leaves at nine.",
    "Nobody had expected the harvest to be so poor this year.",
]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MINILM)


@pytest.fixture
def silence(caplog):
    """Fails the test on any warning or logged complaint from here on."""

    def start():
        transformers.logging.enable_propagation()
        warnings.simplefilter("error")
        caplog.clear()

    yield start
    assert [
        record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.WARNING
    ] == []


def from_folder(folder, tmp_path):
    """What `intarsia optimize FOLDER` saves, loaded again."""
    goal, _ = make_goal(1e-3, None, ["native"], 5)
    return reloaded(assemble(job_from_source(load_source(str(folder)), []), goal), tmp_path)


def assert_same_rows(actual, expected):
    assert [row.get("label", row.get("entity")) for row in actual] == [
        row.get("label", row.get("entity")) for row in expected
    ]
    assert [row["score"] for row in actual] == pytest.approx([row["score"] for row in expected], abs=1e-3)


@pytest.mark.parametrize(
    ("task", "kind"),
    [("text-classification", "BertForSequenceClassification"), ("ner", "BertForTokenClassification")],
)
def test_live_and_loaded_modules_work_in_a_pipeline(tokenizer, tmp_path, silence, task, kind):
    model = tiny_bert(kind, vocab_size=len(tokenizer))
    shapes = {"input_ids": {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}}
    live = optimize(model, (tokenizer(TEXTS[1], return_tensors="pt")["input_ids"],), dynamic_shapes=shapes)
    loaded, expected = (
        reloaded(live, tmp_path),
        transformers.pipeline(task, model=model, tokenizer=tokenizer)(TEXTS),
    )
    silence()
    for fast in (live, loaded):
        assert (fast.device, fast.dtype, fast.config.id2label) == (
            model.device,
            model.dtype,
            model.config.id2label,
        )
        actual = transformers.pipeline(task, model=fast, tokenizer=tokenizer)(TEXTS, batch_size=2)
        assert_same_rows(
            *(
                [row for rows in found for row in rows] if task == "ner" else found
                for found in (actual, expected)
            )
        )
        assert fast.stats == {"optimized_calls": 2, "fallbacks": 0}


def test_a_pipeline_is_optimized_on_texts(tokenizer, tmp_path, silence):
    model = tiny_bert("BertForSequenceClassification", vocab_size=len(tokenizer))
    pipeline = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer)
    fast = optimize(pipeline, samples=TEXTS[:2])
    loaded = reloaded(fast, tmp_path)
    silence()
    assert_same_rows(fast(TEXTS), pipeline(TEXTS))
    assert (pipeline.model, fast.stats) == (model, {"optimized_calls": 3, "fallbacks": 0})
    (prediction,) = predict(ModuleRunner(loaded), [Item("", "text", TEXTS[2])])
    assert_same_rows(prediction.reading["labels"], pipeline(TEXTS[2], top_k=None))


def test_a_sentence_transformer_is_optimized_on_texts(tmp_path, silence):
    encoder = SentenceTransformer(MINILM)
    fast, expected = optimize(encoder, TEXTS[0], samples=TEXTS[1:]), encoder.encode(TEXTS * 15)
    loaded = reloaded(fast, tmp_path, model=encoder)
    silence()
    for module in (fast, loaded):
        assert isinstance(module, SentenceTransformer)
        assert np.linalg.norm(module.encode(TEXTS * 15) - expected, axis=1).max() < 1e-3
        assert module.stats == {"optimized_calls": 2, "fallbacks": 0}
    assert isinstance(encoder[0].model, transformers.BertModel)
    encoder[0].model = bare = intarsia.load(tmp_path / "model.intarsia")
    assert np.linalg.norm(encoder.encode(TEXTS) - expected[:3], axis=1).max() < 1e-3
    assert bare.stats["optimized_calls"] == 1


@pytest.mark.parametrize("include_prompt", [True, False])
def test_run_honours_every_pooling_a_dense_layer_and_the_prompt(tokenizer, tmp_path, include_prompt):
    for part in (tiny_bert(vocab_size=len(tokenizer)), tokenizer):
        part.save_pretrained(tmp_path / "bert")
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    parts = [
        modules.Transformer(str(tmp_path / "bert"), max_seq_length=12),
        modules.Pooling(32, modes, include_prompt=include_prompt),
        modules.Dense(32 * len(modes), 8),
        modules.Normalize(),
    ]
    encoder = SentenceTransformer(modules=parts, prompts={"query": "query: "}, default_prompt_name="query")
    encoder.save(str(tmp_path / "encoder"), create_model_card=False)
    predictions = predict(
        ModuleRunner(from_folder(tmp_path / "encoder", tmp_path)), [Item("", "text", text) for text in TEXTS]
    )
    actual = torch.cat([torch.from_numpy(prediction.tensors["embedding"]) for prediction in predictions])
    assert_same(actual, encoder.encode(TEXTS, convert_to_tensor=True))


def test_an_image_classifier_keeps_its_processor_and_labels(tmp_path):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], id2label=dict(enumerate("abc"))
    )
    model = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "resnet")
    fast, item = from_folder(tmp_path / "resnet", tmp_path), builtin.samples("image")[3]
    expected = transformers.pipeline("image-classification", model=model, image_processor=processor)(
        item.content
    )
    assert_same_rows(next(predict(ModuleRunner(fast), [item])).reading["labels"], expected)
    assert_same_rows(
        transformers.pipeline("image-classification", model=fast, image_processor=processor)(item.content),
        expected,
    )


def test_a_causal_model_takes_left_padding_and_names_the_next_token(tokenizer, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=len(tokenizer), num_hidden_layers=2, max_position_embeddings=96
    )
    model = transformers.LlamaForCausalLM(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "llama")
    fast = from_folder(tmp_path / "llama", tmp_path)
    assert {piece.backend for piece in fast.plan.pieces} == {"native"}
    inputs = tokenizer(
        TEXTS, padding=True, padding_side="left", return_token_type_ids=False, return_tensors="pt"
    )
    expected = model(**inputs).logits
    assert_same(fast(**inputs).logits, expected)
    reading = next(predict(ModuleRunner(fast), [Item("", "text", TEXTS[2])])).reading
    assert reading["next_tokens"][0]["label"] == tokenizer.decode([expected[2, -1].argmax()])


def test_map_takes_the_options_that_a_call_takes(tmp_path):
    model, call = tiny_bert(layers=1), {"input_ids": torch.tensor([[5, 6, 7]])}
    loaded = reloaded(optimize(model, kwargs=call, on="eager"), tmp_path)
    calls = [call | {"return_dict": False}, call | {"output_hidden_states": False}]
    assert_same(list(loaded.map(calls)), [model(**each) for each in calls])
