"""Running a file's nodes on PyTorch, which is how export gets to see them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from intarsia.errors import CaptureError, summarize
from intarsia.onnx_models import sizes
from intarsia.onnx_models.fusions import FUSED
from intarsia.onnx_models.layers import LAYERS
from intarsia.onnx_models.nodes import Body, Node, UnsupportedError
from intarsia.onnx_models.operators import OPERATORS, Operand, require
from intarsia.onnx_models.windows import WINDOWS

_FUNCTIONS = OPERATORS | WINDOWS | LAYERS | FUSED
KNOWN = {*_FUNCTIONS, "If", "Shape", "Size"}
_signature = functools.cache(inspect.signature)


def interpret(body: Body, values: dict[str, Any], opset: int) -> list[Any]:
    """`values` holds the inputs and constants, and gets every result."""
    for node in body.nodes:
        inputs = [values[name] if name else None for name in node.inputs]
        while inputs and inputs[-1] is None and not node.op.startswith("fused."):
            inputs.pop()
        try:
            if node.op == "If":
                branch = "then_branch" if np.all(_known(inputs[0], "condition")) else "else_branch"
                results = interpret(node.attributes[branch], values, opset)
            else:
                results = sizes.evaluate(node, inputs, opset) or _apply(node, inputs, opset)
            for index, name in enumerate(node.outputs):
                if name:
                    require(index < len(results) and results[index] is not None, f"its output {index + 1}")
                    values[name] = results[index]
        except UnsupportedError as error:
            raise CaptureError(f"its {_called(node)} has {error}, which Intarsia can't convert") from error
        except (RuntimeError, TypeError, ValueError, LookupError) as error:
            raise CaptureError(f"converting its {_called(node)} fails with {summarize(error)}") from error
    return [values[name] for name in body.outputs]


def _called(node: Node) -> str:
    return f"{node.op} node {node.name or node.outputs[0]!r}"


def _apply(node: Node, inputs: list[Any], opset: int) -> Any:
    function: Callable[..., Any] = _FUNCTIONS[node.op]
    signature = _signature(function)
    context = {"opset": opset, "outputs": max(index + 1 for index, name in enumerate(node.outputs) if name)}
    if node.op == "Split":
        context["outputs"] = len(node.outputs)
    wanted = {name: value for name, value in context.items() if name in signature.parameters}
    try:
        call = signature.bind(*inputs, **node.attributes, **wanted)
    except TypeError as error:
        raise UnsupportedError(f"an input or attribute that is not known here ({error})") from error
    # Between two numbers, Python's arithmetic would take over.
    has_tensor = any(isinstance(x, Tensor) for x in inputs) or (len(inputs) > 1 and np.ndim(inputs[0]) > 0)
    for name, value in call.arguments.items():
        parameter = signature.parameters[name]
        if name in node.attributes or parameter.kind == parameter.VAR_KEYWORD or name in wanted:
            continue
        if parameter.kind == parameter.VAR_POSITIONAL:
            call.arguments[name] = tuple(map(sizes.as_tensor, value))
        elif value is None:
            call.arguments[name] = None if parameter.default is parameter.empty else parameter.default
        elif parameter.annotation in (Operand, Operand | None):
            is_number = has_tensor and isinstance(value, np.ndarray) and not value.ndim
            call.arguments[name] = value.item() if is_number else sizes.as_tensor(value)
        elif parameter.annotation in (Tensor, Tensor | None):
            call.arguments[name] = sizes.as_tensor(value)
        else:
            call.arguments[name] = _known(value, name)
    results = function(*call.args, **call.kwargs)
    return [results] if isinstance(results, Tensor) else results


def _known(value: Any, name: str) -> Any:
    require(not isinstance(value, Tensor), f"a {name} that depends on the values of the inputs")
    return value.tolist() if isinstance(value, np.ndarray) else value
