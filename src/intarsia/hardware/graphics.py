"""Vulkan's adapters, and whether NVIDIA's driver offers CUDA in Graphics. No Python package is needed."""

import ctypes
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from intarsia.processes.child import Death, Fresh, run_isolated

_EXTERNAL_QUEUE = b"VK_NV_external_compute_queue"
_CUDA_ATTRIBUTE_VULKAN_CIG = 138
_NVIDIA = 0x10DE
_KINDS = {1: "integrated", 2: "discrete", 3: "virtual", 4: "software"}
# The start of VkPhysicalDeviceProperties, and VkExtensionProperties.
_PROPERTIES, _EXTENSION = struct.Struct("5I256s"), struct.Struct("256sI")
_PROPERTIES_BYTES = 1024
_TIMEOUT_S = 30


def find_graphics() -> dict[str, Any]:
    """Drivers are asked in another process, since a broken one can crash or hang."""
    adapters, cuda = run_isolated(Fresh(f"{__name__}:_probes", []), 2, _TIMEOUT_S)
    if isinstance(adapters, Death):
        adapters = f"the driver failed: {adapters.detail}"
    if isinstance(adapters, str):
        return {"vulkan": [], "vulkan_reason": adapters}
    for adapter in adapters:
        has_queue, is_nvidia = adapter.pop("has_queue"), adapter.pop("is_nvidia")
        has_attribute = None if isinstance(cuda, Death) else cuda.get(adapter["name"])
        route = {
            "offered": bool(has_queue and has_attribute),
            "vulkan_extension": has_queue,
            "cuda_attribute": has_attribute,
        }
        adapter["cuda_in_graphics"] = route if is_nvidia else None
    return {"vulkan": adapters, "vulkan_reason": None if adapters else "no driver has an adapter"}


def graphics_lines(graphics: Mapping[str, Any]) -> Iterator[str]:
    if graphics["vulkan_reason"]:
        yield f"  missing: {graphics['vulkan_reason']}"
    for adapter in graphics["vulkan"]:
        yield f"  {adapter['kind']:<12} {adapter['name']}, Vulkan {adapter['version']}"
        if route := adapter["cuda_in_graphics"]:
            lacks = [] if route["vulkan_extension"] else [_EXTERNAL_QUEUE.decode()]
            if not route["cuda_attribute"]:
                lacks.append("CUDA's support for it")
            verdict = "offered. Intarsia doesn't use it"
            if lacks:
                verdict = f"not offered, for lack of {' and '.join(lacks)}"
            yield f"  {'':<12} Simultaneous compute and graphics (CUDA in Graphics): {verdict}"


def _probes() -> Callable[[int], Any]:
    return lambda number: (_adapters, _cuda_support)[number]()


def _adapters() -> list[dict[str, Any]] | str:
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return "libvulkan1 is not installed"
    # A VkInstanceCreateInfo that has only its type.
    request, instance, count = struct.pack("I60x", 1), ctypes.c_void_p(), ctypes.c_uint32()
    if status := vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        return f"no driver starts (VkResult {status}). Install your GPU's, or Debian's mesa-vulkan-drivers"
    vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
    handles = (ctypes.c_void_p * count.value)()
    vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
    adapters = []
    for handle in map(ctypes.c_void_p, handles):
        properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
        vulkan.vkGetPhysicalDeviceProperties(handle, properties)
        version, _, vendor, _, kind, name = _PROPERTIES.unpack_from(properties.raw)
        vulkan.vkEnumerateDeviceExtensionProperties(handle, None, ctypes.byref(count), None)
        extensions = ctypes.create_string_buffer(_EXTENSION.size * count.value)
        vulkan.vkEnumerateDeviceExtensionProperties(handle, None, ctypes.byref(count), extensions)
        names = {extension.partition(b"\0")[0] for extension, _ in _EXTENSION.iter_unpack(extensions.raw)}
        adapters.append(
            {
                "name": name.partition(b"\0")[0].decode(errors="replace"),
                "kind": _KINDS.get(kind, "other"),
                "version": f"{version >> 22 & 0x7F}.{version >> 12 & 0x3FF}",
                "is_nvidia": vendor == _NVIDIA,
                "has_queue": _EXTERNAL_QUEUE in names,
            }
        )
    return adapters


def _cuda_support() -> dict[str, bool]:
    """By the GPU's name. A driver that is too old to know the attribute returns an error."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {}
    count, device, value, by_name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), {}
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return {}
    for number in range(count.value):
        cuda.cuDeviceGet(ctypes.byref(device), number)
        cuda.cuDeviceGetName(name := ctypes.create_string_buffer(256), len(name), device)
        status = cuda.cuDeviceGetAttribute(ctypes.byref(value), _CUDA_ATTRIBUTE_VULKAN_CIG, device)
        by_name[name.value.decode(errors="replace")] = not status and bool(value.value)
    return by_name
