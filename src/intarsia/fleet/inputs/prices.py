"""What can be rented: price lists in a plain layout or in SkyPilot's."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from intarsia.errors import InputError
from intarsia.files.tables import Row, read_table
from intarsia.hardware.catalog import Catalog, Datasheet

BUILT_IN_NOTE = (
    "The prices are built in: AWS on demand in us-east-1, on 2026-07-20. Give your own as `prices`."
)
# The type, its GPUs, its network's baseline in Gbit/s, and dollars an hour. From aws/karpenter-provider-aws.
_BUILT_IN = [
    ("g4dn.xlarge", 1, "T4", 5, 0.526),
    ("g5.xlarge", 1, "A10G", 2.5, 1.006),
    ("g5.12xlarge", 4, "A10G", 40, 5.672),
    ("g6.xlarge", 1, "L4", 2.5, 0.8048),
    ("g6.12xlarge", 4, "L4", 40, 4.6016),
    ("g6e.xlarge", 1, "L40S", 2.5, 1.861),
    ("g6e.12xlarge", 4, "L40S", 100, 10.49264),
    ("g7e.2xlarge", 1, "RTX-PRO-6000", 50, 3.36312),
    ("p4de.24xlarge", 8, "A100-80GB", 400, 27.44705),
    ("p5.4xlarge", 1, "H100", 100, 6.88),
    ("p5.48xlarge", 8, "H100", 3200, 55.04),
    ("p5en.48xlarge", 8, "H200", 3200, 63.296),
    ("p6-b200.48xlarge", 8, "B200", 3200, 113.9328),
]
_COLUMNS = {
    "instance_type": ("instance",),
    "region": (),
    "gpu": ("AcceleratorName", "accelerator"),
    "gpu_count": ("AcceleratorCount", "gpus"),
    "gpu_memory_mib": (),
    "GpuInfo": (),
    "network_mbps": (),
    "usd_per_hour": ("Price", "price_per_hour"),
}
# Networks count as the nearest of these below them, so that fewer kinds of node need templates.
_NETWORKS_GBIT = (1, 2.5, 10, 50)
_UNSTATED_NETWORK_GBIT = 10
_GCP_HOSTS = {
    r"a2-(?:high|mega)gpu-(\d+)g": "A100",
    r"a2-ultragpu-(\d+)g": "A100-80GB",
    r"a3-highgpu-(\d+)g": "H100",
    r"a3-megagpu-(\d+)g": "H100-MEGA",
    r"a3-ultragpu-(\d+)g": "H200",
    r"a4-highgpu-(\d+)g": "B200",
}
_GCP_L4_COUNTS = {4: 1, 8: 1, 12: 1, 16: 1, 32: 1, 24: 2, 48: 4, 96: 8}


class NodeKind(NamedTuple):
    """All that a node's speed depends on."""

    gpu: Datasheet
    gpus: int
    network_gbit: float


@dataclass(frozen=True)
class Offer:
    instance_type: str
    region: str
    kind: NodeKind
    usd_per_hour: float
    cloud: str = ""


def built_in_offers(catalog: Catalog) -> list[Offer]:
    return [
        Offer(name, "us-east-1", NodeKind(catalog.find(gpu), gpus, _network(gbit)), usd, "aws")
        for name, gpus, gpu, gbit, usd in _BUILT_IN
    ]


def read_offers(paths: Sequence[Path], catalog: Catalog, notes: list[str]) -> list[Offer]:
    """Where a type has several rows in a region, as it has for zones, the dearest counts."""
    offers: dict[tuple[str, str], Offer] = {}
    for path in paths:
        skipped: dict[str, dict[str, None]] = {}
        rows = read_table(path, _COLUMNS, ("instance_type", "gpu", "gpu_count", "usd_per_hour")).rows
        for name, gpu_row, prices in _rentable(rows):
            if isinstance(offer := _offer(name, gpu_row, prices, catalog), str):
                skipped.setdefault(offer, {})[name] = None
            elif offer.usd_per_hour > offers.setdefault((name, offer.region), offer).usd_per_hour:
                offers[name, offer.region] = offer
        for why, names in skipped.items():
            notes.append(f"In {path.name}, these are left out for {why}: {_some(list(names))}.")
    if not offers:
        raise InputError(" ".join([f"{', '.join(map(str, paths))} has no usable GPU instance.", *notes]))
    return list(offers.values())


