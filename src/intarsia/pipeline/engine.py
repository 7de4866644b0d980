"""One rank's share of the training state, and what the ranks do with it together."""

import math
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from intarsia import files
from intarsia.errors import InputError
from intarsia.hardware.accelerators import explaining_out_of_memory
from intarsia.pipeline.backward import fresh_gradients, gradient_of
from intarsia.pipeline.chains import Chain, LanguageModel, Step
from intarsia.pipeline.executor import MAKE_ROOM, Executor
from intarsia.pipeline.plan import Plan
from intarsia.pipeline.team import Team, talking
from intarsia.training import checkpoints
from intarsia.training.checkpoints import Checkpoint
from intarsia.training.steps import Outcome, clip_factor
from intarsia.training.tensors import fill_from

Tensor = torch.Tensor
_DONE = -1


class Engine:
    """A tensor that several ranks hold is the same on all. The first of them speaks for it."""

    def __init__(
        self, chain: Chain, plan: Plan, team: Team, dtype: torch.dtype, max_grad_norm: float | None
    ) -> None:
        self._chain, self._team, self._max_grad_norm, self.steps = chain, team, max_grad_norm, 0
        self._microbatches = plan.microbatches
        digest = files.digest(plan.stages, plan.order, plan.stage_ms)
        team.insist_on_one(digest, "The ranks were given different plans.")
        if (plan.ranks, plan.layers) != (team.size, len(chain.names)):
            raise InputError(
                f"The plan is for {plan.layers} layers on {plan.ranks} ranks, but the model has "
                f"{len(chain.names)} and the job {team.size}. Plan from this model's profile, and start one "
                "process a rank with torchrun."
            )
        owners = [stage.device for stage in plan.stages for _ in range(stage.first, stage.end)]
        with team.together(), explaining_out_of_memory(team.device, MAKE_ROOM):
            chain.load([layer for layer, owner in enumerate(owners) if owner == team.rank])
        self._tensors: dict[str, Tensor] = {}
        holders: dict[str, set[int]] = {}
        for layer, owner in enumerate(owners):
            for name, tensor in chain.tensors(layer).items():
                self._tensors[name] = tensor
                holders.setdefault(name, set()).add(owner)
        self._holders = {name: tuple(sorted(ranks)) for name, ranks in holders.items()}
        digest = files.digest(self._holders)
        team.insist_on_one(digest, "The ranks' models differ in their tensors or in their ties.")
        self._held = {name: tensor for name, tensor in self._tensors.items() if team.rank in holders[name]}
        self.parameters = {name: held for name, held in self._held.items() if isinstance(held, nn.Parameter)}
        tied = {ranks for ranks in self._holders.values() if len(ranks) > 1}
        self._groups = {ranks: team.group(ranks) for ranks in sorted(tied)}
        for name, tensor in self._held.items():
            if group := self._groups.get(self._holders[name]):
                source = self._holders[name][0]
                team.exchange(tensor.detach(), partial(dist.broadcast, src=source, group=group))
        self._executor = Executor(chain, plan, team, dtype)
        is_real = not any(tensor.is_complex() for tensor in self._held.values())
        self._optimizer = torch.optim.AdamW([{"params": list(self.parameters.values())}], fused=is_real)

    def backward(self, given: object) -> Outcome:
        """Leave the step's whole gradient, clipped, in `.grad`."""
        step = self._read(given)
        with fresh_gradients(self.parameters.values()):
            if not step.targets:
                return Outcome(math.nan, math.nan, step.tokens, 0)
            loss = self._executor.run(step.inputs, step.contexts, learns=True)
        self._join_ties()
        gradients = {name: held.grad for name, held in self.parameters.items() if held.grad is not None}
        counted = [gradient.to_dense() for name, gradient in gradients.items() if self._speaks_for(name)]
        loss, squares = self._team.total([loss, float(nn.utils.get_total_norm(counted)) ** 2])
        outcome = Outcome(loss, math.sqrt(squares), step.tokens, step.targets)
        if (factor := clip_factor(outcome.grad_norm, self._max_grad_norm)) < 1 and not outcome.is_skipped:
            for gradient in gradients.values():
                gradient.mul_(factor)
        return outcome

    def step(self, given: object, lr: float, weight_decay: float) -> Outcome:
        if not (outcome := self.backward(given)).is_skipped:
            self._optimizer.param_groups[0].update(lr=lr, weight_decay=weight_decay)
            with explaining_out_of_memory(self._team.device, MAKE_ROOM):
                self._optimizer.step()
        self.steps += 1
        return outcome

    def evaluate(self, given: object) -> tuple[float, int]:
        if not (step := self._read(given)).targets:
            return math.nan, 0
        self._chain.set_training(False)
        try:
            loss = self._executor.run(step.inputs, step.contexts, learns=False)
        finally:
            self._chain.set_training(True)
        return self._team.total([loss])[0], step.targets

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        """Rank 0 writes, and asks for one tensor at a time."""
        names, team = list(self._tensors), self._team
        latest: dict[str, Tensor] = {}

        def fill(name: str, start: int, out: Tensor) -> None:
            if name not in latest:
                latest.clear()
                latest[name] = self._hand_over(names[self._ask(names.index(name))])
            fill_from(latest)(name, start, out)

        with team.together():
            while team.rank and (index := self._ask(_DONE)) != _DONE:
                self._hand_over(names[index])
            if not team.rank:
                try:
                    self._chain.save(folder, fill, dtype)
                finally:
                    self._ask(_DONE)

    def check_shared(self, folder: Path) -> None:
        """Each rank writes its own share of a checkpoint, and must be able to read the others'."""
        mark = folder / f".shared-{self._team.gather(uuid.uuid4().hex)[0]}"
        with self._team.together():
            if not self._team.rank:
                with checkpoints.writing(folder):
                    folder.mkdir(parents=True, exist_ok=True)
                    mark.touch()
        is_everywhere = self._team.total([mark.exists()])[0] == self._team.size
        if not self._team.rank:
            mark.unlink()
        if not is_everywhere:
            raise InputError(
                f"Not every rank sees {folder}. Checkpoints need a file system that all of them share."
            )

    def save_checkpoint(self, folder: Path, run: dict[str, Any]) -> Path:
        team, states = self._team, self._optimizer.state
        if isinstance(self._chain, LanguageModel):
            self._chain.stack.source.check_destination(folder)
        shapes = self._trained_shapes
        for name in shapes:
            if (tensor := self._tensors[name]).is_complex() or tensor.itemsize > 4:
                raise InputError(
                    f"A checkpoint holds weights in fp32, which would lose part of {name}, a {tensor.dtype}."
                )
        self.check_shared(folder)
        share = {name: tensor for name, tensor in self._held.items() if self._speaks_for(name)}
        extras = {name: tensor for name, tensor in share.items() if name not in shapes}
        trained = {name: shapes[name] for name in share if name in shapes}
        values, steps = {}, dict.fromkeys(shapes, 0.0)
        for name in trained:
            state = states.get(tensor := share[name], {})
            values[f"weights/{name}"], steps[name] = tensor, float(state.get("step", 0))
            for kind in checkpoints.KINDS[1:]:
                values[f"{kind}/{name}"] = state.get(kind, torch.zeros(()).expand_as(tensor))
        updates = dict(zip(steps, map(int, team.total(list(steps.values()))), strict=True))
        with checkpoints.writing(folder, is_leader=not team.rank):
            with team.together():
                scratch = checkpoints.scratch_of(folder) if team.rank else checkpoints.begin(folder)
            with team.together():
                checkpoints.write_share(scratch, trained, fill_from(values), team.device, team.rank, extras)
            with team.together():
                whole = checkpoints.State(self.steps, self._chain.fingerprint(), updates, run)
                return folder if team.rank else checkpoints.commit(folder, whole)

    def restore(self, checkpoint: Checkpoint) -> None:
        self._team.insist_on_one(
            checkpoint.folder.name, "The ranks see different checkpoints. They need one shared folder."
        )
        with self._team.together():
            shapes = self._trained_shapes
            checkpoint.check(self._chain.fingerprint(), shapes)
            self._optimizer.state.clear()
            for name, tensor in self._held.items():
                key = f"weights/{name}" if name in shapes else f"extras/{name}"
                tensor.detach().copy_(checkpoint.read(key, tensor))
                if count := checkpoint.state.updates.get(name):
                    state = self._optimizer.state[tensor]
                    state["step"] = torch.tensor(float(count), device=tensor.device)
                    for kind in checkpoints.KINDS[1:]:
                        state[kind] = checkpoint.read(f"{kind}/{name}", tensor)
            checkpoint.restore_random_state(self._team.device, self._team.rank)
        self.steps = checkpoint.state.step

    def close(self) -> None:
        self._team.close()

    @property
    def _trained_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self._tensors.items() if tensor.requires_grad}

    def _read(self, given: object) -> Step:
        with self._team.together():
            step = self._chain.read(given, self._microbatches)
        self._team.insist_on_one(
            step.signature, "The ranks were given different batches. Give each the whole step's."
        )
        return step

    def _speaks_for(self, name: str) -> bool:
        return self._holders[name][0] == self._team.rank

    def _join_ties(self) -> None:
        for name, parameter in self.parameters.items():
            if parameter.requires_grad and (group := self._groups.get(self._holders[name])):
                self._team.exchange(gradient_of(parameter), partial(dist.all_reduce, group=group))

    def _ask(self, index: int) -> int:
        with talking():
            dist.broadcast(request := torch.tensor([index]), 0, self._team.control)
        return int(request)

    def _hand_over(self, name: str) -> Tensor:
        """To rank 0, on the host."""
        tensor, holder, rank = self._tensors[name], self._holders[name][0], self._team.rank
        if rank == holder:
            copy = tensor.detach().cpu().contiguous()
        else:
            copy = torch.empty(tensor.shape if not rank else 0, dtype=tensor.dtype)
        if holder and rank in (0, holder):
            with talking():
                (dist.send if rank else dist.recv)(copy, 0 if rank else holder, self._team.control)
        return copy
