"""The device that trains, and its memory."""

import torch

from intarsia.errors import InputError
from intarsia.hardware.accelerators import choose_device


def training_device(name: str | torch.device | None) -> torch.device:
    """The trainers need streams, which Apple's GPUs lack. There the default is the CPU."""
    device = choose_device(name)
    if hasattr(torch.get_device_module(device), "Stream"):
        return device
    if name:
        raise InputError(f"Can't train on {device}, which has no streams in PyTorch. Choose the device cpu.")
    return torch.device("cpu")


def free_device_bytes(device: torch.device) -> int:
    """Within the share that the process has been limited to, if any."""
    torch.accelerator.empty_cache()
    free, total = torch.accelerator.get_memory_info(device)
    share = getattr(torch.get_device_module(device), "get_per_process_memory_fraction", lambda _: 1)(device)
    return max(min(free, int(share * total) - torch.accelerator.memory_reserved(device)), 0)
