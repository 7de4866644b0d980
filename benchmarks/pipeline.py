"""A tuned pipeline against torch.distributed.pipelining on two real ranks, and the planner's own figures.

Name the parts to run, or all of them do. `published` needs `--data`, a folder with `zero_bubble.csv` and
`nemotron_9b.csv`.
"""

import csv
import json
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from parts import make_parser, run_parts
from torch import nn
from torch.distributed import pipelining

import intarsia
from intarsia.pipeline import planner
from intarsia.pipeline.baselines import BASELINES, even_split, round_robin, waves
from intarsia.pipeline.partitions import balanced
from intarsia.pipeline.plan import read_plan
from intarsia.pipeline.profile import Layer, Problem, read_profile
from intarsia.pipeline.profiler import profiler_for
from intarsia.pipeline.schedule import Schedule, Work
from intarsia.timing import Estimate, Race, alternate

# Eight blocks of SmolLM2-135M's shape under its vocabulary. The head is as large as all of them, and untied,
# since the peer can't tie.
SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
SHAPE |= {"num_hidden_layers": 8, "vocab_size": 49152, "tie_word_embeddings": False}
MICROBATCHES, LENGTH, ROUNDS, LINK_MS, CPU = 8, 128, 9, 0.5, torch.device("cpu")
PEERS = {
    "1F1B": (pipelining.Schedule1F1B, round_robin(2, 1)),
    "1F1B, balanced": (pipelining.Schedule1F1B, round_robin(2, 1)),
    "GPipe": (pipelining.ScheduleGPipe, round_robin(2, 1)),
    "Interleaved1F1B": (pipelining.ScheduleInterleaved1F1B, round_robin(2, 2)),
    "InterleavedZeroBubble": (pipelining.ScheduleInterleavedZeroBubble, round_robin(2, 2)),
    "LoopedBFS": (pipelining.ScheduleLoopedBFS, round_robin(2, 2)),
    "ZBVZeroBubble": (pipelining.ScheduleZBVZeroBubble, waves(2, 2)),
    "DualPipeV": (pipelining.ScheduleDualPipeV, waves(2, 2)),
}


class PeerStage(nn.Module):
    """Rows `first` to `end` of the profile, from transformers' own modules."""

    def __init__(self, model: nn.Module, first: int, end: int) -> None:
        super().__init__()
        body, count = model.model, len(model.model.layers)
        self.before = body.embed_tokens if first == 0 else nn.Identity()
        self.blocks = body.layers[max(first - 1, 0) : end - 1]
        self.after = nn.Sequential(body.norm, model.lm_head) if end == count + 2 else nn.Identity()
        self.positions = body.rotary_emb(torch.zeros(1), torch.arange(LENGTH)[None])

    def forward(self, value: torch.Tensor) -> torch.Tensor:
        value = self.before(value)
        for block in self.blocks:
            value = block(value, position_embeddings=self.positions)
        return self.after(value)


def peer(model: nn.Module, problem: Problem, name: str, ids: torch.Tensor) -> Callable[[], float | None]:
    kind, devices = PEERS[name]
    times = [layer.f_ms + layer.input_grad_ms + layer.weight_grad_ms for layer in problem.layers]
    split = balanced(times, [1, 1], devices) if "balanced" in name else even_split(problem, devices)
    own = {n: stage for n, stage in enumerate(split) if stage.device == dist.get_rank()}
    stages = [
        pipelining.PipelineStage(PeerStage(model, s.first, s.end), n, len(devices), CPU)
        for n, s in own.items()
    ]
    schedule = kind(
        stages if len(stages) > 1 else stages[0],
        MICROBATCHES,
        loss_fn=lambda logits, targets: nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()),
    )
    targets = nn.functional.pad(ids[:, 1:], (0, 1), value=-100)

    def step() -> float | None:
        model.zero_grad()
        schedule.step(*[ids] * (0 in own), target=targets, losses=(losses := []), return_outputs=False)
        return statistics.fmean(loss.item() for loss in losses) if losses else None

    return step


