"""What programs may rely on. `data/interface.txt` only ever gains lines: see CONTRIBUTING.md."""

import importlib
import inspect
from pathlib import Path

import typer.main

from intarsia import cli
from intarsia.control.protocol.tools import TOOLS
from intarsia.fleet.inputs.spec import Serve
from intarsia.fleet.serving.gateway import Gateway
from intarsia.fleet.serving.metrics import FleetMetrics
from intarsia.http.limits import ServeLimits
from intarsia.runtime.module import OptimizedModule
from intarsia.serve.catalog import Catalog
from intarsia.serve.server import Server

PINNED = Path(__file__).parent / "data" / "interface.txt"
PACKAGES = ("", ".backends", ".control", ".evolve", ".fleet", ".rollout", ".testing")


def commands(command, name):
    yield name
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{name} {word}")
    arguments = [own for own in command.params if not own.opts[0].startswith("-")]
    for own in command.params:
        words = [f"argument {arguments.index(own)}"] if own in arguments else own.opts + own.secondary_opts
        yield from (f"{name} {word}{' (required)' * own.required}" for word in words)


def parameters(function, name):
    for place, own in enumerate(inspect.signature(function).parameters.values()):
        if own.name != "self":
            where = f", at {place}" * (own.kind <= own.POSITIONAL_OR_KEYWORD)
            yield f"{name}({own.replace(annotation=own.empty)}{where})"


def members(thing, name):
    yield name
    if inspect.isfunction(thing):
        yield from parameters(thing, name)
    elif inspect.isclass(thing):
        for kind in (own for own in thing.__mro__ if own.__module__.startswith("intarsia")):
            for key, member in vars(kind).items():
                is_built_by_users = name != "intarsia.rollout.Record"
                if key == "__init__" and is_built_by_users and not getattr(kind, "_is_protocol", False):
                    yield from parameters(member, name)
                elif not key.startswith("_"):
                    yield from members(member if inspect.isfunction(member) else None, f"{name}.{key}")


def interface():
    yield from commands(typer.main.get_command(cli.app), "$ intarsia")
    for package in (importlib.import_module(f"intarsia{own}") for own in PACKAGES):
        for name in package.__all__:
            yield from members(getattr(package, name), f"{package.__name__}.{name}")
    for name in ("close", "generate", "map", "save", "stats", "submit"):
        yield from members(getattr(OptimizedModule, name), f"optimized.{name}")
    for name, (_, arguments, _) in TOOLS.items():
        yield f"tool {name}"
        for key, field in arguments.model_fields.items():
            yield f"tool {name}({key}){' (required)' * field.is_required()}"
    gateway = Gateway(Serve(), [], {}, {}, FleetMetrics())
    for name, front in (("route", gateway), ("serve's route", Server(Catalog({}, {}, ServeLimits()), []))):
        yield from (f"{name} {route.method.lower()} {route.path}" for route in front.routes())


def test_the_public_interface_is_the_pinned_one():
    pinned, current = set(PINNED.read_text().splitlines()), set(interface())
    assert not pinned - current, "these were released, and must keep working"
    assert not current - pinned, f"make these private, or pin them with: python {__file__}"


if __name__ == "__main__":
    PINNED.write_text(
        "".join(f"{line}\n" for line in sorted({*PINNED.read_text().splitlines(), *interface()}))
    )
