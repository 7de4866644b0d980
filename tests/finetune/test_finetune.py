"""The streaming trainer gives what ordinary training gives, wherever its state is kept."""

import errno
import math
import os
import threading
from dataclasses import replace

import pytest
import torch
import transformers
from helpers import tiny_bert, tiny_lm
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from training import assert_same_change, load, make_steps, plain_loss, saved_lm, train_plainly

import intarsia
from intarsia.finetune import movers, setup, state, storage
from intarsia.finetune.loss import SlicedLoss
from intarsia.finetune.state import Home
from intarsia.training import pretrained
from intarsia.training.anatomy import Anatomy

WINDOWS = {"head_dim": 8, "sliding_window": 5}
FAMILIES = {
    "qwen2": {},
    "qwen3": {"head_dim": 8, "tie_word_embeddings": True},
    "mistral": WINDOWS,
    "gemma": {"head_dim": 8},
    "gemma2": WINDOWS | {"final_logit_softcapping": 3.0},
    "gemma3_text": WINDOWS | {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {},
    "phi": {},
    "gpt_neox": {},
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0},
    "bloom": {},
    "mixtral": {"num_local_experts": 11},
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    return saved_lm(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True, num_hidden_layers=3)


@pytest.fixture
def offloaded(monkeypatch):
    """No budget is small enough to push a tiny model out, so this overrides the layout.

    Pieces are tiny too.
    """
    arrange = setup.arrange
    for module in (movers, state):
        monkeypatch.setattr(module, "PIECE", 4 * storage.PAGE)

    def force(home=Home.DISK, **changes):
        def forced(needs, load, room):
            layout = arrange(needs, load, room)
            homes = {unit: home(load, n) if callable(home) else home for n, unit in enumerate(layout.homes)}
            return replace(layout, homes=homes, **{"records_on_disk": len(layout.recorded), **changes})

        monkeypatch.setattr(setup, "arrange", forced)

    return force


def assert_trains_plainly(source, output, steps, freeze=(), **options):
    expected, options = load(source), {"lr": 1e-3, "weight_decay": 0.1, **options}
    for name in freeze:
        expected.get_submodule(name).requires_grad_(False)
    with intarsia.StreamingTrainer(source, freeze=freeze, **options) as trainer:
        torch.manual_seed(1)
        losses = [trainer.step(batches) for batches in steps]
        trainer.save(output)
    torch.manual_seed(1)
    assert losses == pytest.approx(train_plainly(expected, steps, **options), rel=1e-5)
    assert_same_change(load(output), expected, load(source))


@pytest.mark.parametrize(
    ("home", "clip", "window"),
    [
        (None, 0.5, {}),
        (Home.DISK, 0.5, {"kept_share": 0.5, "records_on_disk": 1}),
        (Home.DISK_TWICE, None, {}),
        (Home.DISK_TWICE, None, {"slots": 1, "gradient_slots": 1, "kept_share": 0}),
        (Home.DISK, 0.5, {"slots": 2, "gradient_slots": 1, "most_tokens": 20, "is_staged": True}),
        # Units change their homes as larger batches arrive.
        (lambda load, n: [Home.RAM, Home.DISK, Home.DISK_TWICE][(n + load.tokens) % 3], None, {}),
    ],
)
def test_twenty_steps_match_plain_pytorch(llama, tmp_path, offloaded, home, clip, window):
    if home:
        offloaded(home, **window)
    assert_trains_plainly(llama, tmp_path, make_steps(20), max_grad_norm=clip)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_plain_pytorch(family, tmp_path, offloaded):
    offloaded()
    source = saved_lm(tmp_path / "source", family, **FAMILIES[family])
    assert_trains_plainly(source, tmp_path / "tuned", make_steps(3), max_grad_norm=1.0)


@pytest.mark.parametrize(
    "freeze", [["model.embed_tokens", "model.layers.0", "model.layers.2.mlp"], ["model.layers"], ["model"]]
)
def test_frozen_layers_stay_as_they_were(freeze, tmp_path, offloaded):
    offloaded(Home.DISK_TWICE)
    source = saved_lm(tmp_path / "source", num_hidden_layers=3)
    assert_trains_plainly(source, tmp_path / "tuned", make_steps(3), freeze)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_matches_peft(family, tmp_path, offloaded):
    peft = pytest.importorskip("peft")
    offloaded()
    source, steps = saved_lm(tmp_path / "source", family), make_steps(4)
    with intarsia.StreamingTrainer(source, lr=1e-2, max_grad_norm=1.0, lora_rank=4) as trainer:
        trainer.save(tmp_path / "start")
        torch.manual_seed(1)
        losses = [trainer.step(batches) for batches in steps]
        trainer.save(tmp_path / "end")
    start, expected, end = (
        peft.PeftModel.from_pretrained(load(source), tmp_path / name, is_trainable=True)
        for name in ("start", "start", "end")
    )
    torch.manual_seed(1)
    assert losses == pytest.approx(train_plainly(expected, steps, 1.0, lr=1e-2), rel=1e-5)
    assert_same_change(end, expected, start)
    by_itself = load(tmp_path / "end").eval()
    assert plain_loss(by_itself, steps[0], False) == pytest.approx(plain_loss(end.eval(), steps[0], False))


def test_bf16_keeps_steps_too_small_for_bf16_weights(llama, tmp_path):
    steps, expected = make_steps(5), load(llama)
    with intarsia.StreamingTrainer(llama, lr=1e-5, precision="bf16") as trainer:
        losses = [trainer.step(batches) for batches in steps]
        trainer.save(tmp_path)
    assert losses == pytest.approx(train_plainly(expected, steps, lr=1e-5), rel=1e-2)
    assert_same_change(load(tmp_path), expected, load(llama), tolerance=0.3)


@pytest.mark.parametrize("home", [Home.RAM, Home.DISK, Home.DISK_TWICE])
def test_a_step_whose_gradient_is_not_finite_changes_nothing(home, tmp_path, offloaded):
    offloaded(home)
    model = tiny_lm(vocab_size=701)
    model.model.embed_tokens.weight.data[700] = math.inf
    model.save_pretrained(source := tmp_path / "source")
    steps = make_steps(4)
    poisoned = {"input_ids": torch.full((1, 4), 700), "labels": torch.ones(1, 4, dtype=torch.long)}
    with intarsia.StreamingTrainer(source, lr=1e-3) as trainer:
        losses = [trainer.step(batches) for batches in steps[:2]]
        with pytest.warns(RuntimeWarning, match="Step 3 was skipped, since its gradient is not finite"):
            trainer.step([*steps[0], poisoned])
        with pytest.warns(RuntimeWarning, match="labels are masked"):
            assert math.isnan(trainer.step({"input_ids": [[1, 2]], "labels": [[1, -100]]}))
        losses += [trainer.step(batches) for batches in steps[2:]]
    assert losses == pytest.approx(train_plainly(model, steps, lr=1e-3), rel=1e-5)


def test_evaluating_and_checkpoints_leave_the_course_unchanged(tmp_path, offloaded):
    source, steps = saved_lm(tmp_path / "source", "gpt2"), make_steps(6)
    torch.manual_seed(1)
    expected = train_plainly(load(source), steps, 0.5, lr=1e-3)
    torch.manual_seed(1)
    with intarsia.StreamingTrainer(source, lr=1e-3, max_grad_norm=0.5) as trainer:
        assert trainer.evaluate(steps[0]) == pytest.approx(plain_loss(load(source), steps[0], False))
        losses = [trainer.step(batches) for batches in steps[:3]]
        trainer.save_checkpoint(tmp_path / "run")
        trainer.step(steps[0])
    offloaded()
    with intarsia.StreamingTrainer(source, lr=1e-3, max_grad_norm=0.5) as trainer:
        trainer.load_checkpoint(tmp_path / "run")
        losses += [trainer.step(batches) for batches in steps[trainer.steps :]]
    assert losses == pytest.approx(expected, rel=1e-5)


def test_an_interrupted_step_can_be_repeated(llama, offloaded, monkeypatch):
    offloaded()
    steps = make_steps(3)
    with intarsia.StreamingTrainer(llama, lr=1e-3) as trainer:
        losses = [trainer.step(steps[0])]
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(SlicedLoss, "add_gradient", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
            trainer.step(steps[2])
        losses += [trainer.step(batches) for batches in steps[1:]]
    assert losses == pytest.approx(train_plainly(load(llama), steps, lr=1e-3), rel=1e-5)


def test_a_failing_disk_is_an_error_and_never_a_wrong_model(llama, tmp_path, offloaded, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    offloaded(records_on_disk=0)
    (batches,) = make_steps(1)
    with intarsia.StreamingTrainer(llama, offload_dir=tmp_path) as trainer:
        trainer.step(batches)
        with (
            monkeypatch.context() as patch,
            pytest.raises(intarsia.IntarsiaError, match="Input/output error"),
        ):
            patch.setattr(os, "pwritev", fail)
            trainer.step(batches)
        with pytest.raises(intarsia.IntarsiaError, match="Load a checkpoint"):
            trainer.save(tmp_path / "tuned")
    assert not list(tmp_path.iterdir())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("intarsia-")]


def test_shards_of_bf16_are_read_and_written(tmp_path, monkeypatch):
    model = tiny_lm(vocab_size=700).to(torch.bfloat16)
    model.save_pretrained(tmp_path / "source", max_shard_size=20_000)
    with intarsia.StreamingTrainer(tmp_path / "source") as trainer:
        trainer.save(tmp_path / "copy", precision="bf16")
        assert load_file(tmp_path / "copy/model.safetensors")["lm_head.weight"].dtype == torch.bfloat16
        monkeypatch.setattr(pretrained, "_SHARD_BYTES", 50_000)
        trainer.save(tmp_path / "copy")
        with pytest.raises(intarsia.IntarsiaError, match="never written to"):
            trainer.save(tmp_path / "copy/../source")
    copy = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "copy")
    assert copy.dtype == torch.float32 and not (tmp_path / "copy/model.safetensors").exists()
    torch.testing.assert_close(copy.state_dict(), model.float().state_dict(), rtol=0, atol=0)


def test_the_text_of_a_multimodal_model_is_trained(tmp_path):
    text = tiny_lm("gemma3_text", vocab_size=700, head_dim=8).config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    assert_trains_plainly(tmp_path / "source", tmp_path / "tuned", make_steps(2))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny_lm("mixtral", output_router_logits=True), "output_router_logits"),
        (
            lambda: tiny_lm("gemma3n_text", num_kv_shared_layers=0, vocab_size_per_layer_input=100),
            "layer at a time",
        ),
        (
            lambda: transformers.BartForCausalLM(
                transformers.BartConfig(vocab_size=50, d_model=16, decoder_layers=1, encoder_layers=1)
            ),
            "its loss",
        ),
        (tiny_bert, "has no weights for"),
    ],
)
def test_a_model_that_can_not_be_reproduced_is_refused(make, reason, tmp_path):
    make().save_pretrained(tmp_path)
    with pytest.raises(intarsia.IntarsiaError, match=reason):
        intarsia.StreamingTrainer(tmp_path)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"memory": "20MiB"}, r"too small. Give at least \d+MiB"),
        ({"memory": "plenty"}, "such as 2GiB"),
        ({"lr": math.nan}, "lr is nan"),
        ({"max_grad_norm": 0}, "above 0"),
        ({"freeze": "model.layer.0"}, "No parameter matches"),
        ({"freeze": "*"}, "nothing to train"),
        ({"lora_rank": 0}, "at least 1"),
        ({"device": "tpu"}, "finds no device 'tpu'"),
        ({"precision": "fp16"}, "no precision"),
        ({"offload_dir": __file__}, "not a folder"),
    ],
)
def test_a_bad_setting_is_refused(llama, options, reason):
    with pytest.raises(intarsia.IntarsiaError, match=reason):
        intarsia.StreamingTrainer(llama, **options)


