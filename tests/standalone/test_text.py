"""Texts with no PyTorch: `encode` in an exported folder, and `intarsia run` from its build in the cache."""

import contextlib
import io
import json
import logging
import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import torch
from clocks import Priced
from helpers import in_process, optimize, python, tiny_bert, word_tokenizer
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer import modules

import intarsia
from intarsia import cli, files
from intarsia.api import cached_builds, quick_start
from intarsia.api.jobs import job_from_source
from intarsia.api.module_runner import ModuleRunner
from intarsia.api.standalone import export_module, text_of
from intarsia.hf.processor import Processor
from intarsia.hf.sources import load_source
from intarsia.inputs.items import Item
from intarsia.placement.assembly import assemble
from intarsia.placement.job import make_goal
from intarsia.runtime import archive
from intarsia.standalone.model import Model, ModelError
from intarsia.standalone.platforms import this_machine
from intarsia.timing import timed_by

WORDS = ["one", "two", "three", "ONE", "[MASK]", "."]
TEXTS = [" ".join(np.random.default_rng(n).choice(WORDS, n * 7 % 23)) for n in range(40)] + ["two " * 99]
# Runs a script or a module in which these packages can't be imported.
WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
sys.argv.pop(0)
(runpy.run_path if sys.argv[0].endswith(".py") else runpy.run_module)(sys.argv[0], run_name="__main__")
"""
LABELS = ["né", "yes", "LABEL_2"]
HEAVY = "torch transformers sentence_transformers"


def fp32_is_fastest(node, choice):
    return 2 if choice.rounds else 1


def native(folder, kind, dtype=torch.float32, **settings):
    """The model's folder, and its module in fp32 on native."""
    for part in (tiny_bert(kind, 1, initializer_range=0.3, **settings).to(dtype), word_tokenizer()):
        part.save_pretrained(folder)
    items = [Item(text, "text", text) for text in TEXTS[1:4]]
    with timed_by(Priced(fp32_is_fastest)):
        goal, _ = make_goal(1e-5 if dtype == torch.float32 else 0.02, None, ["native"], 1000)
        return str(folder), assemble(job_from_source(load_source(str(folder)), items), goal)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """The word "query" lies beyond its table."""
    return native(tmp_path_factory.mktemp("bert"), "BertModel", vocab_size=8)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("classifier")
    return native(folder, "BertForSequenceClassification", torch.bfloat16, id2label=dict(enumerate(LABELS)))


def encoder_of(folder, *after, transformer=None, **options):
    first = modules.Transformer(folder, **{"max_seq_length": 20, **(transformer or {})})
    return SentenceTransformer(modules=[first, *(after or [modules.Pooling(32)])], **options)


def saved(fast, encoder, path):
    """Models that share a transformer share its plan."""
    identity = replace(fast._identity, processor_files=Processor.for_encoder(encoder).to_files())
    with mock.patch.object(fast, "_saved_identity", return_value=identity):
        fast.save(path)
    return path


@pytest.fixture(scope="module")
def artifact(bert, tmp_path_factory):
    after = modules.Pooling(32), modules.Dense(32, 8), modules.Normalize()
    encoder = encoder_of(bert[0], *after, prompts={"a": "Two ", "b": "one "}, default_prompt_name="a")
    return saved(bert[1], encoder, tmp_path_factory.mktemp("artifact") / "m.intarsia"), encoder


@pytest.fixture(scope="module")
def built(artifact):
    ordinary_or_first(artifact[0], "one", is_ordinary=False)
    return files.cache_path("builds") / quick_start._key(archive.stated_checksum(artifact[0]))


def model_with(bert, built, folder, encoder):
    """The library of `built`, with this encoder's text files."""
    runner = ModuleRunner(bert[1])
    if encoder:
        runner.processor = encoder if isinstance(encoder, Processor) else Processor.for_encoder(encoder)
    if not any(folder.iterdir()):
        shutil.copytree(built, folder, dirs_exist_ok=True)
    for name, content in text_of(runner).files.items():
        (folder / name).write_bytes(content)
    return Model(folder=folder)


