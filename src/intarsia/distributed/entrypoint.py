"""Calling a graph that runs on workers, as its module was called."""

import itertools
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from intarsia.distributed.crew import Crew
from intarsia.distributed.deployer import Deployer
from intarsia.distributed.pipeline import MOST_WAITING, Pipeline, depth
from intarsia.distributed.switchboard import copy_of
from intarsia.distributed.wiring import state_updates
from intarsia.errors import BackendError, InputError, NotCoveredError, ToleranceError, WorkerError
from intarsia.graph.copies import widen
from intarsia.graph.entry import Entry
from intarsia.graph.interpreter import fold_constants
from intarsia.graph.signature import Call
from intarsia.graph.structure import flatten
from intarsia.hardware.sites import Site, are_cpus, is_loopback, parse_sites
from intarsia.runtime import spot_checks
from intarsia.runtime.entrypoint import BaseEntryPoint, Tally, settled
from intarsia.runtime.layout import Spread
from intarsia.runtime.padding import PaddingSkipper


def resume_pipeline(entry: Entry, spread: Spread, devices: object, changes: list[str]) -> Pipeline | None:
    """Start the workers of a stored plan. If its own devices can't be used, say why in `changes`."""
    planned = [device.name for device in spread.devices]
    sites = parse_sites(planned if devices is None else devices)
    if len(sites) != len(planned):
        raise InputError(f"The plan has the devices {', '.join(planned)}. Name one in the place of each.")
    used = {stage.device for layout in spread.held.values() for stage in layout.stages}
    needed = {name: site for name, site in zip(planned, sites, strict=True) if name in used}
    far = [str(site) for site in needed.values() if site.address and not is_loopback(site.address[0])]
    if far and devices is None:
        # A file must not decide where its user's inputs are sent.
        changes.append(f"it runs in this process, since {far[0]} is contacted only if `devices` names it")
        return None
    try:
        return _start(entry, spread, needed)
    except (InputError, BackendError, ToleranceError, WorkerError) as error:
        if devices is not None:
            raise
        changes.append(f"it runs in this process and not on its devices ({error})")
        return None


def _start(entry: Entry, spread: Spread, sites: Mapping[str, Site]) -> Pipeline:
    entry = replace(entry, graph=fold_constants(entry.graph))
    crew = Crew(list(sites.values()), spread.timeout_s)
    with crew.closed_on_error():
        crew.connect()
        deployer, pipeline = Deployer(crew, entry, list(sites)), Pipeline(crew, entry)
        held = {layout.name: layout.routes for layout in spread.held.values()}
        deployed = {name: list(map(deployer.deploy, routes)) for name, routes in held.items()}
        pipeline.use({objective: deployed[name] for objective, name in spread.chosen.items()})
        # The workers' processors may be others than the plan was made on.
        check = entry.spot_check
        if check and check.inputs and (excess := spot_checks.excess(entry, check, pipeline)):
            raise ToleranceError(f"On these devices {excess}. Optimize the model again for them.")
    return pipeline