def test_a_bad_batch_is_refused_and_the_trainer_goes_on(llama):
    ids = torch.tensor([[1, 2, 3]])
    with intarsia.StreamingTrainer(llama) as trainer:
        for batch, reason in [
            ([], "one or more"),
            ({"input_ids": ids}, "no labels"),
            ({"input_ids": ids, "label": ids}, "Did you mean 'labels'"),
            ({"input_ids": ids, "labels": ids[:, :2]}, "one shape"),
            ({"input_ids": ids + 698, "labels": ids}, "input_ids holds 700"),
            ({"input_ids": ids, "labels": -ids}, "labels holds -1"),
            ({"input_ids": ids / 1, "labels": ids}, "integers"),
            ({"input_ids": [[1], [1, 2]], "labels": ids}, "Pad them"),
            ({"input_ids": (long := torch.ones(1, 10**6, dtype=torch.long)), "labels": long}, "too small"),
        ]:
            with pytest.raises(intarsia.IntarsiaError, match=reason):
                trainer.step(batch)
        assert trainer.step({"input_ids": ids, "labels": ids}) == pytest.approx(
            load(llama)(ids, labels=ids).loss.item()
        )
    with pytest.raises(intarsia.IntarsiaError, match="closed"):
        trainer.step({"input_ids": ids, "labels": ids})