def assert_close(actual, expected):
    assert (np.shape(actual), actual.dtype) == (np.shape(expected), expected.dtype)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.fixture
def tokenizers_1(tmp_path):
    """A folder with the release that a fresh environment gets. transformers needs an earlier one."""
    done = python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "newer", "tokenizers==1.0.1")
    assert done.returncode == 0, done.stderr
    return tmp_path / "newer"


def test_another_release_of_tokenizers_must_give_the_same_ids(built, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "9")
    assert Model(folder=shutil.copytree(built, tmp_path / "copy")).encode("one").shape == (8,)
    file = tmp_path / "copy" / "tokenizer.json"
    file.write_text(file.read_text().replace('"lowercase":false', '"lowercase":true'))
    with pytest.raises(ModelError, match=r"tokenizers 9 gives other ids.*pip install tokenizers==0"):
        Model(folder=tmp_path / "copy").encode("one")


def test_an_exported_folder_encodes_with_only_numpy_and_tokenizers(artifact, tmp_path, tokenizers_1):
    export_module(intarsia.load(artifact[0]), tmp_path / "out", this_machine(), "model")
    (script := tmp_path / "use.py").write_text(
        f"import sys; sys.path.insert(0, {str(tmp_path / 'out')!r})\n"
        f"from model import Model\nprint(Model().encode({TEXTS!r}).tolist())"
    )
    assert not (tmp_path / "out" / "labels.json").exists()
    done = python("-c", WITHOUT, f"{HEAVY} intarsia safetensors", script)
    assert done.returncode == 0, done.stderr
    assert_close(np.float32(json.loads(done.stdout)), artifact[1].encode(TEXTS))
    newer = python("-c", WITHOUT, HEAVY, script, PYTHONPATH=str(tokenizers_1))
    assert (newer.returncode, newer.stdout) == (0, done.stdout), newer.stderr
    assert "pip install tokenizers" in python("-c", WITHOUT, "tokenizers", script).stderr
    alone = tokenizers.Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json"))
    assert alone.encode(TEXTS[-1]).ids == artifact[1].tokenizer(TEXTS[-1], truncation=True)["input_ids"]
    # As from the folder of a model that takes no texts.
    others = runpy.run_path(shutil.copy(tmp_path / "out" / "model.py", tmp_path))["Model"]
    assert_close(others(folder=tmp_path / "out").encode(TEXTS), artifact[1].encode(TEXTS))


