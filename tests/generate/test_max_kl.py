"""Fewer bits within a budget of KL divergence, and the files that hold them."""

import copy
import functools
import itertools
import math
import pickle

import pytest
import torch
from helpers import mlp, optimize, reloaded, tiny_bert, tiny_lm
from hypothesis import given
from hypothesis import strategies as st

import intarsia
from intarsia.errors import InputError
from intarsia.placement.generation.widths import Option, cheapest

PROMPT = torch.tensor([[1, 17, 40, 8, 93, 55, 21]])
TIGHT, LOOSE = 0.003, 0.1


@functools.cache
def original():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 300}
    model = tiny_lm(**sizes, max_position_embeddings=64, eos_token_id=None)
    # With more than this, attention is all on one token, which any rounding may change.
    for weight in model.parameters():
        weight.data *= 0.5 if weight.dim() > 1 else 1
    return model


@functools.cache
def within(max_kl):
    return optimize(original(), (PROMPT,), max_kl=max_kl)


def continued(module, prompts=PROMPT, count=20):
    torch.manual_seed(1)
    options = {"do_sample": True, "top_k": 0, "return_dict_in_generate": True, "output_logits": True}
    result = module.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=count, **options
    )
    return result.sequences, torch.stack(result.logits, 1)


def divergence(actual, expected):
    want, got = (logits.double().log_softmax(-1) for logits in (expected, actual))
    return float((want.exp() * (want - got)).sum(-1).mean())


@pytest.mark.parametrize("max_kl", [TIGHT, LOOSE])
@torch.no_grad()
def test_the_budget_holds_on_fresh_text_and_the_plan_reports_it(max_kl):
    fast = within(max_kl)
    texts, logits = continued(fast, torch.randint(3, 300, (16, 5)), 50)
    expected, reported = original()(texts[:, :-1]).logits[:, 4:], fast.plan.to_dict()["generation"]
    assert max_kl / 10 < divergence(logits, expected) < max_kl
    assert reported["kl"] == pytest.approx(divergence(logits, expected), rel=0.25)
    agreement = float((logits.argmax(-1) == expected.argmax(-1)).float().mean())
    assert reported["top1_agreement"] == pytest.approx(agreement, abs=0.05)
    assert f"budget {max_kl}" in str(fast.plan)
    assert divergence(fast(texts[:1, :7]).logits, original()(texts[:1, :7]).logits) < 2 * max_kl
    assert fast.stats["fallbacks"] == 0


def test_a_larger_budget_takes_fewer_bits():
    tight, loose = within(TIGHT).plan.generation, within(LOOSE).plan.generation
    assert 4 < loose.bits_per_weight < tight.bits_per_weight - 1 < 9
    assert loose.weight_bytes < tight.weight_bytes and loose.cache_bits <= tight.cache_bits


@pytest.mark.parametrize("max_kl", [0, -0.1, math.nan, math.inf, "0.1", True])
def test_a_bad_budget_is_refused(max_kl):
    with pytest.raises(InputError, match="max_kl must be a number above 0"):
        intarsia.optimize(original(), (PROMPT,), max_kl=max_kl)


@pytest.mark.parametrize(
    ("build", "example", "options", "reason"),
    [
        (original, PROMPT, {"tolerance": 1e-3}, "Give only one"),
        (original, PROMPT, {"on": "eager"}, "only native"),
        (mlp, torch.ones(1, 16), {}, "generates no text"),
        (tiny_bert, PROMPT, {}, "generates no text"),
    ],
)
def test_a_budget_that_cannot_be_used_is_refused(build, example, options, reason):
    with pytest.raises(InputError, match=reason):
        optimize(build(), (example,), max_kl=0.1, **options)


def assert_answers_alike(module):
    fast = within(LOOSE)
    assert torch.equal(continued(module)[1], continued(fast)[1])
    assert torch.equal(module(PROMPT).logits, fast(PROMPT).logits)
    assert module.plan.generation == fast.plan.generation and module.stats["fallbacks"] == 0


@pytest.mark.parametrize("compact", [False, True])
def test_a_file_gives_the_same_logits_and_can_be_saved_again(compact, tmp_path):
    within(LOOSE).save(path := tmp_path / "first.intarsia", compact=compact)
    assert_answers_alike(loaded := intarsia.load(path))
    assert_answers_alike(reloaded(loaded, tmp_path))
    assert_answers_alike(intarsia.load(path, model=original()))


def test_a_compact_file_leaves_out_the_originals(tmp_path):
    whole, compact, later = (tmp_path / f"{name}.intarsia" for name in ("whole", "compact", "later"))
    within(LOOSE).save(whole)
    within(LOOSE).save(compact, compact=True)
    intarsia.load(whole).save(later, compact=True)
    matrices = sum(weight.nbytes for weight in original().parameters() if weight.dim() > 1)
    for path in (compact, later):
        assert path.stat().st_size < whole.stat().st_size - 0.8 * matrices


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast))])
def test_a_module_that_has_generated_can_be_copied(duplicate):
    within(LOOSE).generate(PROMPT, max_new_tokens=20)
    assert_answers_alike(duplicate(within(LOOSE)))


options = st.builds(Option, st.none(), st.integers(0, 20), st.integers(0, 20))


@given(st.lists(st.lists(options, min_size=1, max_size=4), max_size=4), st.integers(0, 50))
def test_the_cheapest_choice_is_within_one_item_of_the_optimum(items, budget):
    def totals(choice):
        return sum(option.cost for option in choice), sum(option.harm for option in choice)

    chosen, every = cheapest(items, budget), list(map(totals, itertools.product(*items)))
    assert all(option in item for option, item in zip(chosen, items, strict=True))
    cost, harm = totals(chosen)
    assert harm <= max(budget, min(harm for _, harm in every))
    spans = (max(option.cost for option in item) - min(option.cost for option in item) for item in items)
    assert cost <= min((cost for cost, harm in every if harm <= budget), default=cost) + max(spans, default=0)
