"""`generate` against transformers' own, live and after save and load."""

import functools
import os
import signal
import threading

import pytest
import torch
import transformers
from helpers import (
    Function,
    in_process,
    nodes_on,
    optimize,
    relative_error,
    reloaded,
    tiny_bert,
    tiny_lm,
)
from talkers import Talker, byte_tokenizer

import intarsia
from intarsia.generate.engine import Request
from intarsia.runtime.rebuild import rebuild

PROMPT = torch.tensor([[1, 17, 40, 8, 93, 55, 21]])
PADDED = {
    "input_ids": torch.tensor([[0, 0, 0, 1, 9, 33], [1, 5, 61, 7, 7, 12], [0, 0, 0, 0, 0, 1]]),
    "attention_mask": torch.tensor([[0, 0, 0, 1, 1, 1], [1] * 6, [0] * 5 + [1]]),
}
LONG = {"max_new_tokens": 20, "min_new_tokens": 20}


@functools.cache
def pair(family="llama", **settings):
    torch.manual_seed(0)
    model = tiny_lm(family, **settings)
    return model, optimize(model, (PROMPT,), tolerance=1e-5)


@pytest.fixture(autouse=True)
def brief_profiles(monkeypatch):
    monkeypatch.setattr("intarsia.api.profile._TIMING_S", 0.01)


def seeded(model, *args, **kwargs):
    torch.manual_seed(1)
    return model.generate(*args, **kwargs)


@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 9})]
)
def test_greedy_tokens_match_live_and_loaded(family, settings, tmp_path):
    model, fast = pair(family, **settings)
    assert {piece.entry for piece in fast.plan.pieces} == {"forward", "step"}
    assert not nodes_on(fast, "eager")
    for module in (fast, reloaded(fast, tmp_path)):
        before = module.stats["optimized_calls"]
        assert torch.equal(module.generate(PROMPT, **LONG), model.generate(PROMPT, **LONG))
        assert module.stats == {"optimized_calls": before + 20, "fallbacks": 0}
        assert torch.equal(module.generate(**PADDED, **LONG), model.generate(**PADDED, **LONG))


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9, "num_return_sequences": 3},
        {"num_beams": 3},
        {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2},
        {"use_cache": False},
        {"prompt_lookup_num_tokens": 3},
        {"max_new_tokens": 200, "min_new_tokens": 200},
        {"min_new_tokens": 0, "eos_token_id": list(range(50, 70))},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_work_as_in_transformers(options):
    model, fast = pair()
    assert torch.equal(seeded(fast, PROMPT, **LONG | options), seeded(model, PROMPT, **LONG | options))


def test_decoding_in_int16_rounds_and_stays_within_the_tolerance(tmp_path):
    model = tiny_lm(hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    fast = optimize(model, (PROMPT,), tolerance=2.9e-3)
    assert {piece.precision for piece in fast.plan.pieces if piece.entry == "step"} == {"fp32", "w16a16"}
    for module in (fast, reloaded(fast, tmp_path)):
        result = module.generate(PROMPT, **LONG, return_dict_in_generate=True, output_logits=True)
        decoded, expected = torch.stack(result.logits[1:], 1), model(result.sequences[:, :-1]).logits[:, -19:]
        assert 2e-5 < relative_error(decoded, expected) < 2.9e-3
        assert module.stats["fallbacks"] == 0
    changes = ["it is on another processor"]
    rebuild(fast.plan, "step", fast._entry_points["step"].entry, changes)
    assert changes == ["it is on another processor"]
    page, steps = tmp_path / "plan.html", fast.plan.generation
    rows = in_process("show", tmp_path / "model.intarsia", "--profile", "--report", page)["profile"]
    errors = [row["error"] for row in rows if (row["entry"], row["precision"]) == ("step", "w16a16")]
    assert len(errors) > 1
    assert all(2e-6 < error < 2.9e-3 for error in errors)
    for text in (str(fast.plan), page.read_text()):
        for figure in (f"{steps.kl:.2g}", f"{steps.top1_agreement:.1%}", f"{steps.bits_per_weight:.1f}"):
            assert figure in text


def test_a_stop_string_ends_the_text():
    (model, fast), tokenizer = pair(), byte_tokenizer()
    whole = model.generate(PROMPT, **LONG)[0]
    options = {**LONG, "stop_strings": [tokenizer.decode(whole[10:12])], "tokenizer": tokenizer}
    expected = model.generate(PROMPT, **options)
    assert expected.shape[1] < len(whole) and torch.equal(fast.generate(PROMPT, **options), expected)


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({name: rows.flip(1) for name, rows in PADDED.items()}, "ends in padding"),
        ({"inputs": PROMPT, "pad_token_id": 21}, "ends in padding"),
        ({"inputs": PROMPT.repeat(1, 200)}, "has 1,400 tokens"),
    ],
    ids=["right padding", "a mask from the ids", "too long"],
)
def test_a_prompt_that_pages_cannot_hold_is_the_original_models_work(inputs, reason, loaded, tmp_path):
    model, options = pair()[0], inputs | {"max_new_tokens": 3}
    with pytest.raises(intarsia.IntarsiaError, match=reason):
        loaded.generate(**options)
    with pytest.warns(intarsia.FallbackWarning, match=reason):
        result = reloaded(loaded, tmp_path, model=model).generate(**options)
    assert torch.equal(result, model.generate(**options))


