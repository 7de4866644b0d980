"""Where everything goes, so that the peak stays within the budget. Only numbers come in and go out."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from intarsia.errors import CapacityError
from intarsia.finetune.footprint import Footprint
from intarsia.finetune.movers import BUFFERS_EACH, count_movers
from intarsia.finetune.rates import Rates
from intarsia.finetune.state import Home
from intarsia.finetune.storage import PAGE
from intarsia.finetune.units import Unit, Units
from intarsia.training.tensors import PIECE
from intarsia.units import format_bytes

# Slots for weights and for gradients, from most overlap to none.
_WINDOWS = ((3, 2), (2, 2), (2, 1), (1, 1))
_EFFICIENT_TOKENS = 512
# The peak may pass its prediction by a little, and must not pass the budget.
_USABLE = 0.95
# These are fitted to measured peaks. glibc can't reuse every block that is freed.
_HEAP_SLACK = 2.2
_HEAP_OVERSHOOT = 0.3
_LIBRARY_BYTES = 90 * 2**20
_GRAPH_BYTES = 2**17
_LIVE_STATES = 9


@dataclass(frozen=True)
class Load:
    """A step's tokens and rows, its longest row, and the tokens of its largest microbatch."""

    tokens: int = 1
    rows: int = 1
    length: int = 1
    widest: int = 1

    @classmethod
    def of(cls, rows: int, length: int, microbatches: int) -> "Load":
        return cls(rows * length * microbatches, rows * microbatches, length, rows * length)

    def covering(self, other: "Load") -> "Load":
        return Load(*map(max, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class Room:
    """`base` is what the process holds without the trainer. With no `device`, the host computes."""

    host: int
    base: int
    disk: int
    device: int | None = None


@dataclass(frozen=True)
class Needs:
    units: Units
    footprint: Footprint
    itemsize: int
    logits: int
    clips: bool
    rates: Callable[[], Rates]
    fused_loss_bytes: int = 0


@dataclass(frozen=True)
class Layout:
    """Sizes are in elements. Larger microbatches than `most_tokens` are cut between their rows.

    A record holds a block's input, and `kept_share` of its costly results. If the layout `is_resident`, all
    the state and the inputs stay on the device, so there are no records and nothing crosses the bus.
    """

    load: Load
    slots: int
    gradient_slots: int
    slot_size: int
    gradient_size: int
    record_size: int
    has_buffers: bool
    is_staged: bool
    most_tokens: int
    kept_share: float
    records_on_disk: int
    homes: Mapping[Unit, Home]
    recorded: tuple[Unit, ...]
    heap_bytes: int
    host_bytes: int
    device_bytes: int
    is_resident: bool = False

    @property
    def likely_host_bytes(self) -> int:
        """Libraries seldom take all their allowance, and a heap passes its own before it is trimmed."""
        overshoot = _HEAP_OVERSHOOT * (self.heap_bytes - _LIBRARY_BYTES)
        return int(self.host_bytes - _LIBRARY_BYTES / 2 + overshoot)

    @property
    def disk_bytes(self) -> int:
        state = sum(home.bytes_for(unit) for unit, home in self.homes.items() if home.is_disk)
        return state + 4 * self.record_size * self.records_on_disk

    def state_bytes(self) -> dict[str, int]:
        totals = dict.fromkeys(("device", "ram", "disk"), 0)
        for unit, home in self.homes.items():
            totals["disk" if home.is_disk else home.value] += home.bytes_for(unit)
        return totals


def arrange(needs: Needs, load: Load, room: Room) -> Layout:
    """Overlap comes first, then whole microbatches, and what is left keeps state off the disk."""
    if room.device is not None and _fits(resident := _resident(needs, load, room), room):
        return resident
    bare = [_bare(needs, load, room, choice) for choice in _choices(needs, load)]
    for layout in (_fill(candidate, room) for candidate in bare if _fits(candidate, room)):
        if not layout.disk_bytes:
            return layout
        if layout.has_buffers and (not layout.kept_share or _storing_pays(layout, needs, room)):
            return _with_second_copies(layout, needs, room)
    least = bare[-1]
    shape = f" for {load.tokens:,} tokens a step in rows of {load.length:,}" if load.tokens > 1 else ""
    if least.host_bytes <= _USABLE * room.host:
        raise CapacityError(
            f"The device has {format_bytes(room.device or 0)} free, and needs "
            f"{format_bytes(least.device_bytes / _USABLE)}{shape}. Use shorter rows, or fewer."
        )
    raise CapacityError(
        f"A memory budget of {format_bytes(room.host)} is too small{shape}. Give at least "
        f"{least.host_bytes / _USABLE / 2**20 + 16:.0f}MiB, of which Python and its libraries take "
        f"{format_bytes(room.base + _LIBRARY_BYTES)}.{' Or use shorter rows, or fewer.' if shape else ''}"
    )


class _Choice(NamedTuple):
    window: tuple[int, int]
    tokens: int
    kept_share: float
    has_buffers: bool


def _choices(needs: Needs, load: Load) -> Iterator[_Choice]:
    """Best first. If nothing has to stay on disk, the window takes no memory."""
    limits = [load.widest]
    while limits[-1] > load.length:
        limits.append(max(limits[-1] // 2, load.length))
    for share in (1, 0.5, 0) if needs.footprint.kept_bytes else (0,):
        yield from (_Choice(_WINDOWS[0], load.widest, share, has_buffers) for has_buffers in (False, True))
    for least in (min(_EFFICIENT_TOKENS, load.widest), 0):
        for window in _WINDOWS:
            yield from (_Choice(window, tokens, 0, True) for tokens in limits if tokens >= least)


def _bare(needs: Needs, load: Load, room: Room, choice: _Choice) -> Layout:
    """With everything on disk."""
    units, footprint = needs.units, needs.footprint
    (slots, gradient_slots), tokens, kept_share, has_buffers = choice
    size, trained = max(unit.size for unit in units.all), max(unit.trained for unit in units.all)
    record = footprint.record_size(load.tokens, kept_share) + 2 * PAGE * load.rows
    recorded = tuple(units.blocks[max(units.lowest_trained - 1, 0) :])
    live = _LIVE_STATES * footprint.hidden_bytes * load.tokens + footprint.shared.at(load.tokens, load.length)
    logits = 12 * min(needs.logits, load.tokens * len(units.head[0].rows))
    heap = int(_HEAP_SLACK * max(footprint.working_bytes(tokens, load.length), logits) + live)
    graphs = _GRAPH_BYTES * len(recorded) * min(load.rows, 2 * load.tokens // tokens)
    movers = 4 * min(PIECE, trained) * (2 + BUFFERS_EACH * count_movers() if has_buffers else 2)
    host, device = room.base + _LIBRARY_BYTES + graphs + movers, 0
    is_staged = room.device is not None or needs.itemsize != 4
    staged = slots * size * needs.itemsize if is_staged else 0
    if room.device is None:
        host += heap + staged
        if has_buffers:
            host += 4 * (slots * (size + record) + gradient_slots * trained)
    else:
        host += slots * (4 * size + _pinned(size * needs.itemsize) + _pinned(4 * record))
        host += gradient_slots * _pinned(4 * trained)
        device = heap + staged + 4 * gradient_slots * trained + needs.fused_loss_bytes
    homes = dict.fromkeys(units.all, Home.DISK)
    heap = heap if room.device is None else 0
    return Layout(
        load,
        slots,
        gradient_slots,
        size,
        trained,
        record,
        has_buffers,
        is_staged,
        tokens,
        kept_share,
        len(recorded),
        homes,
        recorded,
        heap + graphs + _LIBRARY_BYTES,
        host,
        device,
    )


def _resident(needs: Needs, load: Load, room: Room) -> Layout:
    layout = _bare(needs, load, room, _Choice(_WINDOWS[0], load.widest, 0, has_buffers=False))
    state = sum(map(Home.DEVICE.bytes_for, layout.homes))
    inputs = 4 * layout.record_size * len(layout.recorded)
    return replace(
        layout,
        homes=dict.fromkeys(layout.homes, Home.DEVICE),
        records_on_disk=0,
        host_bytes=room.base + layout.heap_bytes + 8 * PIECE,
        device_bytes=layout.device_bytes + state + inputs - 4 * layout.gradient_slots * layout.gradient_size,
        is_resident=True,
    )


def _pinned(size: int) -> int:
    """PyTorch rounds pinned memory up to a power of two."""
    return 1 << (size + 4 * PAGE - 1).bit_length()


def _fits(layout: Layout, room: Room) -> bool:
    return layout.host_bytes <= _USABLE * room.host and layout.device_bytes <= _USABLE * (room.device or 0)


def _fill(layout: Layout, room: Room) -> Layout:
    """A record saves more traffic for its size than state does. A step can't prefetch its first units."""
    spare = int(_USABLE * room.host - layout.host_bytes)
    count = min(spare // (4 * layout.record_size), len(layout.recorded))
    host_bytes = layout.host_bytes + 4 * layout.record_size * count
    layout = replace(layout, host_bytes=host_bytes, records_on_disk=len(layout.recorded) - count)
    for unit in sorted(layout.homes, key=lambda unit: unit.size > PIECE):
        size, homes = Home.RAM.bytes_for(unit), layout.homes
        in_ram = replace(layout, host_bytes=layout.host_bytes + size, homes={**homes, unit: Home.RAM})
        aboard = replace(layout, device_bytes=layout.device_bytes + size, homes={**homes, unit: Home.DEVICE})
        candidates = [in_ram] if room.device is None else [aboard, in_ram]
        layout = next((candidate for candidate in candidates if _fits(candidate, room)), layout)
    return layout


def _storing_pays(layout: Layout, needs: Needs, room: Room) -> bool:
    """Keeping results saves about one pass in four, unless the disk is what the step waits for."""
    if layout.disk_bytes > room.disk / 2:
        return False
    rates = needs.rates()
    one_pass_s = 2 * needs.units.parameters() * layout.load.tokens / rates.flops_per_s
    # State is read and written once, and its weights are read once more.
    return 2 * layout.disk_bytes / rates.disk_bytes_per_s < 4 * one_pass_s


def _with_second_copies(layout: Layout, needs: Needs, room: Room) -> Layout:
    """For as many units as the disk has room for."""
    homes, spare = dict(layout.homes), _USABLE * room.disk - layout.disk_bytes
    for unit, home in layout.homes.items():
        extra = Home.DISK_TWICE.bytes_for(unit) - home.bytes_for(unit)
        if home is Home.DISK and not needs.clips and 0 < extra <= spare:
            homes[unit], spare = Home.DISK_TWICE, spare - extra
    return replace(layout, homes=homes)
