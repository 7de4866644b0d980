"""C for this machine's processor."""

import pprint
from collections.abc import Mapping

import torch

from intarsia.evolve.targets import Target
from intarsia.evolve.task import Task, listed, string_literal
from intarsia.hardware import cpu
from intarsia.native import c_kernel, library, toolchain
from intarsia.native.codegen.source import write_c
from intarsia.native.codegen.tuning import OPTIONS, Schedule
from intarsia.native.targets import instruction_sets


class C(Target):
    name, language, filename, knobs, has_profile = "c", "c", "kernel.c", tuple(OPTIONS), True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._instructions = instruction_sets()[0]

    def require(self) -> None:
        toolchain.compiler(openmp=True)

    def generate(self, task: Task, schedule: Schedule) -> str:
        assert task.loops is not None
        threads = torch.get_num_threads()
        return write_c(task.loops, task.interface, schedule, self._instructions.lanes, threads)

    def instructions(self, task: Task) -> str:
        tensors = listed([*task.interface.arguments, *task.interface.results])
        sizes = ", ".join(f"{name} is {size}" for name, size in task.sizes.items())
        macros = f"The sizes are macros, and other values are tested too. It is timed where {sizes}. "
        return (
            f"Write one C file for {cpu().model}, with {self._instructions.name} and "
            f"{torch.get_num_threads()} threads of OpenMP. It starts with `{c_kernel.INCLUDE}`, "
            f"which brings in math.h, omp.h and the type i64, and defines this function, which returns "
            f"0:\n\n{task.interface.prototype}\n\nAll tensors are dense and row-major:\n{tensors}\n\n"
            + (macros if sizes else "")
            + "For scratch memory, define `i64 scratch_bytes(void)`. Call no library but libm."
        )

    def bind(self, task: Task, source: str) -> str:
        return (
            f"from intarsia.evolve import CKernel\n\nSOURCE = {string_literal(source)}\n"
            f"HEADER = {string_literal(c_kernel.header())}\n"
            f"INTERFACE = {pprint.pformat(task.interface.to_dict(), width=110, sort_dicts=False)}\n"
            f"KERNEL = CKernel(SOURCE, HEADER, INTERFACE, {self._instructions.name!r})\n"
        )

    def build(self, task: Task, source: str) -> None:
        interface = task.interface.to_dict()
        c_kernel.CKernel(source, c_kernel.header(), interface, self._instructions.name)._compile(task.sizes)

    def companions(self) -> Mapping[str, str]:
        return {"intarsia.h": self._instructions.defines + c_kernel.header()}

    def offer(self, task: Task, source: str) -> bool:
        return library.add(task.graph, task.weights, source, task.interface, self._instructions.name)


TARGET = C