@settings(max_examples=40)
@given(
    st.integers(1, 9), st.integers(1, 30), st.integers(1, 30), st.sampled_from([None, 2.0]), st.floats(0.1, 8)
)
def test_the_sliced_loss_matches_float64(tokens, vocabulary, rows, cap, scale):
    torch.manual_seed(tokens)
    anatomy, targets = Anatomy([], scale=scale, cap=cap), torch.randint(vocabulary, (tokens,))
    hidden, weight, bias = exact = [
        torch.randn(*shape) for shape in [(tokens, 5), (vocabulary, 5), (vocabulary,)]
    ]
    exact = [own.double().requires_grad_() for own in exact]
    expected = torch.nn.functional.cross_entropy(anatomy.logits(torch.nn.functional.linear(*exact)), targets)
    loss, gradients = SlicedLoss(hidden, targets, anatomy, True), [weight * 0, bias * 0]
    cuts = [slice(start, start + rows) for start in range(0, vocabulary, rows)]
    for cut in cuts:
        loss.absorb(range(vocabulary)[cut], weight[cut], bias[cut])
    mean, of_hidden = loss.finish()
    for cut in cuts:
        loss.add_gradient(range(vocabulary)[cut], weight[cut], bias[cut], [own[cut] for own in gradients])
    assert mean == pytest.approx(expected.item(), rel=1e-5, abs=1e-5)
    wanted = [own.float() for own in torch.autograd.grad(expected, exact)]
    torch.testing.assert_close([of_hidden, *gradients], wanted, rtol=1e-4, atol=1e-4)
