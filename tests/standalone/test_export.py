"""A whole export for this machine, through `model.py`, and what the command and the function refuse."""

import importlib.util
import json
import os
import pickle
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from clocks import Priced
from helpers import Function, in_process, optimize, python, relative_error, tiny_bert
from torch import nn
from torch.export import Dim

import intarsia
from intarsia.api.standalone import export_module
from intarsia.errors import BackendError, CaptureError, InputError, ToleranceError
from intarsia.graph.precisions import INT8, INT16
from intarsia.native import packed_weights
from intarsia.native.ir.steps import Blocking, Weights
from intarsia.native.targets import TARGETS, runnable_targets
from intarsia.standalone import destination, weights
from intarsia.standalone.model import Model, ModelError, Status
from intarsia.standalone.platforms import find_platform, this_machine
from intarsia.timing import timed_by

SETS = [each.target.name for each in find_platform(None).sets if each.target in runnable_targets()]
SECRET = [97, 13, 57, 91, 42, 88, 5, 77]


@pytest.fixture(scope="module")
def bert():
    torch.manual_seed(0)
    return tiny_bert(layers=1).requires_grad_(False)


@pytest.fixture(scope="module")
def exported(tmp_path_factory, bert):
    ids, folder = torch.tensor([SECRET * 7] * 2), tmp_path_factory.mktemp("bert") / "new" / "folder"
    example = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    shapes = {name: {0: Dim("batch"), 1: Dim("length", max=64)} for name in example}
    library = intarsia.export(optimize(bert, (), example, dynamic_shapes=shapes), folder)
    assert "int16" in library.precisions and list(library.self_test) == SETS
    return folder


@pytest.fixture
def copied(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "copy")


def scaler(factor=2.0):
    return Function(lambda self, x: x * self.factor, factor=torch.full((4,), factor))


def export_here(fast, folder, name="model", **options):
    return export_module(fast, folder, this_machine(), name, **options)


