"""A simulator and a renderer that work at the same time, and the loops that keep both busy."""

import contextlib
import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from intarsia.errors import InputError, WorkerError, suggest
from intarsia.rollout import episodes
from intarsia.rollout.chooser import SERIAL, Chooser, Tally
from intarsia.rollout.protocols import Renderer, Simulator, whole
from intarsia.rollout.ring import DEPTH, Record, Ring
from intarsia.rollout.sides import Side
from intarsia.timeline import Span

Policy = Callable[[Record], ArrayLike]
_MODES = ("auto", "overlap", "serial")
_SIDES = ("simulator", "renderer", "policy")
_PARTS = 4


class _Pending(NamedTuple):
    number: int
    envs: slice
    future: Future[None]


class Rollout(contextlib.AbstractContextManager["Rollout"]):
    """Step `t` holds a state, its frame, and the action that is taken from it."""

    def __init__(
        self,
        simulator: Simulator,
        renderer: Renderer,
        *,
        mode: str = "auto",
        groups: int | None = None,
        task: episodes.Task | None = None,
        episode_steps: int | None = None,
        seed: int = 0,
        timeout_s: float = 120,
    ) -> None:
        if mode not in _MODES:
            raise InputError(f"There is no mode {mode!r}. {suggest(str(mode), _MODES)}")
        envs = whole("The number of environments", simulator.envs)
        if groups is not None and whole("The number of groups", groups) > envs:
            raise InputError(f"There can't be {groups} groups of {envs} environments.")
        if not (isinstance(timeout_s, int | float) and timeout_s > 0):
            raise InputError(f"The time-out must be a number of seconds above 0, not {timeout_s!r}.")
        self.simulator, self.renderer, self._mode = simulator, renderer, mode
        self._timeout_s = min(timeout_s, threading.TIMEOUT_MAX)
        self._all, self._seed = slice(0, envs), whole("The seed", seed, 0)
        # A policy and a task see the same parts in every mode, since a batch's size can change its last bits.
        parts = groups or max(count for count in (1, 2, _PARTS) if count <= envs)
        self._edges = [envs * part // parts for part in range(parts + 1)]
        self._has_fixed_groups = bool(groups)

        action = {"action": (np.shape(simulator.action_low), float)}
        self._states = [*simulator.fields, *episodes.FIELDS]
        self._frames = [*self._states, *renderer.fields]
        if twice := {name for name in self._frames if [*self._frames, *action].count(name) > 1}:
            raise InputError(f"The field {min(twice)!r} is taken. Give it another name.")
        self._ring = Ring(envs, {**simulator.fields, **episodes.FIELDS, **renderer.fields, **action})
        most_steps = None if episode_steps is None else whole("The length of an episode", episode_steps)
        self._episodes = episodes.Episodes(simulator, self._ring, task, self._edges, most_steps)
        self._simulating, self._rendering, self._acting = [Side(name) for name in _SIDES]
        self._steps, self._renders = deque[_Pending](), deque[_Pending]()
        self._choosers: dict[str, Chooser] = {}
        self._chooser, self._total = Chooser([SERIAL]), Tally()
        self._overlaps, self._is_closed, self._must_reset = mode != "serial", False, ""

    def reset(self, seed: int | None = None) -> Record:
        """Start every environment anew, and return step 0. Without a seed, the generators go on."""
        seed = whole("The seed", seed, 0) if seed is not None else None if self._ring.first else self._seed
        if self._is_closed:
            raise InputError("The rollout is closed.")
        self._settle()
        self._steps.clear()
        self._renders.clear()
        self._ring.restart()
        self._episodes.end_all(seed)
        self._must_reset = ""
        self._simulate(self._ring.first, self._all)
        self.render_async()
        self.wait_step()
        return self.wait_render()

    def step_async(self, actions: ArrayLike, envs: slice | None = None) -> None:
        """Start a step of these environments, or of all. The actions are copied."""
        envs, number = self._latest(envs)
        for pending in (*self._steps, *self._renders):
            if _meet(pending.envs, envs) and pending.number <= number + 1 - DEPTH:
                raise InputError(
                    f"This would overwrite step {pending.number - self._ring.first}, which is still awaited. "
                    "Call wait_step() and wait_render() first."
                )
        kept = self._ring.writable(number, envs, ["action"])["action"]
        kept[...] = episodes.fitted(actions, kept.shape, "The actions")
        self._ring.latest[envs] += 1
        self._simulate(number + 1, envs)

    def wait_step(self) -> Record:
        """The state from the oldest `step_async` that has not been waited for."""
        return self._wait(self._steps, self._simulating, self._states, "step_async")

    def render_async(self, envs: slice | None = None) -> None:
        """Start to draw the latest step of these environments, as soon as it has been simulated."""
        envs, number = self._latest(envs)
        if any(pending.number == number and _meet(pending.envs, envs) for pending in self._renders):
            raise InputError("This step is being drawn already. Call wait_render().")
        needed = [pending.future for pending in self._steps if _meet(pending.envs, envs)]
        state = self._ring.record(number, envs, self.simulator.fields)

        def render() -> None:
            for future in needed:
                self._simulating.finish(future, self._timeout_s)
            with self._rendering.timed(state.step, envs):
                self.renderer.render(envs, state, self._ring.writable(number, envs, self.renderer.fields))

        self._renders.append(_Pending(number, envs, self._submit(self._rendering, render)))

    def wait_render(self) -> Record:
        """The state and frames from the oldest `render_async` that has not been waited for."""
        return self._wait(self._renders, self._rendering, self._frames, "render_async")

    def generate(self, steps: int, policy: Policy) -> Iterator[Record]:
        """Each step is drawn while the next is simulated, so the policy sees states and no frames."""
        # One stream for all turns, so that the policy and the caller alternate alike in every mode.
        records = self._generate(steps := whole("The number of steps", steps, 0), policy)
        return self._loop("data", [1], steps, lambda count, _: itertools.islice(records, count))

    def interact(self, steps: int, policy: Policy) -> Iterator[Record]:
        """The policy sees each group's newest frames, while other groups are simulated and drawn."""
        steps = whole("The number of steps", steps, 0)
        return self._loop("rl", self._group_counts(), steps, functools.partial(self._interact, policy=policy))

    def step(self, actions: ArrayLike) -> Record:
        """One step of all environments and its frames. A group is drawn while the next is simulated."""
        shape = self._ring.arrays["action"].shape[1:]
        values = np.broadcast_to(episodes.fitted(actions, shape, "The actions"), shape)
        (record,) = self._loop("step", self._group_counts(), 1, lambda _, groups: self._step(values, groups))
        return record

    def stats(self) -> dict[str, Any]:
        """Of all the steps of `generate`, `interact` and `step` so far."""
        total, chooser = self._total, self._chooser
        seconds = total.seconds or float("inf")
        busy = {"simulator": total.simulating_s, "renderer": total.rendering_s, "policy": self._acting.busy_s}
        return {
            "mode": "overlap" if chooser.chosen else "serial",
            "groups": chooser.chosen or 1,
            "reason": chooser.reason,
            "steps": total.steps,
            "seconds": total.seconds,
            "steps_per_s": total.steps / seconds,
            "env_steps_per_s": self.simulator.envs * total.steps / seconds,
            "busy": {name: busy_s / seconds for name, busy_s in busy.items()},
        }

    def timeline(self) -> list[Span]:
        """Each side's latest work, in milliseconds of `time.perf_counter`."""
        sides = self._simulating, self._rendering, self._acting
        return [span for side in sides for span in list(side.spans)]

    def close(self) -> None:
        """Also closes a simulator or a renderer that has a `close`, unless it has stalled."""
        if not self._is_closed:
            self._is_closed = True
            for side, part in ((self._simulating, self.simulator), (self._rendering, self.renderer)):
                if side.settle(min(self._timeout_s, 5)) and hasattr(part, "close"):
                    part.close()
                side.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _loop(
        self, kind: str, counts: list[int], steps: int, run: Callable[[int, list[slice]], Iterator[Record]]
    ) -> Iterator[Record]:
        """Runs the steps in turns, each in the way that the chooser asks for."""
        self._latest(None)
        if self._steps or self._renders:
            raise InputError("Some steps are still awaited. Call wait_step() and wait_render(), or reset().")
        # Each group costs a call. Two keep a loop's sides busy, but a lone step hides more with more.
        usual = counts[-1:] if kind == "step" else counts[:1]
        ways = {"auto": [SERIAL, *counts], "overlap": usual or [SERIAL], "serial": [SERIAL]}[self._mode]
        chooser = self._chooser = self._choosers.get(kind) or self._choosers.setdefault(kind, Chooser(ways))
        if not counts and self._mode != "serial":
            chooser.reason = "one group must simulate, render and act in turn, so there is nothing to overlap"
        run_number = self._ring.first
        try:
            while steps:
                count, edges = min(steps, chooser.steps_left), self._edges
                groups = _slices(edges[:: (len(edges) - 1) // (chooser.groups or 1)])
                self._overlaps = chooser.groups != SERIAL
                with self._tallied(chooser) as tally:
                    for record in run(count, groups):
                        tally.steps += 1
                        yield record
                        if self._ring.first != run_number:
                            raise InputError("The rollout was reset during this loop. Start a new one.")
                    self._settle()
                steps -= count
        except BaseException:
            # How far the sides had run ahead depends on the mode, so no later step could be reproduced.
            if self._ring.first == run_number:
                self._must_reset = self._must_reset or "A loop was left early."
            raise
        finally:
            self._overlaps = self._mode != "serial"

    @contextlib.contextmanager
    def _tallied(self, chooser: Chooser) -> Iterator[Tally]:
        def clocks() -> tuple[float, float, float]:
            return time.perf_counter(), self._simulating.busy_s, self._rendering.busy_s

        tally, before = Tally(), clocks()
        try:
            yield tally
        finally:
            tally.seconds, tally.simulating_s, tally.rendering_s = np.subtract(clocks(), before).tolist()
            self._total.add(tally)
            chooser.record(tally)

    def _generate(self, steps: int, policy: Policy) -> Iterator[Record]:
        state = self._ring.record(self._latest(None)[1], self._all, self._states)
        for _ in range(steps):
            self.render_async()
            self.step_async(self._act(policy, state))
            if len(self._renders) == DEPTH - 1:
                yield self._whole(self.wait_render())
            state = self.wait_step()
        while self._renders:
            yield self._whole(self.wait_render())

    def _interact(self, steps: int, groups: list[slice], policy: Policy) -> Iterator[Record]:
        for envs in groups:
            self.render_async(envs)
        for step in range(steps):
            for envs in groups:
                if step:
                    self.wait_step()
                seen = self.wait_render()
                parts = [replace(seen, envs=part) for part in _slices(self._edges) if _meet(part, envs)]
                self.step_async(np.concatenate([self._act(policy, part) for part in parts]), envs)
                if step + 1 < steps:
                    self.render_async(envs)
            yield self._whole(seen)
        while self._steps:
            self.wait_step()

    def _step(self, actions: np.ndarray, groups: list[slice]) -> Iterator[Record]:
        for envs in groups:
            self.step_async(actions[envs], envs)
            self.render_async(envs)
        for _ in groups:
            self.wait_step()
            seen = self.wait_render()
        yield replace(seen, envs=self._all)

    def _group_counts(self) -> list[int]:
        parts = len(self._edges) - 1
        return [count for count in ([parts] if self._has_fixed_groups else [2, _PARTS]) if 1 < count <= parts]

    def _act(self, policy: Policy, seen: Record) -> np.ndarray:
        shape = (seen.envs.stop - seen.envs.start, *np.shape(self.simulator.action_low))
        with self._acting.timed(seen.step, seen.envs):
            actions = episodes.fitted(policy(seen), shape, f"The policy's actions at step {seen.step}")
        # A copy, since a policy may fill the same array for each part.
        return np.broadcast_to(actions, shape).copy()

    def _whole(self, record: Record) -> Record:
        return self._ring.record(record.step + self._ring.first, self._all, self._ring.arrays)

    def _simulate(self, number: int, envs: slice) -> None:
        earlier = self._steps[-1].future if self._steps else None

        def simulate() -> None:
            if earlier:
                earlier.result()
            with self._simulating.timed(number - self._ring.first, envs):
                self._episodes.advance(number, envs)

        self._steps.append(_Pending(number, envs, self._submit(self._simulating, simulate)))

    def _submit(self, side: Side, work: Callable[[], None]) -> Future[None]:
        try:
            return side.submit(work, self._overlaps)
        except BaseException:
            self._must_reset = "An earlier step was interrupted."
            raise

    def _settle(self) -> None:
        for side in (self._simulating, self._rendering):
            if not side.settle(self._timeout_s):
                raise WorkerError(f"The {side.name} is still busy after {self._timeout_s:g} s.")

    def _wait(self, pending: deque[_Pending], side: Side, names: Collection[str], starter: str) -> Record:
        self._check()
        if not pending:
            raise InputError(f"There is nothing to wait for. Call {starter}() first.")
        try:
            side.finish(pending[0].future, self._timeout_s)
        except BaseException:
            self._must_reset = "An earlier step failed."
            raise
        number, envs, _ = pending.popleft()
        return self._ring.record(number, envs, names)

    def _latest(self, envs: slice | None) -> tuple[slice, int]:
        self._check()
        if not self._ring.first:
            self.reset()
        chosen = range(self.simulator.envs)[envs or self._all] if isinstance(envs, slice | None) else None
        if not chosen or chosen.step != 1:
            raise InputError(f"envs must be a slice of neighbours, such as slice(0, 4), not {envs!r}.")
        numbers = self._ring.latest[chosen.start : chosen.stop]
        if numbers.min() != numbers.max():
            raise InputError(
                f"Environments {chosen.start} to {chosen.stop - 1} are not all at the same step."
            )
        return slice(chosen.start, chosen.stop), int(numbers[0])

    def _check(self) -> None:
        if self._is_closed:
            raise InputError("The rollout is closed.")
        if self._must_reset:
            raise InputError(f"{self._must_reset} Call reset() to start again.")


def _meet(one: slice, other: slice) -> bool:
    return one.start < other.stop and other.start < one.stop


def _slices(edges: list[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(edges)))
