"""Making the standalone build that a `CachedRunner` opens."""

import json
from pathlib import Path

from intarsia import progress
from intarsia.api.cached_runner import FACTS_FILE, Origin
from intarsia.api.module_runner import ModuleRunner
from intarsia.api.standalone import portable_of, text_of
from intarsia.errors import InputError
from intarsia.runtime.entrypoint import EntryPoint
from intarsia.standalone import folder
from intarsia.standalone.description import NATIVE
from intarsia.standalone.platforms import this_machine


def is_native_text(runner: ModuleRunner) -> bool:
    """Whether it takes only texts, keeps nothing between them, and has all its pieces on `native` here."""
    return (
        runner.settings.get("modality") == "text"
        and "scoring" not in runner.settings
        and not (runner.generates or runner.entry.state or runner.entry.writes)
        and all(
            isinstance(point, EntryPoint)
            and {choice.backend for choice in point.executable.cover} == {NATIVE}
            for point in runner.module._entry_points.values()
        )
    )


def write_build(runner: ModuleRunner, origin: Origin, directory: Path) -> None:
    text, config, entry = text_of(runner), runner.config, runner.entry
    if not text.is_whole:
        raise InputError(text.refusal)
    progress.say("Building it for this machine, so that later runs start at once")
    dtypes = (str(dtype).removeprefix("torch.") for dtype in entry.result_dtypes)
    facts = {
        "settings": runner.settings,
        "labels": list((getattr(config, "id2label", None) or {}).items()),
        "problem_type": getattr(config, "problem_type", None),
        "dtypes": dict(zip(entry.result.names(), dtypes, strict=True)),
        "origin": origin,
    }
    extra = text.files | {FACTS_FILE: json.dumps(facts).encode()}
    folder.write(portable_of(runner.module), directory, this_machine(), extra=extra, bare=True)