def _rentable(rows: Sequence[Row]) -> Iterator[tuple[str, Row, list[Row]]]:
    """Each instance's name, the row that describes its GPUs, and the rows whose prices add up to its own."""
    loose = {
        (row.text("region"), row.text("gpu").upper(), row.number("gpu_count")): row
        for row in rows
        if row.text("gpu") and not row.text("instance_type")
    }
    for row in rows:
        name = row.text("instance_type")
        if name and row.text("gpu"):
            yield name, row, [row]
        # Google prices the GPUs and their host on separate rows.
        for gpu, count in _gcp_gpus(name) if not row.text("gpu") else ():
            if gpus := loose.get((row.text("region"), gpu, count)):
                yield f"{name}+{gpu}" if name.startswith("n1-") else name, gpus, [row, gpus]


def _gcp_gpus(host: str) -> list[tuple[str, int]]:
    if match := re.fullmatch(r"g2-standard-(\d+)", host):
        return [("L4", _GCP_L4_COUNTS.get(int(match[1]), 0))]
    if host == "n1-standard-8":
        return [("T4", 1), ("V100", 1)]
    return [
        (gpu, int(match[1])) for pattern, gpu in _GCP_HOSTS.items() if (match := re.fullmatch(pattern, host))
    ]


def _offer(name: str, row: Row, priced: Sequence[Row], catalog: Catalog) -> Offer | str:
    """Or why there is none."""
    prices, gpus = [part.number("usd_per_hour") or 0 for part in priced], row.number("gpu_count") or 0
    if min(*prices, gpus) < 0:
        raise row.error("a price or a count of GPUs is below 0")
    if not all(prices):
        return "a blank or zero price"
    if not gpus or gpus % 1 or gpus > 64:
        return "not having whole GPUs"
    if (gpu := _gpu(name, row, catalog)) is None:
        return f"a GPU that is not in the catalog ({row.text('gpu')})"
    mbit = row.number("network_mbps", is_count=True)
    kind = NodeKind(gpu, int(gpus), _network(mbit / 1e3 if mbit else _UNSTATED_NETWORK_GBIT))
    cloud = "gcp" if len(priced) > 1 else _cloud_of(name)
    return Offer(name, row.text("region") or "default", kind, round(sum(prices), 8), cloud)


def _gpu(instance: str, row: Row, catalog: Catalog) -> Datasheet | None:
    """A name such as A100 hides the memory and the form, which the other columns may give."""
    listed = re.search(r"SizeInMiB\D{1,4}(\d+)", row.text("GpuInfo"))
    mib = row.number("gpu_memory_mib", is_count=True) or (int(listed[1]) if listed else 0)
    name, _, size = row.text("gpu").upper().partition("-")
    if not re.fullmatch(r"(\d+GB)?", size):
        name, size = row.text("gpu"), ""
    size = size or f"{round(mib / 1024)}GB"
    forms = [f"{name}-PCIe", name] if re.search("pcie|^Standard_NC", instance) else [name]
    endings = [f"-{size}"] if size in row.text("gpu").upper() else [f"-{size}", ""]
    names = [form + ending for form in forms for ending in endings]
    if (gpu := next(filter(None, map(catalog.get, names)), None)) and 0 < mib / 1024 < 0.97 * gpu.memory_gib:
        return gpu.model_copy(update={"memory_gib": mib / 1024})
    return gpu


def _cloud_of(instance: str) -> str:
    patterns = {
        "azure": r"Standard_.*",
        "lambda": r"gpu_\d+x_.*",
        "aws": r"[a-z]+\d[\w-]*\.(\d*xlarge|metal)",
    }
    return next((cloud for cloud, pattern in patterns.items() if re.fullmatch(pattern, instance)), "")


def _network(gbit: float) -> float:
    return max((speed for speed in _NETWORKS_GBIT if speed <= gbit), default=gbit)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
