import json
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import assert_same, mlp, optimize, python
from hypothesis import given, settings
from hypothesis import strategies as st

import intarsia
from intarsia.runtime import archive

X = torch.linspace(-1, 1, 64).view(4, 16)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = mlp(), tmp_path_factory.mktemp("artifact") / "mlp.intarsia"
    optimize(model, (X,)).save(path)
    return path, model(X)


def resealed(path, folder, change):
    """A copy with a changed manifest and a valid checksum, as someone who knows the format could write."""
    with zipfile.ZipFile(path) as zipped:
        members = {name: zipped.read(name) for name in zipped.namelist()}
    manifest = json.loads(members.pop("manifest.json"))
    change(manifest)
    archive.write(folder / "changed.intarsia", manifest, members.items())
    return folder / "changed.intarsia"


def first_node(manifest):
    return manifest["entries"]["forward"]["nodes"][0]


def test_it_holds_only_json_and_safetensors(saved):
    with zipfile.ZipFile(saved[0]) as zipped:
        assert zipped.namelist() == ["manifest.json", "weights/0.safetensors"]


def test_it_loads_in_a_new_process_without_the_models_source(tmp_path):
    (tmp_path / "make.py").write_text(
        """
import collections, sys, torch, intarsia
Pair = collections.namedtuple("Pair", "double triple")
class Secret(torch.nn.Module):
    def forward(self, x):
        return Pair(2 * x, 3 * x)
intarsia.optimize(Secret().eval(), (torch.ones(2),), backends=["native"], budget_s=2).save(sys.argv[1])
"""
    )
    assert python(tmp_path / "make.py", tmp_path / "m.intarsia").returncode == 0
    result = intarsia.load(tmp_path / "m.intarsia")(torch.tensor([1.0, 2.0]))
    assert (type(result).__name__, result.double.tolist(), result.triple.tolist()) == ("Pair", [2, 4], [3, 6])


def test_a_loaded_artifact_saves_to_the_same_bytes(saved, tmp_path):
    intarsia.load(saved[0]).save(tmp_path / "again.intarsia")
    assert (tmp_path / "again.intarsia").read_bytes() == saved[0].read_bytes()


def test_a_file_of_format_version_1_still_opens():
    loaded = intarsia.load(Path(__file__).parents[1] / "data" / "version_1.intarsia")
    x = torch.tensor([[1.0, -2.0], [3.0, 4.0], [0.0, 0.5]])
    expected = (x @ torch.tensor([[1.0, 2.0], [3.0, 4.0]]).T + torch.tensor([0.5, -0.5])).relu()
    assert_same(loaded(x), {"y": expected, "rows": 3, "extra": None}, 1e-6)


def test_any_truncation_or_changed_byte_is_a_clear_error(saved, tmp_path):
    whole, path = saved[0].read_bytes(), tmp_path / "bad.intarsia"
    places = [*range(0, 60), *range(60, len(whole), 97), *range(len(whole) - 250, len(whole))]
    for place in places:
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(intarsia.IntarsiaError, match=r"damaged|not an Intarsia artifact"):
                intarsia.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=3), "newer.*Upgrade"),
        (lambda m: first_node(m).update(op="aten.from_file.default"), "allow-list"),
        (lambda m: first_node(m).update(op="debugprims.load_tensor.default"), "allow-list"),
        (lambda m: first_node(m).update(op="os.system.default"), "not registered"),
        (lambda m: first_node(m).update(op="aten.add.out"), "writes to its arguments"),
        (lambda m: first_node(m)["arguments"].update({"a=print()": 1}), "has no argument"),
        (lambda m: first_node(m)["arguments"].update(bias={"size": "__import__('os')"}), "not a size"),
        (lambda m: first_node(m)["arguments"].update(input={"value": "nothing"}), "out of order"),
        (lambda m: m["entries"]["forward"]["types"].update({"0.bias": ["float32", [9999]]}), "declared type"),
        (lambda m: m.pop("plan"), "malformed"),
    ],
)
def test_a_crafted_file_is_refused(saved, tmp_path, change, message):
    with pytest.raises(intarsia.IntarsiaError, match=message):
        intarsia.load(resealed(saved[0], tmp_path, change))


def places(data):
    for key, item in enumerate(data) if isinstance(data, list) else data.items():
        yield data, key
        if isinstance(item, list | dict):
            yield from places(item)


@pytest.mark.filterwarnings("ignore::intarsia.FallbackWarning")
@settings(max_examples=200)
@given(
    st.randoms(use_true_random=True), st.sampled_from([None, -1, 0, 2**70, 1.5, True, "", "x", [], [[]], {}])
)
def test_any_manifest_is_loaded_or_refused(saved, tmp_path, random, value):
    def change(manifest):
        container, key = random.choice(list(places(manifest)))
        container[key] = value

    try:
        loaded = intarsia.load(resealed(saved[0], tmp_path, change))
    except intarsia.IntarsiaError as error:
        assert "\n" not in str(error)
    else:
        assert isinstance(loaded, torch.nn.Module) and str(loaded.plan)


def test_a_class_named_by_the_file_is_never_imported(saved, tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)

    def change(manifest):
        entry = manifest["entries"]["forward"]
        entry["result"] = {
            "kind": "dataclass",
            "class": ["trap", "Box"],
            "keys": ["y"],
            "children": [entry["result"]],
            "constant": None,
        }

    assert_same(intarsia.load(resealed(saved[0], tmp_path, change))(X).y, saved[1])


@pytest.mark.parametrize(
    ("piece", "environment", "message"),
    [
        ({}, {"CC": "no-such-compiler"}, "no C compiler"),
        ({"backend": "elsewhere"}, {}, "elsewhere run eagerly"),
        ({"instruction_set": "sve2"}, {"INTARSIA_ISA": "portable"}, "sve2, and uses portable"),
    ],
)
def test_what_is_missing_here_gives_the_right_answer_and_a_warning(
    saved, tmp_path, monkeypatch, piece, environment, message
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.warns(intarsia.FallbackWarning, match=message):
        loaded = intarsia.load(resealed(saved[0], tmp_path, lambda m: m["plan"]["pieces"][0].update(piece)))
    assert_same(loaded(X), saved[1])


def test_a_plan_for_a_missing_gpu_runs_on_the_cpu(saved, tmp_path):
    with pytest.warns(intarsia.FallbackWarning, match="cuda:7 is missing"):
        loaded = intarsia.load(resealed(saved[0], tmp_path, lambda m: m["model"].update(device="cuda:7")))
    assert_same(loaded(X), saved[1])


def test_missing_paths_are_clear_errors(saved, tmp_path):
    with pytest.raises(intarsia.IntarsiaError, match="No such file"):
        intarsia.load(tmp_path / "nothing.intarsia")
    with pytest.raises(intarsia.IntarsiaError, match="doesn't exist"):
        intarsia.load(saved[0]).save(tmp_path / "nowhere" / "m.intarsia")
