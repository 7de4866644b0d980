"""A profile, and the machines that it is planned for. Only numbers."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from intarsia.errors import InputError
from intarsia.files.tables import Row, read_table, write_table

TIMES = ("f_ms", "input_grad_ms", "weight_grad_ms")
_MOST_TURNS = 50_000
_MOST_MS = 1e12


@dataclass(frozen=True)
class Layer:
    """For one microbatch. `state_bytes` is weights, gradients and moments, and is held throughout."""

    layer: str
    f_ms: float
    input_grad_ms: float
    weight_grad_ms: float
    activation_bytes: int = 0
    state_bytes: int = 0
    output_bytes: int = 0

    @property
    def ms(self) -> float:
        return self.f_ms + self.input_grad_ms + self.weight_grad_ms

    @property
    def least_bytes(self) -> int:
        """With one microbatch at a time."""
        return self.state_bytes + self.activation_bytes


@dataclass(frozen=True)
class Problem:
    """A device of speed 0.5 takes twice the profile's times. A transfer delays its consumer alone."""

    layers: Sequence[Layer]
    microbatches: int
    speeds: Sequence[float]
    memory: Sequence[float]
    link_ms: float = 0.0
    link_bytes_per_ms: float = math.inf

    def __post_init__(self) -> None:
        if len(self.layers) < self.ranks:
            raise InputError(f"{len(self.layers)} layers can't fill {self.ranks} ranks. Use fewer ranks.")
        if self.ranks * self.microbatches > _MOST_TURNS:
            raise InputError(f"Ranks times microbatches must be at most {_MOST_TURNS:,}.")

    @property
    def ranks(self) -> int:
        return len(self.speeds)

    def transfer_ms(self, layer: int) -> float:
        """For that layer's output, or its gradient."""
        return self.link_ms + self.layers[layer].output_bytes / self.link_bytes_per_ms

    def lower_bound_ms(self) -> float:
        """The largest of: the work shared evenly, the busiest layer with its way in and out, and memory's."""
        count, fastest = self.microbatches, max(self.speeds)
        path = sum(layer.f_ms + layer.input_grad_ms for layer in self.layers)
        bounds = [count * sum(layer.ms for layer in self.layers) / sum(self.speeds)]
        there = back = held = 0.0
        for layer in self.layers:
            lifetime = path - there - back + layer.weight_grad_ms
            turns = max(count * layer.ms, count * (layer.f_ms + layer.input_grad_ms) + back, lifetime)
            bounds.append((there + turns) / fastest)
            held += count * layer.activation_bytes * lifetime / fastest
            there, back = there + layer.f_ms, back + layer.input_grad_ms
        room = sum(self.memory) - sum(layer.state_bytes for layer in self.layers)
        return max(*bounds, held / room if room > 0 else 0)


def read_profile(path: Path) -> list[Layer]:
    columns = {field.name: () for field in fields(Layer)}
    table = read_table(path, columns, required=["layer", *TIMES])
    sized, layers = [column for column in list(columns)[4:] if column in table.positions], []
    for row in table.rows:
        forward, of_input, of_weights = (_time(row, column) for column in TIMES)
        sizes = {column: row.count(column) for column in sized}
        layers.append(Layer(row.text("layer"), forward, of_input, of_weights, **sizes))
    if (last := table.rows[-1]).is_total:
        raise last.error("this row is a total, and would be planned as a layer. Remove it")
    if not any(layer.ms for layer in layers):
        raise InputError(f"Every time in {path} is 0, so there is nothing to plan.")
    return layers


def write_profile(path: Path, layers: Sequence[Layer]) -> None:
    write_table(path, [[field.name for field in fields(Layer)], *map(astuple, layers)])


def _time(row: Row, column: str) -> float:
    if (value := row.number(column)) is None or not 0 <= value < _MOST_MS:
        raise row.error(f"{column} is {row.text(column)[:40]!r}, and must be a time of at least 0")
    return value
