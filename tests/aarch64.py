"""Running the native kernels on an emulated Arm core."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from intarsia import files
from intarsia.graph.sizes import evaluate
from intarsia.native import packed_weights, toolchain
from intarsia.native.image import encode
from intarsia.native.ir.steps import Function, Weights
from intarsia.native.lowering import lower
from intarsia.native.program import GENERATED_HEADERS
from intarsia.native.targets import TARGETS

TRIPLE = "aarch64-linux-gnu.2.17"
# The best instruction set that each core has.
CORES = {"neon": "cortex-a53", "neon_dot": "neoverse-n1", "neon_i8mm": "neoverse-v1"}
# conda-forge's qemu-user, which brings a C library. Debian 12's has no Neoverse V1.
QEMU = shutil.which("qemu-execve-aarch64")
needs_qemu = pytest.mark.skipif(not QEMU, reason="needs qemu-execve-aarch64, from conda-forge")
_RUNNER = Path(__file__).with_name("aarch64_runner.c").read_text()
_PAGE = 4096


def run_on(core, *command, **settings):
    libraries = Path(QEMU).resolve().parents[1] / "aarch64-conda-linux-gnu" / "sysroot"
    command = [QEMU, "-cpu", core, "-L", libraries, *command]
    return subprocess.run(command, capture_output=True, text=True, check=False, **settings)


def _built(source, target, *flags):
    def link(path):
        compiled = toolchain.compile_object(target.defines + source, TRIPLE, "-fPIC", *target.flags.split())
        toolchain.link([compiled], TRIPLE, path, "-lm", *flags)

    return files.cached_file("kernels", f"{files.digest(source, target.defines, flags)}.aarch64", link)


@functools.cache
def _runner_and_kernels(target, sources=toolchain.LIBRARY_FILES):
    runner = _built(toolchain.c_source("program.c") + _RUNNER, TARGETS["portable"], "-ldl")
    return runner, _built(toolchain.c_source(*sources), target, "-shared")


def self_test(target, core):
    return run_on(core, *_runner_and_kernels(target))


class EmulatedProgram:
    """As `Program`, on the least core that has the target. Its weights are packed on this machine."""

    def __init__(self, region, precisions, target, sources=toolchain.LIBRARY_FILES):
        self.lowered, self._target, self._sources = lower(region, precisions, target), target, sources
        weights = [a for step in self.lowered.steps for a in step.arguments if isinstance(a, Weights)]
        packed = (
            packed_weights.pack(weights, packed_weights.packing_library(target), target) if weights else {}
        )
        self._image = encode(self.lowered, packed, region.typical_sizes)

    def __call__(self, inputs, sizes):
        image, (runner, kernels) = self._image, _runner_and_kernels(self._target, self._sources)
        generated = kernels
        if sources := {link.source for link in image.links if isinstance(link, Function)} - {""}:
            source = toolchain.c_source(*GENERATED_HEADERS) + "".join(sorted(sources))
            generated = _built(source, self._target, "-shared")
        inputs = [tensor.contiguous() for tensor in inputs]
        outputs = [
            torch.ones([evaluate(size, sizes) for size in shape], dtype=buffer.dtype)
            for buffer, shape in self.lowered.outputs
        ]
        code = torch.frombuffer(bytearray(image.code), dtype=torch.uint8)
        symbols = torch.tensor([sizes[name] for name in image.symbols], dtype=torch.int64)
        with tempfile.TemporaryDirectory() as folder:
            words = [
                item.name if isinstance(item, Function) else _write(Path(folder, str(place)), item)
                for place, item in enumerate([code, symbols, *inputs, *outputs, *image.links])
            ]
            done = run_on(CORES[self._target.name], runner, kernels, generated, *words)
            assert done.returncode == 0, done.stderr
            for output, path in zip(outputs, words[2 + len(inputs) :], strict=False):
                _bytes(output)[:] = memoryview(path.read_bytes())[-output.nbytes % _PAGE :]
        return outputs


def _bytes(tensor):
    """As they lie, since kernels know a constant's strides."""
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided([span if tensor.numel() else 0], [1]).view(torch.uint8).numpy()


def _write(stem, tensor):
    data = _bytes(tensor).tobytes()
    path = stem.with_suffix(f".{len(data)}")
    path.write_bytes(bytes(-len(data) % _PAGE) + data)
    return path
