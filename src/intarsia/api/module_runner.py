"""An optimized module as `run` sees it."""

import contextlib
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from intarsia.api.calls import call_for, fitted
from intarsia.api.runner import Batching, Runner
from intarsia.graph.entry import Entry
from intarsia.graph.signature import Call
from intarsia.graph.sizes import symbol
from intarsia.graph.structure import flatten
from intarsia.hf.base_processor import settings_in
from intarsia.hf.processor import Processor
from intarsia.hf.towers import TOWERS
from intarsia.inputs.arrays import Arrays, to_array, to_tensor
from intarsia.inputs.items import Item
from intarsia.runtime.module import OptimizedModule
from intarsia.runtime.padding import have_tokens
from intarsia.runtime.plan import WHOLE


class ModuleRunner(Runner):
    """A `method` other than `forward` is a tower."""

    def __init__(self, module: OptimizedModule, method: str = WHOLE) -> None:
        self.module, self._method = module, method
        self.entry = module._entry_points[method].entry
        self.batching, self.settings = batching_of(self.entry), settings_in(module._identity.processor_files)
        self.device, self.is_spread = str(module.device), bool(module.plan.spread)
        self.generates, self.is_tower = bool(module.plan.generation), method != WHOLE
        self._ignoring_padding = module._allow_skipping()

    @functools.cached_property
    def processor(self) -> Processor | None:
        """Loaded only for an item that needs it."""
        files = self.module._identity.processor_files
        return Processor.from_files(files) if files else None

    @property
    def config(self) -> Any:
        return getattr(self.module, "config", None)

    def run(self, inputs: Arrays, is_padded: bool) -> Arrays:
        with self._ignoring_padding() if is_padded else contextlib.nullcontext():
            return self._call(fitted({name: to_tensor(x) for name, x in inputs.items()}, self.entry))

    def run_tensors(self, item: Item) -> Arrays:
        return self._call(call_for([item], None, self.entry))

    def towers(self) -> Mapping[str, Runner]:
        if "scoring" not in self.settings or not self.module._entry_points.keys() >= set(TOWERS.values()):
            return {}
        return {kind: ModuleRunner(self.module, method) for kind, method in TOWERS.items()}

    def _call(self, call: Call) -> Arrays:
        args, kwargs = self.entry.signature.unname(call)
        flat: list[torch.Tensor] = []
        tree = flatten(getattr(self.module, self._method)(*args, **kwargs), flat)
        return dict(zip(tree.names(), map(to_array, flat), strict=True))


def batching_of(entry: Entry) -> Batching:
    signature, graph = entry.signature, entry.graph
    keywords = sorted({*signature.arguments, *(parameter.name for parameter in signature.parameters)})
    if entry.padding_mask is None or signature.labels[entry.padding_mask] != "attention_mask":
        return Batching(keywords, _most_rows(entry), bool(entry.state), False, [], [])
    inputs = itertools.compress(signature.labels, have_tokens(entry, graph.inputs))
    outputs = itertools.compress(entry.result.names(), have_tokens(entry, graph.outputs))
    return Batching(keywords, _most_rows(entry), bool(entry.state), True, list(inputs), list(outputs))


def _most_rows(entry: Entry) -> int | None:
    """1, unless every input and output starts with the same size, which may vary."""
    kinds = [*entry.input_types, *(entry.graph.types.get(name) for name in entry.graph.outputs)]
    firsts = {kind.shape[0] if kind and kind.shape else 1 for kind in kinds}
    spans = [span for name, span in entry.graph.ranges.items() if firsts == {symbol(name)}]
    return spans[0].high if spans else 1
