"""What a solution's process is given: a few settings, the installed software and a folder of its own."""

import ast
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from intarsia.errors import BackendError, InputError
from intarsia.evolve import confinement
from intarsia.evolve.confinement import Access
from intarsia.evolve.problem import Script, is_script
from intarsia.native import toolchain

_PACKAGE = Path(__file__).parent.parent
_TOOL_SETTINGS = (
    *("PATH", "LD_LIBRARY_PATH", "CC", "CXX", "LANG", "LC_ALL", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE"),
    *("INTARSIA_ISA", "ATEN_CPU_CAPABILITY", "CUDA_HOME", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
    *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "TORCH_CUDA_ARCH_LIST", "INTARSIA_CACHE_SIZE"),
    *("TRITON_PTXAS_PATH", "TRITON_LIBCUDA_PATH", "TRITON_LIBHIP_PATH", "ZE_AFFINITY_MASK"),
    *("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "OMP_PROC_BIND", "OMP_PLACES", "OMP_DYNAMIC", "OMP_STACKSIZE"),
    *("GOMP_SPINCOUNT", "GOMP_CPU_AFFINITY", "KMP_AFFINITY", "KMP_BLOCKTIME", "MKL_NUM_THREADS"),
    *("OPENBLAS_NUM_THREADS", "ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_OFFLINE"),
)
_FOLDER_SETTINGS = (
    *("HOME", "TMPDIR", "XDG_CACHE_HOME", "INTARSIA_CACHE_DIR", "INTARSIA_DATA_DIR", "HF_HOME"),
    *("HF_HUB_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
)
# Not a prefix as a whole, which may be the user's home or project.
_IN_A_PREFIX = ("bin", "lib", "lib64", "libexec", "include", "*-linux-gnu", "pyvenv.cfg")
_SYSTEM = (
    *("usr/share", "usr/local/cuda*", "opt/rocm*", "nix/store", "etc/ld.so.*", "etc/localtime"),
    *("etc/passwd", "dev/zero", "dev/*random", "proc/cpuinfo", "proc/meminfo", "sys/devices/system"),
)
_GPU_FACTS = ("sys", "proc/driver", "proc/devices", "proc/modules", "proc/sys/vm")
# Containers mount the driver in a folder of its own, and Triton asks ldconfig for it.
_GPU_SOFTWARE = ("usr/local/nvidia", "run/opengl-driver", "sbin/ldconfig*")
_GPU_DEVICES = ("dev/nvidia*", "dev/kfd", "dev/dri", "dev/dxg")
_CODE = (".py", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".so")


def environment() -> dict[str, str]:
    """Named one by one, since any other variable may hold a secret."""
    return {name: os.environ[name] for name in (*_TOOL_SETTINGS, *_FOLDER_SETTINGS) if name in os.environ}


def require() -> None:
    if obstacle := confinement.obstacle():
        raise InputError(
            f"A language model's kernels can't be confined here, since {obstacle}. Add --unconfined to run "
            "them with your files and your network, which is safe only in a container or a VM."
        )


def access_for(problem: Script, solution: Script, given: Path, device: str) -> Access:
    """`given` is the judge's folder. The problem must have been run, so that its imports are known."""
    installed = list(_installed())
    code = [*_imported(installed), *(_code_beside(solution) if solution.path != problem.path else ())]
    readable, writable = [given, *installed, *code, *_named_by(problem)], [Path(os.devnull)]
    if device != "cpu":
        readable += _matching("/", (*_GPU_FACTS, *_GPU_SOFTWARE))
        writable += [*_matching("/", _GPU_DEVICES), Path("/proc/self/task")]
    # Python lists a folder to import from it.
    listable = {path.parent for path in code}
    return Access(*(list(map(str, paths)) for paths in (readable, listable, writable)))


def enter(access: Access, home: str, kept_descriptor: int) -> None:
    """In the solution's own process, before any of its code has run."""
    for name in _FOLDER_SETTINGS:
        os.environ.pop(name, None)
    os.environ.update(HOME=home, TMPDIR=home, INTARSIA_CACHE_DIR=home)
    tempfile.tempdir = home
    # A fork holds the pipes to the other contenders, which are not confined, and the user's input.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {1, 2, kept_descriptor}:
        os.dup2(nothing, descriptor)
    if os.isatty(2):
        # What the user types can be read from a terminal's usual descriptor.
        is_ours = os.access("/proc/self/fd/2", os.W_OK)
        terminal = os.open("/proc/self/fd/2", os.O_WRONLY | os.O_NOCTTY) if is_ours else nothing
        os.dup2(terminal, 1)
        os.dup2(terminal, 2)
    confinement.confine(Access([*access.readable, "/proc/self"], access.listable, [*access.writable, home]))


def _matching(folder: str | Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in Path(folder).glob(pattern)]


def _installed() -> Iterator[Path]:
    prefixes = set(map(Path, ("/", "/usr", "/usr/local", sys.prefix, sys.base_prefix)))
    with contextlib.suppress(BackendError):
        yield (compiler := Path(toolchain.compiler(openmp=True)[0]).resolve())
        prefixes.add(compiler.parent.parent)
    for prefix in prefixes:
        yield from _matching(prefix, _IN_A_PREFIX)
    yield from _matching("/", _SYSTEM)
    yield _PACKAGE
    for libraries in filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        yield from Path(libraries).glob("*.so*")
    # The working folder may be on the path too.
    for folder in map(Path, sys.path):
        if folder.name in ("site-packages", "dist-packages") or any(folder.glob("torch-*.dist-info")):
            yield folder.absolute()


def _imported(installed: Iterable[Path]) -> list[Path]:
    folders = tuple(f"{path}{os.sep}" for path in installed)
    modules = [module for name, module in sys.modules.items() if name != "__main__" and not is_script(name)]
    names = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    paths = {Path(name) for name in names if isinstance(name, str) and not name.startswith(folders)}
    return [path for path in paths if path.is_absolute() and path.is_file()]


def _code_beside(solution: Script) -> list[Path]:
    folder = Path(solution.path).absolute().parent
    packages = (marker.parent.rglob("*") for marker in folder.glob("*/__init__.py"))
    paths = (path for listing in (folder.glob("*"), *packages) for path in listing)
    return [path for path in paths if path.suffix in _CODE and path.is_file() and not path.is_symlink()]


def _named_by(problem: Script) -> list[Path]:
    """The files, such as weights, whose paths are in its text."""
    constants = (node.value for node in ast.walk(problem.parse()) if isinstance(node, ast.Constant))
    names = {text for text in constants if isinstance(text, str)}
    paths = (folder / name for folder in (Path.cwd(), Path(problem.path).absolute().parent) for name in names)
    return list(filter(os.path.isfile, paths))
