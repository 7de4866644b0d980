"""Triton. On the CPU, kernels run in its interpreter, which checks them and can't time them."""

import importlib.util

import torch

from intarsia.errors import InputError
from intarsia.evolve.targets import Target
from intarsia.evolve.task import Task, listed
from intarsia.hardware.accelerators import model_of
from intarsia.native.codegen.triton_source import write_triton
from intarsia.native.codegen.tuning import Schedule

_MOST_INTERPRETED = 10**8


class Triton(Target):
    name, language, filename, knobs = "triton", "python", "kernel.py", ("block", "depth", "tile")
    device_types = ("cuda", "xpu", "cpu")

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.is_timed = device.type != "cpu"

    def require(self) -> None:
        # Importing it here would decide too early whether it interprets.
        if importlib.util.find_spec("triton") is None:
            raise InputError(
                'Triton is missing. Add --target c, or in Intarsia\'s folder run: pip install ".[triton]"'
            )

    def generate(self, task: Task, schedule: Schedule) -> str:
        assert task.loops is not None
        work = sum(task.loops.typical(nest.work) for nest in task.loops.nests)
        if not self.is_timed and work > _MOST_INTERPRETED:
            raise InputError(
                f"On the CPU, Triton's interpreter would take minutes for this problem's "
                f"{work:,} steps. Make it {-(-work // _MOST_INTERPRETED)} times smaller with --set."
            )
        return write_triton(task.loops, task.interface, schedule)

    def instructions(self, task: Task) -> str:
        arguments, results = listed(task.interface.arguments), listed(task.interface.results)
        names = ", ".join(argument.name for argument in task.interface.arguments)
        timing = f" It is timed on {model_of(self.device)}, with its launches." if self.is_timed else ""
        return (
            f"Write one Python file with Triton kernels and the function `kernel({names})`, which "
            f"launches them. Its arguments are contiguous tensors:\n{arguments}\n\nIt returns a list of new "
            f"tensors:\n{results}\n\nRead the sizes from the tensors, since several shapes are "
            f"tested. Use PyTorch only to allocate.{timing}"
        )

    def bind(self, task: Task, source: str) -> str:
        return f"\n{source}\n\ndef KERNEL(*tensors):\n    return kernel(*[t.contiguous() for t in tensors])\n"


TARGET = Triton
