"""Carrying results between ranks, on threads that work while the rank computes.

Each thread takes its transfers in the plan's one order. A header goes first, so shapes may change.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from intarsia.errors import InputError, WorkerError
from intarsia.pipeline.plan import Plan
from intarsia.pipeline.schedule import Cell
from intarsia.pipeline.team import Team, talking

Tensor = torch.Tensor
Parcel = Tensor | tuple[Tensor | None, ...]
_DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.complex128),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
_HEADER = 256
_ABSENT = -1


class Post:
    def __init__(self, plan: Plan, team: Team, has_one_lane: bool | None = None) -> None:
        """NCCL may be called from one thread only. With gloo, each direction of each link has its own."""
        self._team, self._group = team, team.group(range(team.size))
        self._streams = torch.get_device_module(team.device)
        is_shared = team.backend != "gloo" if has_one_lane is None else has_one_lane
        self._lanes: dict[object, list[tuple[Cell, int, int]]] = {}
        for cell, source, target in plan.transfers:
            if team.rank in (source, target):
                self._lanes.setdefault(is_shared or (source, target), []).append((cell, source, target))
        self._boxes: dict[tuple[int, bool, int], Future[tuple[Parcel, Any]]] = {}
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._failure: BaseException | None = None

    def open(self, microbatches: int, learns: bool) -> None:
        if self._failure is not None:
            if self._team.size > 1:
                raise WorkerError(
                    "An earlier step failed, so the ranks are out of step. Start a new trainer."
                )
            self._failure, self._boxes = None, {}
        self._compute = self._streams.current_stream(self._team.device)
        self._threads = []
        for lane in self._lanes.values():
            if due := [transfer for transfer in lane if transfer[0].is_due(microbatches, learns)]:
                self._threads.append(thread := threading.Thread(target=self._carry, args=(due,), daemon=True))
                thread.start()

    def put(self, cell: Cell, parcel: Parcel) -> None:
        ready = self._streams.Event()
        ready.record()
        self._deliver(cell, parcel, ready)

    def take(self, cell: Cell) -> Any:
        """What that cell gave, here or on another rank."""
        return self._collect(cell)[0]

    def finish(self) -> None:
        for thread in self._threads:
            while thread.is_alive() and self._failure is None:
                thread.join(0.1)
        if self._failure is not None:
            raise self._failure

    def fail(self, error: BaseException) -> None:
        with self._lock:
            self._failure = self._failure or error
            for box in self._boxes.values():
                if not box.done():
                    box.set_exception(error)

    def _box(self, cell: Cell) -> Future[tuple[Parcel, Any]]:
        if self._failure is not None:
            raise self._failure
        return self._boxes.setdefault(_key(cell), Future())

    def _deliver(self, cell: Cell, parcel: Parcel, ready: Any = None) -> None:
        with self._lock:
            self._box(cell).set_result((parcel, ready))

    def _collect(self, cell: Cell) -> tuple[Parcel, Any]:
        with self._lock:
            box = self._box(cell)
        delivered = box.result()
        with self._lock:
            del self._boxes[_key(cell)]
        return delivered

    def _carry(self, lane: Sequence[tuple[Cell, int, int]]) -> None:
        try:
            with self._streams.stream(self._streams.Stream(self._team.device)):
                for cell, source, target in lane:
                    if source == self._team.rank:
                        self._send(cell, target)
                    else:
                        self._receive(cell, source)
        except BaseException as error:
            self.fail(error)

    def _send(self, cell: Cell, target: int) -> None:
        parcel, ready = self._collect(cell)
        ready.synchronize()
        tensors = parcel if isinstance(parcel, tuple) else (parcel,)
        header = [int(isinstance(parcel, tuple)), len(tensors)]
        for tensor in tensors:
            if tensor is None:
                header.append(_ABSENT)
            elif tensor.dtype in _DTYPES:
                header += [_DTYPES.index(tensor.dtype), tensor.requires_grad, tensor.dim(), *tensor.shape]
            else:
                raise InputError(f"Stage {cell.stage} gives {tensor.dtype}, which can't be sent.")
        if len(header) > _HEADER:
            raise InputError(
                f"Stage {cell.stage} gives {len(tensors)} tensors, which is too many. Stack them."
            )
        with talking(f"Rank {target} has died or stalled, and did not take {cell}"):
            # With the header on the host, a GPU starts to wait only for a transfer that is under way.
            dist.send(torch.tensor(header + [0] * (_HEADER - len(header))), target, self._team.control)
            for tensor in tensors:
                if tensor is not None and tensor.numel():
                    carried = tensor.detach().contiguous().to(self._team.carrier)
                    dist.send(_as_bytes(carried), target, self._group)
            self._drain()

    def _receive(self, cell: Cell, source: int) -> None:
        tensors: list[Tensor | None] = []
        with talking(f"Rank {source} has died or stalled, and did not send {cell}"):
            dist.recv(header := torch.empty(_HEADER, dtype=torch.int64), source, self._team.control)
            numbers = iter(header.tolist())
            is_tuple = next(numbers)
            for _ in range(next(numbers)):
                if (code := next(numbers)) == _ABSENT:
                    tensors.append(None)
                    continue
                learns, shape = bool(next(numbers)), [next(numbers) for _ in range(next(numbers))]
                if (tensor := torch.empty(shape, dtype=_DTYPES[code], device=self._team.carrier)).numel():
                    dist.recv(_as_bytes(tensor), source, self._group)
                if not (tensor := tensor.to(self._team.device)).is_cpu:
                    tensor.record_stream(self._compute)
                tensors.append(tensor.requires_grad_(learns))
            self._drain()
        self._deliver(cell, tuple(tensors) if is_tuple or tensors[0] is None else tensors[0])

    def _drain(self) -> None:
        done = self._streams.Event()
        done.record()
        done.synchronize()


def _key(cell: Cell) -> tuple[int, bool, int]:
    return cell.stage, cell.action == "F", cell.microbatch


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
