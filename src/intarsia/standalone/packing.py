"""Giving a library's graphs their second form, which runs a padded batch with its tokens end to end."""

from dataclasses import replace

from intarsia import backends
from intarsia.native.ir.values import UnsupportedError
from intarsia.native.packing import packed_graph
from intarsia.runtime.packing_trial import packing_holds
from intarsia.standalone.description import NATIVE, Portable, Variant


def with_packing(portable: Portable) -> Portable:
    """A model that generates has its step for that."""
    if portable.generation:
        return portable
    methods = [
        replace(method, variants=[_packed(each, each is method.variants[0]) for each in method.variants])
        for method in portable.methods
    ]
    return replace(portable, methods=methods)


def _packed(variant: Variant, is_first: bool) -> Variant:
    entry, graph, mask = variant.entry, variant.graph, variant.entry.padding_mask
    # A call that ignores its padding never gets past the first graph.
    if mask is None or variant.alarms or (variant.has_outputs_by_token and not is_first):
        return variant
    try:
        packed = packed_graph(graph, mask)
    except UnsupportedError:
        return variant
    native = backends.find(NATIVE)
    plain = native.compile(graph, variant.precisions)
    run = native.compile_packed(graph, variant.precisions, mask, plain)
    return replace(variant, packed=packed) if run and packing_holds(entry, plain, run) else variant
