"""What a run will take. Times come from one block of each kind, one slice of the head and a little I/O."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from intarsia.finetune.budget import Layout
from intarsia.finetune.footprint import enter, kinds_of_block, zeroed
from intarsia.finetune.movers import Movers
from intarsia.finetune.setup import Setup
from intarsia.finetune.state import Home, UnitState, Update
from intarsia.finetune.storage import aligned, allocate
from intarsia.finetune.tape import Tape
from intarsia.finetune.units import Part, Unit
from intarsia.hardware import memory
from intarsia.timing import finished, time_in_sequence

_PROBED_ELEMENTS = 2**23
_PROBE_S = 0.5


def describe(setup: Setup, layout: Layout) -> dict[str, Any]:
    return {
        "device": str(setup.stack.device),
        "precision": "fp32" if setup.stack.dtype == torch.float32 else "bf16",
        "parameters": setup.units.parameters(),
        "trained_parameters": setup.units.parameters(only_trained=True),
        "memory_budget_bytes": setup.budget,
        "predicted_peak_bytes": min(layout.likely_host_bytes, setup.budget),
        "predicted_device_bytes": layout.device_bytes,
        "offload_bytes": layout.disk_bytes,
        "state_bytes": layout.state_bytes(),
        "window_layers": layout.slots,
        "notes": setup.notes_on(layout),
    }


def step_seconds(setup: Setup, layout: Layout) -> float:
    """Each pass takes as long as its compute or its traffic, whichever is slower."""
    with setup.stack.private_randomness(), memory.keeping_the_heap():
        forward, backward = _compute_seconds(setup, layout)
    traffic = _traffic_seconds(setup, layout)
    join: Callable[..., float] = max if layout.slots > 1 else lambda *both: sum(both)
    return join(forward, traffic[0]) + join(backward, traffic[1])


def _seconds(setup: Setup, *calls: Callable[[], object]) -> list[float]:
    times = time_in_sequence([finished(call, setup.stack.device) for call in calls], _PROBE_S)
    return [statistics.median(rounds_ms) / 1e3 for rounds_ms in times]


def _compute_seconds(setup: Setup, layout: Layout) -> tuple[float, float]:
    stack, load = setup.stack, layout.load
    rows = max(min(layout.most_tokens, load.widest) // load.length, 1)
    hidden, calls = enter(stack, rows, load.length, is_padded=False)
    learning = len(layout.recorded) / len(stack.blocks)
    room = allocate(int(setup.footprint.kept_bytes * layout.kept_share * rows * load.length / 4))
    forward = backward = 0.0
    for index, count in kinds_of_block(stack).items():
        with zeroed(stack, stack.blocks[index].parameters()):
            there, back = _layer_seconds(setup, partial(stack.block, index, call=calls[index]), hidden, room)
        forward, backward = forward + count * there, backward + count * learning * back
    unit = setup.units.head[0]
    weight = hidden.new_zeros(len(unit.rows), stack.head.in_features)
    states = weight.new_zeros(rows * load.length, weight.shape[1])
    targets = torch.zeros(len(states), dtype=torch.long, device=stack.device)
    loss = partial(setup.make_loss, states, targets, stack.anatomy, True)
    (head,) = _seconds(setup, lambda: loss().absorb(unit.rows, weight, None))
    head *= len(setup.units.head)
    share = load.tokens / len(states)
    return share * (forward + head), share * (backward + head if unit.trained else backward)


def _layer_seconds(
    setup: Setup, layer: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor, room: torch.Tensor
) -> list[float]:
    tapes: list[Tape] = []

    def forward() -> None:
        tapes.append(Tape(hidden, passes_on=True))
        tapes[-1].record(layer, room)

    return _seconds(setup, forward, lambda: tapes.pop().play_back(hidden, room))


def _traffic_seconds(setup: Setup, layout: Layout) -> tuple[float, float]:
    """Scaled from a small unit that goes through the real code, in each home that is used."""
    forward = backward = 0.0
    on_disk = next((home for home in layout.homes.values() if home.is_disk), None)
    for home in set(layout.homes.values()):
        units = [unit for unit, unit_home in layout.homes.items() if unit_home is home]
        # On a device, a small unit would take as long as its launches.
        probed = min(layout.slot_size, _PROBED_ELEMENTS * (4 if home is Home.DEVICE else 1))
        load, receive, settle = _seconds_per_element(setup, home, probed)
        size, trained = sum(unit.size for unit in units), sum(unit.trained for unit in units)
        records = load * layout.record_size * layout.records_on_disk if home is on_disk else 0.0
        forward += load * (size - trained) + settle * trained + records
        backward += load * size + receive * trained + records
    return forward, backward


def _seconds_per_element(setup: Setup, home: Home, size: int) -> list[float]:
    unit = Unit("probe", [Part("probe", 0, (size,), 0, True)], aligned(size), aligned(size))
    device, update = setup.stack.device, Update(1e-5, 0)
    state, movers, buffer = UnitState(unit, home, setup.disk, device), Movers(device), allocate(unit.size)
    gradient = state.gradient.room(0, unit.size, allocate(unit.size)).fill_(1e-3)

    crosses = device.type != "cpu" and home is not Home.DEVICE
    on_device = torch.empty(unit.size, device=device)
    pinned = allocate(unit.size, crosses)
    staging, staged = (flat.view(setup.stack.dtype)[: unit.size] for flat in (pinned, on_device))

    def receive() -> None:
        if crosses:
            pinned.copy_(on_device)
        state.receive(gradient, ["probe"], buffer, update, movers)
        state.commit(update)

    def load() -> None:
        weights, _ = state.load(buffer, movers)
        if device.type != "cpu":
            movers.stage(weights, staging, staged)

    try:
        return [seconds / size for seconds in _seconds(setup, load, receive, load)]
    finally:
        movers.close()
