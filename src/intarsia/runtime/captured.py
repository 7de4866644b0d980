"""Replaying an accelerator's kernels from a captured graph, such as a CUDA graph, with one launch."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from intarsia.backends.base import Compiled
from intarsia.graph import operators
from intarsia.graph.ir import Graph, Node
from intarsia.hardware.memory import collector_paused

_CAPTURING = threading.Lock()
_MOST_SHAPES = 128
# The kept inputs and outputs of all shapes may take this share of the memory that was free at first.
_MOST_MEMORY = 0.1
# These copy to the host, or from it, whatever the shapes.
_WAITING = operators.aten("""
    _grouped_mm _linalg_eigh _linalg_svd histc istft linalg_eig linalg_lstsq linalg_matrix_exp linalg_pinv
""")


def graph_class(device: torch.device) -> Any:
    """Such as `torch.cuda.CUDAGraph`, or None."""
    return getattr(torch.get_device_module(device), f"{device.type.upper()}Graph", None)


def capture_refusal(graph: Graph) -> str | None:
    """A replay runs no Python, so nothing may need the host between two kernels."""
    if graph_class(graph.device) is None:
        return f"{graph.device.type} devices have no captured graphs"
    for node in graph.nodes:
        is_typed = all(name in graph.types for name in (*node.inputs, *node.outputs))
        if operators.is_custom(node.op):
            return f"{node.kind} may run Python"
        if node.kind in operators.RANDOM:
            return "capturing would draw random numbers of its own"
        if not is_typed or _writes_by_mask(node, graph) or node.kind in _WAITING | operators.ASSERTIONS:
            return f"{node.kind} waits for the device"
    return None


def _writes_by_mask(node: Node, graph: Graph) -> bool:
    return node.kind == "aten.index_put" and any(graph.types[n].dtype == torch.bool for n in node.inputs)


@contextlib.contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """cuBLAS must take its workspace from the graph's own memory: anyone may free the one that it has.

    And the collector must rest, since destroying an earlier graph would break the capture.
    """
    forget = torch._C._cuda_clearCublasWorkspaces if device.type == "cuda" else lambda: None
    with _CAPTURING, collector_paused():
        forget()
        try:
            yield
        finally:
            forget()


@dataclass(frozen=True)
class _Recording:
    graph: Any
    inputs: list[Tensor]
    outputs: Sequence[Tensor]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.inputs, *self.outputs))


class Captured:
    """A shape is captured at its second call, so that one that never returns costs nothing.

    All shapes share their working memory, so calls take turns, and results are copied out.
    """

    def __init__(self, run: Compiled, device: torch.device) -> None:
        self._run, self._device = run, device
        self._recordings: OrderedDict[tuple[int, ...], _Recording | None] = OrderedDict()
        self._lock = threading.Lock()
        self._side, self._last_use = torch.Stream(device), torch.Event(device)
        self._last_stream: torch.Stream | None = None
        self._room = _MOST_MEMORY * torch.accelerator.get_memory_info(device)[0]
        self._is_capturing = torch.get_device_module(device).is_current_stream_capturing

    def __call__(self, inputs: Sequence[Tensor], sizes: Mapping[str, int]) -> Sequence[Tensor]:
        if self._is_capturing():
            return self._run(inputs, sizes)  # The caller records a graph of its own.
        key = tuple(sizes.values())
        with self._lock:
            if key not in self._recordings:
                self._keep(key, None)
                return self._run(inputs, sizes)
            stream = torch.accelerator.current_stream(self._device)
            if self._last_stream is not None and stream != self._last_stream:
                stream.wait_event(self._last_use)
            if (recording := self._recordings[key]) is None:
                self._keep(key, recording := self._record(inputs, sizes, stream))
            for kept, given in zip(recording.inputs, inputs, strict=True):
                kept.copy_(given)
            recording.graph.replay()
            results = [output.clone() for output in recording.outputs]
            self._last_use.record(stream)
            self._last_stream = stream
            self._recordings.move_to_end(key)
            return results

    @torch.inference_mode(False)
    @torch.no_grad()
    def _record(self, inputs: Sequence[Tensor], sizes: Mapping[str, int], stream: torch.Stream) -> _Recording:
        kept, graph = [tensor.clone() for tensor in inputs], graph_class(self._device)()
        pool = next((other.graph.pool() for other in self._recordings.values() if other), None)
        # Libraries set themselves up for each thread, which they can't while capturing.
        self._run(kept, sizes)
        self._side.wait_stream(stream)
        # Other threads may go on using the device.
        options = {"capture_error_mode": "thread_local"} if self._device.type == "cuda" else {}
        with self._side, _undisturbed(self._device):
            graph.capture_begin(pool=pool, **options)
            try:
                outputs = self._run(kept, sizes)
            finally:
                graph.capture_end()
                stream.wait_stream(self._side)
        return _Recording(graph, kept, outputs)

    def _keep(self, key: tuple[int, ...], recording: _Recording | None) -> None:
        recordings = self._recordings
        recordings[key] = recording
        recordings.move_to_end(key)
        while len(recordings) > _MOST_SHAPES or (
            len(recordings) > 1 and sum(kept.nbytes for kept in recordings.values() if kept) > self._room
        ):
            if next(iter(recordings.values())):
                self._last_use.synchronize()  # Another stream may still be reading its memory.
            recordings.popitem(last=False)