def test_an_optimized_assistant_is_left_out_of_transformers_loop():
    model, fast = pair()
    with pytest.warns(intarsia.FallbackWarning, match="assistant_model is not used"):
        result = fast.generate(PROMPT, **LONG, assistant_model=fast, return_dict_in_generate=True)
    assert torch.equal(result.sequences, model.generate(PROMPT, **LONG))


def test_a_step_leaves_what_native_lacks_to_eager(tmp_path):
    model = tiny_lm(num_hidden_layers=1)
    model.model.layers[0].mlp.act_fn = Function(lambda _, x: torch.special.i0e(x))
    fast = optimize(model, (PROMPT,), tolerance=1e-4)
    assert {piece.backend for piece in fast.plan.pieces if piece.entry == "step"} == {"native", "eager"}
    for module in (fast, reloaded(fast, tmp_path)):
        assert torch.equal(module.generate(**PADDED, **LONG), model.generate(**PADDED, **LONG))


def test_heads_too_wide_for_pages_get_prefill_and_decode():
    model = tiny_lm(num_hidden_layers=1, num_attention_heads=2, head_dim=320)
    fast = optimize(model, (PROMPT,), tolerance=1e-4)
    assert {piece.entry for piece in fast.plan.pieces} == {"forward", "prefill", "decode"}
    assert "without a cache in pages" in str(fast.plan)
    assert torch.equal(fast.generate(PROMPT, **LONG), model.generate(PROMPT, **LONG))


def test_a_prompt_of_one_token():
    model, fast = pair()
    assert torch.equal(fast.generate(PROMPT[:, :1], **LONG), model.generate(PROMPT[:, :1], **LONG))


def test_a_returned_cache_continues_a_conversation():
    model, fast = pair()
    first = fast.generate(PROMPT, **LONG, return_dict_in_generate=True)
    name = "cache" if "cache" in first else "past_key_values"
    longer = torch.cat([first.sequences, PROMPT[:, 2:]], 1)
    assert torch.equal(fast.generate(longer, **LONG, **{name: first[name]}), model.generate(longer, **LONG))


def test_a_padded_batch_continues_from_its_cache():
    model, fast = pair()
    first = fast.generate(**PADDED, **LONG, return_dict_in_generate=True)
    name = "cache" if "cache" in first else "past_key_values"
    mask = torch.cat([PADDED["attention_mask"], torch.ones(3, 20).long(), PADDED["attention_mask"]], 1)
    turn = {"input_ids": torch.cat([first.sequences, PADDED["input_ids"]], 1), "attention_mask": mask, **LONG}
    assert torch.equal(fast.generate(**turn, **{name: first[name]}), model.generate(**turn))


def test_phi_rebuilds_its_cache_where_its_frequencies_change():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    switch = {"original_max_position_embeddings": 64}
    model = tiny_lm("phi3", rope_parameters=rope | switch, **switch)
    fast, prompt = optimize(model, (PROMPT,), on="eager"), torch.randint(3, 100, (1, 60))
    assert torch.equal(fast.generate(prompt, **LONG), model.generate(prompt, **LONG))


def test_a_changed_generation_config_is_saved(tmp_path):
    loaded = reloaded(pair()[1], tmp_path)
    loaded.generation_config.update(max_new_tokens=3, min_new_tokens=3)
    assert reloaded(loaded, tmp_path).generate(PROMPT).shape == (1, 10)


