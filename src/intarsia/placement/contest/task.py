"""What a search is given, and what it finds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from intarsia.backends import Backend
from intarsia.distributed.pipeline import Pipeline
from intarsia.graph.entry import Entry
from intarsia.graph.ir import Graph
from intarsia.placement.verification.accuracy import Accuracy
from intarsia.placement.verification.evidence import Evidence
from intarsia.placement.verification.user_model import UserModel
from intarsia.runtime.executable import Executable
from intarsia.runtime.plan import CHOSEN, RUNNER_UP, Plan
from intarsia.timing import Deadline


@dataclass(frozen=True)
class Goal:
    """With `exclusive`, eager only takes what the backends can't run, and the user's model doesn't compete.

    `favourite` names a contender that wins a close race. Backends that `are_named` all get their trial, even
    those that are estimated to lose.
    """

    accuracy: Accuracy
    backends: Mapping[str, Backend]
    exclusive: bool
    budget_s: float
    deadline: Deadline
    favourite: str = ""
    tries_evolved: bool = False
    captures: bool = True
    are_named: bool = False

    def share(self, fraction: float) -> "Goal":
        """The goal for a part of the work, with this share of the time that is left."""
        seconds = fraction * max(self.deadline.left_s, 0)
        return replace(self, budget_s=fraction * self.budget_s, deadline=Deadline(seconds))

    @property
    def needs_bounded_sizes(self) -> bool:
        return self.exclusive and any(backend.needs_bounded_sizes for backend in self.backends.values())


@dataclass(frozen=True)
class Task:
    """`graph` is the entry's, with its constants folded."""

    name: str
    entry: Entry
    graph: Graph
    evidence: Evidence
    model: UserModel
    goal: Goal


@dataclass(frozen=True)
class Placed:
    entry: Entry
    run: Executable | Pipeline
    plan: Plan
    accuracy: Accuracy

    @property
    def executable(self) -> Executable:
        """Of one that runs in this process."""
        assert isinstance(self.run, Executable)
        return self.run

    @property
    def winner(self) -> str:
        """Among the contenders that are made of pieces."""
        outcome = RUNNER_UP if self.plan.runs_original else CHOSEN
        return next((trial.name for trial in self.plan.trials if trial.outcome == outcome), "")


Search: TypeAlias = Callable[[Task], Placed]


def joined(placed: Mapping[str, Placed]) -> dict[str, Any]:
    """The lists of a plan that cover all its entry points."""
    return {
        name: [item for entry_point in placed.values() for item in getattr(entry_point.plan, name)]
        for name in ("pieces", "trials", "refusals", "guards")
    }