def test_a_classifiers_folder_has_its_labels_and_names_a_damaged_tokenizer(classifier, tmp_path):
    export_module(classifier[1], out := tmp_path / "out", this_machine(), "model")
    assert json.loads((out / "labels.json").read_bytes()) == dict(zip("012", LABELS, strict=True))
    (out / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        Model(folder=out).tokenize("one")


def test_encode_takes_what_the_library_takes(artifact, built):
    model, encoder = Model(folder=built), artifact[1]
    for texts in ("one two", "", [], [""], tuple(TEXTS[:2]), np.array(TEXTS), [("one", "two three")]):
        assert_close(model.encode(texts), encoder.encode(texts))
    for options in (
        {"prompt_name": "b", "batch_size": 3},
        {"prompt": ""},
        {"truncate_dim": 3, "normalize_embeddings": True},
    ):
        assert_close(model.encode(TEXTS, **options), encoder.encode(TEXTS, **options))
    with ThreadPoolExecutor(4) as pool:
        assert_close(np.stack(list(pool.map(model.encode, TEXTS))), encoder.encode(TEXTS))
    for arguments, message in (
        ({"texts": ["one", None]}, "Item 1 is None"),
        ({"texts": b"one"}, "not bytes"),
        ({"texts": "one", "prompt_name": "c"}, "no prompt named 'c'"),
        ({"texts": "one", "batch_size": 0}, "batch_size"),
        ({"texts": "one", "truncate_dim": -1}, "truncate_dim"),
        ({"texts": "one \ud800"}, "surrogates"),
        ({"texts": ["one", "one query two"]}, "index"),
    ):
        with pytest.raises(ModelError, match=message):
            model.encode(**arguments)


def test_encode_does_little_work_on_padding(built, monkeypatch):
    model, masks = Model(folder=built), []
    run = model.run
    monkeypatch.setattr(model, "run", lambda x, **k: masks.append(x["attention_mask"]) or run(x, **k))
    packed = model.encode(texts := ["one " * 17, *["two"] * 30, "three three"])
    assert model.packs and [mask.shape for mask in masks] == [(32, 20)]
    masks.clear()
    model.packs = False
    assert_close(model.encode(texts), packed)
    assert sum(mask.size for mask in masks) < 32 * 20 / 3 and len(masks) <= 3


def test_a_library_packs_only_rows_of_ones_and_then_zeros(built):
    model, ids = Model(folder=built), np.arange(12).reshape(3, 4) % 8

    def states(last_row, given=ids, **options):
        mask = np.array([[1, 1, 1, 1], [1, 1, 0, 0], last_row])
        return model.run({"input_ids": given, "attention_mask": mask}, **options)["last_hidden_state"]

    for row in ([1, 0, 1, 0], [0, 0, 0, 0], [0, 0, 1, 1], [1, 2, 0, 0]):
        np.testing.assert_array_equal(states(row, ignores_padding=True), states(row))
    packed, padded = states([1, 0, 0, 0], ignores_padding=True), states([1, 0, 0, 0])
    assert padded.all() and packed.any(2).sum(1).tolist() == [4, 2, 1]
    assert_close(packed, padded * packed.any(2, keepdims=True))
    with pytest.raises(ModelError, match="token id"):
        states([1, 0, 0, 0], np.where(np.arange(12).reshape(3, 4) == 11, 8, ids), ignores_padding=True)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_on_either_side(bert, built, tmp_path, side, include_prompt):
    pooling = modules.Pooling(32, modules.Pooling.POOLING_MODES, include_prompt)
    options = {"processor_kwargs": {"padding_side": side, "truncation_side": side}}
    encoder = encoder_of(
        bert[0], pooling, transformer=options, prompts={"a": "one "}, default_prompt_name="a"
    )
    assert_close(model_with(bert, built, tmp_path, encoder).encode(TEXTS), encoder.encode(TEXTS))


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: encoder_of(folder, transformer={"do_lower_case": True}, truncate_dim=5),
        lambda folder: encoder_of(
            folder,
            modules.Dense(32, 16, False, torch.nn.GELU(), module_input_name="token_embeddings"),
            modules.Pooling(16),
            modules.Dropout(),
            modules.Dense(16, 16, activation_function=torch.nn.SiLU(), use_residual=True),
            modules.Dense(16, 8, activation_function=torch.nn.ReLU(), use_residual=True),
            modules.LayerNorm(8),
        ),
        lambda folder: encoder_of(
            folder, transformer={"processing_kwargs": {"text": {"max_length": 9, "padding": "max_length"}}}
        ),
    ],
    ids=["lower case", "layers", "options"],
)
def test_modules_and_settings(bert, built, tmp_path, make):
    encoder = make(bert[0])
    assert_close(model_with(bert, built, tmp_path, encoder).encode(TEXTS), encoder.encode(TEXTS))


def test_a_mean_over_layers(tmp_path):
    """Only its files are made, which compares them with the library."""
    for part in (tiny_bert(output_hidden_states=True), word_tokenizer()):
        part.save_pretrained(tmp_path)
    layers = modules.WeightedLayerPooling(32, 2, 1, torch.nn.Parameter(torch.tensor([1.0, 3.0])))
    encoder = encoder_of(str(tmp_path), layers, modules.Pooling(32))
    fast = optimize(encoder, samples=TEXTS[1:3], on="eager")
    assert text_of(ModuleRunner(fast.transformers_model)).refusal == ""


def test_a_bare_transformer_gets_the_librarys_mean(bert, built, tmp_path):
    expected = SentenceTransformer(bert[0], local_files_only=True).encode(TEXTS)
    assert_close(model_with(bert, built, tmp_path, None).encode(TEXTS), expected)


