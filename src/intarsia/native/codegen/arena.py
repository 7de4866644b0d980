"""Where threads must wait for each other, and which buffers can share memory."""

from collections.abc import Mapping, Sequence

from intarsia.graph.sizes import evaluate
from intarsia.native.ir.steps import Step
from intarsia.native.ir.values import Buffer


def find_waits(steps: Sequence[Step]) -> list[bool]:
    """For each step, whether it reads something written since the last barrier."""
    waits, pending = [], set[Buffer]()
    for step in steps:
        waits.append(
            any(buffer in pending and (step.updates or buffer not in step.writes) for buffer in step.buffers)
        )
        pending = set(step.writes) if waits[-1] else pending.union(step.writes)
    return waits


def share_slots(steps: Sequence[Step], buffers: set[Buffer], sizes: Mapping[str, int]) -> list[list[Buffer]]:
    """Group buffers whose lives never overlap. A slot is as large as its largest tenant, at any shape."""
    lives: dict[Buffer, tuple[int, int]] = {}
    # Steps between two barriers run at once, so lives are counted in those phases.
    phase = 0
    for step, waits in zip(steps, find_waits(steps), strict=True):
        phase += waits
        for buffer in step.buffers:
            if buffer in buffers:
                lives[buffer] = (lives.get(buffer, (phase,))[0], phase)

    def nbytes(buffer: Buffer) -> int:
        return evaluate(buffer.numel, sizes) * buffer.dtype.itemsize

    slots: list[list[Buffer]] = []
    for buffer, (first, _) in lives.items():
        free = [slot for slot in slots if lives[slot[-1]][1] < first]
        if free:
            min(free, key=lambda slot: abs(nbytes(slot[-1]) - nbytes(buffer))).append(buffer)
        else:
            slots.append([buffer])
    return slots
