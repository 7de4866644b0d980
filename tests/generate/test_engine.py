"""The scheduler, prefixes and drafts. Whatever they do, a text is the one that transformers gives alone."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import optimize, tiny_lm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from intarsia.errors import IndexRangeError, InputError
from intarsia.generate.drafts import Drafter, Ngrams, SmallerModel
from intarsia.generate.engine import Engine, Request
from intarsia.generate.pages import PagedDecoder
from intarsia.generate.sampling import Sampling

ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
MOST_TOKENS, PAGES = 1200, 64


@functools.cache
def pair():
    torch.manual_seed(0)
    model = tiny_lm(rope_parameters=ROPE, max_position_embeddings=MOST_TOKENS, eos_token_id=None)
    # So the first layer alone guesses right at times.
    model.model.layers[1].mlp.down_proj.weight.data *= 0.1
    model.model.layers[1].self_attn.o_proj.weight.data *= 0.4
    return model, optimize(model, (torch.tensor([text(7)]),), tolerance=1e-5)


@functools.cache
def smaller_pair():
    model = tiny_lm(rope_parameters=ROPE, max_position_embeddings=100, eos_token_id=None, num_hidden_layers=1)
    model.load_state_dict(pair()[0].state_dict(), strict=False)
    return model, optimize(model, (torch.tensor([text(7)]),), tolerance=1e-5)


def new_engine(pages=PAGES):
    decoder = pair()[1]._engine.decoder
    return Engine(PagedDecoder(decoder._steps, MOST_TOKENS, None, pages * decoder.page_bytes))


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 100), k=length)


@torch.no_grad()
def logits_of(tokens):
    return pair()[0](torch.tensor([tokens])).logits[0]


def assert_greedy(answer):
    """One pass of transformers over the whole text shows each choice."""
    start, logits = len(answer.request.prompt), logits_of(answer.tokens[:-1])
    assert answer.tokens == [*answer.request.prompt, *answer.new]
    chosen = logits[start - 1 :].gather(1, torch.tensor(answer.new)[:, None])[:, 0]
    assert (chosen > logits[start - 1 :].amax(1) - 1e-4).all()


def assert_frees_all_pages(engine, pages=PAGES):
    engine.complete([Request([1], 1)])
    while engine._prefixes.drop_oldest():
        pass
    assert sorted(engine.decoder._free) == list(range(pages))


@st.composite
def arrivals(draw):
    """A request that may start as others do, and how many of its tokens are awaited before the next."""
    shared = text(draw(st.sampled_from([0, 20, 64, 65, 130])), draw(st.integers(0, 1)))
    own = text(draw(st.sampled_from([1, 2, 30, 63])), draw(st.integers(2, 4))) * draw(st.integers(1, 2))
    return Request(shared + own, draw(st.sampled_from([12, 1, 2, 40]))), draw(st.sampled_from([0, 0, 1, 5]))


@settings(max_examples=25)
@given(st.lists(arrivals(), min_size=2, max_size=6), st.sampled_from([PAGES, 5, 8]))
def test_sequences_that_join_and_leave_give_what_each_gives_alone(requests, pages):
    engine, answers = new_engine(pages), []
    for request, awaited in requests:
        answers.append(engine.submit(request))
        engine.wait(answers[-1], awaited)
    for answer in answers:
        assert engine.wait(answer, answer.request.most_tokens) and answer.ending == "length"
        assert_greedy(answer)
    assert_frees_all_pages(engine, pages)


def test_sequences_share_their_steps_however_many_they_are():
    engine = new_engine(200)
    answers = engine.complete([Request(text(3, seed), 10, drafter=None) for seed in range(70)])
    assert engine.steps == 20
    for answer in answers[::23]:
        assert_greedy(answer)


def test_a_long_prompt_is_read_in_chunks_while_another_sequence_answers():
    engine = new_engine()
    engine.wait(answering := engine.submit(Request(text(5), 20, drafter=None)), 1)
    engine.wait(long := engine.submit(Request(text(1100, 1), 4)), 1)
    assert len(answering.new) == 1 + 3
    for answer in (answering, long):
        engine.wait(answer, 20)
        assert_greedy(answer)


def test_short_prompts_pass_a_long_one_and_cannot_hold_it_up_for_ever():
    engine = new_engine()
    engine.chunk_tokens = 64
    answering, long = (engine.submit(Request(text(n, n), 300, drafter=None)) for n in (5, 900))
    engine.step()
    for step in range(1, 30):
        read, short = long.context.length, [engine.submit(Request(text(40, step + n / 2), 1)) for n in (0, 1)]
        engine.step()
        assert len(answering.new) == step + 1 and (step > 1 or short[0].ending)
        assert long.new or 16 <= long.context.length - read <= 64
    assert_greedy(long)


def test_a_later_turn_does_not_wait_for_a_prompt_that_is_shorter_but_new():
    engine = new_engine()
    engine.complete([Request(text(1000), 1)])
    _, later = (engine.submit(Request(prompt, 1)) for prompt in (text(900, 1), [*text(1000), 5, 6]))
    engine.step()
    assert later.ending == "length"


def test_a_prefix_is_reused_as_far_as_it_is_the_same():
    engine = new_engine()
    (first,) = engine.complete([Request(text(150), 10)])
    prompts = {
        159: first.tokens + text(9),
        149: text(150),
        70: [*text(70), 1, *text(150)[71:]],
        0: text(90, 1),
    }
    for reused, prompt in prompts.items():
        (answer,) = engine.complete([Request(prompt, 10)])
        assert answer.reused == reused
        assert_greedy(answer)


def test_prompts_that_arrive_together_read_their_common_start_once():
    answers = new_engine().complete([Request([*text(140), token], 8) for token in range(4)])
    assert [answer.reused for answer in answers] == [0, 140, 140, 140]
    for answer in answers:
        assert_greedy(answer)


def test_a_text_that_the_cache_cannot_hold_fails_alone():
    engine = new_engine(3)
    answers = [engine.submit(Request(text(n, n), 40)) for n in (100, 180, 300, 120)]
    for answer in answers[1:3]:
        with pytest.raises(InputError, match="The cache is full, at 192 tokens"):
            engine.wait(answer, 40)
    for answer in answers[::3]:
        assert engine.wait(answer, 40)
        assert_greedy(answer)
    assert_frees_all_pages(engine, 3)


def test_starting_over_in_a_small_cache_does_not_change_what_a_seed_gives():
    requests = [Request(text(60, n), 80, Sampling(temperature=1, seed=n)) for n in range(3)]
    roomy, tight = new_engine(), new_engine(7)
    assert [each.new for each in roomy.complete(requests)] == [each.new for each in tight.complete(requests)]
    assert tight.steps > roomy.steps


class Broken(Drafter):
    def draft(self, tokens, most):
        raise InputError("no draft")


def failing_rule(new, _):
    if len(new) == 3:
        raise KeyError("no rule")


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ({"rules": [failing_rule]}, KeyError),
        ({"rules": [lambda _, logits: logits.fill(np.nan)]}, InputError),
        ({"drafter": Broken}, InputError),
    ],
    ids=["rule", "nan", "drafter"],
)
def test_a_failing_and_a_cancelled_request_leave_the_others_alone(fault, error):
    engine = new_engine()
    requests = [Request(text(70 + n), 20, **fault if n == 1 else {}) for n in range(4)]
    first, failing, cancelled, last = map(engine.submit, requests)
    engine.wait(cancelled, 2)
    cancelled.ending, count = "cancelled", len(cancelled.new)
    for answer in (first, last):
        assert engine.wait(answer, 20)
        assert_greedy(answer)
    assert not engine.wait(cancelled, 20) and len(cancelled.new) == count
    with pytest.raises(error):
        engine.wait(failing, 20)
    assert_frees_all_pages(engine)


def test_an_interrupted_step_loses_nothing():
    def interrupt(new, _, left=[1]):  # noqa: B006
        if len(new) == 4 and left and left.pop():
            raise KeyboardInterrupt

    engine = new_engine()
    answers = [engine.submit(Request(text(30, n), 12, rules=[interrupt])) for n in range(2)]
    with pytest.raises(KeyboardInterrupt):
        engine.wait(answers[0], 12)
    for answer in answers:
        assert engine.wait(answer, 12)
        assert_greedy(answer)


def test_a_stream_that_is_dropped_stops_its_sequence():
    engine = new_engine()
    stream = engine.stream(Request(text(70), 500))
    assert next(stream) == logits_of(text(70))[-1].argmax()
    stream.close()
    assert_frees_all_pages(engine)


def test_a_text_ends_at_a_stop_or_at_the_models_limit():
    engine = new_engine()
    (free,) = engine.complete([Request(text(9), 12)])
    stopped, cut = engine.complete(
        [Request(text(9), 12, stops={free.new[4]}), Request(text(MOST_TOKENS - 2), 9)]
    )
    assert (stopped.ending, stopped.new) == ("stop", free.new[: free.new.index(free.new[4]) + 1])
    assert (cut.ending, len(cut.new)) == ("length", 3)


@pytest.mark.parametrize(
    ("prompt", "count", "error"),
    [
        *[([], 1, InputError), ([1], 0, InputError), (text(MOST_TOKENS + 1), 1, InputError)],
        *[([1, 100], 1, IndexRangeError), ([-1], 1, IndexRangeError)],
    ],
)
def test_a_bad_request_is_refused_before_it_meets_the_others(prompt, count, error):
    with pytest.raises(error):
        new_engine().submit(Request(prompt, count))


def test_threads_share_one_engine():
    engine = new_engine(12)
    requests = [Request(text(80) + text(n, n), 25) for n in range(1, 13)]
    with ThreadPoolExecutor(6) as pool:
        streamed = list(pool.map(lambda request: list(engine.stream(request)), requests))
    assert streamed == [answer.new for answer in new_engine().complete(requests)]
    assert_frees_all_pages(engine, 12)


def favour_few(_, logits):
    """The text then repeats itself, though not always."""
    logits[6:] -= 30


def drafters():
    decoder = smaller_pair()[1]._engine.decoder
    return {"ngrams": Ngrams, "model": functools.partial(SmallerModel, decoder, 0.0)}


@pytest.mark.parametrize("kind", ["ngrams", "model"])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.3, top_k=3, repetition_penalty=1.1, seed=1)])
def test_drafts_save_steps_and_change_no_token(kind, sampling):
    """The text goes on past the smaller model's limit."""
    rules, seen = [favour_few] if kind == "ngrams" else [], []
    request = Request(text(20), 200, sampling, rules=rules, drafter=None)
    plain, drafting = new_engine(), new_engine()
    watched = [*rules, lambda new, _: seen.append(len(new))]
    (answer,) = drafting.complete([replace(request, rules=watched, drafter=drafters()[kind])])
    assert answer.new == plain.complete([request])[0].new
    assert drafting.steps < plain.steps == 200
    assert seen == list(range(200))


