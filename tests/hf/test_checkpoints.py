"""A command's model is the user's own: every weight from the checkpoint, every module from its library."""

import json
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from helpers import assert_same, in_process, optimize, tiny_bert, word_tokenizer
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sparse_encoder.modules import SpladePooling

import intarsia
from intarsia.hf.processor import Processor
from intarsia.hf.sources import load_source
from intarsia.inputs.items import Item

FIRST_RELEASE = Path(__file__).parents[1] / "data" / "sentences_1.intarsia"
TEXTS = ["one", "Two THREE", "one two three " * 4]


def saved(model, folder, *, without=None):
    for part in (model, word_tokenizer()):
        part.save_pretrained(folder)
    if without:
        drop(folder, without)
    return str(folder)


def drop(folder, word):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in weights.items() if word not in name}
    assert len(kept) < len(weights)
    safetensors.torch.save_file(kept, folder / "model.safetensors", {"format": "pt"})


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def encoder_folder(tmp_path, *after, model=None, kind=SentenceTransformer, **options):
    first = modules.Transformer(saved(model or tiny_bert(layers=1), tmp_path / "bare"), **options)
    encoder = kind(modules=[first, *(after or [modules.Pooling(32)])])
    encoder.save(str(tmp_path / "encoder"), create_model_card=False)
    return tmp_path / "encoder"


def assert_embeds_as_its_library(folder, kind=SentenceTransformer):
    """Through the files that an artifact keeps, but with no plan to wait for."""
    source = load_source(str(folder))
    processor = Processor.from_files(source.processor.to_files())
    items = [Item(text, "text", text) for text in TEXTS]
    actual = [processor.embeddings([item], source.model) for item in items]
    expected = kind(str(folder), local_files_only=True).encode(TEXTS, convert_to_tensor=True).to_dense()
    assert_same(torch.cat(actual), expected, 1e-5)
    return source


def embeddings(artifact):
    return torch.tensor([row["embedding"] for row in in_process("run", artifact, *TEXTS)["results"]])


def test_a_t5_encoder_with_residual_layers_and_processing_options(tmp_path, capsys):
    config = transformers.T5Config(
        vocab_size=9, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    after = (
        modules.Pooling(32),
        modules.Dense(32, 32, use_residual=True),
        modules.Dense(32, 8, use_residual=True),
    )
    folder = encoder_folder(
        tmp_path,
        *after,
        model=transformers.T5EncoderModel(config),
        processing_kwargs={"text": {"max_length": 6, "add_special_tokens": False}},
    )
    edit(folder / "config.json", is_encoder_decoder=True)
    in_process("optimize", folder, "-o", tmp_path / "t5.intarsia", "--backends", "eager", "--budget", 1000)
    expected = SentenceTransformer(str(folder), local_files_only=True).encode(TEXTS, convert_to_tensor=True)
    assert_same(embeddings(tmp_path / "t5.intarsia"), expected, 1e-5)
    assert "1 of 3 texts are longer" in capsys.readouterr().err
    suffixes = {Path(name).suffix for name in zipfile.ZipFile(tmp_path / "t5.intarsia").namelist()}
    assert suffixes == {".json", ".safetensors"}


def test_modules_that_read_every_layer_or_every_token(tmp_path):
    after = (
        modules.WeightedLayerPooling(32, 2, 1),
        modules.CNN(32, 4, [1, 3]),
        modules.Pooling(8),
        modules.LayerNorm(8),
    )
    assert_embeds_as_its_library(encoder_folder(tmp_path, *after, model=tiny_bert(output_hidden_states=True)))


def test_a_sparse_encoder_keeps_its_head(tmp_path):
    model = tiny_bert("BertForMaskedLM", layers=1)
    folder = encoder_folder(
        tmp_path, SpladePooling("max"), model=model, kind=SparseEncoder, transformer_task="fill-mask"
    )
    assert_embeds_as_its_library(folder, SparseEncoder)


def test_an_old_folder_with_lowercasing_and_its_transformer_in_a_subfolder(tmp_path):
    folder = encoder_folder(tmp_path)
    edit(folder / "sentence_bert_config.json", do_lower_case=True, max_seq_length=7)
    inner = [
        path
        for path in folder.glob("*.*")
        if path.name not in ("modules.json", "config_sentence_transformers.json")
    ]
    (folder / "0_Transformer").mkdir()
    for path in inner:
        path.rename(folder / "0_Transformer" / path.name)
    first, pooling = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([first | {"path": "0_Transformer"}, pooling]))
    assert_embeds_as_its_library(folder)


def test_a_pooler_that_the_checkpoint_lacks_is_left_out(tmp_path):
    drop(folder := encoder_folder(tmp_path), "pooler")
    for source in (
        assert_embeds_as_its_library(folder),
        load_source(saved(tiny_bert(), tmp_path / "b", without="pooler")),
    ):
        assert source.model(torch.tensor([[2, 5, 3]])).pooler_output is None


def test_a_pooler_that_the_embedding_comes_from_is_needed(tmp_path):
    pooled = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
    folder = encoder_folder(
        tmp_path, modules.Normalize(), modality_config=pooled, module_output_name="sentence_embedding"
    )
    assert_embeds_as_its_library(folder)
    drop(folder, "pooler")
    with pytest.raises(intarsia.IntarsiaError, match="pooler"):
        load_source(str(folder))