def listing(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("instruction_set", SETS)
def test_each_instruction_set_gives_pytorchs_answers(exported, bert, instruction_set):
    model = Model(folder=exported, instruction_set=instruction_set)
    assert model.instruction_set == instruction_set
    for batch, length in ((1, 1), (3, 17), (9, 64)):
        ids, mask = torch.randint(100, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
        mask[1:, length // 2 :] = 0
        found, expected = model(input_ids=ids.numpy(), attention_mask=mask.numpy()), bert(ids, mask)
        assert list(found) == list(expected) == model.outputs
        assert all(relative_error(torch.from_numpy(found[name]), expected[name]) < 1e-3 for name in found)


def test_it_needs_only_numpy_and_an_old_glibc(exported, tmp_path):
    for package in importlib.util.find_spec("numpy").submodule_search_locations:
        for name in ("numpy", "numpy.libs"):
            (tmp_path / name).symlink_to(os.path.join(os.path.dirname(package), name))  # noqa: PTH118, PTH120
    done = python("-S", exported / "model.py", PYTHONPATH=str(tmp_path), INTARSIA_ISA=SETS[-1])
    assert f"The self-test passed on {SETS[-1]}" in done.stdout, done.stderr
    dynamic = subprocess.check_output(["readelf", "-Wd", "--dyn-syms", exported / "libmodel.so"], text=True)
    assert set(re.findall(r"NEEDED.*\[(\w+)", dynamic)) <= {"libc", "libm", "libpthread", "libdl", "ld"}
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", dynamic))) <= 17
    defined = set(re.findall(r"GLOBAL +DEFAULT +\d+ (\w+)", dynamic))
    assert defined == {f"model_{name}" for name in ("describe", "open", "prepare", "run", "check", "close")}


def test_the_self_test_has_pytorchs_answers_and_no_sample(exported, bert):
    stored = np.load(exported / "checks.npz")
    shapes, names = set(), Model(folder=exported).inputs
    for call in {name.partition("/")[0] for name in stored}:
        inputs = {name: torch.from_numpy(stored[f"{call}/forward/inputs/{name}"]) for name in names}
        answer = torch.from_numpy(stored[f"{call}/forward/outputs/last_hidden_state"])
        # The call that runs packed has zeros at its padding.
        assert (
            relative_error(answer, bert(**inputs).last_hidden_state * inputs["attention_mask"][..., None])
            < 1e-5
        )
        assert inputs["input_ids"].numel() == 1 or len(inputs["input_ids"].unique()) > 1
        shapes.add(answer.shape)
    assert len(shapes) > 1
    assert not any(np.array(SECRET[:3]).tobytes() in content for content in listing(exported).values())


@pytest.mark.parametrize("factor", [1.003, np.nan])
def test_the_self_test_fails_on_other_answers(copied, factor):
    answer, content = (
        np.load(path := copied / "checks.npz")["0/forward/outputs/pooler_output"],
        path.read_bytes(),
    )
    path.write_bytes(content.replace(answer.tobytes(), (answer * np.float32(factor)).tobytes()))
    done = subprocess.run([copied / "self_test"], capture_output=True, text=True, check=False)
    assert done.returncode == 1 and done.stdout.count("pooler_output differs") == len(SETS)
    with pytest.raises(ModelError) as raised:
        Model(folder=copied).self_test()
    assert raised.value.code == Status.WRONG_ANSWER


def test_damaged_weights_are_refused(copied):
    whole = (path := copied / "model.weights").read_bytes()
    flipped = [
        whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in (0, len(whole) // 2, len(whole) - 1)
    ]
    for content in (
        b"",
        whole[:-64],
        whole + bytes(64),
        whole[64:128] + whole[:64] + whole[128:],
        *flipped,
        None,
    ):
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(ModelError, match=r"model\.weights") as raised:
            Model(folder=copied)
        assert raised.value.code == Status.BAD_WEIGHTS


def test_inputs_are_converted_or_refused(exported):
    model, ids = Model(threads=1, folder=exported), np.array([[5, 6, 7], [8, 9, 10]])
    expected = model(input_ids=ids, attention_mask=np.ones((2, 3), bool))["pooler_output"]
    unaligned = np.frombuffer(b"x" + ids.tobytes(), np.int64, offset=1).reshape(2, 3)
    for same in (ids.tolist(), ids.astype(np.uint8), ids.astype(">i8"), np.asfortranarray(ids), unaligned):
        assert np.array_equal(model(same)["pooler_output"], expected)
    for arrays, code, words in (
        ({}, Status.BAD_ARGUMENT, "needs the input input_ids"),
        ({"input_ids": ids, "mask": ids}, Status.BAD_ARGUMENT, "no input 'mask'"),
        ({"input_ids": ids / 2}, Status.BAD_ARGUMENT, "holds float64"),
        ({"input_ids": [[1], [2, 3]]}, Status.BAD_ARGUMENT, "must be an array"),
        ({"input_ids": np.array([[2**63]], np.uint64)}, Status.BAD_ARGUMENT, "holds values"),
        ({"input_ids": ids[0]}, Status.BAD_SHAPE, "rank 1"),
        (
            {"input_ids": ids, "attention_mask": ids[:1]},
            Status.BAD_SHAPE,
            "0 of attention_mask must be batch",
        ),
        ({"input_ids": ids + 90}, Status.BAD_INDEX, "token id"),
    ):
        with pytest.raises(ModelError, match=words) as raised:
            model(**arrays)
        assert raised.value.code == code
    model.close()
    with pytest.raises(ModelError, match="closed"):
        model(ids)


def test_threads_children_and_copies_agree(exported):
    model, calls = Model(threads=2, folder=exported), [np.full((n, 64), n) for n in range(8, 24)]
    expected = [model(ids)["pooler_output"].tobytes() for ids in calls]
    with ThreadPoolExecutor(4) as pool:
        assert [each["pooler_output"].tobytes() for each in pool.map(model, calls)] == expected
    if not (child := os.fork()):
        os._exit(model(calls[-1])["pooler_output"].tobytes() != expected[-1])
    assert os.waitpid(child, 0)[1] == 0
    assert pickle.loads(pickle.dumps(model))(calls[0])["pooler_output"].tobytes() == expected[0]


@pytest.mark.parametrize(
    "name", sorted({"avx2", "avx512_zen" if "avx512_zen" in SETS else "avx512_vnni"} & set(SETS))
)
def test_weights_are_packed_for_a_set_that_this_processor_lacks(name):
    """Each block has one value of 127, and so needs no rounding that could differ."""
    target, matrix = TARGETS[name].variants[0], torch.eye(70, 100)[:, None] * 127
    matrix[:, 0, 99 - target.lanes] = 0
    matrices = [Weights(matrix, Blocking.of(100, precision, target)) for precision in (INT16, INT8)]
    here = packed_weights.pack(matrices, packed_weights.packing_library(target), target)
    portable = packed_weights.packing_library(replace(target, features=frozenset({"absent"})))
    for each, packed in packed_weights.pack(matrices, portable, target).items():
        assert packed.panels.any() and torch.equal(packed.panels, here[each].panels)


def test_exporting_again_replaces_only_the_last_export(tmp_path):
    first, second = (optimize(scaler(factor), (torch.ones(4),)) for factor in (2.0, 3.0))
    (tmp_path / "notes.txt").write_text("mine")
    export_here(first, tmp_path)
    old = Model(folder=tmp_path)
    export_here(second, tmp_path)
    assert [model([1] * 4)["output"][0] for model in (old, Model(folder=tmp_path))] == [2, 3]
    assert (tmp_path / "notes.txt").read_text() == "mine"

    before = listing(tmp_path)
    with pytest.raises(InputError, match="holds the model 'model'"):
        export_here(first, tmp_path, "other")
    add = weights.WeightsFile.add
    with (
        mock.patch.object(weights.WeightsFile, "add", lambda file, tensor: add(file, tensor + 1)),
        pytest.raises(ToleranceError, match="fails its self-test"),
    ):
        export_here(first, tmp_path)
    assert listing(tmp_path) == before
    (tmp_path / "main.c").write_text("// Mine now.")
    with pytest.raises(InputError, match=r"main\.c there was changed"):
        export_here(first, tmp_path)
    (tmp_path / "model.json").unlink()
    with pytest.raises(InputError, match="is in the way"):
        export_here(first, tmp_path)


@pytest.mark.parametrize("path", ["index.html", "qemu/mps2.cmake", "text.json"])
def test_no_edited_text_file_is_replaced(tmp_path, path):
    (file := tmp_path / path).parent.mkdir(exist_ok=True)
    file.write_text("exported")
    manifest = {"format": destination.FORMAT, "files": destination.listing(tmp_path)}
    (tmp_path / destination.MANIFEST).write_text(json.dumps(manifest))
    assert file in destination.check_destination(tmp_path, "model")
    file.write_text("edited")
    with pytest.raises(InputError, match="was changed"):
        destination.check_destination(tmp_path, "model")


def test_what_cannot_be_exported_is_named_and_nothing_is_written(tmp_path):
    fast, x = optimize(scaler(), (torch.ones(4),)), torch.rand(4)
    branching = nn.Sequential(scaler(), Function(lambda _, x: x if x.sum() > 0 else -x)).eval()
    for model, options, error, words in (
        (optimize(Function(lambda _, x: x.digamma() + 1), (x,)), {}, BackendError, r"aten\.digamma"),
        (optimize(branching, (x,)), {}, CaptureError, "in parts"),
        (scaler(), {}, InputError, "not a Function"),
        (fast, {"target": "wasm"}, InputError, "no target 'wasm'"),
        (fast, {"name": "a-b"}, InputError, "can't start C functions"),
        (fast, {"name": "m"}, InputError, "clash"),
    ):
        with pytest.raises(error, match=words):
            intarsia.export(model, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_the_command_takes_a_model_or_any_artifact(tmp_path):
    (source := tmp_path / "net.py").write_text(
        "import torch\ndef build():\n    return torch.nn.Tanh().eval(), (torch.ones(2, 4),)\n"
    )
    with timed_by(Priced()):
        result = in_process(
            "export", f"{source}:build", "-o", tmp_path / "a", "--standalone", "--name", "run"
        )
    assert (result["library"], list(result["self_test"])) == ("librun.so", SETS)
    assert np.allclose(Model(folder=tmp_path / "a")(np.ones((7, 4)))["output"], np.tanh(np.ones((7, 4))))

    optimize(nn.Tanh().eval(), (torch.ones(2, 4),), on="eager").save(artifact := tmp_path / "eager.bin")
    result = in_process("export", artifact, "-o", tmp_path / "b", "--standalone")
    assert "runs on eager runs on native in fp32" in result["notes"][0] and 0 < result["error"] < 1e-6
    assert json.loads((tmp_path / "b" / "model.json").read_text())["target"] == result["target"]
    for flags, error, words in (
        (["--standalone", "--tolerance", "1e-12"], ToleranceError, "over the tolerance"),
        (["--standalone", "--int8"], InputError, "has its plan already"),
        ([], InputError, "only go with --standalone"),
    ):
        with pytest.raises(error, match=words):
            in_process("export", artifact, "-o", tmp_path / "c", *flags)
    # A checkpoint is a zip file too.
    torch.save({}, checkpoint := tmp_path / "net.pt")
    with pytest.raises(InputError, match="no function in it"):
        in_process("export", checkpoint, "-o", tmp_path / "c", "--standalone")
    assert not (tmp_path / "c").exists()
