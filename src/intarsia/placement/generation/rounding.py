"""Rounding a model's matrices with the help of what they multiply."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from intarsia.graph import narrow
from intarsia.graph.ir import Graph
from intarsia.graph.narrow import Width
from intarsia.graph.narrowing import NarrowMatrix, NarrowTable, Product
from intarsia.graph.onednn import times_transposed
from intarsia.graph.residence import parts_of, release
from intarsia.graph.scratch import Scratch
from intarsia.grouping import grouped
from intarsia.hardware.memory import trim
from intarsia.native import narrow_weights
from intarsia.native.narrow_weights import Feedback
from intarsia.placement.generation.observation import watch_inputs
from intarsia.placement.generation.texts import Text

# A few tokens, such as a text's first, have inputs a thousand times as large as the others'.
_MOST_ROW_ENERGY = 16
# A covariance's diagonal gains this share of its mean, and more as its channels outnumber the rows seen.
_DAMPING, _DAMPING_IF_FEW = 0.01, 0.7
# A balance of the power 1/4 gives the least error where both sides are simply rounded. Feedback wants less.
_PLAIN_POWER, _FEEDBACK_POWER = 0.25, 0.15
# 12 bits have 15 binades, of which the balance may take this many either way.
_MOST_BINADES = 3
_COVARIANCE_BYTES, _COVARIANCE_SHARE = 2**30, 0.25
_CHUNK = 2**20


class Matrix:
    """A product's weights, with their mean square in each channel and whether bf16 holds them all."""

    def __init__(self, product: Product) -> None:
        self.product, self.stack = product, product.origin.stack
        self.is_bf16, self.squares = True, torch.zeros(self.stack.shape[2], dtype=torch.float32, device="cpu")
        for part in self._parts():
            self.is_bf16 = self.is_bf16 and torch.equal(part.bfloat16().float(), part)
            self.squares += part.square().sum(0) / (self.stack.numel() // len(self.squares))

    def column_squares(self, balance: Tensor) -> Tensor:
        """The mean square of each column's balanced weights, over all the experts."""
        factors = balance[: len(self.squares)] ** -2 / len(balance)
        squares = torch.cat([part.square() @ factors for part in self._parts()])
        return squares.view(len(self.stack), -1).mean(0)

    def _parts(self) -> "itertools.chain[Tensor]":
        at_once = _CHUNK // self.stack.shape[2] + 1
        return itertools.chain.from_iterable(
            map(Tensor.float, parts_of(each, at_once)) for each in self.stack
        )


class Input:
    """What is known of a value that some products read. They share its balance, and so its staging."""

    def __init__(self, matrices: Sequence[Matrix], widest_run: int) -> None:
        depth = matrices[0].stack.shape[2]
        relative = [matrix.squares / matrix.squares.mean().clamp(min=1e-30) for matrix in matrices]
        self._weight_squares = narrow.to_padded_depth(torch.stack(relative).mean(0))
        self._squares, self._rows = torch.zeros_like(self._weight_squares), 0
        sizes = narrow.block_sizes(depth)
        runs = -(-len(sizes) // max(widest_run // sizes[0], 1))
        self._runs = (
            [int(part.sum()) for part in torch.tensor(sizes).tensor_split(runs)] if widest_run else []
        )
        self._covariances = [self._squares.new_zeros(size, size) for size in self._runs]
        self._feedback: list[Feedback] = []

    def add(self, rows: Tensor) -> None:
        rows = narrow.to_padded_depth(rows).nan_to_num(0, 0, 0)
        energy = rows.square().sum(1, keepdim=True)
        rows = rows * (_MOST_ROW_ENERGY * energy.median() / energy).nan_to_num(1).clamp(max=1).sqrt()
        self._squares += rows.square().sum(0)
        self._rows += len(rows)
        for covariance, part in zip(
            self._covariances, rows.split(self._runs, 1) if self._runs else (), strict=True
        ):
            channels = part.T.contiguous()
            covariance += times_transposed(channels, channels)

    def _evening(self, power: float) -> Tensor:
        """The factors that even out the channels of the inputs against those of the weights."""
        ratio = _floored(self._weight_squares) ** _PLAIN_POWER / _floored(self._squares) ** power
        return ratio / ratio.median() if self._rows else torch.ones_like(ratio)

    @cached_property
    def exact_balance(self) -> Tensor:
        """Powers of two, which change no weight's bits."""
        return self._evening(_PLAIN_POWER).log2().round().clamp(-_MOST_BINADES, _MOST_BINADES).exp2()

    @cached_property
    def rotating_balance(self) -> Tensor:
        """With random signs, or else the rotation would gather a mean into one channel."""
        signs = torch.randint(
            2, self._squares.shape, generator=torch.Generator().manual_seed(0), device="cpu"
        )
        return self._evening(_FEEDBACK_POWER) * (2 * signs - 1)

    def balance_for(self, width: Width) -> Tensor:
        return self.rotating_balance if width.rotates else self.exact_balance

    def find_feedback(self, scratch: Scratch) -> None:
        """Each takes the place of its covariance."""
        for balance in self.rotating_balance.split(self._runs):
            covariance = self._covariances.pop(0).mul_(balance).mul_(balance[:, None])
            covariance = narrow.rotated(narrow.rotated(covariance).T)
            covariance /= covariance.diagonal().mean().clamp(min=1e-30)
            covariance.diagonal().add_(_DAMPING + _DAMPING_IF_FEW * len(balance) / max(self._rows, 1))
            # The inverse of the upper factor is the factor of the inverse.
            upper = torch.linalg.cholesky(covariance.flip(0, 1)).flip(0, 1)
            unit = torch.eye(len(upper), dtype=upper.dtype, device=upper.device)
            shares = torch.linalg.solve_triangular(
                upper / upper.diagonal(), unit, upper=True, unitriangular=True
            )
            self._feedback.append(Feedback(scratch.copy(shares), upper.diagonal().square()))

    @contextlib.contextmanager
    def feedback(self) -> Iterator[list[Feedback]]:
        yield self._feedback
        for each in self._feedback:
            release(each.shares)

    def exposure(self, rows: Tensor) -> Tensor:
        """For each row, what the squares of the weights' rounding errors are multiplied by."""
        parts = narrow.rotated(narrow.to_padded_depth(rows) * self.rotating_balance).split(self._runs, 1)
        with self.feedback() as feedback:
            runs = [times_transposed(part, each.shares) for part, each in zip(parts, feedback, strict=True)]
        return torch.cat(runs, 1).square_().sum(1)


class Rounder:
    """Until it has studied some texts, it has no balances, and can't go below 12 bits."""

    def __init__(self, graph: Graph, products: Sequence[Product]) -> None:
        self._graph, self._products = graph, products
        self.matrices = {
            key: Matrix(uses[0]) for key, uses in grouped(products, lambda each: each.key).items()
        }
        self.inputs = self._new_inputs(0)
        self._rounded: dict[tuple[Hashable, int], Tensor] = {}

    def study(self, texts: Sequence[Text], for_feedback: bool) -> None:
        self.inputs = self._new_inputs(self._widest_run() if for_feedback else 0)

        def watch(name: str, rows: Tensor) -> None:
            if name in self.inputs and len(rows):
                self.inputs[name].add(rows)

        watch_inputs(self._graph, self._products, texts, watch)
        with Scratch() as scratch:
            for known in self.inputs.values() if for_feedback else ():
                known.find_feedback(scratch)
        trim()

    def round(self, widths: Mapping[Hashable, Width]) -> dict[Hashable, NarrowMatrix]:
        """What took long to round is kept in scratch files, and copied the next time."""
        trim()
        found = {}
        shapes = [
            narrow.packed_shape(self.matrices[key].stack.shape, w.weight_bits) for key, w in widths.items()
        ]
        for (key, width), packed in zip(widths.items(), narrow_weights.in_one_block(shapes), strict=True):
            matrix, bits = self.matrices[key], width.weight_bits
            known = self.inputs[matrix.product.input]
            found[key] = NarrowMatrix(width, packed, balance := known.balance_for(width))
            if not width.rotates:
                narrow_weights.pack_nearest(matrix.stack, balance, bits, packed)
                continue
            if (key, bits) in self._rounded:
                packed.copy_(self._rounded[key, bits])
                release(self._rounded[key, bits])
            else:
                with known.feedback() as feedback:
                    narrow_weights.pack_with_feedback(matrix.stack, balance, bits, feedback, packed)
        with Scratch() as scratch:
            for key, each in found.items():
                if each.width.rotates and (key, each.width.weight_bits) not in self._rounded:
                    self._rounded[key, each.width.weight_bits] = scratch.copy(each.packed)
        return found

    def _new_inputs(self, widest_run: int) -> dict[str, Input]:
        readers = grouped(self.matrices.values(), lambda matrix: matrix.product.input)
        return {name: Input(matrices, widest_run) for name, matrices in readers.items()}

    def _widest_run(self) -> int:
        """Channels further apart than this are taken as unrelated, so that the covariances fit in memory."""
        depths = {matrix.product.input: matrix.stack.shape[2] for matrix in self.matrices.values()}.values()
        weights = sum(matrix.stack.numel() for matrix in self.matrices.values())
        room, widest = max(_COVARIANCE_BYTES, _COVARIANCE_SHARE * weights), 2048
        while widest > narrow.BLOCK and sum(4 * depth * min(depth, widest) for depth in depths) > room:
            widest -= narrow.BLOCK
        return widest


def rounded_table(table: Tensor) -> NarrowTable:
    codes, steps = (
        torch.empty_like(table, dtype=torch.int8),
        table.new_empty(len(table), 1, dtype=torch.float32),
    )
    at_once = _CHUNK // table.shape[1] + 1
    for first, part in zip(itertools.count(0, at_once), map(Tensor.float, parts_of(table, at_once))):
        rows = slice(first, first + at_once)
        steps[rows] = part.abs().amax(1, keepdim=True) / 127
        codes[rows] = (part / steps[rows]).nan_to_num(0).round()
    return NarrowTable(codes, steps)


def _floored(squares: Tensor) -> Tensor:
    """A channel that was quiet in these texts may not be in others."""
    return squares + 0.05 * squares[squares > 0].median().nan_to_num(1)
