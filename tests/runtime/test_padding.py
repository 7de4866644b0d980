"""Padding is skipped exactly where no output depends on it."""

import itertools
import threading

import pytest
import torch
from clocks import Priced
from helpers import Function, assert_same, optimize, reloaded, tiny_bert, word_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import nn

from intarsia.runtime.executable import Executable
from intarsia.runtime.row_groups import group_rows


def batch(*lengths, width=60):
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    return torch.randint(1, 100, mask.shape) * mask, mask


@pytest.fixture
def tokens_run(monkeypatch):
    counts, call = [], Executable.__call__
    monkeypatch.setattr(
        Executable, "__call__", lambda self, x, sizes: counts.append(x[0].numel()) or call(self, x, sizes)
    )
    return counts


@given(st.lists(st.integers(1, 90), min_size=1, max_size=7), st.integers(0, 60))
def test_groups_are_the_cheapest_by_brute_force(lengths, call_tokens):
    groups, ordered = group_rows(lengths, call_tokens), sorted(lengths)
    assert sorted(row for rows, _ in groups for row in rows) == list(range(len(lengths)))
    assert all(lengths[row] <= width for rows, width in groups for row in rows)
    cuts = (c for n in range(len(lengths)) for c in itertools.combinations(range(1, len(lengths)), n))
    assert sum(call_tokens + len(rows) * width for rows, width in groups) == min(
        sum(call_tokens + (b - a) * ordered[b - 1] for a, b in itertools.pairwise((0, *c, len(lengths))))
        for c in cuts
    )


@pytest.mark.parametrize(
    "options", [{}, {"on": "eager", "clock": Priced(original_ms=1)}], ids=["pieces win", "the model wins"]
)
def test_a_classifier_skips_its_padding(tokens_run, tmp_path, options):
    model = tiny_bert("BertForSequenceClassification", initializer_range=0.3)
    fast = optimize(model, batch(60, 9, 30, 4), tolerance=1e-5, **options)
    assert fast.plan.runs_original == bool(options)
    ids, mask = batch(5, 60, 6, 0)
    mask[1, 7] = 0
    for module in (fast, reloaded(fast, tmp_path)):
        tokens_run.clear()
        assert_same(module(ids, mask), model(ids, mask), 1e-5)
        assert sum(tokens_run) == 2 * 7 + 2 * 60
    # With no gap and no empty row, native runs the tokens end to end. The first such call has a trial too.
    plain = batch(5, 60, 6, 1)
    for _ in range(2):
        tokens_run.clear()
        assert_same(fast(*plain), model(*plain), 1e-5)
    assert sum(tokens_run) == (3 * 7 + 60 if options else 0)
    for bad, (tokens, marks) in itertools.product((100, -1), ((ids, mask), plain)):
        with pytest.raises(IndexError):
            fast(tokens.index_put((torch.tensor(0), torch.tensor(50)), torch.tensor(bad)), marks)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x, mask: x,
        lambda x, mask: x.mean(1),
        lambda x, mask: (x * mask[..., None]).mean(1),
        lambda x, mask: (x * mask[..., None]).amax(1),
        lambda x, mask: (y := (x * mask[..., None]).sum(1)) - y.mean(0),
    ],
    ids=["each token", "unmasked mean", "divided by the width", "maximum with zeros", "across rows"],
)
def test_outputs_that_depend_on_the_padding_keep_it(pool, tokens_run):
    model = Function(
        lambda m, ids, mask: pool(m.layer(m.table(ids)), mask),
        table=nn.Embedding(100, 8),
        layer=nn.Linear(8, 8),
    )
    fast = optimize(model, batch(60, 9, 30, 4), tolerance=1e-5)
    tokens_run.clear()
    assert_same(fast(*(inputs := batch(5, 60, 6, 8))), model(*inputs), 1e-5)
    assert tokens_run == [4 * 60]


TEXTS = ["one two three " * 19, "one", "two three", "three"]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    for part in (tiny_bert(layers=1), word_tokenizer()):
        part.save_pretrained(folder)
    encoder = SentenceTransformer(modules=[modules.Transformer(str(folder)), modules.Pooling(32)])
    return encoder, optimize(encoder, samples=TEXTS, on="eager")


def tokens_of(encoder):
    return torch.stack([row["token_embeddings"] for row in encoder.encode(TEXTS, output_value=None)])


def test_token_embeddings_are_the_models_at_the_padding_too(encoders, tokens_run):
    encoder, fast = encoders
    expected = tokens_of(encoder)
    assert_same(tokens_of(fast), expected)
    assert_same(fast.encode(TEXTS, None, None, 32, False, None)[1]["token_embeddings"], expected[1])
    assert_same(fast(fast.preprocess(TEXTS))["token_embeddings"], expected)
    assert tokens_run == [4 * 59] * 3
    for method in ("encode", "encode_query"):
        tokens_run.clear()
        assert_same(*(getattr(model, method)(TEXTS, convert_to_tensor=True) for model in (fast, encoder)))
        assert sum(tokens_run) == 59 + 3 * 5


def test_a_hook_sees_the_models_token_embeddings(encoders):
    (encoder, fast), seen = encoders, []
    with fast[0].register_forward_hook(lambda _, __, features: seen.append(features["token_embeddings"])):
        fast.encode(TEXTS[:2])
    assert_same(seen, [tokens_of(encoder)[:2]])


def test_one_thread_skips_padding_while_another_asks_for_it(encoders, tokens_run, monkeypatch):
    (encoder, fast), preprocess, seen = encoders, encoders[1].preprocess, []

    def interrupted(*args, **kwargs):
        if threading.current_thread() is not other:
            other.start()
            other.join()
        return preprocess(*args, **kwargs)

    other = threading.Thread(target=lambda: seen.append(tokens_of(fast)))
    monkeypatch.setattr(fast, "preprocess", interrupted)
    fast.encode(TEXTS)
    assert_same(seen, [tokens_of(encoder)])
    assert tokens_run == [4 * 59, 3 * 5, 59]
