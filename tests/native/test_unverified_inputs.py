"""Rounded products keep their accuracy on inputs that are unlike the samples."""

import functools
from dataclasses import replace

import pytest
import torch
from helpers import (
    Function,
    distinct_targets,
    graph_of,
    optimize,
    precisions,
    relative_error,
    reloaded,
    tiny_bert,
)
from torch import nn
from torch.nn import functional as F

from intarsia.graph.capture import capture
from intarsia.graph.envelopes import envelopes
from intarsia.graph.signature import Signature
from intarsia.native.program import Program
from intarsia.native.targets import runnable_targets
from intarsia.placement.verification.accuracy import Accuracy
from intarsia.placement.verification.evidence import Evidence
from intarsia.placement.verification.hard_inputs import hard_variants

targets = pytest.mark.parametrize("target", distinct_targets(), ids=lambda target: target.name)
ROUNDING = {"int16": 4e-4, "int16-winograd": 4e-4, "int8": 3e-2, "int8-attention": 3e-2}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def verified(model, *inputs):
    graph = graph_of(model, *inputs)
    return replace(graph, envelopes=envelopes(graph, [(inputs, {})]))


def rounded(graph, precision, target):
    program = Program(graph, {node.name: precision for node in graph.nodes}, target)
    return lambda *inputs: program(inputs, {})[0]


@functools.cache
def layer_that_ignores_channel_7(kind):
    layer, shape = {
        "linear": (nn.Linear(300, 70, bias=False), (150, 300)),
        "3x3": (nn.Conv2d(130, 70, 3, padding=1, bias=False), (2, 130, 13, 11)),
        "strided groups": (nn.Conv2d(80, 70, 3, 2, groups=2, bias=False), (1, 80, 15, 15)),
        "patches": (nn.Conv1d(12, 70, 5, padding=2, bias=False), (2, 12, 90)),
    }[kind]
    layer.weight.data[:, 7] = 0
    norm = nn.BatchNorm2d(70) if kind == "3x3" else nn.Identity()
    for statistic in (*norm.parameters(), getattr(norm, "running_var", torch.ones(1))):
        statistic.data.uniform_(0.5, 2)
    model, x = nn.Sequential(layer, norm, nn.LeakyReLU(0.5)).eval(), torch.randn(shape)
    return model, x, verified(model, x)


@targets
@pytest.mark.parametrize("precision", ROUNDING)
@pytest.mark.parametrize("kind", ["linear", "3x3", "strided groups", "patches"])
def test_a_channel_that_the_weights_ignore_may_hold_anything(target, precision, kind):
    model, x, graph = layer_that_ignores_channel_7(kind)
    run, usual = rounded(graph, precision, target), torch.randn_like(x)
    assert ROUNDING[precision] / 30 < relative_error(run(usual), model(usual)) < ROUNDING[precision]
    for share in (1, 0.05):
        for large in (30, 1e3, 1.7e9):
            x = usual.clone()
            x[:, 7] += large * (torch.rand_like(x[:, 7]) < share)
            assert relative_error(run(x), model(x)) < 2 * ROUNDING[precision]


@targets
@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_only_the_rows_outside_the_envelope_leave_their_precision(target, precision):
    model, x, graph = layer_that_ignores_channel_7("linear")
    run, changed = rounded(graph, precision, target), x.clone()
    changed[3] *= 3
    # This row is no larger than the others, but all that matters in it is drowned.
    changed[100] *= torch.full((300,), 1e-3).index_fill(0, torch.tensor([7]), 3 / x[100, 7].item())
    others = [row for row in range(len(x)) if row not in (3, 100)]
    assert torch.equal(run(changed)[others], run(x)[others])
    for row in (3, 100):
        assert relative_error(run(changed)[row], model(changed)[row]) < 1e-6


class Attention(nn.Module):
    def __init__(self, hiding):
        super().__init__()
        self.qkv, self.out, self.hiding = nn.Linear(128, 384), nn.Linear(128, 128), hiding

    def forward(self, x, keep):
        q, k, v = self.qkv(x).view(2, 150, 3, 2, 64).permute(2, 0, 3, 1, 4)
        mask = keep[:, None, None]
        if isinstance(self.hiding, float):
            mask = torch.where(mask, 0, self.hiding)
        causal = self.hiding == "causal"
        y = F.scaled_dot_product_attention(q, k, v, None if causal else mask, is_causal=causal)
        return self.out(y.transpose(1, 2).flatten(2))


@functools.cache
def attention(hiding):
    model, x, at = Attention(hiding).eval(), torch.randn(2, 150, 128), torch.arange(150)
    keep = torch.stack([at < 100, at < 70 if hiding == "causal" else (at > 20) & (at % 9 > 0)])
    return model, x, keep, verified(model, x, keep)


