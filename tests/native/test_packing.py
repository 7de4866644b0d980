"""A padded batch with its tokens end to end gives what PyTorch gives for the padded one."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import Function, relative_error
from torch import nn
from torch.export import Dim

from intarsia.errors import FallbackWarning
from intarsia.graph.capture import trace
from intarsia.graph.signature import Signature
from intarsia.graph.sizes import symbols_in
from intarsia.native.host_target import host_target
from intarsia.native.ir.values import UnsupportedError
from intarsia.native.packing import packed_graph, with_tokens
from intarsia.native.program import Program
from intarsia.runtime.executable import Choice, Executable, graph_to_run
from intarsia.runtime.padding import PaddingSkipper

PAD = 1
# On both sides of a panel of queries, of a block of keys, and of the least length for int16.
LENGTHS = (1, 140, 47, 48, 97, 5, 129, 64)
SIZES = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
SETTINGS = {**SIZES, "num_hidden_layers": 1, "pad_token_id": PAD, "initializer_range": 0.2}
FAMILIES = {
    # Positions from the ids, attention that is spelled out with a bias by distance, and a CLS token.
    "MPNetForSequenceClassification": SETTINGS,
    "T5EncoderModel": {
        "vocab_size": 100,
        "d_model": 32,
        "d_kv": 16,
        "d_ff": 48,
        "num_layers": 1,
        "num_heads": 2,
    },
    # Rotary embeddings, a window, and a mean under the mask.
    "ModernBertForSequenceClassification": SETTINGS
    | {"layer_types": ["sliding_attention"], "local_attention": 16, "classifier_pooling": "mean"},
    # Causal, with grouped heads, and read at its last token.
    "Qwen3ForSequenceClassification": SETTINGS
    | {"num_key_value_heads": 1, "head_dim": 16, "use_cache": False},
}


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def batch(*lengths):
    mask = (torch.arange(max(lengths) + 2) < torch.tensor(lengths)[:, None]).long()
    return torch.where(mask == 1, torch.randint(2, 99, mask.shape), PAD), mask


def sizes_of(mask):
    return dict(zip(("batch", "length"), mask.shape, strict=True))


def entry_of(model):
    signature, free = Signature.of(model), {0: Dim("batch"), 1: Dim("length", max=200)}
    call = signature.name(batch(9, 4, 6), {})
    traced = trace(model, signature, [call], dict.fromkeys(call, free))
    return replace(traced.reference.entry, padding_mask=1)


def program_of(graph, precision="fp32"):
    precisions = {node.name: precision for node in graph.nodes}
    return Program(packed_graph(graph, 1), precisions, host_target(precision != "fp32"))


def run(program, ids, mask):
    return program([ids, mask], with_tokens(sizes_of(mask), mask))[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_pytorchs_answers(family):
    kind = getattr(transformers, family)
    model = kind(kind.config_class(**FAMILIES[family])).eval()
    graph, (ids, mask) = graph_to_run(entry_of(model)), batch(*LENGTHS)
    expected = model(ids, mask)[0]
    expected = expected * mask[..., None] if expected.dim() == 3 else expected
    for precision, limit in (("fp32", 1e-5), ("int16", 2e-3)):
        assert relative_error(run(program_of(graph, precision), ids, mask), expected) < limit
    packed = packed_graph(graph, 1)
    products = [symbols_in(packed.flops(node)) for node in packed.nodes if node.kind == "aten.linear"]
    assert not any("length" in symbols for symbols in products)
    if "MPNet" in family:
        assert sum(symbols != {"batch"} for symbols in products) == 3, "only the queries, keys and values"


def encoder(between=lambda m, x, mask: x, bias=lambda x, mask: 0.0, pool=lambda x, mask: x[:, 0]):
    def forward(m, ids, mask):
        x = m.first(between(m, m.table(ids), mask))[:, None]
        hidden = torch.where(mask[:, None, None] == 1, bias(x, mask), -torch.inf)
        return pool(m.last(F.scaled_dot_product_attention(x, x, x, hidden)[:, 0]), mask)

    layers = {"first": nn.Linear(16, 16), "last": nn.Linear(16, 16), "taps": nn.Conv1d(16, 16, 3, padding=1)}
    return Function(forward, table=nn.Embedding(100, 16), **layers)


def test_bad_input_stays_in_its_row_or_raises():
    model = encoder()
    model.table.weight[99] = torch.nan
    program, (ids, mask) = program_of(graph_to_run(entry_of(model)), "int16"), batch(*LENGTHS)
    clean = run(program, ids, mask)
    for row in (1, 5):
        found = run(program, ids.index_put((torch.tensor(row), torch.tensor(3)), torch.tensor(99)), mask)
        others = torch.arange(len(ids)) != row
        assert found[row].isnan().all() and torch.equal(found[others], clean[others])
    for place, bad in ((0, 100), (20, 100), (20, -1)):
        with pytest.raises(IndexError):
            run(program, ids.index_put((torch.tensor(0), torch.tensor(place)), torch.tensor(bad)), mask)
    # A count that doesn't match the mask cuts rows off, or leaves tokens unused.
    with pytest.raises(IndexError):
        program([ids, mask], with_tokens(sizes_of(mask), mask[:2]))
    assert torch.equal(program([ids, mask], with_tokens(sizes_of(mask), torch.ones_like(mask)))[0], clean)


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"between": lambda m, x, mask: m.taps((x * mask[..., None]).mT).mT}, "conv1d may mix"),
        ({"between": lambda m, x, mask: x.cumsum(1)}, "cumsum may mix"),
        ({"between": lambda m, x, mask: x - x.mean(0)}, "mean may mix"),
        ({"bias": lambda x, mask: x[..., :1].mT * 2}, "depends on its tokens"),
        (
            {"bias": lambda x, mask: mask.flip(1).cumsum(1).flip(1)[:, None, None] / 8},
            "goes through aten.flip",
        ),
    ],
)
def test_what_may_mix_tokens_is_refused(parts, reason):
    with pytest.raises(UnsupportedError, match=reason):
        packed_graph(graph_to_run(entry_of(encoder(**parts))), 1)


def test_a_form_that_fails_its_trial_warns_and_leaves_the_groups():
    # Zeros at the padding become NaN here, which the mask doesn't hide.
    model = encoder(
        pool=lambda x, mask: (
            x / (x * (mask[..., None] + 1)).norm(dim=-1, keepdim=True) * mask[..., None]
        ).sum(1)
    )
    entry, (ids, mask) = entry_of(model), batch(*LENGTHS)
    graph = graph_to_run(entry)
    skipper = PaddingSkipper(entry, Executable(graph, (Choice("native"),) * len(graph.nodes)))
    with pytest.warns(FallbackWarning, match="groups of like length"):
        assert relative_error(skipper([ids, mask], sizes_of(mask))[0], model(ids, mask)) < 1e-5