def test_threads_generate_at_once():
    (model, fast), results = pair(), {}

    def work(length):
        results[length] = fast.generate(PROMPT[:, :length], **LONG)

    threads = [threading.Thread(target=work, args=(length,)) for length in (2, 4, 6)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert all(torch.equal(results[n], model.generate(PROMPT[:, :n], **LONG)) for n in (2, 4, 6))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_was_forked_during_a_step_generates():
    model, fast = pair()
    expected, stepping, forked = model.generate(PROMPT, **LONG), threading.Event(), threading.Event()

    def pause(new, logits):
        stepping.set()
        forked.wait()

    requests = [Request([1, 2], 1, rules=[pause])]
    (thread := threading.Thread(target=fast._engine.complete, args=(requests,))).start()
    stepping.wait()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(not torch.equal(fast.generate(PROMPT, **LONG), expected))
        finally:
            os._exit(2)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_what_is_not_covered_falls_back_or_raises(tmp_path):
    model, fast = pair()
    options = {**LONG, "inputs_embeds": model.get_input_embeddings()(PROMPT)}
    with pytest.raises(intarsia.IntarsiaError, match="inputs_embeds"):
        reloaded(fast, tmp_path).generate(**options)
    with pytest.warns(intarsia.FallbackWarning, match="inputs_embeds"):
        assert torch.equal(
            reloaded(fast, tmp_path, model=model).generate(**options), model.generate(**options)
        )
    with pytest.raises(intarsia.IntarsiaError, match="output_hidden_states"):
        reloaded(fast, tmp_path).generate(PROMPT, transformers.GenerationConfig(output_hidden_states=True))
    with pytest.raises(IndexError):
        fast.generate(PROMPT + 100, **LONG)
    with pytest.raises(intarsia.IntarsiaError, match="doesn't generate"):
        optimize(tiny_bert(), (PROMPT,)).generate(PROMPT)


@pytest.mark.parametrize(
    "option",
    [
        {"cache_implementation": "static"},
        {"cache_implementation": "quantized"},
        {"cache_implementation": "offloaded"},
        {"prefill_chunk_size": 2},
        {"is_causal": False},
        {"output_router_logits": True},
    ],
    ids=str,
)
def test_an_option_that_the_plans_cannot_honour_is_refused(option, loaded):
    with pytest.raises(intarsia.IntarsiaError, match=next(iter(option))):
        loaded.generate(PROMPT, **LONG, **option)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return reloaded(pair()[1], tmp_path_factory.mktemp("loaded"))


def test_another_cache_is_the_original_models_work(tmp_path):
    model, fast = pair()
    module = reloaded(fast, tmp_path, model=model)
    assert torch.equal(
        module.generate(PROMPT, **LONG, cache_implementation="dynamic"), model.generate(PROMPT, **LONG)
    )
    module.generation_config.cache_implementation = "static"
    with pytest.warns(intarsia.FallbackWarning, match="cache_implementation is 'static'"):
        result = module.generate(PROMPT, transformers.GenerationConfig(**LONG, return_dict_in_generate=True))
    assert any(isinstance(value, transformers.StaticCache) for value in result.values())


@pytest.mark.parametrize("kind", ["hybrid", "quantized"])
def test_a_models_own_cache_setting_stands_only_if_it_keeps_the_values(kind, loaded, tmp_path, monkeypatch):
    monkeypatch.setattr(loaded.generation_config, "cache_implementation", kind)
    module = reloaded(loaded, tmp_path)
    if kind == "hybrid":
        assert torch.equal(module.generate(PROMPT, **LONG), pair()[0].generate(PROMPT, **LONG))
    else:
        with pytest.raises(intarsia.IntarsiaError, match="quantized"):
            module.generate(PROMPT, **LONG)


def test_a_bf16_model_stores_its_weights_once_and_stays_within_the_tolerance(tmp_path):
    model = tiny_lm(hidden_size=128, intermediate_size=512, vocab_size=4000).bfloat16()
    loaded = reloaded(optimize(model, (PROMPT,)), tmp_path)
    assert (tmp_path / "model.intarsia").stat().st_size < 1.1 * sum(p.nbytes for p in model.parameters())
    result = loaded.generate(PROMPT, **LONG, return_dict_in_generate=True, output_logits=True)
    expected = model.float()(result.sequences[:, :-1]).logits[:, -20:]
    assert (torch.stack(result.logits, 1) - expected).norm() < 1e-3 * expected.norm()


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """On `prefill` and `decode`, as accelerators and other backends generate."""
    return Talker(tmp_path_factory.mktemp("dense"), "eager")


def test_prefill_and_decode_give_transformers_tokens(dense):
    model, fast = dense.model, intarsia.load(dense.artifact)
    assert {piece.entry for piece in fast.plan.pieces} == {"forward", "prefill", "decode"}
    assert torch.equal(fast.generate(PROMPT, **LONG), model.generate(PROMPT, **LONG))
    first = fast.generate(**PADDED, **LONG, return_dict_in_generate=True)
    assert torch.equal(first.sequences, model.generate(**PADDED, **LONG))
    name = "cache" if "cache" in first else "past_key_values"
    mask = torch.cat([PADDED["attention_mask"], torch.ones(3, 20).long(), PADDED["attention_mask"]], 1)
    turn = {"input_ids": torch.cat([first.sequences, PADDED["input_ids"]], 1), "attention_mask": mask, **LONG}
    assert torch.equal(fast.generate(**turn, **{name: first[name]}), model.generate(**turn))
    assert fast.stats["fallbacks"] == 0


def test_the_command_answers_on_prefill_and_decode(dense, capsys):
    prompts = ["Why?", "And why not?"]
    results = in_process("run", dense.artifact, *prompts, "--max-new-tokens", 9, "--draft", dense.artifact)
    assert [each["text"] for each in results["results"]] == [dense.answer(f"Q: {x}\nA:") for x in prompts]
    assert "is not used" in capsys.readouterr().err


def test_the_profile_covers_each_entry_point(dense, loaded, tmp_path):
    loaded.save(paged := tmp_path / "paged.intarsia")
    for artifact, steps in ((dense.artifact, ["prefill", "decode"]), (paged, ["step"])):
        rows = in_process("show", artifact, "--profile")["profile"]
        assert {row["entry"] for row in rows} == {"forward", *steps}
        assert any(row["modules"].startswith("model.layers.1.") for row in rows if row["entry"] == steps[-1])
        assert all(row["error"] < 1e-5 for row in rows)
