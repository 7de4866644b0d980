"""Predicting a CNN's best cut between two devices without timing it, after Split CNN (arXiv 2605.00174).

The network predicts each layer's time on both devices. The cut follows from those and the link, so one
training serves any link and either objective.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import nn

from intarsia import files, progress
from intarsia.distributed.crew import Crew
from intarsia.errors import BackendError, InputError
from intarsia.files.data import data_folder, stored_files
from intarsia.graph import operators as kinds
from intarsia.graph.codec import structure_digest
from intarsia.hardware.links import Link
from intarsia.placement.split.cnn import FEATURES, Cnn
from intarsia.placement.split.links import measure_links, shared_cores
from intarsia.placement.split.networks import random_network
from intarsia.placement.split.operators import Operators
from intarsia.placement.split.problem import Assignment, Objective, Problem
from intarsia.placement.split.survey import ask_about, candidate_backends, in_waves
from intarsia.placement.split.team import Team, objectives
from intarsia.runtime.executable import EAGER, Choice
from intarsia.timing import Deadline

_FOLDER = "predictors"
_VERSION = 1
_WIDTH = 32
_TERMS = 8
_STEPS = 1500
_LEAST_NETWORKS = 4
_TRAINING_S = 12
_SHORTLIST = 3


class LayerTimes(nn.Module):
    """Two graph convolutions, then a head that also sees each layer's own features."""

    def __init__(self) -> None:
        super().__init__()
        self.own = nn.Sequential(nn.Linear(FEATURES, _WIDTH), nn.SiLU())
        self.neighbours = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(2))
        self.head = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, 2))
        # Time is near a sum of powers of the sizes, and this path carries that to sizes never seen.
        self.powers = nn.Linear(FEATURES, 2 * _TERMS)

    def forward(self, features: torch.Tensor, adjacency: torch.Tensor) -> torch.Tensor:
        """The logarithm of each layer's milliseconds on each device."""
        hidden = self.own(features)
        for convolution in self.neighbours:
            hidden = hidden + 0.1 * convolution(adjacency @ hidden).tanh()
        return 0.3 * self.head(hidden) + self.powers(features).unflatten(-1, (2, _TERMS)).logsumexp(-1)

    @torch.no_grad()
    def ranked_cuts(self, cnn: Cnn, link: Link, objective: Objective) -> list[int]:
        """How many layers go on the first device, the best first."""
        return cnn.cut_costs(self(cnn.features, cnn.adjacency).exp(), link, objective).argsort().tolist()


@dataclass(frozen=True)
class Training:
    """The figures are for throughput, on generated networks that were kept out of the training."""

    path: str
    backends: list[str]
    networks: int
    layers: int
    held_out_networks: int
    mean_regret: float
    layer_accuracy: float


class LayerTimer:
    """Times layers on a pair of devices, each with one backend."""

    def __init__(self, crew: Crew, team: Team) -> None:
        if len(team.sites) != 2:
            raise InputError(f"The predictor is for a pair of devices, and {len(team.sites)} were named.")
        self._crew, self._shared = crew, shared_cores(crew)
        self.choices = [_backend_for(crew, team, device) for device in (0, 1)]

    def __call__(self, cnn: Cnn) -> torch.Tensor:
        keys = [structure_digest(layer) for layer in cnn.layers]
        new = dict(zip(keys, cnn.layers, strict=True))

        def time(device: int) -> list[float]:
            crew, choice = self._crew, self.choices[device]
            return [ask_about(crew, device, "time_once", layer, {}, choice=choice) for layer in new.values()]

        times = in_waves((0, 1), self._shared, time)
        known = {key: pair for key, *pair in zip(new, times[0], times[1], strict=True)}
        return torch.tensor([known[key] for key in keys])


