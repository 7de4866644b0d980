"""Choosing the bits of each matrix, the cache and the embeddings, for the least cost within a budget."""

import math
import statistics
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from intarsia.generate.step_graph import StepGraphs
from intarsia.graph import narrow
from intarsia.graph.copies import identity
from intarsia.graph.ir import Graph
from intarsia.graph.narrow import WIDTHS, Width
from intarsia.graph.narrowing import lookups
from intarsia.graph.paged import CACHE_BITS
from intarsia.graph.sizes import evaluate
from intarsia.native.host_target import host_target
from intarsia.placement.generation.observation import Watcher, watch_gradients
from intarsia.placement.generation.rounding import Input, Matrix, Rounder
from intarsia.placement.generation.texts import Text

# The variance of a rounding error, as a share of the values' own. Up to 8 bits the values are nearly normal.
_WEIGHT_NOISE = {4: 1.0e-2, 5: 2.7e-3, 6: 7.0e-4, 7: 1.8e-4, 8: 4.5e-5, 12: 0.0, 16: 1e-8}
_BYTE_NOISE, _INT16_NOISE = 4.7e-5, 1e-8
# Costs are in bits that a step reads. For the prompt's sake, a weight's product in bytes counts as so many.
_ARITHMETIC = 1.25
# An encoder's weight meets many rows, so only its arithmetic counts. An embedding only makes the file larger.
_ENCODER_ARITHMETIC, _STORED_ONLY = 5.0, 0.05
_TYPICAL_CONTEXT = 512


class Option(NamedTuple):
    """`harm` is the estimated KL divergence, or the square of the relative error. Harms add up."""

    value: Any
    cost: float
    harm: float


@dataclass(frozen=True)
class Choice:
    """A matrix with no width stays in fp32. `cache_bits` may go by layer. The `tables` become int8."""

    widths: Mapping[Hashable, Width]
    cache_bits: int | tuple[int, ...]
    tables: frozenset[Hashable] = frozenset()

    @property
    def mean_cache_bits(self) -> float:
        by_layer = [self.cache_bits] if isinstance(self.cache_bits, int) else self.cache_bits
        return round(statistics.fmean(by_layer), 1)


EXACT = Choice({}, 32)


def faithful(rounder: Rounder, keeps_inputs: bool = False) -> Choice:
    """12 bits wherever those hold the weights, and 16 for all else unless it `keeps_inputs` in fp32."""
    widths = {}
    for key, matrix in rounder.matrices.items():
        offered = [w for w in _offered(matrix, False) if w and (w.input_bits == 32 or not keeps_inputs)]
        if offered:
            widths[key] = offered[0]
    return Choice(widths, 32 if keeps_inputs else 16)


def cheapest(items: Sequence[Sequence[Option]], budget: float) -> list[Option]:
    """One option of each item. Greedy along the convex hulls, which is within one item of the optimum."""
    chosen = [min(options, key=lambda option: (option.harm, option.cost)) for options in items]
    moves = [(rate, number, after) for number, options in enumerate(items) for rate, after in _hull(options)]
    harm, stuck = sum(option.harm for option in chosen), set()
    for _, number, after in sorted(moves, key=lambda move: move[0]):
        if number not in stuck and harm + after.harm - chosen[number].harm <= budget:
            harm, chosen[number] = harm + after.harm - chosen[number].harm, after
        else:
            stuck.add(number)
    return chosen


def _hull(options: Sequence[Option]) -> list[tuple[float, Option]]:
    """From the most exact option on, each next one with the harm that it adds for a unit of cost saved."""
    moves, here = [], min(options, key=lambda option: (option.harm, option.cost))
    while cheaper := [option for option in options if option.cost < here.cost]:
        rates = [(option.harm - here.harm) / (here.cost - option.cost) for option in cheaper]
        here = cheaper[rates.index(min(rates))]
        moves.append((min(rates), here))
    return moves


