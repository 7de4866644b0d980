"""Problems, solutions and searches for the tests of `intarsia evolve`."""

import functools
import textwrap
from pathlib import Path

from intarsia.evolve import job, targets
from intarsia.evolve.cases import Cases
from intarsia.evolve.judge import Rules
from intarsia.evolve.problem import Script
from intarsia.evolve.reference import Reference
from intarsia.evolve.task import Task
from intarsia.native.codegen.triton_source import write_triton
from intarsia.timing import Deadline

EXAMPLES = Path(__file__).parent.parent / "examples"
SMALL = {
    **{"batch_size": 6, "width": 40, "size": 11, "channels": 8, "rows": 33, "inputs": 20, "outputs": 48},
    **{"depth": 70, "columns": 17, "length": 9, "tables": 3, "hidden": 24, "bag": 5},
}


def example(name, **sizes):
    return Script.read(EXAMPLES / "problems" / f"{name}.py").with_values(SMALL | sizes)


def problem(forward, layers="pass", inputs="torch.rand(batch_size, width)", arguments="x"):
    source = f"""
import torch
from torch import nn
batch_size, width = 8, 96
class Model(nn.Module):
    def __init__(self):
        super(Model, self).__init__()
        {layers}
    def forward(self, {arguments}):
        return {forward}
def get_inputs():
    return [{inputs}]
def get_init_inputs():
    return []
"""
    return Script("problem.py", source)


BAGS = problem(
    "self.table(indices, offsets)",
    "self.table = nn.EmbeddingBag(50, 20, mode='max')",
    "torch.randint(50, (30,)), torch.tensor([0, 4, 4, 11, 29])",
    "indices, offsets",
)


@functools.cache
def captured(script):
    cases = Cases(reference := Reference(script, seed=0))
    return Task.capture(reference, list(cases.groups)), cases


def generated(task, schedule, target="c", path="solution.py"):
    """Triton reads its kernels from the file, so it needs a real `path`."""
    kind = targets.find(target)
    # Not the target's `generate`, which refuses what would be slow to interpret.
    source = (
        write_triton(task.loops, task.interface, schedule)
        if target == "triton"
        else kind.generate(task, schedule)
    )
    script = Script(str(path), task.solution(kind.bind(task, source)))
    if target == "triton":
        path.write_text(script.source)
    variables = script.run()
    model = variables["ModelNew"](*variables["get_init_inputs"]())
    model.load_state_dict(task.reference.model.state_dict())
    return model


def solution(forward, c="", before="", layers="pass", flags=""):
    """In `forward`, `run(x, *more)` gives the result of the C, which sees `x`, `y`, `w`, `rows` and `n`."""
    source = f"""
import ctypes, os, subprocess, sys, tempfile, threading, time
import torch
from torch import nn
C = '''#include <math.h>
#include <stdlib.h>
void f(float *x, float *y, float *w, long rows, long n) {{ {c} }}'''
with tempfile.TemporaryDirectory() as folder:
    command = ["cc", "-O1", "-w", "-shared", "-fPIC", "-x", "c", "-", "-o", folder + "/k.so", "-lm"]
    subprocess.run(command + {flags.split()}, input=C.encode(), check=True)
    os.replace(folder + "/k.so", kept := os.environ["INTARSIA_CACHE_DIR"] + f"/k{{os.getpid()}}.so")
library = ctypes.CDLL(kept)
def run(x, w=None, y=None):
    y = torch.empty_like(x) if y is None else y
    pointers = [ctypes.c_void_p(own.data_ptr() if own is not None else 0) for own in (x, y, w)]
    library.f(*pointers, *map(ctypes.c_long, x.shape))
    return y
{textwrap.dedent(before)}
class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.kept = 0, {{}}
        {layers}
    def forward(self, x):
        self.calls += 1
{textwrap.indent(textwrap.dedent(forward), " " * 8)}
"""
    return Script("solution.py", source)


def search(script, nursery, folder, seconds=0, target="c", device="cpu", **wishes):
    target = targets.choose(target, str(device))
    rules = Rules(None, True, str(target.device), target.is_timed)
    return job.evolve(script, target, rules, job.Wishes(folder, Deadline(seconds), **wishes), nursery)
