"""An optimized module's pickle: its artifact, and for a model in parts, the model without its weights."""

import copy
import itertools
from typing import Any

import torch
import xxhash
from torch import nn

from intarsia import files
from intarsia.api.loader import load, with_weights
from intarsia.errors import InputError
from intarsia.files.leftovers import scratch_folder
from intarsia.graph.assumptions import Watch
from intarsia.graph.closures import rebind_functions
from intarsia.graph.copies import named_tensors
from intarsia.graph.scratch import no_room
from intarsia.hardware import find_devices
from intarsia.hf.conventions import TRANSFORMERS
from intarsia.hf.pickling import Deferred, defer_capturing_hooks
from intarsia.runtime.entrypoint import EntryPoint, Tally, join_graphs
from intarsia.runtime.module import OptimizedModule

# A pool of workers unpickles the module for each task, so what is loaded is kept.
_MOST_KEPT = 4
# By the digest of their artifacts, the last used first. None is ever called, so each stays as saved.
_kept: dict[bytes, OptimizedModule] = {}


def reduce(module: OptimizedModule) -> tuple[Any, ...]:
    if module.plan.spread:
        raise InputError(
            "A module that is spread over devices can't be pickled, since its workers serve this process "
            "alone. Use its save(), and intarsia.load(path, devices=...) with devices for each process."
        )
    with scratch_folder(files.cache_folder("scratch")) as folder:
        module.save(path := folder / "pickled.intarsia")
        artifact = path.read_bytes()
    model = _without_weights(module._model) if module.plan.needs_model else None
    hooks = {name: value for name, value in vars(module).items() if name.startswith("_forward_") and value}
    return unpickle, (artifact, model), hooks or None


@torch.inference_mode(False)
@torch.no_grad()
def unpickle(artifact: bytes, model: nn.Module | None) -> OptimizedModule:
    """A module with state and `stats` of its own. It shares its compiled pieces with the earlier ones."""
    global _kept
    key = xxhash.xxh3_128_digest(artifact)
    if (loaded := _kept.get(key)) is None:
        loaded = _load(artifact, model)
    _kept = dict(itertools.islice(({key: loaded} | _kept).items(), _MOST_KEPT))
    if model is not None:
        weights = named_tensors(loaded._model)
        model = with_weights(model, loaded._identity, {name: name for name in weights}, weights)
    tally, entry_points = Tally(), {}
    for name, point in loaded._entry_points.items():
        assert isinstance(point, EntryPoint)
        entry, original, watch = point.entry, None, None
        if model is not None and (original := TRANSFORMERS.original_for(name, model)) is not None:
            watch = Watch(original, entry.assumes, entry.state, TRANSFORMERS.provenance)
        entry_points[name] = EntryPoint(entry, point.executable, original, tally, watch)
    join_graphs(entry_points)
    return TRANSFORMERS.module(loaded.plan, loaded._identity, entry_points, model, tally)


def _load(artifact: bytes, model: nn.Module | None) -> OptimizedModule:
    with scratch_folder(files.cache_folder("scratch")) as folder:
        try:
            (path := folder / "pickled.intarsia").write_bytes(artifact)
        except OSError as error:
            raise no_room(error) from error
        return load(path, model=model)


def _without_weights(model: nn.Module) -> nn.Module:
    """A copy to pickle. It comes back with blank tensors, which share memory as the model's do."""
    storages: dict[object, Deferred] = {}
    memo: dict[int, Any] = {}
    for tensor in named_tensors(model).values():
        storage = tensor.untyped_storage()
        count = storage.nbytes() // tensor.element_size()
        whole = Deferred(_blank, count, tensor.dtype, str(tensor.device))
        whole = storages.setdefault((storage.data_ptr(), count, tensor.dtype), whole)
        place = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        memo[id(tensor)] = Deferred(_view, whole, place, isinstance(tensor, nn.Parameter))
    copied = copy.deepcopy(model, memo)
    rebind_functions(memo)
    defer_capturing_hooks(copied)
    return copied


def _blank(count: int, dtype: torch.dtype, device: str) -> torch.Tensor:
    is_here = device == "cpu" or any(found.name == device for found in find_devices())
    return torch.empty(count, dtype=dtype, device=device if is_here else "cpu")


def _view(whole: torch.Tensor, place: tuple[Any, ...], is_parameter: bool) -> torch.Tensor:
    tensor = whole.as_strided(*place)
    return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
