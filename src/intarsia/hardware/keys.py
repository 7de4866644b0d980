"""Keys come from the environment or a file. Every user of a machine can read a process's arguments."""

import os
import re

from intarsia.errors import InputError

_SECRET = r"(?:key|token|secret|password|passwd|sig|signature)"
_IN_URL = re.compile(
    rf"^[^/\s]*:[^/\s]*@|//[^/\s]*@|[?&;](?:[\w.-]*[_-]|api|access)?{_SECRET}=", re.IGNORECASE
)
_IN_COMMAND = re.compile(
    r"https?://[^/\s]*@|--(?:api[-_]keys?|(?:hf[-_]|auth[-_]|access[-_])?token|password)(?=[=\s]|$)"
    r"|\b\w*(?:API_KEYS?|ACCESS_KEY|HF_TOKEN|HUB_TOKEN|SECRET|PASSWORD)=(?![\"']?\$)"
)


def key_in(variable: str) -> str:
    """Empty if it is not set."""
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds characters that no key has.")
    return key


def url_holds_secret(url: str) -> bool:
    return bool(_IN_URL.search(url))


def command_holds_secret(words: list[str]) -> bool:
    return any(map(_IN_COMMAND.search, words))
