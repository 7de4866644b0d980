"""From a command's MODEL to its name, its artifact and its lane."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from intarsia import files, progress
from intarsia.api.quick_start import open_runner
from intarsia.errors import InputError
from intarsia.files import eviction
from intarsia.files.data import data_folder
from intarsia.files.functions import FUNCTION
from intarsia.hardware import cpu
from intarsia.serve.encoder import Encoder
from intarsia.serve.lanes import Lane

_KINDS = "It serves embedding models, rerankers, classifiers of texts, causal language models and Whisper."
_OTHER_TASKS = re.compile(
    r"For(Masked|Token|Question|Multiple|PreTrain|Image|Audio|CTC|Object|Depth|\w*Segm)"
)


def names_for(models: Sequence[str]) -> list[str]:
    """An id as it is, a file's stem, or a folder's name."""
    paths = [Path(os.path.abspath(Path(model).expanduser())) for model in models]  # noqa: PTH100
    names = [
        path.name if path.is_dir() else path.stem if path.is_file() else model
        for model, path in zip(models, paths, strict=True)
    ]
    for model, path, name in zip(models, paths, names, strict=True):
        if names.count(name) > 1:
            raise InputError(f"Two models are named {name!r}. Give each once, or rename one file.")
        if model.endswith(".intarsia") and not path.exists():
            raise InputError(f"There is no file {model}. `intarsia optimize` writes one.")
        if re.fullmatch(FUNCTION, model):
            raise InputError(f"{model} has no tokenizer, and so can't be served. {_KINDS}")
    return names


def is_artifact(model: str) -> bool:
    return (path := Path(model).expanduser()).is_file() and path.suffix != ".onnx"


def kept_artifact(model: str, flags: Sequence[str], optimize: Callable[[Path], None]) -> Path:
    """It is made once for this processor and these flags, and again if a local model has changed."""
    given, source, stamps = model, Path(model).expanduser(), []
    if source.exists():
        model, folder = str(source.resolve()), source if source.is_dir() else source.parent
        parts = (
            x
            for x in sorted(folder.rglob("*") if source.is_dir() else folder.glob("*"))
            if _is_part(x, folder)
        )
        stamps = [(str(x.relative_to(folder)), x.stat().st_size, x.stat().st_mtime_ns) for x in parts]
    readable = re.sub(r"[^\w.-]+", "-", source.resolve().name)[:60].strip(".-")
    stem = f"{readable}-{files.digest(model, flags, cpu().model, sorted(cpu().features))[:12]}"
    path = data_folder("served") / f"{stem}-{files.digest(stamps)[:8]}.intarsia"
    if not path.exists():
        _refuse_other_tasks(given)
        progress.say(
            f"{given} is optimized once, here or by a server that has begun to. It is kept as {path}"
        )
        with eviction.locked(path.with_name(stem)):
            if not path.exists():
                optimize(path)
                for outdated in {*path.parent.glob(f"{stem}-*.intarsia")} - {path}:
                    with contextlib.suppress(OSError):
                        outdated.unlink()
    return path


def _refuse_other_tasks(model: str) -> None:
    """Before minutes of work. What its config doesn't show is refused after them."""
    from intarsia.hf.hub_files import stated_json

    config = stated_json(model, "config.json")
    kind = "".join(map(str, config.get("architectures") or ()))
    rewrites = (
        config.get("is_encoder_decoder") and kind.endswith("Generation") and not kind.startswith("Whisper")
    )
    if (rewrites or _OTHER_TASKS.search(kind)) and not stated_json(model, "modules.json"):
        raise InputError(f"{model} can't be served, since it is a {kind}. {_KINDS}")


def _is_part(path: Path, folder: Path) -> bool:
    """Logs and artifacts often lie beside a model."""
    is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
    return path.is_file() and not is_hidden and path.suffix not in (".intarsia", ".log", ".out", ".md")


def open_lane(name: str, path: Path, device: str | None) -> Lane[Any]:
    runner = open_runner(path, device, None)
    settings = runner.settings
    if not settings:
        raise InputError(f"{name} has no tokenizer or processor, and so can't be served. {_KINDS}")
    if runner.generates:
        from intarsia.api.continuations import open_chat
        from intarsia.api.module_runner import ModuleRunner
        from intarsia.hf.chat import continues_texts
        from intarsia.serve.generator import Generator
        from intarsia.serve.listener import Listener

        assert isinstance(runner, ModuleRunner)
        if continues_texts(runner.module):
            return Generator(name, open_chat(runner, None))
        if settings["modality"] == "audio" and runner.config.model_type == "whisper":
            return Listener(name, runner)
    cause = f"it is a {settings['class_name']}"
    if settings["modality"] == "text" and "scoring" not in settings and not runner.generates:
        try:
            return Encoder(name, runner)
        except InputError as error:
            cause = str(error).rstrip(".")
    raise InputError(f"{name} can't be served, since {cause}. {_KINDS}")
