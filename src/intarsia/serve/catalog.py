"""The models that are served, and which of them a request means."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from intarsia.http.exchange import Exchange
from intarsia.http.limits import ServeLimits
from intarsia.http.refusals import invalid, unknown_model
from intarsia.serve.lanes import Lane

# huggingface_hub's client sends this when its user names no model.
_NO_NAME = "dummy"


@dataclass(frozen=True)
class Catalog:
    """A model also answers to what the command was given for it, which `aliases` has."""

    lanes: Mapping[str, Lane[Any]]
    aliases: Mapping[str, str]
    limits: ServeLimits

    def lane(self, exchange: Exchange, name: str | None, *kinds: str, or_first: bool = False) -> Any:
        """With no name, the only model of these kinds. An API that has no names gets the first."""
        # Clients for Azure always send the second.
        if unknown := (query := exchange.request.query).keys() - {"model", "api-version"}:
            raise invalid(None, f"The URL has the parameter {min(unknown)[:80]!r}. Put options in the body.")
        name = name or query.get("model")
        suited = [lane for lane in self.lanes.values() if not kinds or lane.kind in kinds]
        wanted = f"{exchange.request.path} needs {' or '.join(map(_with_article, kinds))}"
        if name and (lane := self.lanes.get(name) or self.lanes.get(self.aliases.get(name, ""))):
            if lane not in suited:
                raise invalid("model", f"{wanted}, and {name} is {_with_article(lane.kind)}.", "wrong_model")
        elif name and name != _NO_NAME:
            raise unknown_model(name, self.lanes)
        elif not suited:
            raise invalid("model", f"{wanted}, and none is served.", "wrong_model")
        elif len(suited) > 1 and not or_first:
            names = ", ".join(lane.name for lane in suited)
            raise invalid("model", f"Name a `model`: one of {names}.", "missing_model")
        else:
            lane = suited[0]
        exchange.model = lane.name
        return lane

    def check_batch(self, field: str, count: int) -> None:
        if not count:
            raise invalid(field, f"`{field}` is empty.", "empty_input")
        if count > (most := self.limits.max_batch):
            message = f"`{field}` has {count:,} inputs, and the limit is {most:,}. Send several requests."
            raise invalid(field, message, "batch_too_large")


def _with_article(kind: str) -> str:
    return f"{'an' if kind[0] in 'aeiou' else 'a'} {kind}"
