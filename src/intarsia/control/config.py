"""A server's CONFIG: its resources, and who may do what with them."""

import getpass
import hashlib
import os
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from intarsia import files
from intarsia.control import machine
from intarsia.control.contract import Contract, Name
from intarsia.control.refusals import RefusalError
from intarsia.errors import InputError, suggest
from intarsia.files.settings import Settings, read_settings

Scope = Literal["read", "reserve", "invoke"]
TWINS = ("chemical-twin", "solid-state-twin", "wetware-twin")
_SHORTEST_TOKEN = 16


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid-{os.getuid()}"


class Entry(Settings):
    """One without an adapter can only be leased."""

    id: Name
    adapter: str | None = None
    options: dict[str, pydantic.JsonValue] = Field(default_factory=dict)
    python: str | None = None
    contract: Path | None = None

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not self.adapter and (self.options or self.python):
            raise ValueError(f"{self.id} has options or python, but no adapter")
        if machine.is_device(self.id) and (self.adapter or self.contract):
            raise ValueError(f"{self.id} is a device of this machine, and takes no adapter or contract")
        if not (self.adapter or self.contract or machine.is_device(self.id)):
            raise ValueError(f"{self.id} needs an adapter, or a contract if it is only to be leased")
        return self

    def digest(self) -> str:
        """Servers may share its adapter only if they agree on this."""
        contract = [read_settings(self.contract, Contract).model_dump_json()] if self.contract else []
        return files.digest(self.adapter, self.options, self.python, *contract)

    def beside(self, folder: Path) -> "Entry":
        """With its paths made absolute. Links stay, since a virtual environment's python is one."""

        def absolute(path: str | Path) -> str:
            return os.path.normpath(folder.absolute() / Path(path).expanduser())

        changes: dict[str, Any] = {"contract": self.contract and Path(absolute(self.contract))}
        file, _, name = (self.adapter or "").rpartition(":")
        if file.endswith(".py"):
            changes["adapter"] = f"{absolute(file)}:{name}"
        if self.python and "/" in self.python:
            changes["python"] = absolute(self.python)
        return self.model_copy(update=changes)


class Principal(Settings):
    """`resources` is None if it may use all."""

    name: Annotated[str, Field(min_length=1, max_length=64, default_factory=user_name)]
    scopes: frozenset[Scope] = frozenset({"read", "reserve", "invoke"})
    resources: frozenset[Name] | None = None

    def may_use(self, resource_id: str) -> bool:
        return self.resources is None or resource_id in self.resources

    def check_use(self, resource_id: str) -> None:
        if not self.may_use(resource_id):
            raise RefusalError("POLICY_DENIED", f"{self.name} may not use {resource_id}.")


class Token(Principal):
    name: Name
    scopes: frozenset[Scope]
    env: str | None = None
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None

    @pydantic.model_validator(mode="after")
    def _has_one_secret(self) -> Self:
        if bool(self.env) == bool(self.sha256):
            raise ValueError("give either env, the variable that holds the token, or its sha256")
        return self

    def digest(self) -> str:
        if self.sha256:
            return self.sha256.lower()
        secret = os.environ.get(self.env or "", "").strip()
        if len(secret) < _SHORTEST_TOKEN or not secret.isascii():
            raise InputError(
                f"Set {self.env} to the token of {self.name}: at least {_SHORTEST_TOKEN} ASCII characters, "
                "as from `openssl rand -hex 16`."
            )
        return token_digest(secret)


class Config(Settings):
    resources: Annotated[list[Entry], Field(min_length=1, max_length=256)]
    tokens: list[Token] = Field(default_factory=list)
    stdio: Principal = Field(default_factory=lambda: Principal.model_validate({}))

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> Self:
        ids = [entry.id for entry in self.resources]
        for names in (ids, [token.name for token in self.tokens]):
            if twice := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"{twice[0]!r} is listed twice")
        for principal in (*self.tokens, self.stdio):
            for name in sorted(principal.resources or ()):
                if name not in ids and not machine.is_device(name):
                    raise ValueError(
                        f"{principal.name} may use {name!r}, which isn't listed. {suggest(name, ids)}"
                    )
        return self


def token_digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def read_config(path: Path | None) -> Config:
    if path is None:
        return Config(resources=[Entry(id=name, adapter=name) for name in TWINS])
    config = read_settings(path, Config)
    return config.model_copy(update={"resources": [entry.beside(path.parent) for entry in config.resources]})
