"""Which nodes of a graph over [batch, length] treat each token alone, as their operators and shapes prove."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from intarsia.graph import narrow, operators
from intarsia.graph.ir import Graph, Node, Ref, leaves
from intarsia.graph.sizes import Expr, Size, product
from intarsia.native.ir.values import Shape

_BY_ELEMENT = (operators.POINTWISE - operators.aten("glu isin prelu")) | {"fused.rotary"}
_MOVES = operators.aten("alias broadcast_to expand movedim permute squeeze stack t transpose unsqueeze")
_RESHAPES = operators.aten("flatten reshape unflatten view")
_ALONG_DIM = operators.aten("""
    _log_softmax _softmax amax amin cat chunk flip glu linalg_vector_norm log_softmax logsumexp mean narrow
    select slice softmax split split_with_sizes std sum unbind var var_mean
""")
# The one argument that may have tokens. Its last dimension must hold none.
_ALONG_ROWS = {
    **dict.fromkeys(("aten.layer_norm", "aten.native_layer_norm", "aten.rms_norm"), "input"),
    **{kind: operators.PRODUCTS[kind] for kind in ("aten.addmm", "aten.linear", "aten.matmul", "aten.mm")},
    narrow.LINEAR: "input",
}


class Extents(NamedTuple):
    """A value's elements lie as [before, batch, between, length, after]."""

    before: Size
    between: Size
    after: Size


@dataclass(frozen=True)
class TokenAxes:
    graph: Graph
    batch: Expr
    length: Expr

    def shape(self, name: str) -> Shape:
        return self.graph.types[name].shape

    def varying(self, name: str) -> list[Size]:
        return [size for size in self.shape(name) if not isinstance(size, int)]

    def has_tokens(self, name: str) -> bool:
        """Whether it holds a fixed count of elements for each token."""
        return self.varying(name) in ([self.batch, self.length], [self.batch * self.length])

    def has_positions(self, name: str) -> bool:
        """The same for each position, whatever its row."""
        return self.varying(name) == [self.length]

    def extents(self, name: str) -> Extents:
        shape = self.shape(name)
        first, *others = (axis for axis, size in enumerate(shape) if not isinstance(size, int))
        last = others[0] if others else first
        return Extents(product(shape[:first]), product(shape[first + 1 : last]), product(shape[last + 1 :]))

    def is_by_token(self, node: Node) -> bool:
        """Whether each token's results depend only on that token's operands."""
        varying = [name for name in node.inputs if self.varying(name)]
        if not (varying and all(map(self.has_tokens, node.outputs))):
            return False
        if node.kind in _BY_ELEMENT:
            return not _has_sizes(node) and all(self.has_tokens(x) or self.has_positions(x) for x in varying)
        if not all(map(self.has_tokens, varying)):
            return False
        if node.kind in _RESHAPES:
            return self.extents(varying[0]) == self.extents(node.outputs[0])
        is_whole = node.kind == "aten.slice" and self.shape(varying[0]) == self.shape(node.outputs[0])
        if node.kind in _MOVES or is_whole:
            return True
        if _has_sizes(node):
            return False
        if node.kind in _ALONG_DIM:
            dims, shape = _listed(node["dims"] or node["dim"]), self.shape(varying[0])
            return bool(dims) and all(isinstance(shape[dim], int) for dim in dims)
        if node.kind in _ALONG_ROWS:
            others = (name for name in node.inputs if name not in varying)
            is_plain = node.kind != "aten.matmul" or all(len(self.shape(name)) == 2 for name in others)
            is_alone = [Ref(name) for name in varying] == [node[_ALONG_ROWS[node.kind]]]
            return is_plain and is_alone and isinstance(self.shape(varying[0])[-1], int)
        return node.kind == "aten.embedding" and varying == [node["indices"].name]

    def takes_first_tokens(self, node: Node) -> bool:
        """Whether it reads only the first token of each row."""
        if node.kind not in ("aten.select", "aten.slice") or not self.has_tokens(name := node["self"].name):
            return False
        is_first = node["index"] == 0 or (not node["start"] and node["end"] == 1)
        return is_first and self.shape(name)[node["dim"]] == self.length


def _has_sizes(node: Node) -> bool:
    return any(isinstance(item, Expr) for item in leaves(node.arguments))


def _listed(dims: Any) -> list[int]:
    return [dims] if isinstance(dims, int) else list(dims or ())
