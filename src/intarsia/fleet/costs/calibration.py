"""The fitted constants. Each is a common value, times a factor for the engine and one for the GPU."""

import functools
import json
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

from intarsia.errors import InputError, suggest
from intarsia.fleet.costs.steps import Constants, least
from intarsia.hardware.catalog import Datasheet

ENGINES = ("vllm", "sglang", "trtllm", "tgis", "unstated")
_OTHER_NAMES = {"tensorrtllm": "trtllm", "": "vllm"}
_CHIPS = {
    "V100": "V100.*",
    "A10": "A10G?",
    "A100": "A100.*",
    "Hopper": "G?H[12]00.*",
    "Blackwell": "G?B[23]00",
}
_MOST_SHARE = 0.92


@functools.cache
def fitted() -> Mapping[str, Any]:
    """What `benchmarks/fleet_fit.py` wrote."""
    return json.loads((resources.files("intarsia.fleet") / "constants.json").read_text())


def engine_key(engine: str, protocol: str) -> str:
    """Static batches were measured only on engines of 2024, which have constants of their own."""
    name = engine.lower().replace("-", "").replace("_", "")
    if (name := _OTHER_NAMES.get(name, name)) not in ENGINES:
        raise InputError(f"There is no engine {engine!r}. {suggest(name, ENGINES)}")
    return f"{name} 2024" if protocol == "static_batch" and name in ("vllm", "trtllm") else name


def chip_of(gpu: Datasheet) -> str:
    """GPUs with one design share their constants, which then can't absorb the quirks of one set of runs."""
    return next((chip for chip, pattern in _CHIPS.items() if re.fullmatch(pattern, gpu.name)), gpu.name)


def constants_for(gpu: Datasheet, engine: str = "vllm", values: Mapping[str, Any] | None = None) -> Constants:
    values = values or fitted()
    of_engine = values["engines"].get(engine, {})
    of_gpu = values["gpus"].get(_stand_in(gpu, values["gpus"]), {})
    factors = {name: of_engine.get(name, 1) * of_gpu.get(name, 1) for name in values["common"]}
    return with_limits({name: value * factors[name] for name, value in values["common"].items()})


def with_limits(values: Mapping[str, Any]) -> Constants:
    """Nothing reaches more than this share of its datasheet's peak."""
    shares = {
        name: least(values[name], _MOST_SHARE) for name in ("compute_share", "bandwidth_share", "link_share")
    }
    for name in ("expert_bandwidth_share", "cache_bandwidth_share"):
        shares[name] = least(values[name], 1 / shares["bandwidth_share"])
    shares["attention_share"] = least(values["attention_share"], _MOST_SHARE / shares["compute_share"])
    return Constants(**{**values, **shares})


def evidence_for(gpu: Datasheet) -> str:
    """What stands behind the figures for this GPU, as the end of a sentence."""
    if kind := fitted()["evidence"].get(gpu.name):
        return f"published {kind} measurements"
    chip = _stand_in(gpu, fitted()["gpus"])
    efficiency = f"the efficiency of {chip}" if chip else "typical efficiency"
    return f"no measurement, only its datasheet and {efficiency}"


def _stand_in(gpu: Datasheet, known: Mapping[str, Any]) -> str:
    """A card with no link of its own is taken to be held back by its power, as the small ones are."""
    if (chip := chip_of(gpu)) in known:
        return chip
    return "MI300X" if gpu.vendor == "amd" else "" if gpu.peer_gb_per_s else "L4"
