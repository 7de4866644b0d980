"""What a server takes from its clients, and from whom. This needs no server's library."""

from dataclasses import dataclass

from intarsia.errors import InputError
from intarsia.hardware.keys import key_in
from intarsia.hardware.sites import is_loopback

KEYS_VARIABLE = "INTARSIA_API_KEYS"


@dataclass(frozen=True)
class Limits:
    """A body has `body_timeout_s` to arrive, and a client may stop reading a stream for `write_timeout_s`."""

    max_waiting: int = 256
    max_body_bytes: int = 8 * 2**20
    body_timeout_s: float = 60
    write_timeout_s: float = 600
    drain_timeout_s: float = 1800


@dataclass(frozen=True)
class ServeLimits(Limits):
    """With those on a request's inputs, its recording, and the body that holds that."""

    max_batch: int = 2048
    max_audio_s: float = 3600
    max_upload_bytes: int = 100 * 2**20


def keys_for(host: str) -> list[str]:
    """Those that clients may send. Only loopback may have none."""
    keys = [key.strip() for key in key_in(KEYS_VARIABLE).split(",") if key.strip()]
    if not keys and not is_loopback(host):
        raise InputError(f"On {host}, the server needs an API key. Set {KEYS_VARIABLE}.")
    return keys
