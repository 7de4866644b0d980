"""Reading an artifact."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from intarsia import files
from intarsia.distributed.entrypoint import SpreadEntryPoint, resume_pipeline
from intarsia.errors import ArtifactError, InputError, warn_of_fallback
from intarsia.graph.assumptions import Watch
from intarsia.graph.codec import decode_dtype, decode_entry
from intarsia.graph.copies import named_tensors, snapshot, widen
from intarsia.graph.entry import SpotCheck
from intarsia.graph.residence import as_bytes, release
from intarsia.graph.scratch import Scratch
from intarsia.hardware import find_devices
from intarsia.hardware.accelerators import choose_device, explaining_out_of_memory
from intarsia.hardware.memory import collector_paused, trim
from intarsia.hf.conventions import TRANSFORMERS
from intarsia.hf.hosts import find_host
from intarsia.hf.models import output_base
from intarsia.native.packed_weights import sharing
from intarsia.runtime import archive, shards
from intarsia.runtime.entrypoint import BaseEntryPoint, EntryPoint, Tally, join_graphs
from intarsia.runtime.identity import Identity, restore_merges
from intarsia.runtime.narrow_weights import half_tables, narrow_names, read_narrow_weights, stored_origins
from intarsia.runtime.plan import ENCODE, STEP, WHOLE, Plan, is_whole
from intarsia.runtime.rebuild import Deferred, rebuild

_ON_LOADING = "On loading: "
# More originals than this stay in the artifact, where only saving it again reads them.
_MOST_COPIED_BYTES = 2**30


# Loading makes many objects that live on, and each scan of them also walks all of torch's.
@collector_paused()
@torch.inference_mode(False)
@torch.no_grad()
def load(
    path: str | os.PathLike[str],
    *,
    model: Any = None,
    device: str | torch.device | None = None,
    devices: str | Sequence[str] | None = None,
) -> Any:
    """Load what `save` wrote. No code from the file is run.

    `model` is needed only if the plan says so. It is copied and given the artifact's weights, and then
    runs the parts that stayed in Python, and the calls that the graphs don't cover.

    `device` takes the place of the one that the plan was made on. `devices` stand in for those of a plan over
    several, in their order. Other hosts are contacted only if they are named here.
    """
    path, host = files.as_path(path), find_host(model)
    model = host.model if host else model
    with archive.read(path) as opened, sharing(), contextlib.ExitStack() as stack:
        manifest, plan = opened.manifest, opened.plan
        if plan.needs_model and model is None:
            raise ArtifactError(
                f"{path} needs its model, a {manifest['model']['class_name']}, since part of that stayed in "
                "Python. Load it with intarsia.load(path, model=model)."
            )
        if devices is not None and plan.spread is None:
            raise InputError(
                f"{path} was planned without devices. To spread it, optimize the model with them."
            )
        changes: list[str] = []
        device = _device_for(plan, manifest["model"]["device"], device, changes)
        stack.enter_context(explaining_out_of_memory(device, 'Free some, or load it on the device "cpu".'))
        processor_files = {name: file.read() for name, file in opened.members("processor")}
        identity = Identity.from_json(manifest["model"] | {"device": str(device)}, processor_files)
        tensors = _read_tensors(opened, widens=device.type == "cpu")
        if model is not None:
            model = _with_saved_weights(model, identity, manifest, tensors)

        narrow_weights = read_narrow_weights(manifest["entries"], tensors)
        tally, entry_points = Tally(), dict[str, BaseEntryPoint]()
        placed = functools.cache(lambda key, where, dtype: tensors[key].to(where, dtype))
        for name, data in manifest["entries"].items():
            original = None if model is None else TRANSFORMERS.original_for(name, model)
            # The parts of one model may lie on several devices.
            where = device
            if original is not None and plan.needs_model:
                where = next((x.device for x in original.parameters()), device)
            if name in (STEP, ENCODE) and where.type != "cpu":
                where = torch.device("cpu")
                changes.append("it generates on the CPU")
            dtypes = {n: decode_dtype(data["types"][n][0]) for n in data["state"]}
            widened = _computed_in(data) if where.type == "cpu" else {}
            weights = {n: placed(key, where, widened.get(n)) for n, key in data["weights"].items()}
            weights |= {n: packed.to(where) for n, packed in narrow_weights[name].items()}
            state = {n: placed(key, where, dtypes[n]) for n, key in data["state"].items()}
            # Most who load a model that generates never make a plain call.
            can_wait = (
                is_whole(name)
                and STEP in manifest["entries"]
                and bool(narrow_weights[name])
                and where.type == "cpu"
            )
            entry = decode_entry(data, weights, state, where, output_base, defers_imports=can_wait)
            balances = {n: placed(key, where, None) for n, key in data.get("balances", {}).items()}
            check = data.get("spot_check") and _read_check(data["spot_check"], tensors)
            graph = replace(entry.graph, balances=balances, origins=stored_origins(data, tensors))
            entry = replace(entry, graph=graph, spot_check=check)
            spread = plan.spread if name == WHOLE else None
            if spread and (pipeline := resume_pipeline(entry, spread, devices, changes)):
                entry_points[name] = SpreadEntryPoint(entry, pipeline, original, tally)
            else:
                executable = Deferred(plan, name, entry) if can_wait else rebuild(plan, name, entry, changes)
                watch = None
                if plan.needs_model and original is not None:
                    watch = Watch(original, entry.assumes, entry.state, TRANSFORMERS.provenance)
                entry_points[name] = EntryPoint(entry, executable, original, tally, watch)
        join_graphs(entry_points)
        changes = list(dict.fromkeys(changes))
        # Those of an earlier load were saved with the plan, and may be about another machine.
        notes = [note for note in plan.notes if not note.startswith(_ON_LOADING)]
        plan = replace(plan, notes=[*notes, *(f"{_ON_LOADING}{change}." for change in changes)])
        module = TRANSFORMERS.module(plan, identity, entry_points, model, tally)
    trim()
    if changes:
        warn_of_fallback(
            f"{path} doesn't run here as planned: {'; '.join(changes)}. It may be slower. "
            "Optimize again on this machine to plan for it."
        )
    return host.around(module) if host else module


def _device_for(
    plan: Plan, planned: str, wanted: str | torch.device | None, changes: list[str]
) -> torch.device:
    present = {device.name: device.model for device in find_devices()}
    if wanted is not None and plan.spread:
        raise InputError("This plan is over several devices. Name their stand-ins in devices, not device.")
    if wanted is not None:
        device = choose_device(wanted)
    elif planned in present:
        device = torch.device(planned)
    else:
        device = choose_device(None)
        changes.append(
            f"{planned} is missing, so the model runs on {'the CPU' if device.type == 'cpu' else device}"
        )
    if wanted is not None and device.type != planned.partition(":")[0]:
        changes.append(f"it was planned on {planned}, and runs on {device}")
    elif device.type != "cpu" and not plan.spread and plan.machine != present[str(device)]:
        changes.append(f"it was planned on {plan.machine}, and runs on {present[str(device)]}")
    return device


def _read_tensors(opened: archive.Archive, widens: bool) -> dict[str, torch.Tensor]:
    """Into scratch files, but for those that are only packed. With `widens`, as the graphs compute."""
    entries = opened.manifest["entries"].values()
    dtypes = {
        data["weights"][n]: dtype for data in entries if widens for n, dtype in _computed_in(data).items()
    }
    left = {data["weights"].get(name) for data in entries for name in narrow_names(data)}
    mapped = [as_bytes(*place) for place in opened.mapped("weights")]
    if sum(map(len, mapped)) > _MOST_COPIED_BYTES:
        originals = {key for data in entries for _, key, _ in data.get("origins", {}).values()}
        left |= originals.difference(*(data["weights"].values() for data in entries))
    tensors: dict[str, torch.Tensor] = {}
    with Scratch() as scratch:
        for shard in mapped:
            tensors |= {
                key: x if key in left else scratch.copy(x, dtypes.get(key)) for key, x in shards.decode(shard)
            }
            release(shard, whole_file=True)
    return tensors


def _computed_in(data: Mapping[str, Any]) -> dict[str, torch.dtype]:
    """The dtypes that an entry's weights need on the CPU."""
    return {name: decode_dtype(data["types"][name][0]) for name in data["weights"].keys() - half_tables(data)}