def test_a_bare_transformer_that_the_library_treats_otherwise_is_refused(bert, monkeypatch):
    """It reads only the last token of a language model, and applies a chat template."""
    runner = ModuleRunner(bert[1])
    monkeypatch.setattr(runner.config, "architectures", ["LlamaForCausalLM"])
    assert "language model" in text_of(runner).refusal
    runner.processor.tokenizer.chat_template = "{{ messages[0].content }}!"
    assert "chat template" in text_of(runner).refusal


def test_what_it_cannot_reproduce_is_refused_by_name(bert, built, tmp_path, monkeypatch):
    def assert_refused(encoder, message):
        with pytest.raises(ModelError, match=message):
            (model := model_with(bert, built, tmp_path, encoder)).encode("one")
        return model

    model = assert_refused(encoder_of(bert[0], modules.CNN(32, 4, [3]), modules.Pooling(4)), "module CNN")
    assert model(**model.tokenize(["one", "two two"]))["last_hidden_state"].shape == (2, 4, 32)
    mish = modules.Dense(32, 4, activation_function=torch.nn.Mish())
    assert_refused(encoder_of(bert[0], modules.Pooling(32), mish), "activation Mish")
    options = {"processing_kwargs": {"text": {"pad_to_multiple_of": 4}}}
    assert_refused(encoder_of(bert[0], transformer=options), "pad_to_multiple_of")

    # As if a later release of either library did something more.
    processor = Processor.for_encoder(encoder_of(bert[0]))
    processor.embedder.encoder[1].register_forward_hook(
        lambda _, __, y: {"sentence_embedding": -y["sentence_embedding"]}
    )
    assert_refused(processor, "other results than in sentence-transformers")
    preprocess = processor.embedder.preprocess
    monkeypatch.setattr(processor.embedder, "preprocess", lambda texts: preprocess([x[:30] for x in texts]))
    assert_refused(processor, "tokenizer.json gives other ids than its BertTokenizer")


