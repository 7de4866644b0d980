"""A problem or a solution in KernelBench's format: a Python file, whose sizes `--set` can override."""

import ast
import contextlib
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from intarsia import files
from intarsia.errors import InputError, suggest
from intarsia.files.functions import users_code

IN_EVAL = ("nothing", "its dropout", "all but its normalizations")
"""What leaves training mode. The first that makes the model repeat its answers is used."""
_REQUIRED = ("Model", "get_inputs", "get_init_inputs")


@dataclass(frozen=True)
class Script:
    """One that `is_generated` holds only the problem's code and Intarsia's own."""

    path: str
    source: str
    is_generated: bool = field(default=False, kw_only=True)

    @classmethod
    def read(cls, path: Path) -> "Script":
        return cls(str(path), files.read_text(path))

    def parse(self) -> ast.Module:
        try:
            return ast.parse(self.source)
        except SyntaxError as error:
            place = f"{self.path}, line {error.lineno}"
            raise InputError(f"{place}: this is not Python ({error.msg}).") from error

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(name for statement in self.parse().body for name in _assigned(statement)))

    def with_values(self, values: Mapping[str, Any]) -> "Script":
        """Each value takes effect where its variable is assigned, so that sizes derived from it follow."""
        module, body = self.parse(), list[ast.stmt]()
        for statement in module.body:
            names = _assigned(statement)
            if not names or not values.keys() >= set(names):
                body.append(statement)
            body += [ast.parse(f"{name} = {values[name]!r}").body[0] for name in names if name in values]
        return self if body == module.body else replace(self, source=ast.unparse(ast.Module(body, [])) + "\n")

    def run(self, given: Mapping[str, Any] = {}, filename: str | None = None) -> dict[str, Any]:
        """Its variables. As under `python file.py`, it can import its neighbours."""
        path = Path(self.path).absolute()
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        name = f"script_{files.digest(self.source)[:8]}"
        module = sys.modules[name] = type(sys)(name)
        vars(module).update(given, __name__=name, __file__=str(path))
        exec(compile(self.source, filename or self.path, "exec"), vars(module))
        return vars(module)


def is_script(module_name: str) -> bool:
    return bool(re.fullmatch("script_[0-9a-f]{8}", module_name))


def parse_settings(given: Sequence[str]) -> dict[str, Any]:
    values = {}
    for setting in given:
        name, _, text = (part.strip() for part in setting.partition("="))
        try:
            values[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError) as error:
            raise InputError(
                f"--set {setting} must be NAME=VALUE with a Python literal, such as batch_size=16 "
                f"or 'shape=(8, 64)'."
            ) from error
    return values


def read_problem(path: Path, values: Mapping[str, Any]) -> Script:
    script = Script.read(path)
    for name in values.keys() - set(script.variables):
        hint = suggest(name, script.variables) if script.variables else "It has none."
        raise InputError(f"{path} has no module-level variable {name!r} to set. {hint}")
    return script.with_values(values)


def load_problem(problem: Script) -> dict[str, Any]:
    with users_code(problem.path):
        variables = problem.run()
    for name in _REQUIRED:
        if not callable(variables.get(name)):
            raise InputError(f"{problem.path} doesn't define {name}. A problem needs {', '.join(_REQUIRED)}.")
    return variables


class _WithoutDevices(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        return func(*args, **{key: value for key, value in (kwargs or {}).items() if key != "device"})


def draw_inputs(variables: Mapping[str, Any]) -> list[Any]:
    """On the default device, although some problems ask for a GPU."""
    with _WithoutDevices():
        given = variables["get_inputs"]()
    return list(given) if isinstance(given, list | tuple) else [given]


def build_model(kind: Any, variables: Mapping[str, Any], seed: int, in_eval: str) -> nn.Module:
    """As KernelBench does: from one seed for reference and solution, and left in training mode."""
    torch.manual_seed(seed)
    arguments = variables["get_init_inputs"]() or ()
    torch.manual_seed(seed)
    model = kind(*arguments)
    if not isinstance(model, nn.Module):
        raise InputError(f"{getattr(kind, '__name__', 'the model')} is no torch.nn.Module")
    for module in model.modules() if in_eval != IN_EVAL[0] else ():
        drops = isinstance(module, nn.modules.dropout._DropoutNd | nn.MultiheadAttention | nn.RNNBase)
        if drops or (in_eval == IN_EVAL[2] and not isinstance(module, nn.modules.batchnorm._NormBase)):
            module.training = False
    with contextlib.suppress(ValueError):  # A lazy module has no parameters yet.
        model.requires_grad_(False)
    return model


def _assigned(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    nodes = (node for target in targets for node in ast.walk(target))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
