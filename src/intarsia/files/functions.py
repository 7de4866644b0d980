"""A user's function, named as `file.py:function`."""

import contextlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from intarsia.errors import InputError, IntarsiaError, suggest, summarize

FUNCTION = r"(.+\.py):(\w*)"


def load_function(name: str) -> Callable[..., Any]:
    """The function that `file.py:function` names. This runs the file."""
    if not (match := re.fullmatch(FUNCTION, name)):
        raise InputError(f"{name!r} doesn't have the form file.py:function.")
    path, function = Path(match[1]), match[2]
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    module_name = path.stem if path.stem not in sys.modules else f"{path.stem}_file"
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    # As under `python file.py`, the file can import its neighbours.
    sys.path.insert(0, str(path.parent.resolve()))
    with users_code(name):
        spec.loader.exec_module(module)
    if not callable(getattr(module, function, None)):
        defined = [k for k, value in vars(module).items() if getattr(value, "__module__", "") == module_name]
        raise InputError(f"{path} has no function {function!r}. {suggest(function, defined)}")
    return getattr(module, function)


@contextlib.contextmanager
def users_code(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"{name} needs the package {error.name}, which is missing. Install it.") from error
    except Exception as error:
        file = Path(name.rpartition(".py")[0] + ".py").name
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename).name == file]
        what = f"{name} failed{':' if isinstance(error, IntarsiaError) else ' with'} {summarize(error)}"
        raise InputError(f"{what} (line {lines[-1]})" if lines else what) from error
