"""A model's programs for each instruction set of a platform, with their weights packed into the file."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from intarsia import progress
from intarsia.errors import BackendError
from intarsia.graph.precisions import INT8, named
from intarsia.native import packed_weights
from intarsia.native.host_target import host_target
from intarsia.native.image import encode
from intarsia.native.ir.steps import Function, Weights
from intarsia.native.ir.values import UnsupportedError
from intarsia.native.lowering import lower
from intarsia.native.targets import Target
from intarsia.standalone.description import Portable
from intarsia.standalone.project import Platform
from intarsia.standalone.weights import WeightsFile, span_of

Places: TypeAlias = dict[tuple[int, int], int]
"""In the weights file, by a tensor's address and bytes."""


@dataclass(frozen=True)
class Linked:
    """An image whose constants are places in the weights file."""

    code: bytes
    size_count: int
    links: Sequence[Function | int]


@dataclass(frozen=True)
class Build:
    """An image for each program. The instruction sets that it `serves` all use these kernels."""

    target: Target
    serves: Sequence[Target]
    images: Sequence[Linked]
    generates: bool

    @property
    def kernels(self) -> list[Function]:
        """`c/generation.c` calls the first itself."""
        own = [Function("pick_token")] if self.generates else []
        return [*own, *(function for function in self._functions() if not function.source)]

    @property
    def formulas(self) -> list[Function]:
        return [function for function in self._functions() if function.source]

    def _functions(self) -> list[Function]:
        found = {link for image in self.images for link in image.links if isinstance(link, Function)}
        return sorted(found, key=lambda function: function.name)


def build_all(portable: Portable, platform: Platform, file: WeightsFile) -> list[Build]:
    # Attention and recurrent steps run in int16 within an int8 piece. So do many rows on 12-bit weights.
    bits = {16} if portable.rounds else set()
    bits |= {8} if any(named(name).operands == INT8.operands for name in portable.precisions) else set()
    # What this machine runs in fp32, though the plan allows less, has never been verified in integers.
    here = host_target()
    bits &= set(here.integer_bits)
    builds, waiting, of_narrow = [], [], _add_narrow_weights(portable, file)
    for each in platform.sets:
        waiting.append(each.target)
        if each.only_for and bits.isdisjoint(each.only_for):
            continue
        progress.say(f"Packing the weights for {each.target.name}")
        tuned = _with_the_best_tile(each.target, portable.rounds)
        tuned = replace(tuned, attention_bits=_sound_attention_bits(tuned))
        target = replace(tuned, integer_bits=tuple(n for n in _sound_bits(tuned) if n in bits))
        images = _link(portable, target, tuned, file, of_narrow)
        builds.append(Build(target, waiting, images, bool(portable.generation)))
        waiting = []
    return builds


def _add_narrow_weights(portable: Portable, file: WeightsFile) -> Places:
    """They serve every graph and instruction set, and lie in the order in which a step reads them."""
    places: Places = {}
    for variant in reversed(portable.variants):
        for node in variant.narrow_products:
            if (key := _memory_of(tensor := variant.graph.weights[node["weights"].name])) not in places:
                places[key] = file.add(tensor, is_read_whole=True)
    return places


def _with_the_best_tile(target: Target, rounds: bool) -> Target:
    """The one that won on this machine, if its vectors are like this machine's."""
    here = host_target(rounds)
    is_alike = here.lanes == target.lanes and not here.features.isdisjoint(target.features)
    return replace(
        target, tiles=here.tiles if is_alike and here.tiles[0] in target.tiles else target.tiles[:1]
    )


def _sound_bits(target: Target) -> tuple[int, ...]:
    """Without VNNI, int8 weights have a coarser scale. That serves only a plan that was verified so."""
    is_coarser = target.integer_products == "MADD" and host_target().integer_products != "MADD"
    return tuple(bits for bits in target.integer_bits if bits != 8 or not is_coarser)


def _sound_attention_bits(target: Target) -> tuple[int, ...]:
    """Attention in bytes rounds otherwise with VNNI than without, so it serves only as it was verified."""
    here = host_target()
    is_alike = here.attends_in_bytes and target.integer_products == here.integer_products
    return tuple(bits for bits in target.attention_bits if (is_alike if bits == 8 else here.rounds_attention))


def _link(
    portable: Portable, target: Target, packs_as: Target, file: WeightsFile, of_narrow: Places
) -> list[Linked]:
    try:
        lowered = [lower(graph, variant.precisions, target) for graph, variant in portable.programs]
    except UnsupportedError as error:
        raise BackendError(f"The native backend can't run this model on {target.name}: {error}.") from error
    matrices = [
        [a for step in each.steps for a in step.arguments if isinstance(a, Weights)] for each in lowered
    ]
    library = packed_weights.packing_library(packs_as)
    packed = packed_weights.pack(list(itertools.chain(*matrices)), library, packs_as)
    packed = packed_weights.with_fewer_originals(packed)
    images = [
        encode(each, {weights: packed[weights] for weights in used}, graph.typical_sizes)
        for each, used, (graph, _) in zip(lowered, matrices, portable.programs, strict=True)
    ]
    # Files are mapped in pages of up to 2 MB, so what every call reads must lie apart from what few do:
    # the panels in their order of use, then biases and the like, and last the originals and large tables.
    constants = [link for image in images for link in image.links if isinstance(link, torch.Tensor)]
    places = of_narrow | {
        _memory_of(x.panels): file.add(x.panels, is_read_whole=True) for x in packed.values()
    }
    for tensor in sorted(constants, key=lambda x: x.nbytes):
        if (key := _memory_of(tensor)) not in places:
            places[key] = file.add(tensor)
    return [
        Linked(
            image.code,
            image.size_count,
            [link if isinstance(link, Function) else places[_memory_of(link)] for link in image.links],
        )
        for image in images
    ]


def _memory_of(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), span_of(tensor) * tensor.itemsize
