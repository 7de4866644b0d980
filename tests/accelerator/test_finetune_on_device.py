"""The streaming trainer on an accelerator gives what ordinary training gives there."""

import contextlib
import gc
import json
import pkgutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import stand_in
import torch
from training import assert_same_change, load, make_steps, plain_loss, saved_lm, train_plainly

import intarsia
from intarsia.errors import CapacityError
from intarsia.finetune import budget, forecast, movers, setup, state, storage
from intarsia.finetune.state import Home

ROOMY = {"memory": "64GiB", "lr": 1e-3}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    return saved_lm(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True, num_hidden_layers=3)


@pytest.fixture
def place(monkeypatch):
    """Overrides the layout, since a tiny model fits any device. `None` leaves all of it there."""
    arrange = setup.arrange
    # A container's temporary folder may be in memory.
    monkeypatch.setattr(storage.Disk, "is_memory", False)
    for module in (movers, state):
        monkeypatch.setattr(module, "PIECE", 4 * storage.PAGE)

    def force(home, **changes):
        def forced(needs, load, room):
            layout = arrange(needs, load, room)
            homes = {unit: home(load, n) if callable(home) else home for n, unit in enumerate(layout.homes)}
            return replace(layout, homes=homes, is_resident=False, **changes)

        monkeypatch.setattr(setup, "arrange", forced if home else arrange)

    return force


def assert_trains_plainly(source, output, device, count=4, max_grad_norm=None):
    steps, expected = make_steps(count), load(source).train().to(device)
    with intarsia.StreamingTrainer(source, max_grad_norm=max_grad_norm, precision="fp32", **ROOMY) as trainer:
        assert trainer.plan["device"] == str(device)
        torch.manual_seed(1)
        losses = [trainer.step(batches) for batches in steps]
        trainer.save(output)
    torch.manual_seed(1)
    assert losses == pytest.approx(train_plainly(expected, steps, max_grad_norm, lr=1e-3), rel=1e-4)
    assert_same_change(load(output), expected.cpu(), load(source), tolerance=1e-2)


@pytest.mark.parametrize(
    ("home", "clip", "window"),
    [
        (None, 0.5, {}),
        (Home.DEVICE, None, {"records_on_disk": 1}),
        (Home.RAM, 0.5, {}),
        (Home.DISK, 0.5, {"records_on_disk": 3}),
        (Home.DISK_TWICE, None, {"slots": 1, "gradient_slots": 1, "records_on_disk": 3}),
        (lambda load, n: list(Home)[(n + load.tokens) % 4], None, {}),
    ],
)
def test_every_tier_matches_plain_pytorch(llama, tmp_path, device, place, home, clip, window):
    place(home, **window)
    assert_trains_plainly(llama, tmp_path, device, max_grad_norm=clip)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("gemma2", {"head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 3.0}),
        ("mixtral", {"num_local_experts": 3}),
    ],
)
def test_a_family_matches_plain_pytorch(family, settings, tmp_path, device, place):
    """GPT-2 has dropout, which must draw the device's numbers in the ordinary order."""
    place(Home.RAM)
    assert_trains_plainly(saved_lm(tmp_path / "source", family, **settings), tmp_path / "tuned", device, 2)


@pytest.mark.parametrize("home", [None, Home.RAM])
def test_bf16_is_the_default_and_keeps_small_steps(llama, tmp_path, place, home):
    place(home)
    steps, expected = make_steps(4), load(llama)
    with intarsia.StreamingTrainer(llama, **ROOMY | {"lr": 1e-5}) as trainer:
        assert trainer.plan["precision"] == "bf16"
        losses = [trainer.step(batches) for batches in steps]
        trainer.save(tmp_path)
    assert losses == pytest.approx(train_plainly(expected, steps, lr=1e-5), rel=1e-2)
    assert_same_change(load(tmp_path), expected, load(llama), tolerance=0.3)


@pytest.mark.parametrize("home", [None, Home.RAM])
def test_adapters_learn_as_on_the_cpu(llama, place, home):
    def train(**options):
        torch.manual_seed(1)
        with intarsia.StreamingTrainer(llama, lora_rank=4, precision="fp32", **ROOMY, **options) as trainer:
            return [trainer.step(batches) for batches in make_steps(1) * 3]

    expected = train(device="cpu")
    place(home)
    assert train() == pytest.approx(expected, rel=1e-4) and expected[-1] < 0.999 * expected[0]


def test_a_resumed_run_draws_the_same_dropout(tmp_path, device):
    source, steps = saved_lm(tmp_path / "source", "gpt2"), make_steps(4)
    with intarsia.StreamingTrainer(source, precision="fp32", **ROOMY) as trainer:
        trainer.step(steps[0])
        trainer.save_checkpoint(tmp_path / "run")
        expected = [trainer.step(batches) for batches in steps[1:]]
    with intarsia.StreamingTrainer(source, precision="fp32", **ROOMY) as trainer:
        trainer.load_checkpoint(tmp_path / "run")
        trainer.evaluate(steps[0])
        assert [trainer.step(batches) for batches in steps[1:]] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("order", [("cpu", None), (None, "cpu")])
