"""The ranks of a job, and the few things that they do together."""

import atexit
import contextlib
import datetime
import os
import socket
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

from intarsia.errors import CapacityError, InputError, IntarsiaError, WorkerError, summarize
from intarsia.training.arguments import choose_dtype
from intarsia.training.devices import training_device

_MESSAGE_BYTES = 1024


class Team:
    """It joins torchrun's processes unless the caller has.

    `control` is always gloo, with tensors on the host. Other groups carry tensors that are on `carrier`.
    """

    def __init__(self, device: str | torch.device | None, timeout_s: float) -> None:
        self.device = local_device(device)
        self._timeout, self._owns_world = datetime.timedelta(seconds=timeout_s), not dist.is_initialized()
        self._groups: list[dist.ProcessGroup] = []
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device)
        if self._owns_world and "RANK" not in os.environ:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        elif self._owns_world:
            with talking("The ranks could not meet"):
                dist.init_process_group("gloo", timeout=self._timeout)
            # torchrun's store outlives a world, and a second one would find the first one's addresses in it.
            self._owns_world = False
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.control = self.group(range(self.size), "gloo")
        self.devices = self.gather(str(self.device))
        self.backend = _backend_for(self.devices, self.gather(_identity(self.device)))
        self.carrier = torch.device("cpu") if self.backend == "gloo" else self.device

    def choose_dtype(self, precision: str | None) -> torch.dtype:
        """The default is bf16 only if it is every rank's."""
        dtype = choose_dtype(precision, self.device)
        return dtype if len(set(self.gather(str(dtype)))) == 1 or precision else torch.float32

    def group(self, ranks: Sequence[int], backend: str | None = None) -> dist.ProcessGroup:
        """All ranks must ask for it, members or not."""
        with talking("The ranks could not meet"):
            group = dist.new_group(list(ranks), self._timeout, backend or self.backend)
        if self.rank in ranks:
            self._groups.append(group)
        return group

    def exchange(self, tensor: torch.Tensor, collective: Callable[[torch.Tensor], object]) -> None:
        """Run a collective that works in place."""
        with talking():
            collective(carried := tensor.to(self.carrier))
        if carried is not tensor:
            tensor.copy_(carried)

    def total(self, values: Sequence[float]) -> list[float]:
        with talking():
            dist.all_reduce(sums := torch.tensor(values, dtype=torch.float64), group=self.control)
        return sums.tolist()

    def gather(self, text: str) -> list[str]:
        rows = torch.zeros(self.size, _MESSAGE_BYTES, dtype=torch.uint8)
        raw = text.encode(errors="replace")[:_MESSAGE_BYTES]
        rows[self.rank, : len(raw)] = torch.tensor(list(raw), dtype=torch.uint8)
        with talking():
            dist.all_reduce(rows, group=self.control)
        return [row.numpy().tobytes().rstrip(b"\0").decode(errors="replace") for row in rows]

    def insist_on_one(self, value: object, complaint: str) -> None:
        if len(set(self.gather(str(value)))) > 1:
            raise InputError(complaint)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on one rank it fails on all, and none is left waiting."""
        try:
            yield
        except (IntarsiaError, OSError) as error:
            if not isinstance(error, WorkerError):
                self.gather(f"{getattr(error, 'exit_status', 2)}{summarize(error)}")
            raise
        for rank, failure in enumerate(self.gather("")):
            if failure:
                kind = InputError if failure[0] == "2" else CapacityError
                raise kind(f"Rank {rank} failed: {failure[1:]}")

    def close(self) -> None:
        """This closes the connections, so that ranks which still wait for this one learn of it."""
        groups, self._groups = self._groups, []
        for group in [None] if self._owns_world else groups:
            if dist.is_initialized():
                dist.destroy_process_group(group)
        self._owns_world = False


def local_device(name: str | torch.device | None) -> torch.device:
    """Each process of a host takes the GPU of its own number."""
    device = training_device(name)
    if device.type == "cpu" or ":" in str(name):
        return device
    number, count = int(os.environ.get("LOCAL_RANK", device.index)), torch.accelerator.device_count()
    if number >= count:
        raise InputError(
            f"Local rank {number} has no GPU of its own, since this host has {count}. Start fewer processes, "
            f"or name a device for them to share, such as {device} or cpu."
        )
    return torch.device(device.type, number)


def _identity(device: torch.device) -> str:
    """The same for two ranks on one GPU, whatever number each knows it by."""
    if device.type == "cpu":
        return "cpu"
    properties = torch.get_device_module(device).get_device_properties(device)
    return f"{socket.gethostname()} {getattr(properties, 'uuid', device)}"


def _backend_for(devices: Sequence[str], identities: Sequence[str]) -> str:
    """NCCL and its like need a GPU of one kind for each rank. Gloo joins any ranks, through the host."""
    kinds = {torch.device(name).type for name in devices}
    if len(kinds) > 1 or len(set(identities)) < len(identities):
        return "gloo"
    backend = dist.Backend.default_device_backend_map.get(kinds.pop(), "gloo")
    return backend if dist.is_backend_available(backend) else "gloo"


@contextlib.contextmanager
def talking(what: str = "A rank has died or stalled") -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise WorkerError(f"{what} ({summarize(error)}). The job can't go on.") from error