def timed(step: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    step()
    dist.barrier()
    return 1e3 * (time.perf_counter() - start)


def shared_profile(profiler, seconds: float) -> Problem:
    """Both ranks measure at once, as both will work at once, and their times are averaged."""
    dist.barrier()
    dist.all_gather_object(both := [None, None], [*map(asdict, profiler.measure(seconds))])
    layers = [
        Layer(**{key: (a[key] + b[key]) / 2 if key.endswith("_ms") else a[key] for key in a})
        for a, b in zip(*both, strict=True)
    ]
    return Problem(layers, MICROBATCHES, [1, 1], [math.inf] * 2, LINK_MS)


def rank_main(rank: int, folder: str) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    profiler = profiler_for(folder, 1, LENGTH, CPU, torch.float32)
    problem = shared_profile(profiler, 10)
    dist.broadcast_object_list(plans := [None if rank else planner.plan(problem, 20).to_dict()])
    ids = torch.randint(
        SHAPE["vocab_size"], (MICROBATCHES, LENGTH), generator=torch.Generator().manual_seed(0)
    )
    model, plan = transformers.AutoModelForCausalLM.from_pretrained(folder).train(), read_plan(plans[0])
    with intarsia.PipelineTrainer(folder, plans[0]) as trainer:
        steps = {name: peer(model, problem, name, ids) for name in PEERS}
        steps["tuned"] = partial(trainer.backward, {"input_ids": ids, "labels": ids})
        losses = {name: step() for name, step in steps.items()}
        assert all(own is None or math.isclose(own, losses["tuned"], rel_tol=1e-5) for own in losses.values())
        turns = {name: partial(timed, step) for name, step in steps.items()}
        turns["simulated"] = lambda: (
            Schedule.of(Work(shared_profile(profiler, 0), plan.stages), plan.order).makespan_ms
        )
        race = alternate(turns, ROUNDS)
    if not rank:
        Path(folder, "result.json").write_text(json.dumps([race.rounds_ms, plans[0]]))
    dist.destroy_process_group()


def race() -> dict:
    """A step's gradients, without the optimizer, whose work is the same for all."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).save_pretrained(folder)
        torch.multiprocessing.spawn(rank_main, (folder,), 2)
        rounds, plan = json.loads(Path(folder, "result.json").read_text())
    result, ms = Race(rounds), Estimate.of(rounds["tuned"]).median
    figures = {
        name: {"step_s": result.latency_ms(name).median / 1e3, **vars(result.speedup("tuned", name))}
        for name in PEERS
    }
    figures["tuned"] = {
        "step_s": ms / 1e3,
        "stages": " ".join(f"{own['layers']} on {own['device']}" for own in plan["stages"]),
        "over_simulated_beforehand": ms / plan["makespan_ms"],
        "over_simulated_in_each_round": result.speedup("simulated", "tuned").median,
    }
    return figures


def tuned(layers: list[Layer], ranks: int, microbatches: int, memory: float) -> dict:
    start = time.perf_counter()
    plan = planner.plan(Problem(layers, microbatches, [1] * ranks, [memory] * ranks), 20).to_dict()
    times = {key: plan[key] for key in ("makespan_ms", "lower_bound_ms")}
    times |= {"1F1B_ms": plan["baselines"]["1F1B"], "best_baseline_ms": min(plan["baselines"].values())}
    return {f"simulated_{key}": f"{ms:.2f}" for key, ms in times.items()} | {
        "seconds": time.perf_counter() - start
    }


def published(data: Path) -> dict:
    errors = []
    for row in csv.DictReader((data / "zero_bubble.csv").read_text().splitlines()):
        ranks, layer = int(row["p"]), Layer("", *(float(row[f"t_{own}_ms"]) for own in "fbw"))
        problem = Problem(
            [layer] * ranks, int(row["m"]), [1] * ranks, [math.inf] * ranks, float(row["t_comm_ms"])
        )
        for name in ("1F1B", "ZB-H1", "ZB-H2"):
            rate = float(row[f"rate_{name.lower().replace('-', '_')}"])
            errors.append(abs(BASELINES[name].evenly(problem).bubble_rate - rate))
    layers = read_profile(data / "nemotron_9b.csv")
    results = {"Zero Bubble's table": {"rates": len(errors), "worst_error": max(errors)}}
    return results | {f"Nemotron, memory {own}": tuned(layers, 4, 8, own) for own in (92, 56)}


def large() -> dict:
    draw, kinds = random.Random(0), [(2.7, 4.3, 1.8), (1.9, 1.9, 1.7), (1.9, 2.5, 0.7)]
    blocks = [Layer("block", *draw.choice(kinds), 1) for _ in range(126)]
    layers = [Layer("embedding", 0.8, 2.9, 0), *blocks, Layer("head", 14, 15, 1)]
    return {
        f"128 layers, 16 ranks, 64 microbatches, memory {own}": tuned(layers, 16, 64, own)
        for own in (math.inf, 128)
    }


if __name__ == "__main__":
    parser = make_parser(__doc__, ["race", "published", "large"])
    parser.add_argument("--data", type=Path)
    options = parser.parse_args()
    parts = {"race": race, "large": large}
    if options.data:
        parts["published"] = partial(published, options.data)
    elif "published" in options.parts:
        parser.error("published needs --data")
    run_parts(options, parts)
