"""What each rank of `test_pipeline_training.py` runs.

Starting ranks is slow, so one job makes many checks.
"""

import copy
import datetime
import math
import os
import random
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import Function
from pipelines import random_plan
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint
from training import assert_same_change, load, make_steps, plain_loss, train_plainly

import intarsia
from intarsia.pipeline import executor, planner
from intarsia.pipeline.plan import read_plan
from intarsia.pipeline.profile import Layer, Problem


def tuned_plan(layers, microbatches=4):
    rows = [*[Layer("block", 2, 2, 1, 1)] * (layers - 1), Layer("head", 5, 5, 4)]
    size = dist.get_world_size()
    plans = [planner.plan(Problem(rows, microbatches, [1] * size, [math.inf] * size), 0.2).to_dict()]
    dist.broadcast_object_list(plans)
    return plans[0]


def plans(layers, count):
    return [
        tuned_plan(layers),
        *(random_plan(random.Random(seed), layers, dist.get_world_size(), 4) for seed in range(count)),
    ]


def assert_same_gradients(trainer, expected):
    wanted = dict(expected.named_parameters())
    for name, parameter in trainer.named_parameters():
        if wanted[name].grad is None:
            assert parameter.grad is None, name
        else:
            assert (parameter.grad - wanted[name].grad).norm() <= 1e-5 * wanted[name].grad.norm() + 1e-7, name
    names = [None] * dist.get_world_size()
    dist.all_gather_object(names, [name for name, _ in trainer.named_parameters()])
    assert set().union(*names) == wanted.keys()


def language_models(folder):
    families = ("llama", 5), ("gpt2", 1), ("gemma2", 1), ("mixtral", 1), ("mamba", 0)
    # More ranks show more of the schedules, and no more of a family.
    for family, count in families if os.environ["WORLD_SIZE"] == "2" else families[:1]:
        expected, (batches,) = load(folder / family).train(), make_steps(1, 4)
        loss = plain_loss(expected, batches)
        norm = nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        for plan in plans(expected.config.num_hidden_layers + 2, count):
            with intarsia.PipelineTrainer(folder / family, plan, max_grad_norm=0.5) as trainer:
                assert trainer.backward(batches) == pytest.approx(loss, rel=1e-5)
                assert trainer.grad_norm == pytest.approx(norm.item(), rel=1e-5) and norm > 0.5
                assert_same_gradients(trainer, expected)


def awkward_layers():
    """Tuples with integers in them, a layer used twice, in-place and frozen layers, and checkpointing."""
    torch.manual_seed(0)
    shared = nn.Linear(6, 6)
    return [
        nn.Embedding(9, 6, padding_idx=0),
        Function(lambda self, x: self.conv(x.mT).mT, conv=nn.Conv1d(6, 6, 3, padding=1)),
        nn.ReLU(inplace=True),
        shared,
        Function(lambda _, x: (x, (x.sum(-1) > 0).long(), x.tanh(), x[:, :0])),
        Function(
            lambda self, x: self.norm(x[0]) * (1 + x[1][..., None]),
            norm=nn.LayerNorm(6),
            unused=torch.ones(2),
        ),
        nn.Linear(6, 6).requires_grad_(False),
        Function(
            lambda self, x: checkpoint(self.inner, x, use_reentrant=False),
            inner=nn.Sequential(nn.Linear(6, 6), nn.Tanh()),
        ),
        nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True),
        nn.Sequential(shared),
    ]


def pairs(count):
    torch.manual_seed(count)
    return [(torch.randint(9, (2, 3 + n)), torch.randn(2, 3 + n, 6)) for n in range(count)]


def own_modules(folder):
    for number, plan in enumerate(plans(10, 12)):
        expected, batches = nn.Sequential(*awkward_layers()), pairs([4, 3, 9][number % 3])
        (loss := sum(mse_loss(expected(x), y) for x, y in batches) / len(batches)).backward()
        # Every other job keeps to NCCL's one thread, whose sends and receives all block.
        post = partial(executor.Post, has_one_lane=bool(number % 2))
        with mock.patch.object(executor, "Post", post):
            trainer = intarsia.PipelineTrainer(awkward_layers(), plan, loss_fn=mse_loss)
        with trainer:
            assert trainer.backward(batches) == pytest.approx(loss.item(), rel=1e-5)
            assert_same_gradients(trainer, expected)
            assert trainer.evaluate(batches) == pytest.approx(loss.item(), rel=1e-5)


