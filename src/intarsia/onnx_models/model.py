"""An ONNX file as a module. ONNX Runtime answers its calls, and only export sees PyTorch's operators."""

import inspect
import keyword
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import onnx.inliner
import torch
from torch import Tensor, nn
from torch.export import Dim

from intarsia import files
from intarsia.backends.base import import_runtime
from intarsia.errors import InputError, IntarsiaError, summarize
from intarsia.files.leftovers import scratch_folder
from intarsia.onnx_models.fusions import fuse
from intarsia.onnx_models.interpreter import KNOWN, interpret
from intarsia.onnx_models.nodes import Body, opset_of, read_body, widen
from intarsia.onnx_models.operators import dtype_of
from intarsia.onnx_models.sizes import MOST_VALUES, as_tensor

_LEAST_OPSET = 7
_MADE_UP_SIDE, _MADE_UP_LENGTH = 224, 128


@dataclass(frozen=True)
class Input:
    """A size that may vary is its name, which may be empty."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class _File:
    """`inputs` and `weights` are keyed by names that Python allows."""

    session: Any
    body: Body
    opset: int
    inputs: Mapping[str, Input]
    weights: Mapping[str, str]
    constants: Mapping[str, np.ndarray]

    def __deepcopy__(self, _: object) -> Self:
        return self


class OnnxModel(nn.Module):
    """It takes the file's inputs in order or by name, and returns a dict of its outputs."""

    def __init__(self, file: _File, weights: Mapping[str, Tensor], notes: Sequence[str]) -> None:
        super().__init__()
        self.file, self.notes = file, tuple(notes)
        for name, weight in weights.items():
            self.register_parameter(name, nn.Parameter(weight, requires_grad=False))
        self.eval()

    def answer(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if other := next((name for name, x in inputs.items() if not isinstance(x, Tensor)), None):
            raise InputError(f"Pass {other} as a tensor. torch.from_numpy makes one of an array.")
        file, device = self.file, next(iter(inputs.values())).device
        given = {each.name: inputs[name].to(each.dtype) for name, each in file.inputs.items()}
        if torch.compiler.is_exporting():
            weights = {name: getattr(self, attribute) for attribute, name in file.weights.items()}
            with device:
                results = interpret(file.body, {**file.constants, **weights, **given}, file.opset)
                results = list(map(as_tensor, results))
        else:
            feeds = {name: x.contiguous().numpy(force=True) for name, x in given.items()}
            try:
                arrays = file.session.run(None, feeds)
            except Exception as error:
                # Its errors have no common base.
                raise RuntimeError(summarize(error)) from error
            results = [torch.from_numpy(array).to(device) for array in arrays]
        return dict(zip(file.body.outputs, results, strict=True))

    @property
    def dynamic_shapes(self) -> dict[str, dict[int, Any]]:
        return {
            name: {
                axis: Dim(size) if size.isidentifier() else Dim.AUTO
                for axis, size in enumerate(each.shape)
                if isinstance(size, str)
            }
            for name, each in self.file.inputs.items()
        }

    def made_up_call(self) -> dict[str, Tensor]:
        random, call = torch.Generator().manual_seed(0), {}
        for name, each in self.file.inputs.items():
            usual = [1, *[_MADE_UP_SIDE if len(each.shape) == 4 else _MADE_UP_LENGTH] * len(each.shape)]
            if (kernel := self._weight_beside(each, "Conv", 1)) is not None:
                usual[1] = kernel.shape[1]
            shape = [usual[axis] if isinstance(size, str) else size for axis, size in enumerate(each.shape)]
            if "mask" in name:
                call[name] = torch.ones(shape, dtype=each.dtype)
            elif each.dtype.is_floating_point:
                call[name] = torch.randn(shape, generator=random, dtype=each.dtype)
            else:
                table = self._weight_beside(each, "Gather", 0)
                end = 256 if each.dtype == torch.uint8 else 2 if table is None else len(table)
                call[name] = torch.randint(end, shape, generator=random).to(each.dtype)
        return call

    def _weight_beside(self, given: Input, op: str, place: int) -> Tensor | None:
        """The weight at this place of a node that reads the input."""
        names = {n.inputs[place] for n in self.file.body.nodes if n.op == op and given.name in n.inputs}
        return next((getattr(self, key) for key, name in self.file.weights.items() if name in names), None)


def read_onnx(path: Path) -> OnnxModel:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        return _read(path)
    except IntarsiaError:
        raise
    except onnx.checker.ValidationError as error:
        raise InputError(
            f"The weights of {path} are in another file, which must lie beside it: {summarize(error)}"
        ) from error
    except Exception as error:
        raise InputError(f"{path} is no ONNX model that can be run: {summarize(error)}") from error


def _read(path: Path) -> OnnxModel:
    proto, constants = onnx.load(path, format="protobuf"), dict[str, np.ndarray]()
    notes = ["The reference, which the plan calls eager, is ONNX Runtime in fp32."]
    if not proto.graph.output:
        raise InputError(f"{path} holds no ONNX graph.")
    if (opset := opset_of(proto)) < _LEAST_OPSET:
        raise InputError(
            f"{path} has opset {opset}. Raise it to {_LEAST_OPSET} or more with onnx.version_converter."
        )
    if is_half := widen(proto.graph):
        notes.append("The file is in half precision. Its weights were widened, and it takes and gives fp32.")
    graph = (onnx.inliner.inline_local_functions(proto) if proto.functions else proto).graph
    body = fuse(read_body(graph, constants), constants)
    _check_operators(path, body)
    given = [_input(value) for value in graph.input if value.name not in constants]
    if not given:
        raise InputError(f"{path} takes no inputs.")
    large = [name for name, value in constants.items() if value.size > MOST_VALUES]
    weights = dict(zip(_identifiers(f"w_{name}" for name in large), large, strict=True))
    tensors = {key: torch.tensor(constants.pop(name)) for key, name in weights.items()}
    inputs = dict(zip(_identifiers(each.name for each in given), given, strict=True))
    with scratch_folder(files.cache_folder("scratch")) as folder:
        if is_half:
            onnx.save(proto, path := Path(folder, "wide.onnx"), save_as_external_data=True)
        file = _File(_session(path), body, opset, inputs, weights, constants)
    return _class_taking(inputs)(file, tensors, notes)


def _check_operators(path: Path, body: Body) -> None:
    unknown = Counter(node.op for node in body.walk() if node.op not in KNOWN)
    if any(re.search("Quantize|QLinear|Integer|NBits", op) for op in unknown):
        raise InputError(
            f"{path} is quantized already, and so has no fp32 answers to hold a plan to. Give the file "
            "that it was made from, with a --tolerance that allows int8, such as 0.05."
        )
    if unknown:
        raise InputError(f"{path} has operators that Intarsia can't convert: {', '.join(sorted(unknown))}.")


def _input(value: onnx.ValueInfoProto) -> Input:
    kind = value.type.tensor_type
    if kind.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise InputError(f"The input {value.name!r} is no tensor of numbers.")
    shape = tuple(size.dim_value if size.dim_value > 0 else size.dim_param for size in kind.shape.dim)
    return Input(value.name, dtype_of(kind.elem_type), shape)


def _identifiers(names: Iterable[str]) -> list[str]:
    """`input.1` becomes `input_1`."""
    found: dict[str, None] = {}
    for name in names:
        name = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
        while name in found or keyword.iskeyword(name) or name == "self":
            name += "_"
        found[name] = None
    return list(found)


def _session(path: Path) -> Any:
    runtime = import_runtime("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _class_taking(names: Iterable[str]) -> type[OnnxModel]:
    """Calls are read by the signature of `forward`."""
    signature = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)]
    )

    def forward(self: OnnxModel, *args: Tensor, **kwargs: Tensor) -> dict[str, Tensor]:
        _, *inputs = signature.bind(self, *args, **kwargs).arguments.items()
        return self.answer(dict(inputs))

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return type(OnnxModel.__name__, (OnnxModel,), {"forward": forward})
