"""A `fleet.yaml` with all that it names read and checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from intarsia.errors import InputError, suggest
from intarsia.files.settings import read_settings
from intarsia.fleet.costs.measurements import CostModel, read_measurements
from intarsia.fleet.inputs import prices, spec
from intarsia.fleet.inputs.demand import Demand, demand_of
from intarsia.fleet.inputs.prices import Offer
from intarsia.fleet.inputs.stock import Place, Stock, parse_stock
from intarsia.fleet.plan import Replica
from intarsia.hardware.catalog import load_catalog
from intarsia.inputs.model_shape import ModelShape


@dataclass(frozen=True)
class Scenario:
    """`offers` are those of `priced` that lie in the wanted regions."""

    path: Path
    settings: spec.Fleet
    demands: Sequence[Demand]
    priced: Sequence[Offer]
    stock: Stock
    cost_model: CostModel
    notes: Sequence[str]

    @cached_property
    def offers(self) -> list[Offer]:
        return [offer for offer in self.priced if offer.region in (self.settings.regions or [offer.region])]

    @cached_property
    def offer_at(self) -> dict[Place, Offer]:
        return {(offer.instance_type, offer.region): offer for offer in self.offers}

    def demand_for(self, name: str) -> Demand:
        return {demand.name: demand for demand in self.demands}[name]

    def offers_of(self, replica: Replica) -> list[Offer] | None:
        """None if a replica of another plan has no place in this fleet."""
        demand = next((demand for demand in self.demands if demand.name == replica.model), None)
        if demand is None or not all(place in self.offer_at for place in replica.places):
            return None
        offers = [self.offer_at[place] for place in replica.places]
        gpus = {node: offer.kind.gpu.name for node, offer in enumerate(offers)}
        is_whole = sum(stage.layers for stage in replica.stages) == demand.service.shape.layers
        is_alike = all(
            len(stage.nodes) == len(stage.tensor_parallel) > 0
            and tuple(map(gpus.get, stage.nodes)) == stage.gpus
            for stage in replica.stages
        )
        return offers if is_whole and is_alike else None


def read_scenario(path: Path, settings: spec.Fleet | None = None) -> Scenario:
    """`settings` are the file's, if it was read earlier."""
    settings, folder, notes = settings or read_settings(path, spec.Fleet), path.parent, list[str]()
    catalog = load_catalog([folder / settings.catalog] if settings.catalog else [])
    if settings.prices:
        lists = settings.prices if isinstance(settings.prices, list) else [settings.prices]
        offers = prices.read_offers([folder / price_list for price_list in lists], catalog, notes)
    else:
        offers = prices.built_in_offers(catalog)
        notes.append(prices.BUILT_IN_NOTE)
    stock, regions = parse_stock(settings.available, offers, str(path)), {offer.region for offer in offers}
    if unknown := [region for region in settings.regions or () if region not in regions]:
        raise InputError(f"{path}: the region {unknown[0]!r} has no prices. {suggest(unknown[0], regions)}")
    demands = [demand_of(model, folder, notes) for model in settings.models]

    def named(name: str) -> ModelShape | None:
        for model, demand in zip(settings.models, demands, strict=True):
            if name in (demand.name, model.model, demand.weights) or (not name and len(demands) == 1):
                return demand.service.shape
        return None

    measurements = read_measurements(settings.measurements, folder, catalog, named)
    planned = {(demand.service.shape, offer.kind.gpu.name, "vllm") for demand in demands for offer in offers}
    if unused := sum(measured.setup.subject not in planned for measured in measurements):
        notes.append(
            f"{unused} of your {len(measurements)} measurements are for another model, format, GPU or engine."
        )
    return Scenario(path, settings, demands, offers, stock, CostModel(measurements), notes)
