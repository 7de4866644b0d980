"""The kernels that searches have verified on this machine, each with the graph that it computes."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from intarsia import files
from intarsia.files.data import data_folder, stored_files
from intarsia.graph.codec import decode_dtype, decode_graph, encode_graph, structure_digest
from intarsia.graph.interpreter import fold_constants
from intarsia.graph.ir import Graph
from intarsia.graph.matcher import at_typical_sizes
from intarsia.native.c_kernel import CKernel, Interface, header
from intarsia.native.targets import runnable_targets

_FOLDER = "evolved"
_MOST_CONSTANTS = 2**18


@dataclass(frozen=True)
class Evolved:
    """Each of the kernel's `arguments` is the name of one of the pattern's inputs, or a table of indices.

    The kernel holds only where the pattern's other inputs equal the `constants`.
    """

    pattern: Graph
    arguments: Sequence[str | torch.Tensor]
    constants: Mapping[str, torch.Tensor]
    kernel: CKernel


def add(
    graph: Graph, weights: Sequence[str], source: str, interface: Interface, instruction_set: str
) -> bool:
    """It replaces the kernel for the same graph and shapes. Gives False if no region could ever match."""
    # The judge varied the trained weights, and left tables of indices as they are.
    trained = [name for name in weights if graph.types[name].dtype.is_floating_point]
    fixed = {name: weight for name, weight in graph.weights.items() if name not in trained}
    folded = fold_constants(replace(at_typical_sizes(graph), inputs=(*graph.inputs, *trained), weights=fixed))
    made = {name for node in folded.nodes for name in node.outputs}
    if (
        sum(weight.numel() for weight in (*fixed.values(), *folded.weights.values())) > _MOST_CONSTANTS
        or not (made.issuperset(folded.outputs) and folded.readers.keys() >= set(folded.inputs))
        # A plan computes such a node ahead, and keeps only its result.
        or any(set(node.inputs) <= {*trained, *folded.weights} for node in folded.nodes)
    ):
        return False
    pattern = replace(folded, inputs=(*folded.inputs, *folded.weights), weights={})
    constants = {name: _encode(weight) for name, weight in folded.weights.items()}
    entry = {
        "pattern": encode_graph(pattern),
        "arguments": [_encode(fixed[name]) if name in fixed else name for name in (*graph.inputs, *weights)],
        "constants": constants,
        "kernel": [source, header(), interface.to_dict(), instruction_set],
    }
    key = files.digest(structure_digest(pattern), list(constants.values()))
    files.write_entry(data_folder(_FOLDER) / f"{key}.json", entry)
    return True


def version() -> str:
    """Empty if there are no kernels."""
    stamps = [(path.stem, modified) for path, modified in _stamps()]
    return files.digest(stamps)[:8] if stamps else ""


def kernels() -> list[Evolved]:
    """Those that this processor can run, the largest first."""
    found = (_read(*stamp) for stamp in _stamps())
    return sorted(filter(None, found), key=lambda evolved: -len(evolved.pattern.nodes))


def _stamps() -> list[tuple[Path, int]]:
    paths = [path for name, path in sorted(stored_files(_FOLDER).items()) if name.endswith(".json")]
    return [(path, path.stat().st_mtime_ns) for path in paths]


@functools.cache
def _read(path: Path, modified: int) -> Evolved | None:
    entry = files.read_entry(path)
    if entry is None or entry["kernel"][-1] not in (target.name for target in runnable_targets()):
        return None
    return Evolved(
        decode_graph(entry["pattern"], {}, torch.device("cpu")),
        [argument if isinstance(argument, str) else _decode(*argument) for argument in entry["arguments"]],
        {name: _decode(*encoded) for name, encoded in entry["constants"].items()},
        CKernel(*entry["kernel"]),
    )


def _encode(tensor: torch.Tensor) -> tuple[str, Sequence[int], list[float]]:
    return str(tensor.dtype).removeprefix("torch."), tensor.shape, tensor.flatten().tolist()


def _decode(dtype: str, shape: Sequence[int], values: Sequence[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=decode_dtype(dtype), device="cpu").view(shape)
