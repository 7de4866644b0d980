"""What the controller needs of a launcher. Its calls may block, and each can be repeated safely."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from intarsia import files
from intarsia.errors import IntarsiaError
from intarsia.fleet.deployment.commands import ENGINE_KEY_VARIABLE
from intarsia.fleet.plan import Replica
from intarsia.hardware.keys import key_in


class LaunchError(IntarsiaError):
    """A launcher can't do what it was asked. What it had launched before may well be running."""

    exit_status = 1


@dataclass(frozen=True)
class Sighting:
    """A replica that exists. `lacking` lists its nodes, by index, for which there was no capacity.

    `key` is the one that its engine asks for.
    """

    url: str | None = None
    failure: str | None = None
    lacking: tuple[int, ...] = ()
    key: str = field(default="", repr=False)


class Launcher(Protocol):
    most_nodes: int | None

    def engine_name(self, model: str) -> str:
        """What the engines call this model."""

    def describe(self, id: str, replica: Replica) -> str:
        """What `start` would do."""

    def start(self, id: str, replica: Replica) -> None: ...

    def observe(self) -> Mapping[str, Sighting]:
        """All that carries this fleet's label, whoever launched it."""

    def stop(self, id: str) -> None:
        """Go on with removing it. It is gone once `observe` no longer shows it."""


def launch_digest(launcher: Launcher, replica: Replica) -> str:
    """An engine keeps the key that it started with, so another key takes another replica."""
    return files.digest(launcher.describe("replica", replica), key_in(ENGINE_KEY_VARIABLE))