@targets
@pytest.mark.parametrize("hiding", ["bool", "causal", torch.finfo(torch.float32).min, -1e9], ids=str)
@pytest.mark.parametrize("has_envelopes", [True, False])
@pytest.mark.parametrize("precision", ["int16", "int8-attention"])
def test_masked_values_never_reach_a_result(target, hiding, has_envelopes, precision):
    model, x, keep, graph = attention(hiding)
    run = rounded(graph if has_envelopes else replace(graph, envelopes={}), precision, target)
    usual = run(x, keep)[keep]
    assert 2e-5 < relative_error(usual, model(x, keep)[keep]) < ROUNDING[precision]
    for sentinel in (0, 1, -9999) if hiding == -1e9 else (0, 1, -9999, 1e12):
        padded = x.masked_fill(~keep[..., None], sentinel)
        assert relative_error(run(padded, keep)[keep], model(padded, keep)[keep]) < ROUNDING[precision]
        # A large enough score shows through a mask of -1e9, so such keys count as seen.
        assert hiding == -1e9 or torch.equal(run(padded, keep)[keep], usual)


@targets
@pytest.mark.parametrize("scale", [1e-9, 1e-3, 1.4, 2, 5, 30])
def test_attention_holds_on_inputs_of_any_size(target, scale):
    model, x, keep, graph = attention("bool")
    assert relative_error(rounded(graph, "int16", target)(x * scale, keep), model(x * scale, keep)) < 5e-4


@targets
@pytest.mark.parametrize("scale", [1e-30, 1e-7, 1.0, 1e25])
def test_values_that_are_all_alike_neither_overflow_nor_vanish(target, scale):
    model = Function(lambda m, q, k, v: F.scaled_dot_product_attention(q, k, v))
    q, v = torch.zeros(1, 1, 256, 64), torch.full((1, 1, 256, 64), scale)
    graph = attention_alone()
    assert relative_error(rounded(graph, "int16", target)(q, q, v), model(q, q, v)) < 2e-4


@functools.cache
def attention_alone():
    return graph_of(
        Function(lambda m, *x: F.scaled_dot_product_attention(*x)), *torch.randn(3, 1, 1, 256, 64)
    )


def test_a_plan_keeps_its_envelopes_in_the_artifact(tmp_path):
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)).eval()
    model[0].weight[:, 7] = 0
    x, *more = torch.randn(5, 64, 256)
    loaded = reloaded(optimize(model, (x,), samples=[(sample,) for sample in more]), tmp_path)
    assert precisions(loaded) == {"int16"}
    assert relative_error(loaded(x), model(x)) > 1e-5
    x[:, 7] *= 1000
    assert relative_error(loaded(x), model(x)) < 1e-3


def captured(model, calls, shapes=None):
    return capture(model, Signature.of(model), calls, shapes)


def test_unpadded_texts_get_padded_variants():
    ids, length = torch.randint(5, 100, (2, 12)), {1: torch.export.Dim("length", max=64)}
    call = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    ((padded, mask),) = hard_variants(captured(tiny_bert(), [call], dict.fromkeys(call, length)))
    assert torch.equal(padded, F.pad(ids[:, [0, 1, -1]], (0, 61)))
    assert torch.equal(mask, (padded > 0).long())


def test_a_mask_in_which_true_hides_is_read_that_way():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    call = {"src": torch.randn(2, 20, 16), "src_key_padding_mask": torch.zeros(2, 20, dtype=torch.bool)}
    ((x, mask),) = hard_variants(captured(layer, [call]))
    assert mask.tolist() == [[False] * 5 + [True] * 15] * 2
    assert torch.equal(x, call["src"] * ~mask[..., None])


def test_a_prompts_variant_is_padded_on_the_left():
    ids = torch.randint(5, 100, (1, 12))
    prompts = captured(tiny_bert(), [{"input_ids": ids, "attention_mask": torch.ones_like(ids)}])
    ((padded, mask),) = hard_variants(replace(prompts, pads_on_the_left=True))
    assert torch.equal(padded, F.pad(ids[:, [0, 1, -1]], (9, 0)))
    assert torch.equal(mask, (padded > 0).long())


@pytest.mark.parametrize("has_padded_sample", [False, True])
def test_a_plan_that_fails_only_on_padding_gets_no_padded_call(has_padded_sample, tmp_path):
    def forward(m, x, mask):
        # Padding sits on a steep slope.
        y = m.layer(x + 1)
        return torch.where(mask[..., None], y, torch.sin(300 * y))

    model = Function(forward, layer=nn.Linear(256, 256))
    first, *samples = [(x, torch.ones(1, 64, dtype=torch.bool)) for x in torch.randn(4, 1, 64, 256)]
    padded = first[0], torch.arange(64)[None] != 20
    fast = optimize(model, first, samples=[*samples, padded] if has_padded_sample else samples)
    outcomes = {trial.entry: trial.outcome for trial in fast.plan.trials if trial.name == "native int16"}
    assert outcomes["forward" if has_padded_sample else "forward#2"].startswith("too inexact")
    for module in (fast, reloaded(fast, tmp_path)):
        assert (relative_error(module(*first), model(*first)) > 1e-5) != has_padded_sample
        assert relative_error(module(*padded), model(*padded)) < 1e-3
        assert module.stats == {"optimized_calls": 2, "fallbacks": 0}


