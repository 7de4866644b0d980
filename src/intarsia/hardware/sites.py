"""The names of devices: `cuda:0`, `cores:0-3`, `cpu`, and any of them `@host:port`."""

import ipaddress
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass

from intarsia.errors import InputError

MOST_DEVICES = 16
_MOST_CORES = 4096
_CORES = re.compile(r"\d{1,4}(-\d{1,4})?([+,]\d{1,4}(-\d{1,4})?)*")
# A plug-in of PyTorch names its own kind of device. The host that runs it says if it has none.
_ACCELERATOR = re.compile(r"(?!cpu:|cores:)[a-z][a-z0-9_]{0,31}:\d{1,3}")
_USUAL_ACCELERATORS = ("cuda", "xpu", "mps", "hpu", "mtia")
_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+)):(\d{1,5})")


@dataclass(frozen=True)
class Site:
    """`cores` is empty if any will do, and `address` is None on this host."""

    device: str
    cores: tuple[int, ...] = ()
    address: tuple[str, int] | None = None

    @classmethod
    def parse(cls, name: object) -> "Site":
        device, at, host = str(name).strip().lower().partition("@")
        address = None
        if at:
            if not (match := _ADDRESS.fullmatch(host)) or not 0 < int(match[3]) < 2**16:
                raise InputError(
                    f"The worker in {name!r} needs a host and a port, as in cuda:0@server:29650."
                )
            address = match[1] or match[2], int(match[3])
        if device == "cpu":
            return cls(device, (), address)
        if device in _USUAL_ACCELERATORS:
            device += ":0"
        if _ACCELERATOR.fullmatch(device):
            return cls(device, (), address)
        if device.startswith("cores:") and _CORES.fullmatch(listed := device.removeprefix("cores:")):
            spans = [[int(end) for end in span.split("-")] for span in re.split("[+,]", listed)]
            if all(span[0] <= span[-1] < _MOST_CORES for span in spans):
                cores = sorted({core for span in spans for core in range(span[0], span[-1] + 1)})
                return cls(device.replace(",", "+"), tuple(cores), address)
        raise InputError(
            f"{name!r} is not a device. Write cuda:0, cpu, cores:0 or cores:0-3, and add @host:port for one "
            "at a worker. A name from the catalog, such as L40S, needs --what-if."
        )

    @property
    def torch_device(self) -> str:
        return "cpu" if self.cores else self.device

    def __str__(self) -> str:
        return f"{self.device}@{format_address(*self.address)}" if self.address else self.device


def parse_sites(devices: object) -> list[Site]:
    """A list of names, or one text with commas between them."""
    if isinstance(devices, str):
        # A comma before a digit continues a set of cores.
        devices = re.split(r",(?!\s*\d)", devices.replace(" ", ""))
    if not isinstance(devices, Iterable) or not (sites := [Site.parse(name) for name in devices]):
        raise InputError(
            f"devices must be a list of names, such as ['cuda:0', 'cores:0-3'], not {devices!r}."
        )
    if len(sites) > MOST_DEVICES:
        raise InputError(f"There are {len(sites)} devices, and the limit is {MOST_DEVICES}.")
    if twice := [site for index, site in enumerate(sites) if site in sites[:index]]:
        raise InputError(f"The device {twice[0]} is named twice. Name each once.")
    return sites


def are_cpus(sites: Iterable[Site]) -> bool:
    return all(site.torch_device == "cpu" for site in sites)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen_on(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Can't listen on {format_address(host, port)}: {error.strerror}.") from error


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