@pytest.mark.parametrize("word", ["classifier", "pooler", "layer.1.output.LayerNorm.bias"])
def test_weights_that_a_checkpoint_lacks_are_an_error(tmp_path, word):
    folder = saved(tiny_bert("BertForSequenceClassification"), tmp_path, without=word)
    with pytest.raises(intarsia.IntarsiaError, match=f"has no weights for .*{word}"):
        load_source(folder)


def test_weights_that_a_sentence_encoder_lacks_are_an_error(tmp_path):
    drop(folder := encoder_folder(tmp_path), "attention.self.key")
    with pytest.raises(intarsia.IntarsiaError, match=r"has no weights for .*self\.key"):
        load_source(str(folder))


def test_a_weight_that_only_training_reads_may_be_missing(tmp_path):
    sizes = {"conv_dim": [8], "conv_kernel": [10], "conv_stride": [80], "num_conv_pos_embeddings": 4}
    config = transformers.Wav2Vec2Config(
        **sizes, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    model, sound = transformers.Wav2Vec2ForCTC(config).eval(), torch.randn(1, 800)
    for part in (model, transformers.Wav2Vec2FeatureExtractor()):
        part.save_pretrained(tmp_path)
    drop(tmp_path, "masked_spec_embed")
    loaded = load_source(str(tmp_path)).model
    assert loaded.wav2vec2.masked_spec_embed is None
    assert_same(loaded(sound).logits, model(sound).logits, 1e-6)


def test_an_unknown_architecture_is_not_taken_for_its_bare_encoder(tmp_path):
    saved(tiny_bert("BertForSequenceClassification"), tmp_path)
    edit(tmp_path / "config.json", architectures=["BertForRanking"])
    with pytest.raises(intarsia.IntarsiaError, match="BertForRanking"):
        load_source(str(tmp_path))


def test_modules_that_cannot_run_as_saved_are_refused(tmp_path):
    folder = encoder_folder(tmp_path / "a", modules.Pooling(32), modules.Dense(32, 4))
    edit(folder / "2_Dense" / "config.json", activation_function="mine.Swish")
    with pytest.raises(intarsia.IntarsiaError, match=r"mine\.Swish"):
        load_source(str(folder))
    edit(folder / "config_sentence_transformers.json", model_type="MultiVectorEncoder")
    with pytest.raises(intarsia.IntarsiaError, match="MultiVectorEncoder"):
        load_source(str(folder))


def test_a_reranker_with_modules_of_its_own(tmp_path):
    score = modules.Dense(32, 1, module_output_name="scores")
    folder = encoder_folder(tmp_path, modules.Pooling(32), score, kind=CrossEncoder)
    source, pairs = load_source(str(folder)), [Item(text, "text", text).after("query") for text in TEXTS]
    expected = CrossEncoder(str(folder), local_files_only=True).predict([item.content for item in pairs])
    assert_same(source.processor.embeddings(pairs, source.model)[:, 0], torch.tensor(expected), 1e-5)
    edit(folder / "config_sentence_transformers.json", activation_fn="torch.utils.collect_env.main")
    with pytest.raises(intarsia.IntarsiaError, match="never run"):
        load_source(str(folder))


def test_a_live_encoder_that_its_library_cannot_save_gets_no_processor(tmp_path):
    encoder = SentenceTransformer(str(encoder_folder(tmp_path)), local_files_only=True)
    encoder.append(modules.Dense(32, 8, activation_function=torch.nn.LeakyReLU(0.9)))
    fast = optimize(encoder, TEXTS[2], on="eager")
    assert_same(fast.encode(TEXTS, convert_to_tensor=True), encoder.encode(TEXTS, convert_to_tensor=True))
    assert any("embeds otherwise" in note for note in fast.plan.notes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"modules": ["Pooling", "Router"]}, "Router"),
        ({"kind": "export_optimized_onnx_model"}, "export_optimized_onnx_model"),
        ({"activation_function": "torch.utils.collect_env.main"}, "never run"),
    ],
)
def test_an_artifact_names_no_code(tmp_path, change, message):
    folder = encoder_folder(tmp_path, modules.Pooling(32), modules.Dense(32, 4))
    files = load_source(str(folder)).processor.to_files()
    settings, dense = (json.loads(files[name]) for name in ("intarsia.json", "2_Dense/config.json"))
    (dense if "activation_function" in change else settings["sentences"]).update(change)
    files |= {
        "intarsia.json": json.dumps(settings).encode(),
        "2_Dense/config.json": json.dumps(dense).encode(),
    }
    with pytest.raises(intarsia.IntarsiaError, match=message):
        Processor.from_files(files)


def test_an_encoder_of_the_first_release_gives_the_same_embeddings(tmp_path):
    """It has every pooling, a prompt that is left out, lowercasing, two dense layers and both limits."""
    expected = [
        [0.524974, 0.532103, -0.190816, -0.619630],
        [0.017756, 0.683960, -0.125508, -0.717439],
        [0.062254, 0.523858, -0.250106, -0.808294],
    ]
    intarsia.load(FIRST_RELEASE).save(tmp_path / "again.intarsia")
    for path in (FIRST_RELEASE, tmp_path / "again.intarsia"):
        assert_same(embeddings(path), torch.tensor(expected), 1e-5)


def test_an_encoder_of_the_first_release_that_pools_a_random_decoder_is_refused():
    files = dict(intarsia.load(FIRST_RELEASE)._identity.processor_files)
    settings = json.loads(files["intarsia.json"]) | {"class_name": "T5Model", "decoder_start": 0}
    with pytest.raises(intarsia.IntarsiaError, match="Optimize the model again"):
        Processor.from_files(files | {"intarsia.json": json.dumps(settings).encode()})