def ordinary_or_first(*arguments, is_ordinary=True, stdin=""):
    """A run in this process: its status, its output, and its warnings and errors."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        if is_ordinary:
            patch.setattr(quick_start, "_key", lambda _: "")
        patch.setattr(sys, "argv", ["intarsia", "run", *map(str, arguments)])
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        try:
            cli.main()
        except SystemExit as ending:
            status = ending.code
    logging.disable(logging.NOTSET)
    return status, out.getvalue(), said_in(err.getvalue())


def quick(*arguments, stdin=""):
    """The same in a new process, where neither torch nor transformers can be imported."""
    command = [sys.executable, "-c", WITHOUT, HEAVY, "intarsia", "run", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout, said_in(done.stderr)


def said_in(stderr):
    return [line for line in stderr.splitlines() if not line.startswith("[")]


def assert_alike(actual, expected):
    """The same text, but for the rounding of its numbers."""
    number = r"-?\d+\.?\d*(?:e-?\d+)?"
    assert re.sub(number, "0", actual) == re.sub(number, "0", expected)
    found, wanted = (np.array(re.findall(number, text), float) for text in (actual, expected))
    np.testing.assert_allclose(found, wanted, rtol=2e-3, atol=2e-4)


def assert_runs_alike(*arguments, stdin=""):
    expected, actual = ordinary_or_first(*arguments, stdin=stdin), quick(*arguments, stdin=stdin)
    assert (actual[0], actual[2]) == (expected[0], expected[2])
    assert_alike(actual[1], expected[1])
    return actual


@pytest.mark.parametrize("suffix", ["", ".jsonl", ".npy", ".npz", ".safetensors"])
def test_every_output_of_a_quick_run_is_the_ordinary_one(artifact, built, tmp_path, suffix):
    rows = [*map(json.dumps, TEXTS), '"one query"', "{broken"]
    table = "\n".join(f'{{"n": 1, "text": {row}}}' for row in rows)
    arguments = (
        artifact[0],
        "-",
        "--column",
        "text",
        *(["-o", tmp_path / f"out{suffix}"] if suffix else ["--json"]),
    )
    results = []
    for run in (ordinary_or_first, quick):
        status, printed, said = run(*arguments, stdin=table)
        for path in tmp_path.iterdir():
            load = {".jsonl": lambda path: path.read_text(), ".safetensors": safetensors.numpy.load_file}
            content = load.get(suffix, np.load)(path)
            content = content if suffix in (".jsonl", ".npy") else dict(content)
            with np.printoptions(threshold=sys.maxsize, formatter={"float": str}, linewidth=sys.maxsize):
                printed += f"{path.name} {content!r}"
            path.unlink()
        results.append((status, said, printed))
    (*expected, wanted), (*actual, found) = results
    assert actual == expected and actual[0] == 2 and len(actual[1]) == 5
    assert_alike(found, wanted)


def test_a_quick_run_copies_no_weights(artifact, built, monkeypatch, tmp_path):
    shutil.copytree(built.parent, tmp_path / "cache" / built.parent.relative_to(files.cache_root()))
    monkeypatch.setenv("INTARSIA_CACHE_DIR", str(tmp_path / "cache"))
    before = set(tmp_path.rglob("*"))
    assert quick(artifact[0], "one")[0] == 0 and set(tmp_path.rglob("*")) == before


def test_a_length_that_the_plan_lacks_fails_as_ever(artifact, tmp_path):
    fast = intarsia.load(artifact[0])
    point = fast._entry_points["forward"]
    ranges = point.entry.graph.ranges | {"length": replace(point.entry.graph.ranges["length"], high=16)}
    point.entry = replace(point.entry, graph=replace(point.entry.graph, ranges=ranges))
    fast.save(tmp_path / "m")
    expected = ordinary_or_first(tmp_path / "m", "one", TEXTS[-1])
    assert "outside the range" in expected[2][0] and "embedding" in expected[1]
    assert ordinary_or_first(tmp_path / "m", "one", TEXTS[-1], is_ordinary=False)[::2] == expected[::2]
    assert quick(tmp_path / "m", "one")[0] == 0


def test_tensor_files_still_run(artifact, built, tmp_path):
    np.save(tmp_path / "ids.npy", [[2, 5, 3]])
    arguments = artifact[0], "one", tmp_path / "ids.npy"
    assert_alike(ordinary_or_first(*arguments, is_ordinary=False)[1], ordinary_or_first(*arguments)[1])


def test_classifiers_and_rerankers(classifier, tmp_path):
    folder, fast = classifier
    fast.save(tmp_path / "classifier")
    saved(
        fast,
        ranker := CrossEncoder(folder, local_files_only=True, activation_fn=torch.nn.Tanh()),
        tmp_path / "ranker",
    )
    for path in (tmp_path / "classifier", tmp_path / "ranker"):
        ordinary_or_first(path, "one", "two", is_ordinary=False)
        assert "LABEL_2" in assert_runs_alike(path, "one", *TEXTS, "--pair")[1]
    assert "takes pairs" in assert_runs_alike(path, "one")[2][0]
    model = Model(folder=files.cache_path("builds") / quick_start._key(archive.stated_checksum(path)))
    for pairs in (("one", "two"), [("one", text) for text in TEXTS]):
        np.testing.assert_allclose(model.encode(pairs), ranker.predict(pairs), atol=0.1)


def test_masks_and_sparse_encoders(tmp_path):
    folder, fast = native(tmp_path / "bare", "BertForMaskedLM", vocab_size=9)
    fast.save(tmp_path / "masks")
    saved(fast, SparseEncoder(folder, local_files_only=True, max_active_dims=3), tmp_path / "sparse")
    for name, key in (("masks", "masked_tokens"), ("sparse", "embedding")):
        ordinary_or_first(tmp_path / name, "one", is_ordinary=False)
        assert key in assert_runs_alike(tmp_path / name, *TEXTS, "--json")[1]


def test_answers_from_a_long_text(tmp_path):
    native(tmp_path / "bare", "BertForQuestionAnswering")[1].save(path := tmp_path / "m")
    ordinary_or_first(path, "one", "two", is_ordinary=False)
    assert '"answer"' in assert_runs_alike(path, "one", *TEXTS, " ".join(TEXTS), "--json")[1]


def test_entities_at_once_after_optimize(tmp_path):
    model = tiny_bert("BertForTokenClassification", 1, initializer_range=0.3)
    (samples := tmp_path / "samples.txt").write_text("\n".join(TEXTS[1:4]))
    for part in (model, word_tokenizer()):
        part.save_pretrained(tmp_path / "bare")
    flags = "--samples", samples, "--backends", "native", "--tolerance", 1e-5, "--budget", 10_000
    with timed_by(Priced()):
        in_process("optimize", tmp_path / "bare", "-o", tmp_path / "m", *flags)
    assert '"text"' in assert_runs_alike(tmp_path / "m", *TEXTS, "--json")[1]


def test_a_damaged_or_replaced_artifact_is_noticed(bert, artifact, built, tmp_path):
    content = bytearray((path := shutil.copy(artifact[0], tmp_path / "m")).read_bytes())
    before = quick(path, "one")
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert before[0] == 0 and "is damaged" in ordinary_or_first(path, "one", is_ordinary=False)[2][0]
    saved(bert[1], encoder_of(bert[0]), path)
    assert "embedding [1, 32]" in ordinary_or_first(path, "one", is_ordinary=False)[1]
    assert {name.rpartition(".")[2] for name in zipfile.ZipFile(path).namelist()} == {"json", "safetensors"}


def test_a_damaged_build_is_made_again_once(artifact, built, monkeypatch):
    expected, writes, write = quick(artifact[0], "one"), [], cached_builds.write_build
    monkeypatch.setattr(cached_builds, "write_build", lambda *given: writes.append(write(*given)))
    for damage in (
        lambda: os.truncate(built / "head.npz", 9),
        (built / "model.weights").unlink,
        built.with_suffix(".sha256").unlink,
        lambda: shutil.rmtree(built),
    ):
        damage()
        writes.clear()
        assert ordinary_or_first(artifact[0], "one", is_ordinary=False) == expected and len(writes) == 1
    assert quick(artifact[0], "one") == expected


def test_a_load_that_warns_still_does(artifact, tmp_path):
    fast = intarsia.load(artifact[0])
    fast.plan = replace(fast.plan, pieces=[replace(x, instruction_set="another") for x in fast.plan.pieces])
    fast.save(tmp_path / "first")
    (warning,) = ordinary_or_first(tmp_path / "first", "one", is_ordinary=False)[2]
    assert "planned with the instruction set another" in warning
    (tmp_path / "first").rename(tmp_path / "moved")
    assert assert_runs_alike(tmp_path / "moved", "one")[2] == [
        warning.replace("first doesn't", "moved doesn't")
    ]


def test_a_build_that_would_fill_the_cache_is_not_kept(bert, tmp_path, monkeypatch):
    path = saved(bert[1], encoder_of(bert[0], truncate_dim=7), tmp_path / "m")
    monkeypatch.setattr(files.eviction, "room", lambda: 2 * path.stat().st_size)
    monkeypatch.setattr(files.eviction, "count_write", lambda _: None)
    assert ordinary_or_first(path, "one", is_ordinary=False) == ordinary_or_first(path, "one")
    assert not files.intact_folder("builds", quick_start._key(archive.stated_checksum(path)))


def test_first_runs_at_once_share_one_build(monkeypatch, tmp_path):
    monkeypatch.setenv("INTARSIA_CACHE_DIR", str(tmp_path))
    builds = []

    def build(folder):
        builds.append(folder.mkdir())
        (folder / "a").write_bytes(bytes(2**22))

    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: files.cached_folder("builds", "0" * 32, build, 0), range(4)))
    assert len(builds) == 1 and folders == {files.intact_folder("builds", "0" * 32)}

    # An old build makes room for a new one.
    monkeypatch.setenv("INTARSIA_CACHE_SIZE", "6MiB")
    os.utime(old := folders.pop(), (0, 0))
    assert files.cached_folder("builds", "1" * 32, build, 0).exists() and not old.exists()