def test_a_plan_that_padding_spoils_at_the_tokens_too_gets_no_call_that_ignores_it():
    def forward(m, x, mask):
        y = m.layer(x)
        rounding = m.layer(x + x.sin()) - m.layer(x.sin()) - y
        return y + 20 * (~mask).any(1)[:, None, None] * rounding

    model = Function(forward, layer=nn.Linear(256, 256, bias=False))
    first, *samples = [(torch.randn(1, n, 256), torch.ones(1, n, dtype=torch.bool)) for n in (64, 8, 40, 50)]
    fast, padded = optimize(model, first, samples=samples), (first[0], torch.arange(64)[None] < 60)
    with fast._allow_skipping()():
        assert relative_error(fast(*padded)[:, :60], model(*padded)[:, :60]) < 1e-3


def test_pictures_get_a_dark_and_a_pale_variant():
    x = torch.rand(1, 3, 16, 16)
    (dark,), (pale,) = hard_variants(captured(nn.Conv2d(3, 4, 3).eval(), [{"input": x}]))
    assert 0 <= dark.min() < dark.max() < 0.15
    assert 0.85 < pale.min() < pale.max() <= 1


def test_errors_that_vary_widely_need_more_margin():
    calls = [{"input": x} for x in torch.randn(11, 4, 8)]
    evidence = Evidence(captured(nn.Identity().eval(), calls), Accuracy(1e-3))

    def objection(*errors):
        given = iter(errors)
        scores = evidence.scores(lambda inputs, _: [inputs[0] * (1 + next(given))], evidence.real)
        return evidence.objection(type(scores[0]).worst(scores))

    assert objection(*[7e-4] * 6) == objection(1e-6, *[7e-4] * 5) == ""
    assert "varies" in objection(*[3e-4] * 5, 7.8e-4)


@pytest.mark.parametrize("is_padded", [False, True])
def test_pytorchs_own_encoder_keeps_its_zeros_at_the_padding(is_padded):
    layer, at = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.arange(12)
    model, x = nn.TransformerEncoder(layer, 2, nn.LayerNorm(16)).eval(), torch.randn(2, 12, 16)
    masks = [torch.stack(rows) for rows in ((at < 0, at < 0), (at > 8, at > 2), (at > 8, at < 3))]
    fast = optimize(model, (x,), {"src_key_padding_mask": masks[is_padded]}, budget_s=2)
    assert not fast.plan.needs_model
    for mask in masks:
        assert relative_error(fast(x, src_key_padding_mask=mask), model(x, src_key_padding_mask=mask)) < 1e-3


def test_ids_with_several_codebooks_get_a_variant():
    class Codebooks(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids).sum(2) * attention_mask[..., None]

    call = {"input_ids": torch.randint(9, (1, 8, 2)), "attention_mask": torch.ones(1, 8)}
    ((_, mask),) = hard_variants(captured(Codebooks(9, 4).eval(), [call]))
    assert mask.sum() == 3


def test_an_operand_that_is_returned_too_has_an_envelope():
    layer, x, _ = layer_that_ignores_channel_7("linear")
    model = Function(lambda m, x: (m.layer(h := x * 2), h), layer=layer)
    run, x = (
        rounded(verified(model, x), "int16", runnable_targets()[0]),
        x.index_fill(1, torch.tensor([7]), 1e3),
    )
    assert relative_error(run(x), model(x)[0]) < 1e-6


def test_sentinels_and_spikes_in_the_samples_make_no_room():
    model, x, keep, _ = attention("bool")
    keep = keep & (torch.arange(150) < 50)
    graph = verified(model, x.masked_fill(~keep[..., None], -9999), keep)
    run = rounded(graph, "int16", runnable_targets()[0])
    assert relative_error(run(x, keep), model(x, keep)) > 2e-5
    assert relative_error(run(x * 30, keep), model(x * 30, keep)) < 1e-4
    model, x, _ = layer_that_ignores_channel_7("linear")
    spiked = x.index_fill(1, torch.tensor([7]), 1e3)
    run = rounded(verified(model, torch.cat([spiked[:1], x[1:]])), "int16", runnable_targets()[0])
    assert relative_error(run(spiked), model(spiked)) < 1e-6