def test_ngrams_copy_a_repeat_and_give_up_on_wrong_guesses():
    drafter, tokens = Ngrams(), text(40) + text(10)
    drafted = drafter.draft(tokens, 3)
    assert drafted == text(13)[10:]
    for token in range(100, 130):
        drafter.draft(tokens := [*tokens, token], 3)
        drafted = drafter.draft(tokens := tokens + text(10), 3)
    assert drafted == []


def test_drafts_leave_the_distribution_unchanged():
    """The second token always has a guess, and the third is picked in the same step if that was right."""
    prompt, engine, count = text(5), new_engine(), 600

    def chances(*new):
        return (logits_of([*prompt, *new])[-1, :3].double() / 3).softmax(0).numpy()

    class Constant(Drafter):
        def draft(self, tokens, most):
            return [1] * most

    def rule(new, logits):
        logits[3 if new else 1 :] = -np.inf

    counts = np.zeros((3, 3))
    for seed in range(count):
        request = Request(prompt, 3, Sampling(3, seed=seed), rules=[rule], drafter=Constant)
        counts[tuple(engine.complete([request])[0].new[1:])] += 1
    expected = chances(0)[:, None] * np.stack([chances(0, second) for second in range(3)])
    assert engine.steps == 3 * count - counts[1].sum() < 3 * count
    assert stats.chisquare(counts.ravel(), count * expected.ravel()).pvalue > 1e-3


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.5}], ids=["greedy", "sampled"])
def test_an_assistant_model_changes_no_token(options):
    (model, fast), prompt = pair(), torch.tensor([text(12, 5)])

    def generate(module, **more):
        torch.manual_seed(3)
        return module.generate(prompt, max_new_tokens=40, **options, **more)

    expected, before = generate(model), fast._engine.steps
    assert torch.equal(generate(fast, assistant_model=smaller_pair()[1]), expected)
    assert 0 < fast._engine.steps - before < 40
    if not options:
        assert torch.equal(generate(fast, assistant_model=smaller_pair()[0]), expected)
    assert fast.stats["fallbacks"] == 0
