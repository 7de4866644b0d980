"""A rollout as a Gymnasium vector environment."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from intarsia.errors import InputError, import_extra, suggest
from intarsia.rollout.engine import Rollout
from intarsia.rollout.protocols import Array
from intarsia.rollout.ring import Record

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = import_extra("gymnasium", "rollout")

Observation = dict[str, Array]


class RolloutEnv(gymnasium.vector.VectorEnv):  # type: ignore[misc]
    """An observation is a dict of copies of the fields in `observe`, or else of the renderer's."""

    def __init__(self, rollout: Rollout, observe: Sequence[str] | None = None) -> None:
        simulator, spaces = rollout.simulator, gymnasium.spaces
        fields = {**simulator.fields, **rollout.renderer.fields}
        observe = [observe] if isinstance(observe, str) else observe
        self.rollout, self._names = rollout, list(observe or rollout.renderer.fields)
        for name in set(self._names) - set(fields):
            raise InputError(f"There is no field {name!r} to observe. {suggest(name, fields)}")
        self.num_envs, self.render_mode = simulator.envs, "rgb_array" if "rgb" in fields else None
        autoreset = gymnasium.vector.AutoresetMode.NEXT_STEP
        self.metadata = {"autoreset_mode": autoreset, "render_modes": ["rgb_array"]}
        if step_s := getattr(simulator, "step_s", None):
            self.metadata["render_fps"] = max(1, round(1 / step_s))
        self.single_observation_space = spaces.Dict({name: _any_of(*fields[name]) for name in self._names})
        low, high = np.array([simulator.action_low, simulator.action_high], np.float32)
        self.single_action_space = spaces.Box(low, high)
        self.observation_space, self.action_space = (
            gymnasium.vector.utils.batch_space(space, self.num_envs)
            for space in (self.single_observation_space, self.single_action_space)
        )
        self._seen: Record | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        if options:
            raise InputError(f"reset() takes no options, and got {', '.join(options)}.")
        self._seen = self.rollout.reset(seed)
        super().reset(seed=seed)
        return self._observe(self._seen), {}

    def step(self, actions: Array) -> tuple[Observation, Array, Array, Array, dict[str, Any]]:
        seen = self._seen = self.rollout.step(actions)
        reward, terminated, truncated = (seen[name].copy() for name in ("reward", "terminated", "truncated"))
        return self._observe(seen), reward, terminated, truncated, {}

    def render(self) -> tuple[Array, ...] | None:
        return tuple(self._seen["rgb"].copy()) if self._seen and self.render_mode else None

    def close_extras(self, **_: Any) -> None:
        self.rollout.close()

    def _observe(self, seen: Record) -> Observation:
        return {name: seen[name].copy() for name in self._names}


def _any_of(shape: tuple[int, ...], dtype: Any) -> Any:
    dtype = np.dtype(dtype)
    bounds = {"f": (-np.inf, np.inf), "b": (0, 1)}
    low, high = bounds.get(dtype.kind) or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return gymnasium.spaces.Box(low, high, shape, dtype)
