"""A chat with an OpenAI-compatible server."""

import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from intarsia import progress
from intarsia.errors import InputError
from intarsia.hardware.keys import key_in, url_holds_secret
from intarsia.hardware.sites import is_loopback
from intarsia.timing import Deadline

KEY_VARIABLE = "INTARSIA_LLM_KEY"
_TRIES, _MOST_BYTES, _MOST_TOKENS = 4, 2**22, 4096
_PASSING = (408, 409, 429, 500, 502, 503, 504, 529)
_EXAMPLE = "http://localhost:8000/v1"


class NoReplyError(Exception):
    """The server gave no reply, even after waiting. The text says why."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        """The key must not follow to another host."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    timeout_s: float

    def __post_init__(self) -> None:
        if url_holds_secret(self.url):
            raise InputError(
                "The address after --llm holds a password or a key, which the list of processes shows to "
                f"everyone. Take it out, and set {KEY_VARIABLE}."
            )
        try:
            parts = urlsplit(self.url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not (is_valid and self.url.isascii()):
            raise InputError(f"--llm {self.url} must be a server's address, such as {_EXAMPLE}.")
        if key_in(KEY_VARIABLE) and parts.scheme == "http" and not self._is_local:
            raise InputError(
                f"--llm {self.url} is plain HTTP, so anyone on the way could read {KEY_VARIABLE}. Use https "
                "or a tunnel to localhost, or unset the key if this server needs none."
            )

    @property
    def _is_local(self) -> bool:
        return is_loopback(urlsplit(self.url).hostname or "")

    def reply(self, messages: Sequence[Mapping[str, str]], deadline: Deadline) -> str:
        for attempt in range(_TRIES):
            wait_s = 2.0**attempt
            try:
                return self._post(messages, Deadline(max(min(self.timeout_s, deadline.left_s), 1)))
            except urllib.error.HTTPError as error:
                with error:
                    text = error.read(300).decode(errors="replace")
                why = f"it answered {error.code}: {' '.join(text.split())}"
                if error.code not in _PASSING:
                    hint = f" Set {KEY_VARIABLE} to your key." if error.code in (401, 403) else ""
                    raise NoReplyError(why + hint) from error
                asked = error.headers.get("Retry-After", "")
                wait_s = float(asked) if asked.replace(".", "", 1).isdecimal() else wait_s
            except TimeoutError:
                why = "it timed out"
            except (OSError, http.client.HTTPException) as error:
                why = f"it can't be reached ({getattr(error, 'reason', error)})"
            except (ValueError, LookupError, TypeError):
                why = "its reply is no chat completion"
            if attempt + 1 == _TRIES or wait_s >= deadline.left_s:
                break
            progress.say(f"Asking the model again in {wait_s:g} s, since {why}")
            time.sleep(wait_s)
        raise NoReplyError(why)

    def _post(self, messages: Sequence[Mapping[str, str]], deadline: Deadline) -> str:
        parts, headers = urlsplit(self.url), {"Content-Type": "application/json"}
        path = (parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1") + "/chat/completions"
        if key := key_in(KEY_VARIABLE):
            headers["Authorization"] = f"Bearer {key}"
        body = {"model": self.model, "messages": messages, "max_tokens": _MOST_TOKENS}
        url = parts._replace(path=path).geturl()
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        # A proxy would get the key of a request to this machine in the clear.
        proxies = urllib.request.ProxyHandler({} if self._is_local else None)
        opener = urllib.request.build_opener(_NoRedirects, proxies)
        with opener.open(request, timeout=deadline.left_s) as response:
            data = b""
            # A server that trickles never trips the socket's own time-out.
            while len(data) < _MOST_BYTES and (part := response.read1(2**16)):
                if deadline.left_s <= 0:
                    raise TimeoutError
                data += part
        content = json.loads(data)["choices"][0]["message"]["content"] or ""
        if not isinstance(content, str):
            content = "".join(part["text"] for part in content if "text" in part)
        return content.encode(errors="replace").decode()