class SpreadEntryPoint(BaseEntryPoint):
    """The workers hold the state. It comes back only to be saved, or for a call that falls back."""

    def __init__(self, entry: Entry, pipeline: Pipeline, original: nn.Module | None, tally: Tally) -> None:
        super().__init__(entry, original, tally)
        self._pipeline, self._admitting = pipeline, threading.RLock()
        self._state_names = dict(zip(state_updates(entry), entry.state, strict=True))
        self._written_inputs = [index for index in entry.writes if index < len(entry.input_dtypes)]
        self._writers: dict[int, Future[Any]] = {}
        self._end = weakref.finalize(self, pipeline.close)
        self.skip_padding(caller_ignores_it=False)
        self._send_state()
        pipeline.crew.is_setting_up = False

    @property
    def state(self) -> Mapping[str, torch.Tensor]:
        state = super().state
        if state and self._end.alive:
            with self._admitting, torch.no_grad():
                for name, value in self._pipeline.get_state().items():
                    state[self._state_names[name]].copy_(value)
        return state

    @property
    def counts(self) -> dict[str, int]:
        return {"switches": monitor.switches} if (monitor := self._pipeline.monitor) else {}

    @property
    def room(self) -> int:
        """While the slowest replica finishes what it holds, the others need work."""
        if self._runs_original:
            return 1
        routes = self._pipeline.routes
        longest_ms = max(depth(deployed) * deployed.route.interval_ms for deployed in routes)
        each = [depth(deployed) + round(longest_ms / deployed.route.interval_ms) for deployed in routes]
        return min(2 + sum(each), MOST_WAITING)

    def skip_padding(self, caller_ignores_it: bool) -> None:
        """An accelerator loses more by several small requests than it gains."""
        if are_cpus(self._pipeline.crew.sites):
            self._skip_padding_of(self._pipeline, caller_ignores_it)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._pipeline.is_settling:
            raise InputError("A future's callback can't wait for another result. Use submit() there.")
        if self._original is not None and self._runs_original and self._suits_original(args, kwargs):
            self._tally.count("optimized_calls")
            with torch.no_grad():
                return self._original(*args, **kwargs)
        return self.submit(*args, **kwargs).result()

    def _suits_original(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        self._pipeline.crew.check()
        try:
            tensors, _ = self._admit(self.entry.signature.name(args, kwargs))
        except NotCoveredError:
            return False
        return not self._skips_padding(tensors)

    def submit(self, *args: Any, **kwargs: Any) -> "Future[Any]":
        self._pipeline.crew.check()
        call = self.entry.signature.name(args, kwargs)
        while True:
            with torch.no_grad(), self._admitting:
                self._writers = {at: writer for at, writer in self._writers.items() if not writer.done()}
                if not (writers := self._writers_of(call)):
                    return self._start(call)
            # Outside the lock, which an earlier call's callback may be waiting for.
            if self._pipeline.is_settling:
                raise InputError(
                    "A future's callback can't wait for the call that is writing to these inputs."
                )
            wait(writers)

    def _writers_of(self, call: Call) -> "list[Future[Any]]":
        tensors = _tensors_in(call) if self._writers else []
        return [self._writers[address] for address in map(_address, tensors) if address in self._writers]

    def _start(self, call: Call) -> "Future[Any]":
        try:
            tensors, sizes = self._admit(call)
        except NotCoveredError as error:
            return settled(partial(self._fall_back_in_turn, call, str(error)))
        # Copies, since a camera's loop fills the same tensor again at once.
        given = [copy_of(widen(tensor)) for tensor in tensors]
        if self._skipper and (future := self._start_in_groups(self._skipper, given)):
            return future
        future = self._pipeline.submit(given, sizes, partial(self._finish, tensors)).future
        self._writers |= {_address(tensors[index]): future for index in self._written_inputs}
        return future

    def _start_in_groups(
        self, skipper: PaddingSkipper, inputs: Sequence[torch.Tensor]
    ) -> "Future[Any] | None":
        """A request for each group of rows of similar length, if that skips padding."""
        if not (groups := skipper.groups(inputs)) or not (calls := skipper.divide(inputs, groups)):
            return None
        futures = [self._pipeline.submit(*call, list).future for call in calls]
        joined: Future[Any] = Future()
        joined.set_running_or_notify_cancel()
        done = itertools.count(1)

        def finish() -> Any:
            # Taken from the list, since each future refers back to it.
            answers = (futures.pop(0).result() for _ in groups)
            return self._finish(inputs, skipper.join(inputs, groups, answers))

        for future in tuple(futures):
            future.add_done_callback(lambda _: next(done) == len(groups) and settled(finish, joined))
        return joined

    def close(self) -> None:
        """Requests that were submitted are finished first."""
        try:
            self._pipeline.drain()
            if not self._pipeline.crew.error:
                self._own_state = dict(self.state)
        finally:
            self._end()

    def _finish(self, tensors: Sequence[torch.Tensor], outputs: list[torch.Tensor]) -> Any:
        self._tally.count("optimized_calls")
        for index, value in zip(self._written_inputs, outputs[len(self.entry.result_dtypes) :], strict=True):
            with torch.inference_mode(tensors[index].is_inference()), torch.no_grad():
                tensors[index].copy_(value)
        return self._result_from(outputs)

    def _fall_back_in_turn(self, call: Call, reason: str) -> Any:
        self._own_state = dict(self.state)
        try:
            return self._fall_back(call, reason)
        finally:
            self._send_state()

    def _send_state(self) -> None:
        state = super().state
        self._pipeline.set_state({name: widen(state[path]) for name, path in self._state_names.items()})


def _tensors_in(call: Call) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    flatten(call, found, opaque=True)
    return [tensor for tensor in found if tensor.layout == torch.strided]


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
