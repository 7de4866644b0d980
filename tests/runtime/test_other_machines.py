"""An artifact is measured again where it was not made."""

import json
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import Function, mlp, optimize, relative_error, reloaded
from test_artifact import resealed
from torch import nn

import intarsia
from intarsia.backends.native import Native
from intarsia.native.targets import TARGETS, runnable_targets
from intarsia.runtime import spot_checks

needs_avx2 = pytest.mark.skipif(
    TARGETS["avx2"] not in runnable_targets(), reason="this processor has no AVX2"
)


def in_int8(model, calls, tolerance, path):
    """On the portable kernels, whose int8 weights are as fine as with VNNI, however slow they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INTARSIA_ISA", "portable")
        fast = optimize(model, calls[0], samples=calls[1:], tolerance=tolerance)
    assert {piece.precision for piece in fast.plan.pieces} >= {"int8"}
    fast.save(path)
    return fast.plan.error


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    """One with room to spare, and one with none. The depth bars a rotation, which would narrow the gap."""
    torch.manual_seed(0)
    model, folder = nn.Linear(480, 256).eval(), tmp_path_factory.mktemp("plans")
    calls = [(x,) for x in torch.randn(4, 64, 480)]
    tight = in_int8(model, calls, 5e-2, folder / "roomy") / 0.79
    in_int8(model, calls, tight, folder / "tight")
    return model, folder, tight


@needs_avx2
def test_int8_stays_only_where_it_holds_without_vnni(plans, monkeypatch):
    (model, folder, tight), x = plans, torch.randn(64, 480)
    monkeypatch.setenv("INTARSIA_ISA", "avx2")
    with pytest.warns(intarsia.FallbackWarning, match="checked here on made-up inputs, and hold"):
        assert tight * 0.8 < relative_error(intarsia.load(folder / "roomy")(x), model(x)) < 5e-2
    with pytest.warns(intarsia.FallbackWarning, match="errs by .* so it runs in int16"):
        loaded = intarsia.load(folder / "tight")
    assert relative_error(loaded(x), model(x)) < 1e-3
    # Saving it there doesn't make that its home.
    loaded.save(folder / "again")
    with pytest.warns(intarsia.FallbackWarning, match="so it runs in int16"):
        intarsia.load(folder / "again")


@needs_avx2
def test_an_artifact_with_no_stored_check_is_measured_too(plans, monkeypatch, tmp_path):
    (model, folder, _), x = plans, torch.randn(64, 480)
    monkeypatch.setenv("INTARSIA_ISA", "avx2")
    path = resealed(folder / "tight", tmp_path, lambda m: m["entries"]["forward"].pop("spot_check"))
    with pytest.warns(intarsia.FallbackWarning, match="so it runs in int16"):
        assert relative_error(intarsia.load(path)(x), model(x)) < 1e-3


def test_a_set_that_only_adds_to_the_plans_is_checked_without_a_warning(plans, monkeypatch, tmp_path):
    monkeypatch.setenv("INTARSIA_ISA", "portable")
    with monkeypatch.context() as patch:
        patch.setattr("intarsia.backends.native.host_target", lambda: TARGETS["avx512_zen"])
        assert [name for name in TARGETS if Native().extends(name)] == ["avx512_vnni"]
    monkeypatch.setattr(Native, "extends", lambda _, name: name == "older")

    def age(manifest):
        manifest["entries"]["forward"].pop("spot_check")
        for piece in manifest["plan"]["pieces"]:
            piece["instruction_set"] = "older"

    path = resealed(plans[1] / "roomy", tmp_path, age)
    intarsia.load(path)
    monkeypatch.setattr(spot_checks, "excess", lambda *_: "it was measured")
    with pytest.warns(intarsia.FallbackWarning, match="it was measured"):
        intarsia.load(path)


def test_at_home_nothing_is_measured(plans, monkeypatch):
    monkeypatch.setenv("INTARSIA_ISA", "portable")
    monkeypatch.setattr(spot_checks, "excess", lambda *_: "it was measured")
    assert not [note for note in intarsia.load(plans[1] / "tight").plan.notes if "loading" in note]


def test_a_backend_that_is_wrong_here_gives_way_to_pytorch(tmp_path, monkeypatch):
    model, x = mlp(), torch.randn(4, 16)
    optimize(model, (x,)).save(tmp_path / "m")
    monkeypatch.setattr("intarsia.backends.native.Native.version", lambda _: "another")
    monkeypatch.setattr("intarsia.runtime.rebuild.probe", lambda *_: {})
    monkeypatch.setattr("intarsia.native.program.Program.__call__", lambda _, inputs, sizes: [inputs[0] * 2])
    with pytest.warns(intarsia.FallbackWarning, match="so it runs eagerly"):
        assert relative_error(intarsia.load(tmp_path / "m")(x), model(x)) < 1e-6


def test_the_stored_inputs_tell_nothing_of_the_samples(tmp_path):
    model = Function(lambda m, ids, x: m.layer(m.table(ids) + x), table=nn.Embedding(900, 16), layer=mlp())

    def stored(seed):
        torch.manual_seed(seed)
        first, *samples = [(torch.randint(900, (40,)), torch.randn(40, 16) * 3) for _ in range(3)]
        optimize(model, first, samples=samples).save(tmp_path / "m")
        with zipfile.ZipFile(tmp_path / "m") as zipped:
            check = json.loads(zipped.read("manifest.json"))["entries"]["forward"]["spot_check"]
            tensors = safetensors.torch.load(zipped.read("weights/0.safetensors"))
        return [tensors[key].tolist() for keys in (*check["inputs"], check["answers"]) for key in keys]

    one = stored(1)
    assert len(one) == 7 and len(set(one[0])) > 10
    assert one == stored(2)


def test_a_stored_check_of_format_version_2_is_read(monkeypatch):
    monkeypatch.setattr("intarsia.backends.native.Native.version", lambda _: "another")
    monkeypatch.setenv("INTARSIA_ISA", "portable")
    with pytest.warns(intarsia.FallbackWarning, match="checked here on made-up inputs, and hold"):
        loaded = intarsia.load(Path(__file__).parents[1] / "data" / "checked_2.intarsia")
    x = torch.ones(4, 16).index_fill(1, torch.tensor([15]), 1e6)
    assert relative_error(loaded(x), x[:, :8]) < 1e-6


@needs_avx2
def test_made_up_inputs_that_are_never_rounded_prove_nothing(tmp_path, monkeypatch):
    # Equal magnitudes give an envelope that random numbers fall outside of.
    model, x = nn.Linear(2048, 64).eval(), torch.randn(4, 16, 2048).sign()
    in_int8(model, [(rows,) for rows in x], 5e-2, tmp_path / "m")
    monkeypatch.setenv("INTARSIA_ISA", "avx2")
    with pytest.warns(intarsia.FallbackWarning, match="can't show its error, so it runs in fp32"):
        assert relative_error(intarsia.load(tmp_path / "m")(x[0]), model(x[0])) < 1e-6


def test_answers_that_safetensors_cannot_hold_are_left_out(tmp_path):
    model, x = Function(lambda m, x: torch.fft.fft(m.layer(x).double()), layer=mlp()), torch.randn(4, 16)
    torch.testing.assert_close(reloaded(optimize(model, (x,)), tmp_path)(x), model(x), atol=1e-2, rtol=0)


@pytest.mark.parametrize("saved_merged", [False, True])
def test_a_model_given_to_load_may_have_merged_its_adapter_since(saved_merged, tmp_path):
    import peft

    model = peft.get_peft_model(
        mlp(), peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    ).eval()
    first, second = (
        (model.merge_adapter, model.unmerge_adapter) if saved_merged else (list, model.merge_adapter)
    )
    first()
    fast, x = optimize(model, (torch.randn(4, 16),), on="eager", budget_s=0.5), torch.randn(3, 16)
    second()
    with pytest.warns(intarsia.FallbackWarning, match="plain PyTorch"):
        assert relative_error(reloaded(fast, tmp_path, model=model)(x), model(x)) < 1e-5