def steps_and_checkpoints(folder):
    source, steps, options = (
        folder / "llama",
        make_steps(6, 4),
        {"lr": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.5},
    )
    out, (first, second) = folder / f"out{dist.get_world_size()}", plans(6, 1)
    with intarsia.PipelineTrainer(source, first, **options) as trainer:
        losses = [trainer.step(batches) for batches in steps[:3]]
        trainer.save_checkpoint(out)
    with intarsia.PipelineTrainer(source, second, **options) as trainer:
        trainer.load_checkpoint(out)
        losses += [trainer.step(batches) for batches in steps[trainer.steps :]]
        trainer.save(out)
    expected = load(source)
    assert losses == pytest.approx(train_plainly(expected, steps, **options), rel=1e-5)
    assert_same_change(load(out), expected, load(source))
    with intarsia.StreamingTrainer(source, **options) as trainer:
        trainer.load_checkpoint(out)
        assert [trainer.step(batches) for batches in steps[3:]] == pytest.approx(losses[3:], rel=1e-5)


def buffers(folder):
    def layers():
        torch.manual_seed(0)
        return [nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1)]

    expected, out, plan = (
        nn.Sequential(*layers()),
        folder / f"buffers{dist.get_world_size()}",
        tuned_plan(4, 1),
    )
    optimizer, batch = (
        torch.optim.AdamW(expected.parameters(), 0.01, weight_decay=0),
        (torch.randn(5, 3), torch.randn(5, 1)),
    )
    for step in range(2):
        with intarsia.PipelineTrainer(layers(), plan, lr=0.01, loss_fn=mse_loss) as trainer:
            if step:
                trainer.load_checkpoint(out)
            with pytest.warns(RuntimeWarning, match="not finite"):
                trainer.step([(batch[0], batch[1] * math.nan)])
            trainer.step([batch])
            trainer.save_checkpoint(out)
            trainer.save(out)
        optimizer.zero_grad()
        expected(batch[0])
        mse_loss(expected(batch[0]), batch[1]).backward()
        optimizer.step()
    torch.testing.assert_close(load_file(out / "model.safetensors"), dict(expected.state_dict()))


def bf16(folder):
    expected, (batches,) = load(folder / "llama"), make_steps(1, 4)
    with torch.autocast("cpu", torch.bfloat16):
        loss = plain_loss(expected, batches)
    with intarsia.PipelineTrainer(folder / "llama", tuned_plan(6), precision="bf16") as trainer:
        assert trainer.backward(batches) == pytest.approx(loss, rel=1e-3)
        for name, parameter in trainer.named_parameters():
            wanted = expected.get_parameter(name).grad
            assert (
                parameter.grad.dtype == torch.float32
                and (parameter.grad - wanted).norm() < 0.05 * wanted.norm()
            )


def mistakes(folder):
    rank, plan = dist.get_rank(), tuned_plan(6)
    with pytest.raises(intarsia.IntarsiaError, match=r"for 6 layers .* the model has 10"):
        intarsia.PipelineTrainer(awkward_layers(), plan, loss_fn=mse_loss)
    with pytest.raises(intarsia.IntarsiaError, match="There is no folder"):
        intarsia.PipelineTrainer(folder / ("llama" if rank else "lama"), plan)
    with intarsia.PipelineTrainer(folder / "llama", plan) as trainer:
        held = sum(own.numel() for own in trainer.parameters())
        assert held < load(folder / "llama").num_parameters()
        with pytest.raises(intarsia.IntarsiaError, match="different batches"):
            trainer.step(make_steps(1, 4, seed=rank)[0])
        with pytest.raises(intarsia.IntarsiaError, match="never written to"):
            trainer.save(folder / "llama")
        (batch,) = make_steps(1, 1)[0]
        assert trainer.step(batch) == pytest.approx(plain_loss(load(folder / "llama"), [batch]), rel=1e-5)


def pytorch_runs_the_csv(folder):
    from torch.distributed.pipelining import PipelineStage, schedules

    torch.manual_seed(0)
    whole, x, y = nn.Sequential(*(nn.Linear(4, 4) for _ in range(12))), torch.randn(8, 4), torch.randn(8, 4)
    mse_loss((expected := copy.deepcopy(whole))(x), y).backward()
    plan, rank = read_plan(tuned_plan(12)), dist.get_rank()
    plan.write_for_pytorch(path := folder / f"order{dist.get_world_size()}-{rank}.csv")
    own = {n: whole[stage.first : stage.end] for n, stage in enumerate(plan.stages) if stage.device == rank}
    stages = [PipelineStage(module, n, len(plan.stages), torch.device("cpu")) for n, module in own.items()]
    runtime = schedules._PipelineScheduleRuntime(stages, 4, loss_fn=mse_loss)
    runtime._load_csv(str(path))
    runtime.step(*[x] * (0 in own), target=y)
    for name, parameter in (pair for module in own.values() for pair in module.named_parameters()):
        torch.testing.assert_close(parameter.grad, expected.get_parameter(name).grad)


CHECKS = [language_models, own_modules, steps_and_checkpoints, buffers, bf16, mistakes, pytorch_runs_the_csv]

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    for check in CHECKS:
        check(Path(sys.argv[1]))
        dist.barrier()
        print(f"passed {check.__name__}", flush=True)
    dist.destroy_process_group()
