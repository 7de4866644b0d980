"""Writing a model's folder for one platform. One for this machine is tested before it gets its name."""

import importlib
import inspect
import json
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from intarsia import progress
from intarsia.errors import BackendError, InputError, ToleranceError
from intarsia.native import toolchain
from intarsia.standalone import checks, destination, model_text
from intarsia.standalone.builds import build_all
from intarsia.standalone.description import Port, Portable
from intarsia.standalone.needs import needs_of
from intarsia.standalone.packing import with_packing
from intarsia.standalone.project import Platform, Project, package_text
from intarsia.standalone.sources import Contents, Sources, write_sources
from intarsia.standalone.weights import WeightsFile

NAME = "model"
_VERSION = 1
# A library, a header, a function or a target of CMake with such a name would be taken for another.
_TAKEN = re.compile(
    "c|m|dl|rt|pthread|sem|shm|mq|iconv|intarsia|example|self_test|test|all|clean|help|install|assert|complex"
    "|ctype|errno|features|float|limits|locale|math|memory|signal|std(arg|bool|def|int|io|lib)|strings?|time|unistd"
    "|con|prn|aux|nul|(com|lpt)[0-9]|kernel32|ucrtbase|system"
)


@dataclass(frozen=True)
class Written:
    """`errors` holds the self-test's, for each instruction set that it ran on."""

    library: Path
    weights: Path
    instruction_sets: list[str]
    checks: Sequence[checks.Check]
    errors: dict[str, float]


def check_request(folder: Path, name: str) -> None:
    """Fail before long work, rather than after it."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,47}", name):
        raise InputError(
            f"The name {name!r} can't start C functions. Give a letter, then up to 47 letters, digits or _."
        )
    if _TAKEN.fullmatch(name.lower()):
        raise InputError(
            f"The name {name!r} would clash with one of C's, CMake's or a system's. Choose another."
        )
    destination.check_destination(folder, name, ("model.py", "main.c", "CMakeLists.txt", f"{name}.h"))


@torch.no_grad()
def write(
    portable: Portable,
    folder: Path,
    platform: Platform,
    name: str = NAME,
    extra: Mapping[str, bytes] | None = None,
    bare: bool = False,
) -> Written:
    """`extra` are more files. A `bare` folder has only those and what `model.py` opens, and is not tested."""
    check_request(folder, name)
    library, weights = platform.library.format(name=name), f"{name}.weights"
    portable = with_packing(portable) if platform.packs else portable
    with destination.staged(folder, name) as new:
        stored = checks.Stored()
        if not bare:
            progress.say("Getting PyTorch's answers for the self-test")
            stored = checks.store(checks.make_checks(portable), new / checks.FILE)
        contents = _write_weights(portable, platform, stored, new / weights)
        sources = write_sources(contents, platform, name)
        progress.say(f"Compiling for {platform.name}")
        project = Project(
            name, portable, platform, sources.units, sources.id, sources.of_unit, partial(needs_of, contents)
        )
        platform.link(project, _compile(sources, platform), new / library)
        texts = {} if bare else {**sources.texts, **platform.files(project)}
        if "model.py" in texts and model_text.SETTINGS_FILE in (extra or {}):
            scripts = ("model_text.py", *(["model_chat.py"] if portable.generation else []))
            texts |= {path: _self_contained(path) for path in scripts}
        for path, content in {
            **{path: text.encode() for path, text in texts.items()},
            **(extra or {}),
        }.items():
            (new / path).parent.mkdir(exist_ok=True)
            (new / path).write_bytes(content)
        errors = {}
        if platform.program and not bare:
            program = _link_self_test(sources, platform, name, new / library)
            errors = _run_self_test(program) if platform.runs_here else {}
        about = {
            "name": name,
            "target": platform.name,
            "id": sources.id,
            "library": library,
            "weights": weights,
        }
        _write_manifest(new, about, portable)
    sets = [each.target.name for each in platform.sets]
    return Written(folder / library, folder / weights, sets, stored.checks, errors)


def _self_contained(path: str) -> str:
    """With each module of Intarsia's that it imports, in the place of that import."""
    return re.sub(
        r"from (intarsia\.\S+) import .*\n",
        lambda found: inspect.getsource(importlib.import_module(found[1])),
        package_text(path),
    )


def _write_weights(portable: Portable, platform: Platform, stored: checks.Stored, path: Path) -> Contents:
    with path.open("wb+") as opened:
        file = WeightsFile(opened)
        builds = build_all(portable, platform, file)
        states = [
            {port.name: file.add(port.state.contiguous()) for port in method.inputs if port.state is not None}
            for method in portable.all_methods
        ]
        return Contents(portable, builds, states, *file.finish(), stored)


def _compile(sources: Sources, platform: Platform) -> list[Path]:
    def compile_unit(path: str) -> Path:
        flags = ("-fvisibility=hidden", *platform.flags, *sources.units[path])
        return toolchain.compile_object(sources.of_unit(path), platform.triple, *flags)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_unit, sources.units))


def _link_self_test(sources: Sources, platform: Platform, name: str, library: Path) -> Path:
    source = sources.whole(package_text("templates/self_test.c", name=name))
    program = library.with_name(platform.program.format(stem="self_test"))
    compiled = toolchain.compile_object(source, platform.triple, *platform.flags)
    toolchain.link([compiled, library], platform.triple, program, *platform.program_flags)
    return program


def _run_self_test(program: Path) -> dict[str, float]:
    progress.say("Running the library's self-test")
    # Another export of the same name may lie on the library path.
    environment = os.environ | {"LD_LIBRARY_PATH": ""}
    done = subprocess.run([program.absolute()], capture_output=True, text=True, env=environment, check=False)
    if failed := re.search(r"(?m)^(\w+) +FAILED: (.*)", done.stdout):
        raise ToleranceError(
            f"The library fails its self-test on {failed[1]}, so nothing was written: {failed[2]}."
        )
    if done.returncode:
        said = (done.stderr or done.stdout).strip().rpartition("\n")[2]
        raise BackendError(
            f"The library's self-test ended with status {done.returncode}, so nothing was written. {said}"
        )
    return {
        name: float(error) for name, error in re.findall(r"(?m)^(\w+) +passed: error (\S+),", done.stdout)
    }


def _write_manifest(folder: Path, about: Mapping[str, str], portable: Portable) -> None:
    def port_data(port: Port) -> dict[str, Any]:
        plain = {"name": port.name, "dtype": port.dtype, "text": str(port.kind)}
        return plain | {"fill": port.fill, "is_state": port.state is not None}

    methods = [
        {
            "name": each.name,
            "inputs": list(map(port_data, each.inputs)),
            "outputs": list(map(port_data, each.outputs)),
            "packs": each.variants[0].packed is not None,
        }
        for each in portable.methods
    ]
    manifest: dict[str, Any] = {
        "format": destination.FORMAT,
        "version": _VERSION,
        **about,
        "methods": methods,
    }
    if generation := portable.generation:
        manifest["generation"] = {
            "vocabulary": generation.vocabulary,
            "most_tokens": generation.most_tokens,
            "source": generation.source and port_data(generation.source),
            **asdict(generation.settings),
        }
    text = json.dumps(manifest | {"files": destination.listing(folder)}, indent=1)
    (folder / destination.MANIFEST).write_text(text + "\n", encoding="utf-8")
