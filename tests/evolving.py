"""Problems, solutions and searches for the tests of `intarsia evolve`."""

import textwrap
from pathlib import Path

from intarsia.evolve import job, targets
from intarsia.evolve.judge import Rules
from intarsia.evolve.problem import Script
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
