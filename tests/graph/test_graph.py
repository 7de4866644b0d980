import pytest
import torch
from helpers import Function, graph_of, python, tiny_bert
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from intarsia.graph import operators, sizes
from intarsia.graph.codec import structure_digest
from intarsia.placement.pieces import segments

expressions = st.recursive(
    st.sampled_from(["a", "b", "0", "1", "3", "-2"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner),
        st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner),
        st.builds(
            "{}({}, {})".format,
            st.sampled_from(["floordiv", "mod"]),
            inner,
            st.sampled_from(["2", "a", "3*b"]),
        ),
    ),
    max_leaves=10,
)


@given(expressions, st.integers(1, 50), st.integers(1, 50))
def test_sizes_agree_with_python_and_survive_printing(text, a, b):
    size = sizes.parse(text)
    names = {"a": a, "b": b, "floordiv": int.__floordiv__, "mod": int.__mod__}
    assert sizes.evaluate(size, names) == eval(text, names)
    assert sizes.parse(str(size)) == size


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "a.b",
        "a**9",
        "1.5",
        "",
        "(" * 500,
        "mod(1, 0)",
        "*".join(f"(a{n}+b{n})" for n in range(40)),
    ],
)
def test_anything_but_a_size_is_refused(text):
    with pytest.raises(ValueError, match="is not a size"):
        sizes.parse(text)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(6, 10), (3, 5, 6)),
        (nn.Conv2d(4, 6, 3, groups=2), (2, 4, 9, 9)),
        (nn.ConvTranspose1d(4, 6, 3, 2), (2, 4, 9)),
    ],
)
def test_flops_agree_with_pytorchs_counter(layer, shape):
    x = torch.randn(shape)
    graph = graph_of(layer.eval(), x)
    with FlopCounterMode(display=False) as counter:
        y = layer(x)
    (node,) = graph.nodes
    assert graph.flops(node) == counter.get_total_flops()
    assert graph.bytes_moved(node) == sum(t.nbytes for t in (x, y, *layer.parameters()))


def test_repeated_blocks_are_cut_into_equal_segments():
    graph = graph_of(tiny_bert(layers=4), torch.tensor([[1, 2, 3]]), torch.ones(1, 3, dtype=torch.long))
    parts = [graph.nodes[part] for part in segments.cut(graph)]
    assert [node for part in parts for node in part] == list(graph.nodes)
    assert len({structure_digest(graph.region(part)) for part in parts}) < len(parts)


def test_what_depends_on_weights_alone_is_computed_once():
    graph = graph_of(Function(lambda m, x: x @ (m.w / m.w.norm()), w=torch.randn(4, 4)), torch.randn(2, 4))
    assert [node.kind for node in graph.nodes] == ["aten.matmul"]


def test_the_allow_list_names_only_real_operators():
    assert [
        name for name in operators.ALLOWED if not hasattr(torch.ops.aten, name.removeprefix("aten."))
    ] == []


def test_none_of_pytorchs_own_operators_passes_as_custom():
    script = """
import torch, torch._inductor.compile_fx, torch.onnx
from intarsia.graph.operators import OWN, is_custom
names = {name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names()}
print(set(filter(is_custom, names)) - OWN)
"""
    assert python("-c", script).stdout.strip() == "set()"
