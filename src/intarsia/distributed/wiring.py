"""Which values each stage sends where, and which stages it waits for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from intarsia.distributed.switchboard import CALLER
from intarsia.graph.entry import Entry
from intarsia.graph.ir import Graph


@dataclass
class Wiring:
    """`sends` pairs peers with the names that go to them. `keeps` maps each state to its next value."""

    number: int
    after: list[int] = field(default_factory=list)
    sends: list[tuple[int, list[str]]] = field(default_factory=list)
    keeps: dict[str, str] = field(default_factory=dict)


def state_updates(entry: Entry) -> dict[str, str]:
    """Each input that is kept between calls, and the value that takes its place after one."""
    graph = entry.graph
    written = dict(zip(entry.writes, graph.outputs[len(entry.result_dtypes) :], strict=True))
    state = enumerate(graph.inputs[len(entry.input_dtypes) :], len(entry.input_dtypes))
    return {name: written.get(index, name) for index, name in state}


def returned_values(entry: Entry) -> list[str]:
    """The outputs that the caller needs: the results, and the new values of its own tensors."""
    outputs, count = entry.graph.outputs, len(entry.result_dtypes)
    written = zip(entry.writes, outputs[count:], strict=True)
    return [*outputs[:count], *(name for index, name in written if index < len(entry.input_dtypes))]


def wire(entry: Entry, regions: Sequence[Graph], devices: Sequence[int]) -> Mapping[int, Wiring]:
    """The wiring of each stage, and of the caller. A first stage with no nodes is where the inputs arise."""
    wirings = {number: Wiring(number) for number in range(CALLER, len(regions))}
    device_of = {CALLER: CALLER, **dict(enumerate(devices))}
    updates, inputs = state_updates(entry), entry.graph.inputs[: len(entry.input_dtypes)]
    makers = dict.fromkeys(inputs, CALLER)
    makers |= {name: number for number, region in enumerate(regions) for name in region.outputs}
    for name, new in updates.items():
        users = (n for n, region in enumerate(regions) if name in region.inputs or new in region.outputs)
        makers[name] = next(users, len(regions) - 1)
        wirings[makers[name]].keeps[name] = new
    sent: dict[int, dict[int, dict[str, None]]] = {number: {} for number in wirings}

    def connect(maker: int, reader: int, *names: str) -> None:
        if maker != reader:
            sent[maker].setdefault(device_of[reader], {}).update(dict.fromkeys(names))
            wirings[reader].after = sorted({*wirings[reader].after, maker})

    if not regions[0].nodes:
        connect(CALLER, 0, *inputs)
        makers |= dict.fromkeys(inputs, 0)
    for number, region in enumerate(regions):
        for name in (*region.inputs, *wirings[number].keeps.values()):
            if name in makers:
                connect(makers[name], number, name)
        if not wirings[number].after:
            connect(CALLER, number)
    for name in returned_values(entry):
        if name in makers and name not in inputs:
            connect(makers[name], CALLER, name)
    for number in range(len(regions)):
        if not sent[number]:
            connect(number, CALLER)
    for number, wiring in wirings.items():
        wiring.sends = [(peer, list(names)) for peer, names in sent[number].items()]
    return wirings
