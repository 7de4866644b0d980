"""The simulator's side of a step: actions in, and states, rewards and new episodes out."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from intarsia.errors import InputError
from intarsia.rollout.protocols import Array, Fields, Simulator
from intarsia.rollout.ring import Record, Ring

Task = Callable[[Record], tuple[ArrayLike, ArrayLike]]
"""From states to each environment's reward, and whether its episode has ended."""
FIELDS: Fields = {
    "reward": ((), float),
    "terminated": ((), bool),
    "truncated": ((), bool),
    "first": ((), bool),
}


class Episodes:
    """The step after an episode's last ignores its action and starts the next, as in Gymnasium."""

    def __init__(
        self,
        simulator: Simulator,
        ring: Ring,
        task: Task | None,
        edges: Sequence[int],
        most_steps: int | None,
    ) -> None:
        self._edges = edges
        self._simulator, self._ring, self._task, self._most_steps = simulator, ring, task, most_steps
        self._numbers, self._ages = np.arange(simulator.envs), np.zeros(simulator.envs, int)
        self._is_over = np.ones(simulator.envs, bool)
        self._randoms: list[np.random.Generator] = []

    def end_all(self, seed: int | None) -> None:
        self._is_over[:] = True
        if seed is not None:
            self._randoms = [np.random.default_rng([seed, env]) for env in range(len(self._numbers))]

    def advance(self, number: int, envs: slice) -> None:
        """Write step `number`, from the actions of the step before it."""
        simulator, ring, numbers = self._simulator, self._ring, self._numbers[envs]
        fields = ring.writable(number, envs, FIELDS)
        first = fields["first"]
        first[:] = self._is_over[envs]
        if not first.all():
            simulator.step(numbers[~first], ring.writable(number - 1, envs, ["action"])["action"][~first])
        if first.any():
            simulator.reset(numbers[first], [self._randoms[env] for env in numbers[first]])
        simulator.write(envs, ring.writable(number, envs, simulator.fields))

        if self._task:
            inner = [edge for edge in self._edges if envs.start < edge < envs.stop]
            for start, stop in itertools.pairwise([envs.start, *inner, envs.stop]):
                self._judge(self._task, number, slice(start, stop))
        self._ages[envs] = np.where(first, 0, self._ages[envs] + 1)
        fields["truncated"][:] = self._ages[envs] == (self._most_steps or -1)
        self._is_over[envs] = fields["terminated"] | fields["truncated"]

    def _judge(self, task: Task, number: int, envs: slice) -> None:
        reward, ended = task(self._ring.record(number, envs, self._simulator.fields))
        fields = self._ring.writable(number, envs, FIELDS)
        first = fields["first"]
        fields["reward"][:] = np.where(first, 0, fitted(reward, first.shape, "The task's rewards"))
        fields["terminated"][:] = ~first & fitted(ended, first.shape, "The task's endings").astype(bool)


def fitted(given: Any, shape: tuple[int, ...], what: str) -> Array:
    """Finite numbers with a row for each environment, from those or from one row for all."""
    try:
        values = np.asarray(given.detach().cpu().double() if hasattr(given, "detach") else given, float)
    except (TypeError, ValueError):
        values = None
    if values is None or given is None:
        raise InputError(f"{what} must be an array of numbers, not {type(given).__name__}.")
    if values.shape not in (shape, shape[1:], (1, *shape[1:]), ()):
        raise InputError(f"{what} have the shape {values.shape}, and must have {shape}.")
    if not np.isfinite(values).all():
        raise InputError(f"{what} hold NaN or infinity.")
    return values
