"""The sampler against transformers' processors."""

import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from intarsia.errors import InputError
from intarsia.generate.sampling import Sampler, Sampling, allow_only


def chances(logits, sampling, history):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    scores = torch.tensor(logits, dtype=torch.float64)[None]
    return transformers.LogitsProcessorList(processors)(torch.tensor([history]), scores)[0].softmax(0).numpy()


@settings(max_examples=150)
@given(
    vocabulary=st.sampled_from([1, 3, 31, 64, 257, 5003]),
    sampling=st.builds(
        Sampling,
        temperature=st.sampled_from([1.0, 0.4, 3.0]),
        top_k=st.sampled_from([0, 1, 2, 50, 256, 9000]),
        top_p=st.sampled_from([1.0, 0.0, 0.3, 0.9]),
        min_p=st.sampled_from([0.0, 0.02, 1.0]),
        repetition_penalty=st.sampled_from([1.0, 1.7, 0.6]),
    ),
    seed=st.integers(0, 999),
)
def test_it_keeps_the_tokens_that_transformers_keeps(vocabulary, sampling, seed):
    """The noise of one token is made so small that it wins if it is kept at all."""
    random = np.random.default_rng(seed)
    logits = 2 * random.standard_normal(vocabulary, np.float32)
    logits[1::5] = -np.inf
    history = [*random.integers(vocabulary, size=9).tolist(), *[int(logits.argmax())] * 2]
    expected, sampler = chances(logits, sampling, history), Sampler(sampling, vocabulary)
    noise = random.standard_exponential(vocabulary, np.float32)
    assert sampler.pick(logits.copy(), history, noise) == (expected / noise).argmax()
    least_kept = np.where(expected > 0, expected, 2).argmin()
    for token in (least_kept, np.where(expected > 0, -np.inf, logits).argmax(), min(1, vocabulary - 1)):
        noise = np.ones(vocabulary, np.float32)
        noise[token] = 1e-35
        assert (sampler.pick(logits.copy(), history, noise) == token) == (expected[token] > 0)


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 9}, {"top_p": 0.8, "repetition_penalty": 1.5}, {"min_p": 0.2, "top_k": 30}],
    ids=str,
)
def test_its_own_draws_have_transformers_distribution(options):
    logits, history = np.random.default_rng(0).standard_normal(45, np.float32), list(range(0, 45, 3))
    sampling = Sampling(temperature=1.2, seed=0, **options)
    expected, sampler = chances(logits, sampling, history), Sampler(sampling, 45)
    counts = np.bincount([sampler.pick(logits.copy(), history) for _ in range(6000)], minlength=45)
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], 6000 * expected[expected > 0]).pvalue > 1e-3


def test_a_seed_repeats_and_no_seed_does_not():
    def draws(seed):
        sampler = Sampler(Sampling(temperature=1, seed=seed), 100)
        return [sampler.pick(np.zeros(100, np.float32), ()) for _ in range(20)]

    assert draws(-5) == draws(-5) != draws(2**70)
    assert draws(None) != draws(None)


def test_ties_go_as_in_transformers():
    logits = np.array([0, 2, 1, 2, 1, 1, -1], np.float32)
    assert Sampler(Sampling(), 7).pick(logits.copy(), ()) == 1
    sampler = Sampler(Sampling(temperature=9, top_k=3, seed=0), 7)
    assert {sampler.pick(logits.copy(), ()) for _ in range(200)} == {1, 2, 3, 4, 5}


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-30, 1, 1e30, 1e300])
@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.9}], ids=str)
def test_a_token_that_is_ruled_out_is_never_picked(temperature, options):
    sampler = Sampler(Sampling(temperature, seed=0, **options), 70)
    for _ in range(20):
        logits = np.linspace(0, 5, 70, dtype=np.float32)
        allow_only(logits, np.array([-(2**31), 0, 2], np.int32))
        assert sampler.pick(logits, ()) in (31, 65)


@pytest.mark.parametrize("logits", [[1, math.nan, 3], [-math.inf] * 3])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_with_no_answer_are_an_error(logits, temperature):
    with pytest.raises(InputError, match="No token can be chosen"):
        Sampler(Sampling(temperature), 3).pick(np.array(logits, np.float32), ())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", -1), ("temperature", math.nan), ("top_k", -1), ("top_k", 2.5), ("top_p", 1.5)],
        *[("min_p", -0.1), ("repetition_penalty", 0)],
    ],
)
def test_bad_settings_are_refused(name, value):
    with pytest.raises(InputError, match=f"The {name} must be"):
        Sampling(**{name: value})
