"""How many instances can be had."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, TypeAlias

from pydantic import BeforeValidator, PlainSerializer

from intarsia.errors import InputError, suggest
from intarsia.fleet.inputs.prices import Offer

Place: TypeAlias = tuple[str, str]
"""An instance type and a region. With no region, it stands for all of them together."""
# A key in JSON can't be a pair.
_AS_PAIRS = PlainSerializer(lambda limits: list(limits.items()))
_FROM_PAIRS = BeforeValidator(lambda pairs: {tuple(place): count for place, count in pairs})


@dataclass(frozen=True)
class Stock:
    """What isn't listed has no limit."""

    limits: Annotated[Mapping[Place, int], _AS_PAIRS, _FROM_PAIRS] = field(default_factory=dict)

    def places(self, instance_type: str, region: str) -> list[Place]:
        """The limits that one such instance counts against."""
        return [place for place in ((instance_type, region), (instance_type, "")) if place in self.limits]

    def allows(self, instances: Iterable[Place]) -> bool:
        used = Counter(place for instance in instances for place in self.places(*instance))
        return all(count <= self.limits[place] for place, count in used.items())

    def lowered(self, limits: Mapping[Place, int]) -> "Stock":
        lower = {place: min(count, self.limits.get(place, count)) for place, count in limits.items()}
        return Stock({**self.limits, **lower})


def parse_stock(available: Mapping[str, object], offers: Sequence[Offer], origin: str) -> Stock:
    """By type, by region and then type, or by type and then region. `*` stands for each other type."""
    types = {offer.instance_type.lower(): offer.instance_type for offer in offers} | {"*": "*"}
    regions = {offer.region.lower(): offer.region for offer in offers}
    limits: dict[Place, int] = {}
    for outer, value in available.items():
        for inner, count in value.items() if isinstance(value, Mapping) else [("", value)]:
            name, region = (str(inner), outer) if outer.lower() in regions else (outer, str(inner))
            if name.lower() not in types or (region and region.lower() not in regions):
                wrong = (name or outer) if name.lower() not in types else region
                known = [*types.values(), *regions.values()]
                raise InputError(f"{origin}: there is no price for {wrong!r}. {suggest(wrong, known)}")
            if isinstance(count, bool) or not str(count).removesuffix(".0").isdecimal():
                raise InputError(
                    f"{origin}: the stock of {name} is {count!r}, and must be a whole number, at least 0."
                )
            limits[types[name.lower()], regions.get(region.lower(), "")] = int(str(count).removesuffix(".0"))
    named = Stock({place: count for place, count in limits.items() if place[0] != "*"})
    listed, rest = {name for name, _ in named.limits}, {}
    for offer in offers:
        for region in ("", offer.region):
            if ("*", region) in limits and not named.places(offer.instance_type, offer.region):
                # A type that is named in another region keeps its stock there.
                where = offer.region if offer.instance_type in listed else region
                rest[offer.instance_type, where] = limits["*", region]
    return Stock({**rest, **named.limits})
