"""What `torch.cuda.CUDAGraph` is to CUDA."""

import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stand_in

_thread = threading.local()


def is_capturing():
    return getattr(_thread, "is_capturing", False)


class Graph(TorchDispatchMode):
    """A replay runs the recorded kernels on the recorded tensors, and none of the Python between them."""

    def capture_begin(self, pool=None):
        if torch.accelerator.current_stream().stream_id == 0:
            raise RuntimeError("Graphs must be captured on a non-default stream.")
        self._kernels, _thread.is_capturing = [], True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        _thread.is_capturing = False
        # On a GPU, capturing runs nothing.
        for *_, results in self._kernels:
            for result in results:
                result.fill_(torch.nan if result.is_floating_point() else 1)

    def pool(self):
        return 0, 1

    @torch.inference_mode()
    def replay(self):
        for function, args, kwargs, results in self._kernels:
            for kept, result in zip(results, _made(function(*args, **kwargs), args, kwargs), strict=True):
                kept.copy_(result)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        before = stand_in.counts()
        result = function(*args, **(kwargs or {}))
        if (spent := stand_in.counts() - before).synchronizations or spent.to_device or spent.to_host:
            raise torch.AcceleratorError(f"{function}: operation not permitted when stream is capturing")
        self._kernels.append((function, args, kwargs or {}, _made(result, args, kwargs)))
        return result


def _made(result, *operands):
    """The results that are no views of an operand."""
    known = {x.untyped_storage().data_ptr() for x in tree_leaves(operands) if torch.is_tensor(x)}
    return [
        x for x in tree_leaves(result) if torch.is_tensor(x) and x.untyped_storage().data_ptr() not in known
    ]
