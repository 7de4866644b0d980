"""One step's way through the model. Each unit is loaded once a pass, and takes every microbatch in turn."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch

from intarsia.finetune.loss import Loss
from intarsia.finetune.setup import Setup
from intarsia.finetune.state import UnitState
from intarsia.finetune.storage import Array
from intarsia.finetune.tape import Tape
from intarsia.finetune.units import Unit
from intarsia.finetune.window import Stop, Visit, Window
from intarsia.training.anatomy import Call
from intarsia.training.stack import Inputs

Tensor = torch.Tensor


class Pass:
    def __init__(
        self,
        setup: Setup,
        states: Mapping[Unit, UnitState],
        records: Mapping[Unit, Array],
        batches: Sequence[Inputs],
        learns: bool,
        kept_share: float,
        after_layer: Callable[[], None],
    ) -> None:
        self._after_layer = after_layer
        self._setup, self._stack, self._units = setup, setup.stack, setup.units
        self._states, self._records, self._batches = states, records, batches
        self._parameters = self._stack.parameters
        self._lowest = self._units.lowest_trained if learns else len(self._units.layers)
        self._ids = torch.cat([batch.input_ids.flatten() for batch in batches])
        self._looked_up = [unit for unit in self._units.embedding if _within(self._ids, unit.rows).any()]
        sizes = [setup.footprint.record_size(batch.input_ids.numel(), kept_share) for batch in batches]
        self._offsets = [0, *itertools.accumulate(sizes)]
        # Dropout must draw its numbers in the order of ordinary training, a whole microbatch at a time.
        everyone = range(len(batches))
        is_random = learns and setup.footprint.is_random
        self._groups = [range(n, n + 1) for n in everyone] if is_random else [everyone]
        pairs = itertools.zip_longest(self._units.head, self._units.embedding)
        self._trained_tables = [
            unit for unit in dict.fromkeys(itertools.chain(*pairs)) if unit and unit.trained and learns
        ]
        self._calls: dict[int, list[Call]] = {}
        self._tapes: dict[tuple[int, int], Tape] = {}

    @property
    def stops(self) -> list[Stop]:
        """In the order in which `run` visits them."""
        layers, everyone = range(len(self._units.layers)), range(len(self._batches))
        return [
            *(Stop(self._states[unit]) for unit in self._looked_up),
            *(self._stop(index, group, False) for group in self._groups for index in layers),
            *(Stop(self._states[unit]) for unit in self._units.head),
            *(self._stop(index, everyone, True) for index in self._backward_layers),
            *(Stop(self._states[unit], True) for unit in self._trained_tables),
        ]

    def run(self, window: Window) -> float:
        flows = self._look_up(window)
        for group in self._groups:
            for index in range(len(self._units.layers)):
                self._forward(window, index, group, flows)
        loss, mean = self._score(window, flows)
        for index in self._backward_layers:
            self._backward(window, index, flows)
        for unit in self._trained_tables:
            self._learn_table(window, unit, loss, flows)
        return mean

    @property
    def _backward_layers(self) -> range:
        return range(len(self._units.layers) - 1, max(self._lowest, 0) - 1, -1)

    def _stop(self, index: int, group: range, is_backward: bool) -> Stop:
        unit = self._units.layers[index]
        record = self._records.get(unit) if index >= self._lowest else None
        stretch = range(self._offsets[group.start], self._offsets[group.stop])
        return Stop(self._states[unit], is_backward, record, stretch)

    def _look_up(self, window: Window) -> list[Tensor]:
        table, ids = self._stack.embedding.weight, self._ids.to(self._stack.device)
        rows = table.new_empty(len(ids), table.shape[1])
        for unit in self._looked_up:
            with window.visit() as visit:
                inside = _within(ids, unit.rows)
                rows[inside] = visit.weights[self._setup.table_names[0]][ids[inside] - unit.rows.start]
        return self._by_microbatch(rows)

    def _forward(self, window: Window, index: int, group: range, flows: list[Tensor]) -> None:
        """`flows` holds each microbatch's hidden state, and later its gradient."""
        with window.visit() as visit, self._bound(visit):
            for number in group:
                layer, hidden = partial(self._layer, index, number), flows[number]
                if index < self._lowest:
                    flows[number] = layer(hidden)
                    continue
                tape = self._tapes[index, number] = Tape(hidden, index > self._lowest)
                flows[number] = tape.record(layer, self._kept(visit, number, group))
                if visit.saved is not None:
                    visit.to_save[self._offsets[number] - self._offsets[group.start]] = hidden
                    tape.drop_input()

    def _layer(self, index: int, number: int, hidden: Tensor) -> Tensor:
        if index == 0:
            inputs = self._batches[number].to(self._stack.device)
            hidden, self._calls[number] = self._stack.stem(inputs, hidden)
            return hidden
        if index > len(self._stack.blocks):
            return self._stack.tail(hidden)
        return self._stack.block(index - 1, hidden, self._calls[number][index - 1])

    def _score(self, window: Window, flows: list[Tensor]) -> tuple[Loss, float]:
        """Masked positions never reach the head."""
        targets = torch.cat([batch.targets.flatten() for batch in self._batches]).to(self._stack.device)
        counted = targets >= 0
        hidden = torch.cat([flow.flatten(0, 1) for flow in flows])[counted]
        flows.clear()
        learns = bool(self._backward_layers or self._trained_tables)
        loss = self._setup.make_loss(hidden, targets[counted], self._stack.anatomy, learns)
        for unit in self._units.head:
            with window.visit() as visit:
                loss.absorb(unit.rows, *self._head(visit))
        mean, gradient = loss.finish()
        if gradient is not None:
            everywhere = hidden.new_zeros(len(targets), hidden.shape[1])
            flows += self._by_microbatch(everywhere.index_put_((counted,), gradient.to(hidden.dtype)))
        return loss, mean

    def _backward(self, window: Window, index: int, flows: list[Tensor]) -> None:
        with window.visit() as visit, self._bound(visit):
            for number in (everyone := range(len(self._batches))):
                tape = self._tapes.pop((index, number))
                if visit.saved is not None:
                    tape.restore_input(visit.saved[self._offsets[number] :])
                flows[number] = tape.play_back(flows[number], self._kept(visit, number, everyone))

    def _kept(self, visit: Visit, number: int, group: range) -> Tensor | None:
        """A microbatch's part of the record, after its input."""
        start, end = (self._offsets[at] - self._offsets[group.start] for at in (number, number + 1))
        start += self._setup.footprint.record_size(self._batches[number].input_ids.numel(), 0)
        return None if visit.saved is None else visit.saved[start:end]

    def _learn_table(self, window: Window, unit: Unit, loss: Loss, flows: Sequence[Tensor]) -> None:
        """The head's share waits until now, so that a tied table gets its whole gradient in one visit."""
        embedding, weight, bias = self._setup.table_names
        with window.visit() as visit:
            for name, gradient in visit.gradients.items():
                gradient.zero_()
                visit.reached.add(name)
            if unit in self._units.head:
                gradients = visit.gradients.get(weight), visit.gradients.get(bias)
                loss.add_gradient(unit.rows, *self._head(visit), gradients)
            if embedding in visit.gradients:
                padding = self._stack.embedding.padding_idx
                for batch, flow in zip(self._batches, flows, strict=True):
                    ids = batch.input_ids.to(flow.device)
                    inside = _within(ids, unit.rows) & (ids != (-1 if padding is None else padding))
                    rows = ids[inside] - unit.rows.start
                    visit.gradients[embedding].index_add_(0, rows, flow[inside].float())

    def _head(self, visit: Visit) -> tuple[Tensor, Tensor | None]:
        _, weight, bias = self._setup.table_names
        return visit.weights[weight], visit.weights.get(bias)

    def _by_microbatch(self, rows: Tensor) -> list[Tensor]:
        shapes = [batch.input_ids.shape for batch in self._batches]
        pieces = rows.split([shape.numel() for shape in shapes])
        return [piece.unflatten(0, shape) for piece, shape in zip(pieces, shapes, strict=True)]

    @contextlib.contextmanager
    def _bound(self, visit: Visit) -> Iterator[None]:
        def collect(name: str, parameter: Tensor) -> None:
            assert parameter.grad is not None
            total = visit.gradients[name]
            (total.add_ if name in visit.reached else total.copy_)(parameter.grad)
            visit.reached.add(name)
            parameter.grad = None

        weights = {self._parameters[name]: values for name, values in visit.weights.items()}
        with self._stack.bound(weights), contextlib.ExitStack() as hooks:
            for name in visit.gradients:
                hook = self._parameters[name].register_post_accumulate_grad_hook(partial(collect, name))
                hooks.callback(hook.remove)
            yield
        self._after_layer()


def _within(ids: Tensor, rows: range) -> Tensor:
    return (ids >= rows.start) & (ids < rows.stop)
