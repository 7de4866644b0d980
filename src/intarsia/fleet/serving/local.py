"""Engines as processes on this machine, from a command template.

Each has a folder, with a lock that its processes hold while they live. So a later controller can tell which
are running, and never signals a process that merely has the same number.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shlex
import shutil
import socket
import time
from pathlib import Path

from intarsia import processes
from intarsia.errors import InputError, suggest
from intarsia.fleet.deployment.commands import ENGINE_KEY_VARIABLE, command_for
from intarsia.fleet.plan import Replica
from intarsia.fleet.scenario import Scenario
from intarsia.fleet.serving.launcher import LaunchError, Sighting
from intarsia.hardware.keys import command_holds_secret, key_in
from intarsia.http.limits import KEYS_VARIABLE

_FIELDS = ("name", "model", "port", "id", "instance_type", "region", "gpus", "tp", "vllm_args")
_FIELD = re.compile(r"(?<!\$)\{(\w+)\}")
# The shell sees the command only as its arguments. It outlives it, to end whatever that left running.
_SUPERVISOR = (
    'trap : TERM; echo $$ >"$0/pid"; "$@"; echo $? >"$0/exit"; kill -TERM 0; sleep 0.3; kill -KILL 0'
)
_LOGS_KEPT = 20
_TRY_AGAIN_LATER = 75
_NO_CAPACITY = re.compile(
    r"insufficient ?(instance ?)?capacity|resource_pool_exhausted|ResourcesUnavailable", re.I
)
_GRACE_S = 15


class LocalLauncher:
    most_nodes: int | None = 1

    def __init__(self, scenario: Scenario, folder: Path) -> None:
        self._scenario, self._folder, given = scenario, folder, scenario.settings.serve.command or ""
        try:
            self._template = shlex.split(given) if isinstance(given, str) else given
        except ValueError as error:
            raise InputError(f"{scenario.path}: the command can't be split into words: {error}.") from error
        if command_holds_secret(self._template):
            raise InputError(
                f"{scenario.path}: the command holds a key or a password, which the list of processes shows "
                "to everyone. Take it out. The engine gets the environment of `fleet serve`, and its own key "
                f"in {ENGINE_KEY_VARIABLE}."
            )
        self._given_key = key_in(ENGINE_KEY_VARIABLE)
        self._fields = {field for word in self._template for field in _FIELD.findall(word)}
        if unknown := sorted(self._fields - set(_FIELDS)):
            raise InputError(
                f"{scenario.path}: the command has no field {{{unknown[0]}}}. {suggest(unknown[0], _FIELDS)}"
            )
        if "port" not in self._fields:
            raise InputError(f"{scenario.path}: the command must be told where to serve, with {{port}}.")
        if any("{vllm_args}" in word != "{vllm_args}" for word in self._template):
            raise InputError(f"{scenario.path}: in the command, {{vllm_args}} must be a word by itself.")
        program = self._template[0]
        located = scenario.path.parent.absolute() / program if "/" in program else program
        if not _FIELD.search(program) and not shutil.which(located):
            fix = "To set a variable, start with `env`." if "=" in program else "Install it."
            raise InputError(f"{scenario.path}: the command's program {program!r} can't be found. {fix}")
        for demand in scenario.demands if self._fields & {"model", "vllm_args"} else ():
            demand.check_weights()
        self._children: dict[str, processes.Process] = {}
        self._asked_to_end: dict[str, float] = {}

    def engine_name(self, model: str) -> str:
        is_told = "model" not in self._fields or self._fields & {"name", "vllm_args"}
        return model if is_told else self._scenario.demand_for(model).weights

    def describe(self, id: str, replica: Replica) -> str:
        return shlex.join(self._command(id, replica, "PORT"))

    def start(self, id: str, replica: Replica) -> None:
        folder, environment = self._folder / id, dict(os.environ)
        if "vllm_args" in self._fields:
            environment |= command_for(replica, 0, self._scenario).environment
        try:
            port = self._free_port()
            folder.mkdir(parents=True)
            (folder / "port").write_text(port)
            # `intarsia serve` reads the second, which must not keep the clients' keys in any case.
            key = self._given_key or _new_key(folder / "key")
            environment[ENGINE_KEY_VARIABLE] = environment[KEYS_VARIABLE] = key
            with (folder / "lock").open("w") as lock, (folder / "log").open("w") as log:
                fcntl.flock(lock, fcntl.LOCK_EX)
                self._children[id] = processes.start(
                    ["/bin/sh", "-c", _SUPERVISOR, str(folder), *self._command(id, replica, port)],
                    environment=environment,
                    folder=self._scenario.path.parent,
                    output=log,
                    descriptors=[lock.fileno()],
                )
        except (OSError, ValueError) as error:
            raise LaunchError(f"it can't be started: {error}") from error

    def observe(self) -> dict[str, Sighting]:
        self._children = {id: child for id, child in self._children.items() if child.status() is None}
        return {folder.name: self._sighting(folder) for folder in self._folder.glob("*/")}

    def stop(self, id: str) -> None:
        folder = self._folder / id
        if _is_held(folder):
            is_new = id not in self._asked_to_end
            is_overdue = time.monotonic() - self._asked_to_end.setdefault(id, time.monotonic()) > _GRACE_S
            if not (pid := _read(folder / "pid")).isdecimal():
                del self._asked_to_end[id]  # Its shell is only just starting.
            elif is_new or is_overdue:
                processes.stop(-int(pid), is_overdue)
            if not is_overdue:
                return
        self._asked_to_end.pop(id, None)
        with contextlib.suppress(OSError):
            (folder / "log").replace(self._folder / f"{id}.log")
            for log in sorted(self._folder.glob("*.log"), key=lambda log: log.stat().st_mtime)[:-_LOGS_KEPT]:
                log.unlink()
        shutil.rmtree(folder, ignore_errors=True)

    def _sighting(self, folder: Path) -> Sighting:
        is_held, status = _is_held(folder), _read(folder / "exit")
        if is_held and not status:
            key = _read(folder / "key") or self._given_key
            return Sighting(f"http://127.0.0.1:{_read(folder / 'port')}", key=key)
        said = _read(folder / "log", last_bytes=4096)
        is_lacking = status == str(_TRY_AGAIN_LATER) or bool(_NO_CAPACITY.search(said))
        failure = f"it ended with status {status}" if status else "it was killed"
        if said:
            failure += f", and its log ends with {said.splitlines()[-1][:200]!r}"
        return Sighting(failure=failure, lacking=(0,) if is_lacking else ())

    def _command(self, id: str, replica: Replica, port: str) -> list[str]:
        offer = self._scenario.offer_at[replica.places[0]]
        values = {
            "name": replica.model,
            "model": self._scenario.demand_for(replica.model).weights,
            "port": port,
            "id": id,
            "instance_type": offer.instance_type,
            "region": offer.region,
            "gpus": offer.kind.gpus,
            "tp": replica.stages[0].tensor_parallel[0],
        }
        words = []
        for word in self._template:
            if word == "{vllm_args}":
                words += command_for(replica, 0, self._scenario).arguments
            else:
                words.append(_FIELD.sub(lambda field: str(values[field[1]]), word))
        return words

    def _free_port(self) -> str:
        """An engine that is still loading hasn't taken its port yet."""
        promised = {_read(path) for path in self._folder.glob("*/port")}
        while True:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                if (port := str(probe.getsockname()[1])) not in promised:
                    return port


def _new_key(path: Path) -> str:
    """Kept for the next controller, where only this user can read it."""
    path.touch(0o600)
    path.write_text(key := secrets.token_hex(24))
    return key


def _is_held(folder: Path) -> bool:
    try:
        with (folder / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _read(path: Path, last_bytes: int = 64) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - last_bytes, 0))
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""
