"""The pipeline's executor on an accelerator: one rank, ranks that share it, and a rank on the CPU."""

import random
from pathlib import Path
from unittest import mock

import pytest
import stand_in
import torch
import torch.distributed as dist
from pipeline_ranks import awkward_layers, pairs
from pipelines import random_plan, torchrun
from torch import nn
from torch.nn.functional import mse_loss
from training import assert_same_change, load, make_steps, plain_loss, saved_lm, train_plainly

import intarsia
from intarsia.errors import CapacityError, InputError, WorkerError
from intarsia.hardware.accelerators import fp32_products
from intarsia.pipeline import team
from intarsia.pipeline.plan import read_plan
from intarsia.pipeline.post import Post
from intarsia.pipeline.profiler import profiler_for
from intarsia.pipeline.schedule import Cell
from intarsia.training.stack import Inputs


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    return saved_lm(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


def alone(layers):
    return random_plan(random.Random(0), layers, 1, 2)


def test_one_rank_trains_plainly(llama, tmp_path, device):
    steps, expected = make_steps(3), load(llama)
    with intarsia.PipelineTrainer(llama, alone(4), lr=1e-3, max_grad_norm=0.5, precision="fp32") as trainer:
        assert {parameter.device for parameter in trainer.parameters()} == {device}
        losses = [trainer.step(batches) for batches in steps]
        trainer.save(tmp_path)
    assert losses == pytest.approx(train_plainly(expected, steps, 0.5, lr=1e-3), rel=1e-4)
    assert_same_change(load(tmp_path), expected, load(llama), tolerance=1e-2)


def test_bf16_is_the_default(llama):
    expected, (batches,) = load(llama), make_steps(1)
    loss = plain_loss(expected, batches)
    with intarsia.PipelineTrainer(llama, alone(4)) as trainer:
        assert trainer.backward(batches) == pytest.approx(loss, rel=1e-2)
        for name, parameter in trainer.named_parameters():
            wanted = expected.get_parameter(name).grad
            assert 1e-4 < (parameter.grad.cpu() - wanted).norm() / wanted.norm() < 0.1, name


def test_awkward_modules_get_their_gradients(device):
    expected, batches = nn.Sequential(*awkward_layers()), pairs(3)
    (loss := sum(mse_loss(expected(x), y) for x, y in batches) / len(batches)).backward()
    trainer = intarsia.PipelineTrainer(awkward_layers(), alone(10), loss_fn=mse_loss, precision="fp32")
    with trainer, fp32_products(device):
        assert trainer.backward(batches) == pytest.approx(loss.item(), rel=1e-4)
        for name, parameter in trainer.named_parameters():
            gradient = None if parameter.grad is None else parameter.grad.cpu()
            torch.testing.assert_close(gradient, expected.get_parameter(name).grad, rtol=1e-3, atol=1e-5)


def test_a_resumed_run_draws_the_same_dropout(tmp_path):
    source, steps = saved_lm(tmp_path / "source", "gpt2"), make_steps(3)
    with intarsia.PipelineTrainer(source, alone(4), lr=1e-3, precision="fp32") as trainer:
        trainer.step(steps[0])
        trainer.save_checkpoint(tmp_path / "run")
        expected = [trainer.step(batches) for batches in steps[1:]]
    with intarsia.PipelineTrainer(source, alone(4), lr=1e-3, precision="fp32") as trainer:
        trainer.load_checkpoint(tmp_path / "run")
        assert [trainer.step(batches) for batches in steps[1:]] == pytest.approx(expected, rel=1e-5)


def test_a_profile_counts_the_same_state_as_on_the_cpu(llama, device):
    there, here = (
        profiler_for(str(llama), 2, 8, place, torch.bfloat16).measure(0)
        for place in (device, torch.device("cpu"))
    )
    assert [layer.state_bytes for layer in there] == [layer.state_bytes for layer in here]
    assert all(layer.activation_bytes for layer in there[1:])


def test_ranks_share_the_device_or_work_with_the_cpu(llama, tmp_path):
    result = torchrun(2, Path(__file__).with_name("device_ranks.py"), llama, tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("passed") == 6


def test_more_ranks_than_gpus_are_refused(monkeypatch, device):
    monkeypatch.setenv("LOCAL_RANK", str(torch.accelerator.device_count()))
    with pytest.raises(InputError, match=f"no GPU of its own.*such as {device} or cpu"):
        team.local_device(None)
    assert team.local_device(str(device)) == device


@pytest.mark.gpu
def test_a_gpu_for_each_rank_gets_nccl(device):
    ranks = team.Team(None, 60)
    try:
        assert (ranks.backend, ranks.carrier) == ("nccl", device)
        group, ones = ranks.group([0]), torch.ones(3, device=device)
        ranks.exchange(ones, lambda carried: dist.all_reduce(carried, group=group))
        assert ones.tolist() == [1, 1, 1]
    finally:
        ranks.close()


@pytest.mark.stand_in_only
def test_memory_that_runs_out_is_explained(llama):
    with intarsia.PipelineTrainer(llama, alone(4)) as trainer:
        stand_in.limit_memory(50_000)
        with pytest.raises(CapacityError, match=r"ran out of memory.*--memory"):
            trainer.step(make_steps(1)[0])


def send_a_fresh_result(device):
    """As rank 0 of two, whose thread sends while the device may still be computing."""
    ranks = mock.Mock(rank=0, size=2, device=device, carrier=torch.device("cpu"), backend="gloo")
    stages = [{"layers": [rank, rank + 1], "device": rank} for rank in range(2)]
    post = Post(read_plan({"stages": stages, "order": [["0F0", "0B0"], ["1F0", "1B0"]]}), ranks)
    with mock.patch.object(dist, "send") as send:
        post.open(1, learns=False)
        post.put(Cell(0, "F", 0), torch.ones(3, device=device) * 2)
        post.finish()
    return send.call_args.args[0].view(torch.float32).tolist()


@pytest.mark.stand_in_only
def test_a_result_can_not_be_sent_without_waiting_for_it(device):
    assert send_a_fresh_result(device) == [2, 2, 2]
    with (
        mock.patch.object(torch.get_device_module(device), "Event"),
        pytest.raises(WorkerError, match="a wait is missing"),
    ):
        send_a_fresh_result(device)


@pytest.mark.stand_in_only
def test_these_tests_notice_a_missing_transfer(llama, tmp_path, device, monkeypatch):
    monkeypatch.setattr(Inputs, "to", lambda self, device: self)
    with pytest.raises(RuntimeError, match="same device"):
        test_one_rank_trains_plainly(llama, tmp_path, device)
