"""The commands of the main job."""

import json

import numpy as np
import pytest
import torch
from helpers import MINILM, command, command_json, in_process, mlp, relative_error

import intarsia
from intarsia.backends.formats import FORMATS

SOURCE = """
import torch
def build():
    print("chatter from the user's file")
    torch.manual_seed(0)
    layers = torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 16)
    return torch.nn.Sequential(*layers).eval(), (torch.randn(1, 16),)
def convolution():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU()).eval(), (torch.randn(1, 3, 16, 16),)
def outlier():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(16, 16).eval(), torch.randn(1, 16)
    layer.weight.data[:, 0], x[:, 0] = 0, 1000
    return layer, (x,)
def overtaken():
    open("model.intarsia", "w").write("another program's")
    return build()
def training():
    return torch.nn.Dropout(), (torch.randn(1, 16),)
def needy():
    import no_such_package
"""
TEXTS = ["Hi", "The quick brown fox jumps over the lazy dog.", "A text far past the limit. " * 100]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("commands")
    (path / "model.py").write_text(SOURCE)
    return path


@pytest.fixture(scope="module")
def minilm(folder):
    plan = command_json(
        "optimize", MINILM, "-o", folder / "minilm.intarsia", "--backends", "native", "--budget", 60
    )
    return folder / "minilm.intarsia", plan


def test_a_python_file_is_optimized_shown_and_run(folder):
    path, x = folder / "mlp.intarsia", np.random.default_rng(0).normal(size=(5, 16))
    np.save(folder / "x.npy", x)
    plan = command_json(
        "optimize",
        f"{folder}/model.py:build",
        "-o",
        path,
        "--samples",
        folder / "x.npy",
        "--backends",
        "native,eager",
    )
    assert command_json("show", path)["pieces"] == plan["pieces"]
    assert "Race" in command("show", path).stdout
    assert command_json("run", path, folder / "x.npy", "-o", folder / "y.npy")["results"][0]["shapes"] == {
        "output": [5, 16]
    }
    assert relative_error(torch.from_numpy(np.load(folder / "y.npy")), mlp()(torch.tensor(x).float())) < 1e-3


def test_run_equals_sentence_transformers_encode(minilm, folder):
    from sentence_transformers import SentenceTransformer

    path, plan = minilm
    assert any("built-in" in note for note in plan["notes"])
    done = command("run", path, *TEXTS, "-o", folder / "embeddings.npy")
    assert "1 of 3 texts are longer" in done.stderr
    expected = SentenceTransformer(MINILM).encode(TEXTS)
    assert np.linalg.norm(np.load(folder / "embeddings.npy") - expected, axis=1).max() < 1e-3


def test_one_artifact_serves_every_batch_and_length(minilm):
    import transformers

    fast, model = intarsia.load(minilm[0]), transformers.AutoModel.from_pretrained(MINILM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    assert minilm[1]["artifact_bytes"] < 1.25 * sum(parameter.nbytes for parameter in model.parameters())
    for batch, length in ((1, 4), (32, 23), (3, 512)):
        inputs = tokenizer(
            (TEXTS[::-1] * 11)[:batch], padding=True, truncation=True, max_length=length, return_tensors="pt"
        )
        assert inputs["input_ids"].shape == (batch, length)
        with torch.no_grad():
            assert relative_error(fast(**inputs).last_hidden_state, model(**inputs).last_hidden_state) < 1e-3


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("int8", [False, True])
def test_an_export_runs_on_its_runtime_with_the_reported_error(folder, suffix, int8):
    path, model, x = folder / f"model{suffix}", mlp(), torch.randn(7, 16)
    report = in_process("export", f"{folder}/model.py:build", "-o", path, *["--int8"] * int8)
    low, high = (1e-3, 5e-2) if int8 else (-1, 1e-5)
    assert low < report["error"] < high
    assert low < relative_error(FORMATS[suffix].load(path)([x])[0], model(x)) < high


@pytest.mark.parametrize("int8", [False, True])
def test_a_convolution_exports_for_the_whole_range_of_batches(folder, int8):
    report = in_process(
        "export", f"{folder}/model.py:convolution", "-o", folder / "conv.pte", *["--int8"] * int8
    )
    assert list(report["ranges"].values()) == [[1, 32]]
    assert report["error"] < (5e-2 if int8 else 1e-5)


def test_an_export_over_the_tolerance_is_not_written(folder, tmp_path):
    done = command(
        "export", f"{folder}/model.py:build", "-o", tmp_path / "m.onnx", "--int8", "--tolerance", "1e-4"
    )
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "over the tolerance" in done.stderr


def test_an_int8_export_has_a_limit_by_default(folder, tmp_path):
    arguments = "export", f"{folder}/model.py:outlier", "-o", tmp_path / "m.onnx", "--int8"
    with pytest.raises(intarsia.IntarsiaError, match=r"over the tolerance of 0\.05"):
        in_process(*arguments)
    assert not list(tmp_path.iterdir())
    assert in_process(*arguments, "--tolerance", 10)["error"] > 0.05


def test_a_file_of_the_default_name_is_never_replaced(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, quick = tmp_path / "model.intarsia", ("--backends", "eager")
    with pytest.raises(intarsia.IntarsiaError, match=r"The artifact is model\.2\.intarsia"):
        in_process("optimize", f"{folder}/model.py:overtaken", *quick)
    assert intarsia.load("model.2.intarsia")(torch.ones(1, 16)).shape == (1, 16)
    # This model can't be loaded, so the refusal comes before the work.
    with pytest.raises(intarsia.IntarsiaError, match=r"model\.intarsia exists already"):
        in_process("optimize", f"{folder}/model.py:needy")
    assert path.read_text() == "another program's"
    in_process("optimize", f"{folder}/model.py:build", "-o", path, *quick)
    intarsia.load(path)
    path.unlink()
    assert in_process("optimize", f"{folder}/model.py:build", *quick)["artifact"] == path.name
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.2.intarsia", "model.intarsia"]


def test_devices_says_what_is_missing():
    report = json.loads(command("devices", "--json", CC="no-such-compiler").stdout)
    states = {backend["name"]: backend for backend in report["backends"]}
    assert report["devices"][0]["name"] == "cpu"
    assert states["onnxruntime"]["available"]
    assert "no C compiler" in states["native"]["reason"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimize {}/model.py:biuld", "Did you mean 'build'"),
        ("optimize {}/model.py:training", "model.eval()"),
        ("optimize {}/model.py:needy", "needs the package no_such_package"),
        ("optimize {}/missing.py:build", "no file"),
        ("optimize {}", "no config.json"),
        ("optimize no-such-owner/no-such-model", "Check the spelling"),
        ("optimize {}/model.py:build --backends tensorrt", "no backend 'tensorrt'"),
        ("optimize {}/model.py:build -o {}/nowhere/m.intarsia", "doesn't exist"),
        ("optimize {}/model.py:build --samples {}/missing.txt", "no file or folder"),
        ("export {}/model.py:build -o {}/m.bin", ".pte or .onnx"),
        ("show {}/model.py", "not an Intarsia artifact"),
        ("run {}/missing.intarsia text", "No such file"),
    ],
)
def test_bad_input_gives_one_message_and_status_2(folder, arguments, message):
    done = command(*arguments.replace("{}", str(folder)).split(), "--json", HF_HUB_OFFLINE="1")
    assert done.returncode == 2
    assert message in json.loads(done.stdout)["error"]
    assert "Traceback" not in done.stderr
