"""Unpickling an optimized module. A pool of workers does that for each task, so what is loaded is kept."""

import itertools

import torch
import xxhash
from torch import nn

from intarsia import files
from intarsia.api.loader import load, with_weights
from intarsia.files.leftovers import scratch_folder
from intarsia.graph.assumptions import Watch
from intarsia.graph.copies import named_tensors
from intarsia.graph.scratch import no_room
from intarsia.hf.conventions import TRANSFORMERS
from intarsia.runtime.entrypoint import EntryPoint, Tally, join_graphs
from intarsia.runtime.module import OptimizedModule

_MOST_KEPT = 4
# By the digest of their artifacts, the last used first. None is ever called, so each stays as saved.
_kept: dict[bytes, OptimizedModule] = {}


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
        if model is not None:
            original = TRANSFORMERS.original_for(name, model)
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