class Menu:
    """What each way to round would cost and harm, from the gradients on some texts."""

    def __init__(
        self,
        graph: Graph,
        steps: StepGraphs,
        rounder: Rounder,
        texts: Sequence[Text],
        of_kl: bool,
        is_coarse: bool,
    ) -> None:
        exposures = {
            key: _Exposure(matrix, rounder.inputs[matrix.product.input], is_coarse)
            for key, matrix in rounder.matrices.items()
        }
        tables = {identity(table): table for table in lookups(graph).values() if is_coarse}
        keys = {key for key, _ in steps.cached_values}
        cached = {name: _Stored(name in keys) for pair in steps.cached_values for name in pair}
        embedded = {key: _Stored(False) for key in tables}
        values: dict[str, Watcher] = {name: each.add for name, each in cached.items()}
        for node, table in lookups(graph).items() if is_coarse else ():
            values[node.outputs[0]] = embedded[identity(table)].add
        watch_gradients(
            graph, {each.matrix.product: each.add for each in exposures.values()}, values, texts, of_kl
        )

        self._items: dict[Hashable, list[Option]] = {}
        for key, exposure in exposures.items():
            is_encoders = exposure.matrix.product.node.outputs[0] in steps.encoder_values
            share = _share_read(exposure.matrix, graph)
            self._items[key] = [
                Option(
                    width,
                    exposure.matrix.stack.numel() * share * _cost(width, is_encoders),
                    exposure.harm(width),
                )
                for width in _offered(exposure.matrix, is_coarse)
            ]
        self._layers = [("cache", layer) for layer in range(len(steps.cached_values))]
        for layer, pair in enumerate(steps.cached_values):
            self._items["cache", layer] = [
                Option(
                    bits,
                    steps.bits_read(layer, bits, _TYPICAL_CONTEXT),
                    sum(cached[x].harm(bits) for x in pair),
                )
                for bits in CACHE_BITS
                if bits > 8 or is_coarse
            ]
        for key, table in tables.items():
            size = _STORED_ONLY * table.numel()
            self._items["table", key] = [
                Option(None, 16 * size, 0),
                Option(key, 8 * size, embedded[key].harm(8)),
            ]
        self._matrices, self._tables = list(exposures), [("table", key) for key in tables]

    def within(self, budget: float) -> tuple[Choice, float, float]:
        """The cheapest choice, its cost, and its estimated harm."""
        items = [
            [option for option in options if math.isfinite(option.harm)] for options in self._items.values()
        ]
        chosen = dict(zip(self._items, cheapest(items, budget), strict=True))
        widths = {key: chosen[key].value for key in self._matrices if chosen[key].value}
        tables = frozenset(chosen[key].value for key in self._tables) - {None}
        _, costs, harms = zip(*chosen.values(), strict=True)
        return (
            Choice(widths, tuple(chosen[key].value for key in self._layers), tables),
            sum(costs),
            sum(harms),
        )


class _Stored:
    """The harm of storing a value as integers, with a step for each row. Bytes of a key are rotated first."""

    def __init__(self, is_key: bool) -> None:
        self._is_key, self._by_peak, self._by_size = is_key, 0.0, 0.0

    def add(self, value: Tensor, squares: Tensor) -> None:
        weight = squares.sum(-1)
        self._by_peak += float((value.abs().amax(-1).square() * weight).sum())
        self._by_size += float((value.square().mean(-1) * weight).sum())

    def harm(self, bits: int) -> float:
        if bits == 8 and self._is_key:
            return _BYTE_NOISE * self._by_size
        return 0.0 if bits == 32 else self._by_peak / 12 / (2 ** (bits - 1) - 1) ** 2


class _Exposure:
    """The harm of a product's noise, for a unit of its share of the variance."""

    def __init__(self, matrix: Matrix, known: Input, is_coarse: bool) -> None:
        self.matrix, self._known, self._is_coarse = matrix, known, is_coarse
        self._balance = known.rotating_balance if is_coarse else known.exact_balance
        self._columns, self._plain, self._with_feedback = matrix.column_squares(self._balance), 0.0, 0.0

    def add(self, rows: Tensor, squares: Tensor) -> None:
        weight = squares @ self._columns
        self._plain += float(weight @ (narrow.to_padded_depth(rows) * self._balance).square().sum(1))
        self._with_feedback += float(weight @ self._known.exposure(rows)) if self._is_coarse else 0

    def harm(self, width: Width | None) -> float:
        if width is None or width.input_bits == 32:
            return 0.0
        if not width.rotates:
            return 2 * _INT16_NOISE * self._plain
        of_inputs = _BYTE_NOISE / (1 if width.input_bits == 8 else 254**2)
        return of_inputs * self._plain + _WEIGHT_NOISE[width.weight_bits] * self._with_feedback


def _offered(matrix: Matrix, is_coarse: bool) -> list[Width | None]:
    """The fastest of those that hold the weights comes first among them."""
    has_int16, is_finite = 16 in host_target().integer_bits, bool(torch.isfinite(matrix.squares).all())

    def suits(width: Width) -> bool:
        if width.rotates:
            return is_coarse
        return (width.weight_bits == 12) == matrix.is_bf16 and (has_int16 or width.input_bits == 32)

    return [*(width for width in WIDTHS if is_finite and suits(width)), None]


def _cost(width: Width | None, is_encoders: bool) -> float:
    """Of one weight."""
    bits, arithmetic = (width.weight_bits, width.input_bits / 8) if width else (32, 4)
    return (
        _STORED_ONLY * bits + _ENCODER_ARITHMETIC * arithmetic
        if is_encoders
        else bits + _ARITHMETIC * arithmetic
    )


def _share_read(matrix: Matrix, graph: Graph) -> float:
    """Of a stack of experts, by one token."""
    if len(matrix.stack) == 1:
        return 1.0
    rows = evaluate(graph.types[matrix.product.input].shape[0], graph.typical_sizes | {"tokens": 1})
    return min(rows / len(matrix.stack), 1.0)