def test_a_checkpoint_moves_between_the_cpu_and_the_device(llama, tmp_path, order):
    steps, losses = make_steps(4), []
    for name, end in zip(order, (2, 4), strict=True):
        with intarsia.StreamingTrainer(llama, device=name, precision="fp32", **ROOMY) as trainer:
            if losses:
                trainer.load_checkpoint(tmp_path)
            losses += [trainer.step(batches) for batches in steps[trainer.steps : end]]
            trainer.save_checkpoint(tmp_path)
    assert losses == pytest.approx(train_plainly(load(llama), steps, lr=1e-3), rel=1e-4)


def test_a_checkpoint_with_only_the_cpus_random_state_resumes():
    sample, steps = Path(__file__).parents[1] / "data" / "training_1", make_steps(4)
    losses = []
    for name in ("cpu", None):
        with intarsia.StreamingTrainer(sample / "model", device=name, precision="fp32", **ROOMY) as trainer:
            trainer.load_checkpoint(sample)
            losses.append([trainer.step(batches) for batches in steps[trainer.steps :]])
    assert len(losses[0]) == 2 and losses[1] == pytest.approx(losses[0], rel=1e-4)


def test_the_command_says_which_device_it_took(llama, tmp_path, device):
    (data := tmp_path / "data.txt").write_text("Intarsia is wood inlay. " * 40)
    line = [sys.executable, "-m", "intarsia", "finetune", llama, data, "-o", tmp_path / "tuned", "--json"]
    line += ["--steps", "2", "--length", "32", "--memory", "64GiB"]
    result = subprocess.run(line, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    facts = json.loads(result.stdout)
    assert f"Using {device} (" in result.stderr and facts["device"] == str(device)
    assert 0 < facts["state_bytes"]["device"] < facts["peak_device_bytes"]


@pytest.mark.parametrize("home", [None, Home.DISK])
def test_a_step_can_be_forecast(llama, place, home):
    place(home)
    prepared = setup.Setup(llama, setup.Options("64GiB"))
    layout = prepared.arrange(budget.Load.of(2, 16, 1), prepared.room())
    with mock.patch.object(forecast, "_PROBE_S", 0):
        assert forecast.step_seconds(prepared, layout) > 0


@pytest.mark.gpu
def test_ligers_kernels_are_used(llama):
    pytest.importorskip("liger_kernel")
    with intarsia.StreamingTrainer(llama, **ROOMY) as trainer:
        assert not [note for note in trainer.plan["notes"] if "Liger" in note]
        batches = make_steps(1)[0]
        assert trainer.evaluate(batches) == pytest.approx(plain_loss(load(llama), batches, False), rel=1e-2)


@pytest.mark.stand_in_only
def test_a_model_that_fits_the_device_stays_there(llama):
    with intarsia.StreamingTrainer(llama, **ROOMY) as trainer:
        trainer.step(batches := make_steps(1)[0])
        before = stand_in.counts()
        trainer.step(batches)
        moved = stand_in.counts() - before
    assert moved.bytes_to_device + moved.bytes_to_host < 8000


@pytest.mark.stand_in_only
def test_a_small_device_keeps_what_it_can_and_stays_within_its_forecast(tmp_path, device):
    source = saved_lm(tmp_path / "source", hidden_size=128, intermediate_size=256, num_hidden_layers=6)
    gc.collect()
    steps, held = make_steps(1) * 3, torch.accelerator.memory_allocated()
    stand_in.limit_memory(10 * 2**20)
    with intarsia.StreamingTrainer(source, precision="fp32", **ROOMY) as trainer:
        losses = [trainer.step(steps[0])]
        torch.accelerator.reset_peak_memory_stats()
        losses += [trainer.step(batches) for batches in steps[1:]]
        plan = trainer.plan
    assert plan["state_bytes"]["device"] and plan["state_bytes"]["ram"]
    assert torch.accelerator.max_memory_allocated() - held <= plan["predicted_device_bytes"]
    assert losses == pytest.approx(train_plainly(load(source), steps, lr=1e-3), rel=1e-4)


@pytest.mark.stand_in_only
def test_memory_that_runs_out_is_explained_and_the_step_can_be_repeated(llama):
    steps = make_steps(1) * 2
    with intarsia.StreamingTrainer(llama, precision="fp32", **ROOMY) as trainer:
        losses = [trainer.step(steps[0])]
        stand_in.limit_memory(50_000)
        with pytest.raises(CapacityError, match=r"ran out of memory.*shorter rows"):
            trainer.step(steps[1])
        stand_in.reset()
        losses.append(trainer.step(steps[1]))
    assert losses == pytest.approx(train_plainly(load(llama), steps, lr=1e-3), rel=1e-4)


@contextlib.contextmanager
def aside_without_waiting(self):
    with torch.Stream():
        yield


def write_without_waiting(write):
    return lambda self, *arguments: write(self, *arguments[:-1], mock.Mock())


@pytest.mark.stand_in_only
@pytest.mark.parametrize(
    ("target", "change", "complaint"),
    [
        ("movers.Movers.aside", lambda _: aside_without_waiting, "a wait is missing"),
        ("window.Window._write", write_without_waiting, "a wait is missing"),
        ("movers.Movers.stage", lambda _: lambda self, values, *_: values, "same device"),
    ],
)
def test_these_tests_notice_a_missing_wait_or_transfer(
    llama, tmp_path, device, place, target, change, complaint
):
    place(Home.RAM)
    name = f"intarsia.finetune.{target}"
    with mock.patch(name, change(pkgutil.resolve_name(name))), pytest.raises(RuntimeError, match=complaint):
        assert_trains_plainly(llama, tmp_path, device)