def _read_check(data: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> SpotCheck:
    def read(keys: Sequence[str]) -> list[torch.Tensor]:
        return [widen(tensors[key]).cpu() for key in keys]

    inputs, answers = list(map(read, data["inputs"])), read(data["answers"])
    return SpotCheck(data["sizes"], inputs, answers, float(data["limit"]), data["machine"])


def _with_saved_weights(
    model: nn.Module, identity: Identity, manifest: Mapping[str, Any], tensors: dict[str, torch.Tensor]
) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, but is of type {type(model).__name__}.")
    present = named_tensors(model)
    graphs = [data for name, data in manifest["entries"].items() if is_whole(name)]
    # A graph also has constants that the model makes on the fly.
    keys = {n: key for data in graphs for n, key in (data["weights"] | data["state"]).items()}
    keys |= {n: key for data in graphs for n, key, _ in data.get("origins", {}).values()}
    saved = manifest["model_tensors"] or {n: key for n, key in keys.items() if n in present}
    return with_weights(model, identity, saved, tensors)


def with_weights(
    model: nn.Module, identity: Identity, saved: Mapping[str, str], tensors: dict[str, torch.Tensor]
) -> nn.Module:
    """A copy of the model that holds the tensors whose keys `saved` gives. `tensors` then has the copy's."""
    is_spread = len({parameter.device for parameter in model.parameters()}) > 1
    (model := snapshot(model, None if is_spread else identity.device)).eval()
    TRANSFORMERS.prepare(model)
    restore_merges(model, identity.merges)
    copied = named_tensors(model)
    for name, key in saved.items():
        if name not in copied or copied[name].shape != tensors[key].shape:
            found = f"has the shape {tuple(copied[name].shape)}" if name in copied else "is missing"
            raise InputError(
                f"This {type(model).__name__} is not the {identity.class_name} that was saved: "
                f"{name} {found}, but was saved with the shape {tuple(tensors[key].shape)}."
            )
        tensors[key] = copied[name].copy_(tensors[key]).detach()
    return model
