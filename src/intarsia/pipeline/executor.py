"""Running one rank's part of a plan."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from intarsia.hardware import memory
from intarsia.hardware.accelerators import explaining_out_of_memory
from intarsia.pipeline.backward import Run, tensors_in
from intarsia.pipeline.chains import Chain
from intarsia.pipeline.plan import Plan
from intarsia.pipeline.post import Post
from intarsia.pipeline.schedule import Cell
from intarsia.pipeline.team import Team

MAKE_ROOM = "Plan with a lower --memory, or use smaller microbatches."


class Executor:
    def __init__(self, chain: Chain, plan: Plan, team: Team, dtype: torch.dtype) -> None:
        self._chain, self._plan, self._team, self._dtype = chain, plan, team, dtype
        self._post = Post(plan, team)

    def run(self, inputs: Sequence[Any], contexts: Sequence[Any], learns: bool) -> float:
        """The loss, on the rank that has the last stage. More microbatches than the plan's go in rounds."""
        size, losses = self._plan.microbatches, list[torch.Tensor]()
        try:
            with (
                explaining_out_of_memory(self._team.device, MAKE_ROOM),
                torch.set_grad_enabled(learns),
                memory.keeping_the_heap(),
            ):
                for start in range(0, len(inputs), size):
                    turn = slice(start, start + size)
                    losses += self._round(inputs[turn], contexts[turn], learns)
        except BaseException as error:
            self._post.fail(error)
            raise
        return sum(loss.item() for loss in losses)

    def _round(self, inputs: Sequence[Any], contexts: Sequence[Any], learns: bool) -> list[torch.Tensor]:
        post, last = self._post, len(self._plan.stages) - 1
        runs: dict[tuple[int, int], Run] = {}
        losses: dict[int, torch.Tensor] = {}
        post.open(len(inputs), learns)
        for cell in self._plan.order[self._team.rank]:
            stage, action, number = cell
            if not cell.is_due(len(inputs), learns):
                continue
            if action == "F":
                value = post.take(Cell(stage - 1, "F", number)) if stage else inputs[number]
                forward = partial(self._forward, stage, contexts[number])
                run = runs[stage, number] = Run(forward, value, not stage, self._dtype, self._team.device)
                if stage < last:
                    post.put(cell, run.take_output())
                else:
                    (losses[number],) = tensors_in(run.take_output())
                if not learns:
                    del runs[stage, number]
            if action in "IB":
                if stage < last:
                    given = post.take(Cell(stage + 1, "I", number))
                else:
                    given = (torch.ones_like(losses[number]),)
                gradients = runs[stage, number].input_gradient(given)
                # It needn't wait for the weight gradients of a B.
                if stage:
                    post.put(cell, gradients)
            if action in "WB":
                runs.pop((stage, number)).weight_gradient()
        post.finish()
        return list(losses.values())

    def _forward(self, stage: int, context: Any, value: Any) -> Any:
        first, end, _ = self._plan.stages[stage]
        for layer in range(first, end):
            value = self._chain.run(layer, value, context)
        return value
