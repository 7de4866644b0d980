"""Running the graph over whole texts, to see each product's inputs and how much each value matters."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from intarsia.graph import operators
from intarsia.graph.entry import solve_sizes
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph, Node, Ref
from intarsia.graph.narrowing import Product, without_unused
from intarsia.graph.onednn import times_transposed
from intarsia.graph.residence import release
from intarsia.placement.generation.texts import Text

# Half weights are widened this many at a time.
_CHUNK = 2**21

Watcher: TypeAlias = Callable[[Tensor, Tensor], None]


def watch_inputs(
    graph: Graph, products: Sequence[Product], texts: Sequence[Text], watch: Callable[[str, Tensor], None]
) -> None:
    """`watch` gets the name of each value that a product reads, and its rows in one text."""
    names = tuple(dict.fromkeys(product.input for product in products))
    # An empty output keeps the last input alive, and leaves out the product that reads it.
    graph = _with_lean_products(replace(graph, outputs=names[-1:]), products, {})
    run = Interpreter(without_unused(graph))

    def observe(name: str, value: Any) -> None:
        if name in names:
            watch(name, value.flatten(0, -2))

    for text in texts:
        run.watch(text.inputs, _sizes(graph, text), observe)


def watch_gradients(
    graph: Graph,
    products: Mapping[Product, Watcher],
    values: Mapping[str, Watcher],
    texts: Sequence[Text],
    of_kl: bool,
) -> None:
    """A watcher gets a product's input or a value, and the square of the gradient at its result.

    Those squares, times the variance of a noise that is added there, estimate the KL divergence or else the
    square of the relative error that it would cause. The estimate is Hutchinson's, from one random direction.
    """
    graph = _with_lean_products(graph, products.keys(), products)
    nodes = (
        _watched(node, values[node.outputs[0]]) if set(node.outputs[:1]) & values.keys() else node
        for node in graph.nodes
    )
    run, random = (
        Interpreter(without_unused(replace(graph, nodes=tuple(nodes)))),
        torch.Generator().manual_seed(0),
    )
    tokens = sum(len(text.ids) for text in texts)
    for text in texts:
        with torch.enable_grad():
            logits, *_ = run(text.inputs, _sizes(graph, text))
        signs = torch.randint(2, logits.shape, generator=random, dtype=logits.dtype).mul_(2).sub_(1)
        if of_kl:
            chances = logits.detach().softmax(-1)
            direction = signs.mul_(chances.sqrt())
            direction.sub_(chances * direction.sum(-1, keepdim=True)).div_(math.sqrt(2 * tokens))
        else:
            size = (logits.detach() - logits.detach().mean(-1, keepdim=True)).norm() * math.sqrt(len(texts))
            direction = signs.sub_(signs.mean(-1, keepdim=True)).div_(size)
        if logits.requires_grad:
            logits.backward(direction)


def _sizes(graph: Graph, text: Text) -> dict[str, int]:
    return solve_sizes([graph.types[name] for name in graph.inputs], text.inputs)


def _with_lean_products(
    graph: Graph, products: Collection[Product], watchers: Mapping[Product, Watcher]
) -> Graph:
    """They hold no matrix in fp32, which for a large model would not fit."""
    replaced = {
        product.node: replace(
            product.node,
            arguments={"x": Ref(product.input), "bias": product.bias, "ends": product.node["offs"]},
            function=partial(_product, product.origin.stack, watchers.get(product)),
        )
        for product in products
    }
    return replace(graph, nodes=tuple(replaced.get(node, node) for node in graph.nodes))


def _product(
    stack: Tensor, watch: Watcher | None, x: Tensor, bias: Tensor | None, ends: Tensor | None
) -> Tensor:
    rows = x.flatten(0, -2) if x.dim() > 1 else x[None]
    result = _Multiply.apply(rows, stack, [len(rows)] if ends is None else ends.tolist())
    if watch:
        _hook(result, partial(watch, rows.detach()))
    return (result if bias is None else result + bias).view(*x.shape[:-1], -1)


def _watched(node: Node, watch: Watcher) -> Node:
    def function(**arguments: Any) -> Tensor:
        result = operators.resolve(node.op)(**arguments).clone()
        _hook(result, partial(watch, result.detach()))
        return result

    return replace(node, function=function)


def _hook(result: Tensor, watch: Callable[[Tensor], None]) -> None:
    result.requires_grad_().register_hook(lambda gradient: watch(gradient.square()))


def _parts(stack: Tensor, ends: Sequence[int]) -> Iterator[tuple[slice, slice, Tensor]]:
    """An expert's rows, some columns, and their weights in fp32."""
    at_once = _CHUNK // stack.shape[2] + 1
    for matrix, first, end in zip(stack, [0, *ends], ends, strict=False):
        for column in range(0, len(matrix) if end > first else 0, at_once):
            yield (
                slice(first, end),
                slice(column, column + at_once),
                matrix[column : column + at_once].float(),
            )
    release(stack)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, stack: Tensor, ends: Sequence[int]) -> Tensor:
        context.operands, result = (stack, ends), x.new_zeros(len(x), stack.shape[1])
        for rows, columns, weights in _parts(stack, ends):
            result[rows, columns] = times_transposed(x[rows], weights)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        stack, ends = context.operands
        result = gradient.new_zeros(len(gradient), stack.shape[2])
        for rows, columns, weights in _parts(stack, ends):
            result[rows].addmm_(gradient[rows, columns], weights)
        return result, None, None