def train(crew: Crew, team: Team, deadline: Deadline) -> tuple[LayerTimes, Training]:
    """Time generated networks until the deadline is near, fit, and store the result for this pair."""
    files.check_writable(path := data_folder(_FOLDER) / _file_name(crew, team))
    timer, link, draw = LayerTimer(crew, team), measure_links(crew)[0, 1], random.Random(0)
    examples: list[tuple[Cnn, torch.Tensor]] = []
    while len(examples) < _LEAST_NETWORKS or deadline.left_s > _TRAINING_S:
        cnn = Cnn(random_network(draw))
        examples.append((cnn, timer(cnn)))
        if len(examples) % 10 == 0:
            progress.say(f"Timed {len(examples)} generated networks")
    progress.say("Training")
    held_out = examples[::6]
    model = fit([example for index, example in enumerate(examples) if index % 6])
    scores = [
        judge_cut(model.ranked_cuts(cnn, link, "throughput")[0], cnn.cut_costs(ms, link, "throughput"))
        for cnn, ms in held_out
    ]
    with files.atomic_path(path) as scratch:
        safetensors.torch.save_file(model.state_dict(), scratch)
    regret, accuracy = torch.tensor(scores).mean(0).tolist()
    layers = sum(len(ms) for _, ms in examples)
    names = list(map(str, timer.choices))
    return model, Training(str(path), names, len(examples), layers, len(held_out), regret, accuracy)


@torch.enable_grad()
def fit(examples: Sequence[tuple[Cnn, torch.Tensor]]) -> LayerTimes:
    features = torch.cat([cnn.features for cnn, _ in examples])
    target = torch.cat([ms for _, ms in examples]).log()
    adjacency = torch.block_diag(*(cnn.adjacency for cnn, _ in examples)).to_sparse()
    # The long layers decide where the cut falls.
    weights = (target.mean(1, keepdim=True) / 4).exp()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = LayerTimes()
    decays = {parameter: 0 if "powers" in name else 0.1 for name, parameter in model.named_parameters()}
    optimizer = torch.optim.AdamW([{"params": [p], "weight_decay": decay} for p, decay in decays.items()])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=_STEPS)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        errors = nn.functional.smooth_l1_loss(model(features, adjacency), target, reduction="none", beta=0.2)
        (errors * weights).mean().backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def judge_cut(cut: int, costs: torch.Tensor) -> tuple[float, float]:
    """How much more it costs than the best cut, and the share of layers that it puts on the same side."""
    return float(costs[cut] / costs.min() - 1), 1 - abs(cut - int(costs.argmin())) / (len(costs) - 1)


def shortlist(
    crew: Crew, team: Team, operators: Operators, problem: Problem, notes: list[str]
) -> list[Assignment]:
    """The best predicted cuts, if this is a CNN and a predictor was trained for these two devices."""
    is_cnn = any(node.kind in kinds.CONVOLUTIONS for node in operators.graph.nodes)
    if len(team.sites) != 2 or not is_cnn or not (path := stored_files(_FOLDER).get(_file_name(crew, team))):
        return []
    cnn = Cnn(operators.graph)
    with torch.device("meta"):
        model = LayerTimes()
    try:
        model.load_state_dict(safetensors.torch.load_file(path), assign=True)
    except (safetensors.SafetensorError, RuntimeError, OSError):
        notes.append("The split predictor for these devices is damaged. Run `intarsia predictor` again.")
        return []
    cuts = model.ranked_cuts(cnn, problem.links[0, 1], objectives(team.objective)[0])[:_SHORTLIST]
    listed = ", ".join(map(str, cuts))
    notes.append(f"The split predictor shortlisted cuts after {listed} of {len(cnn.layers)} layers.")
    count = len(operators.nodes)
    return [tuple(int(index >= operators.index_at(cnn.cuts[cut])) for index in range(count)) for cut in cuts]


def _backend_for(crew: Crew, team: Team, device: int) -> Choice:
    """The first that was named. Otherwise a quick one to compile, since there are thousands of layers."""
    layer = Cnn(random_network(random.Random(0))).layers[0]
    names = candidate_backends(crew, device, team.backends.get(device))
    asked = names[: 1 if device in team.backends else 2]
    offers = ask_about(crew, device, "offers", layer, {}, backends=asked)
    able = [name for name, offer in offers.items() if offer.get("precisions")]
    if not able:
        raise BackendError(f"The backend {names[0]} can't run convolutions on {crew.sites[device]}.")
    return Choice(next((name for name in able if name != EAGER.backend), EAGER.backend))


def _file_name(crew: Crew, team: Team) -> str:
    pair = [[crew.facts(d)["key"], len(crew.facts(d)["units"]), team.backends.get(d)] for d in (0, 1)]
    return f"{files.digest(_VERSION, pair)}.safetensors"
