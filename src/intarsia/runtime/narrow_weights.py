"""An artifact's narrow weights, in the memory that its steps stream through."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from intarsia.graph import narrow
from intarsia.graph.ir import Origin
from intarsia.native.narrow_weights import in_one_block, pack_nearest
from intarsia.runtime.shards import in_parts


def stored_origins(data: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Origin]:
    found = data.get("origins", {}).items()
    return {name: Origin(of, tensors[key], bool(is_transposed)) for name, (of, key, is_transposed) in found}


def narrow_names(data: Mapping[str, Any]) -> set[str]:
    """Those of an entry's matrices."""
    return {arguments["weights"]["value"] for arguments in _arguments_of(narrow.LINEAR, data)}


def half_tables(data: Mapping[str, Any]) -> set[str]:
    """The embeddings that can stay as they are stored, since the entry is made for `native`."""
    lookups = _arguments_of("aten.embedding", data) if narrow_names(data) else []
    return {arguments["weight"]["value"] for arguments in lookups}


def read_narrow_weights(
    entries: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> dict[str, dict[str, Tensor]]:
    """By entry point and name. Those that the file leaves out are packed from their originals."""
    recipes: dict[str, dict[str, Any]] = {entry: {} for entry in entries}
    for entry, data in entries.items():
        for arguments in _arguments_of(narrow.LINEAR, data):
            name, balance, bits = (
                arguments["weights"]["value"],
                arguments["balance"]["value"],
                arguments["weight_bits"],
            )
            if name not in data["weights"] and bits not in (12, 16):
                raise ValueError(f"the weights {name} are missing")
            stored = data["weights"].get(name)
            recipes[entry][name] = stored or (*data["origins"][name][1:], data["weights"][balance], bits)

    def stack(recipe: Any) -> Tensor:
        return Origin("", tensors[recipe[0]], recipe[1]).stack

    distinct = dict.fromkeys(recipe for each in recipes.values() for recipe in each.values())
    shapes = [
        tensors[r].shape if isinstance(r, str) else narrow.packed_shape(stack(r).shape, r[3])
        for r in distinct
    ]
    packed = dict(zip(distinct, in_one_block(shapes), strict=True))
    for recipe, memory in packed.items():
        if isinstance(recipe, str):
            rest = memory.view(-1)
            for part in in_parts(tensors[recipe]):
                rest[: len(part)], rest = part, rest[len(part) :]
        else:
            pack_nearest(stack(recipe), tensors[recipe[2]].float(), recipe[3], memory)
    return {entry: {name: packed[recipe] for name, recipe in each.items()} for entry, each in recipes.items()}


def _arguments_of(kind: str, data: Mapping[str, Any]) -> list[Any]:
    return [node["arguments"] for node in data["nodes"] if node["op"] == f"{kind}.default"]
