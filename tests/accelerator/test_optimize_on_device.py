import contextlib
import copy
import dataclasses
import gc
import json

import pytest
import stand_in
import torch
from clocks import Preferring
from helpers import (
    Function,
    assert_same,
    command,
    in_process,
    mlp,
    precisions,
    relative_error,
    reloaded,
    tiny_bert,
    tiny_lm,
    word_tokenizer,
)
from torch import nn
from torch.export import Dim

import intarsia
from intarsia.backends.casting import products
from intarsia.errors import CapacityError
from intarsia.timing import timed_by


def optimize(model, args=(), kwargs=None, **options):
    return intarsia.optimize(model, args, kwargs, **{"backends": ["eager"], "budget_s": 5, **options})


def in_float64(model, *args, **kwargs):
    def exact(x):
        return x.cpu().double() if x.is_floating_point() else x.cpu()

    with torch.no_grad():
        wide = copy.deepcopy(model).cpu().double()
        return wide(*map(exact, args), **{name: exact(x) for name, x in kwargs.items()})


def texts(device, *lengths):
    """Two rows of each length, of which the second ends in padding."""
    masks = [torch.arange(length) < torch.tensor([[length], [length - 3]]) for length in lengths]
    return [
        {"input_ids": torch.randint(5, 100, mask.shape).to(device), "attention_mask": mask.long().to(device)}
        for mask in masks
    ]


def trials(fast):
    return {trial.name: trial for trial in fast.plan.trials}


@pytest.fixture
def preferring():
    """Call it with the contender that wins if it passes."""
    with contextlib.ExitStack() as stack:
        yield lambda winner: stack.enter_context(timed_by(Preferring(winner)))


@contextlib.contextmanager
def without_waits():
    if stand_in.is_active():
        before = stand_in.counts()
        yield
        spent = stand_in.counts() - before
        assert (spent.synchronizations, spent.to_host, spent.to_device) == (0, 0, 0)
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_each_precision_races_with_and_without_a_captured_graph(device):
    model, x = mlp(64, 128).to(device), torch.randn(8, 64, device=device)
    fast = optimize(model, (x,), tolerance=0.05)
    for name in ("eager", "eager fp16", "eager bf16", "eager bf16x3"):
        assert trials(fast)[name].latency_ms and trials(fast)[f"{name}, captured"].latency_ms
    errors = [trials(fast)[name].error for name in ("eager", "eager bf16x3", "eager fp16", "eager bf16")]
    assert errors == sorted(set(errors))
    assert fast.device == fast(x).device == device
    assert relative_error(fast(x).cpu(), in_float64(model, x)) < 0.05


def test_the_reference_is_true_fp32_whatever_the_switches_say(device):
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(64 * 36, 64)).eval().to(device)
    x = torch.randn(8, 64, 8, 8, device=device)
    torch.set_float32_matmul_precision("high")
    try:
        fast = optimize(model, (x,), tolerance=1e-5)
        assert relative_error(fast(x).cpu(), in_float64(model, x)) < 1e-5
        assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("winner", ["eager", "eager fp16, captured"])
def test_an_encoder_answers_at_any_length_and_never_waits(device, preferring, tmp_path, winner):
    preferring(winner)
    model, (example, *samples) = tiny_bert().to(device), texts(device, 12, 20, 9, 30)
    shapes = {name: {1: Dim("length", max=64)} for name in example}
    fast = optimize(model, kwargs=example, samples=samples, tolerance=1e-2, dynamic_shapes=shapes)
    assert {trial.name for trial in fast.plan.trials if trial.outcome == "chosen"} == {winner}
    for module in (fast, reloaded(fast, tmp_path)):
        calls = texts(device, 5, 16, 17, 17, 23, 17, 63, 64, 64)
        for call in calls * 2:
            module(**call)
        with without_waits():
            results = [module(**call) for call in calls]
        for call, result in zip(calls, results, strict=True):
            expected = in_float64(model, **call).last_hidden_state
            assert relative_error(result.last_hidden_state.cpu(), expected) < 1e-2
        assert module.stats["fallbacks"] == 0


def test_a_position_limit_is_found_without_stopping_the_device(device):
    model, (example,) = tiny_bert().to(device), texts(device, 12)
    fast = optimize(model, kwargs=example, dynamic_shapes={name: {1: Dim.AUTO} for name in example})
    assert [high for _, high in fast.plan.ranges.values() if high] == [64]
    assert torch.ones(2, device=device).sum() == 2


def test_a_lookup_that_limits_the_length_is_found_without_stopping_the_device(device):
    model = Function(
        lambda m, x: x + m.table(torch.arange(x.shape[0], device=x.device)), table=nn.Embedding(24, 8)
    )
    shapes = (({0: Dim("length", max=100)},),)
    fast = optimize(model.to(device), (torch.randn(9, 8, device=device),), dynamic_shapes=shapes)
    assert [high for _, high in fast.plan.ranges.values()] == [24]
    x = torch.randn(24, 8, device=device)
    assert_same(fast(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_model_stays_half(device, tmp_path, preferring, dtype):
    preferring("eager fp16" if dtype == torch.float16 else "eager bf16")
    model = nn.Sequential(*(mlp(256, 1024) for _ in range(3))).eval().to(device, dtype)
    x, size = torch.randn(4, 256, device=device).to(dtype), sum(p.nbytes for p in model.parameters())
    optimize(mlp().to(device, dtype), (x[:, :16],))  # The libraries take their working memory.
    kept = []
    for make in (lambda: optimize(model, (x,)), lambda: reloaded(kept[0], tmp_path)):
        before = allocated(device)
        kept.append(make())
        assert allocated(device) - before < 1.2 * size
        assert kept[-1](x).dtype == dtype
        assert relative_error(kept[-1](x).cpu(), in_float64(model, x)) < 2 * relative_error(
            model(x).cpu(), in_float64(model, x)
        )


def allocated(device):
    gc.collect()
    if device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()
    return torch.accelerator.memory_allocated(device)


def test_a_half_model_is_allowed_its_own_error_unless_a_tolerance_is_given(device):
    model, x = mlp(64, 256).to(device, torch.bfloat16), torch.randn(8, 64, device=device).bfloat16()
    own = relative_error(model(x).cpu(), in_float64(model, x))
    plan = optimize(model, (x,)).plan
    assert own <= plan.tolerance < 2 * own
    assert "No tolerance was given" in str(plan)
    strict = optimize(model, (x,), tolerance=1e-3)
    assert strict.plan.tolerance == 1e-3 and "bf16" not in precisions(strict)
    assert_same(strict(x).cpu(), in_float64(model, x).bfloat16(), 1e-3)


def test_an_fp32_model_keeps_the_usual_tolerance(device):
    assert optimize(mlp().to(device), (torch.randn(2, 16, device=device),)).plan.tolerance == 1e-3


def test_running_out_of_memory_drops_only_that_contender(device, monkeypatch):
    in_three_parts = products.in_three_parts

    def greedy(x, *arguments, **options):
        if len(x) == 7:
            torch.empty(2**42, device=device)
        return in_three_parts(x, *arguments, **options)

    monkeypatch.setattr(products, "in_three_parts", greedy)
    model, x = mlp(48, 96).to(device), torch.randn(7, 48, device=device)
    fast = optimize(model, (x,))
    assert trials(fast)["eager bf16x3"].outcome == "failed: the device ran out of memory"
    assert trials(fast)["eager"].latency_ms
    assert_same(fast(x), model(x))


def test_the_model_as_it_is_wins_if_nothing_is_faster(device, preferring, tmp_path):
    preferring("original model")
    model, x = mlp(24, 48).to(device), torch.randn(3, 24, device=device)
    fast = intarsia.optimize(model, (x,), budget_s=3)
    assert fast.plan.runs_original and "Nothing was faster" in str(fast.plan)
    assert torch.equal(fast(x), model(x))
    assert_same(reloaded(fast, tmp_path)(x), model(x))


def test_a_plan_is_checked_again_on_a_cpu_and_says_what_changed(device, preferring, tmp_path):
    preferring("eager fp16, captured")
    model, x = mlp(64, 128).to(device), torch.randn(8, 64, device=device)
    fast = optimize(model, (x,), tolerance=1e-2)
    with pytest.warns(intarsia.FallbackWarning, match="planned on.*has no fp16.*no captured graph"):
        moved = reloaded(fast, tmp_path, device="cpu")
    assert relative_error(moved(x.cpu()), in_float64(model, x)) < 1e-5


def test_a_plan_from_another_card_says_so(device, tmp_path):
    model, x = mlp().to(device), torch.randn(2, 16, device=device)
    fast = optimize(model, (x,))
    fast.plan = dataclasses.replace(fast.plan, machine="Another card")
    with pytest.warns(intarsia.FallbackWarning, match="planned on Another card"):
        assert_same(reloaded(fast, tmp_path)(x), model(x))


def test_a_plan_from_a_cpu_runs_on_the_device(device, tmp_path):
    model, x = mlp(), torch.randn(2, 16)
    fast = intarsia.optimize(model, (x,), backends=["native"], budget_s=5)
    assert reloaded(fast, tmp_path).device.type == "cpu"
    with pytest.warns(intarsia.FallbackWarning, match="planned on cpu"):
        assert_same(reloaded(fast, tmp_path, device=device)(x.to(device)).cpu(), model(x))


def test_a_backend_for_the_cpu_is_refused(device):
    with pytest.raises(intarsia.IntarsiaError, match=f"no backend 'native' for {device}"):
        optimize(mlp().to(device), (torch.randn(2, 16, device=device),), backends=["native"])


def test_a_language_model_generates_the_same_tokens_from_captured_graphs(device, tmp_path, preferring):
    preferring("eager, captured")
    model = tiny_lm("mistral", sliding_window=12, max_position_embeddings=40, eos_token_id=None).to(device)
    example, *samples = texts(device, 12, 20, 9)
    fast = optimize(model, kwargs=example, samples=samples, tolerance=1e-5)
    prompt = torch.randint(5, 100, (1, 7)).to(device)
    assert {piece.entry for piece in fast.plan.pieces if piece.captured} == {"forward", "prefill", "decode"}
    expected = model.generate(prompt, max_new_tokens=33, do_sample=False)
    for module in (fast, reloaded(fast, tmp_path)):
        assert torch.equal(module.generate(prompt, max_new_tokens=33, do_sample=False), expected)
        assert module.stats["fallbacks"] == 0


def test_a_model_that_branches_on_its_values_is_optimized_in_parts(device):
    model = Function(lambda m, x: m.a(x) if m.b(x).sum() > 0 else m.a(-x), a=mlp(), b=mlp()).to(device)
    x = torch.randn(4, 16, device=device)
    assert_same(optimize(model, (x,))(x), model(x))


def test_what_a_model_makes_on_the_host_is_made_on_the_device(device, tmp_path):
    def forward(m, x):
        return m.layers(x) * torch.tensor(2.0) + torch.arange(x.shape[1]).to(x) + torch.tensor([1] * 16).to(x)

    model, x = Function(forward, layers=mlp()).to(device), torch.randn(4, 16, device=device)
    loaded = reloaded(optimize(model, (x,)), tmp_path)
    loaded(x), loaded(x)
    with without_waits():
        result = loaded(x)
    assert_same(result, model(x))


def test_a_result_on_the_host_stays_there(device):
    model, x = (
        Function(lambda m, x: m.layers(x).cpu(), layers=mlp()).to(device),
        torch.randn(4, 16, device=device),
    )
    fast = optimize(model, (x,))
    assert fast.plan.needs_model and fast(x).is_cpu
    assert_same(fast(x), model(x))


def test_a_model_on_two_devices_loads_onto_both(device, tmp_path):
    model = Function(lambda m, x: m.far(m.near(x).to(device)), near=mlp(), far=mlp().to(device))
    x = torch.randn(4, 16)
    loaded = reloaded(optimize(model, (x,)), tmp_path, model=model)
    assert_same(loaded(x), model(x))
    assert loaded.stats["fallbacks"] == 0


def test_a_held_out_sample_with_a_bad_index_is_refused_and_the_device_lives(device):
    model, ids = nn.Sequential(nn.Embedding(10, 16), mlp()).eval().to(device), torch.arange(3, device=device)
    with pytest.raises(intarsia.IntarsiaError, match="The model itself fails"):
        optimize(model, (ids,), samples=[(ids + 20,)])
    assert model(ids).isfinite().all()


@pytest.mark.stand_in_only
def test_too_little_memory_is_one_clear_error(device, tmp_path):
    model, x = mlp(256, 1024).to(device), torch.randn(2, 256, device=device)
    optimize(model, (x,)).save(tmp_path / "model.intarsia")
    allocated(device)
    stand_in.limit_memory(500_000)
    for attempt in (lambda: optimize(model, (x,)), lambda: intarsia.load(tmp_path / "model.intarsia")):
        with pytest.raises(CapacityError, match="ran out of memory"):
            attempt()


def test_a_pipeline_follows_its_plan_to_the_cpu(device, tmp_path):
    import transformers

    model = tiny_bert("BertForSequenceClassification")
    classify = transformers.pipeline("text-classification", model, tokenizer=word_tokenizer(), device=device)
    fast = optimize(classify, samples=["one two", "three one two one"])
    with pytest.warns(intarsia.FallbackWarning):
        moved = reloaded(fast, tmp_path, model=classify, device="cpu")
    assert moved("two one")[0]["score"] == pytest.approx(classify("two one")[0]["score"], 1e-3)


def test_it_is_a_backend_of_torch_compile(device):
    model, x = mlp().to(device), torch.randn(4, 16, device=device)
    compiled = torch.compile(model, backend="intarsia", options={"backends": ["eager"], "budget_s": 3})
    with torch.no_grad():
        assert_same(compiled(x), model(x))


def test_the_commands_take_the_accelerator_and_say_so(device, tmp_path):
    folder, artifact = tmp_path / "bert", tmp_path / "bert.intarsia"
    tiny_bert("BertForSequenceClassification").save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    done = command("optimize", folder, "-o", artifact, "--backends", "eager", "--budget", "20", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["device"] == str(device) and f"Optimizing for {device}" in done.stderr
    here = in_process("run", artifact, "one two")
    without = command(
        "run", artifact, "one two", "--json", CUDA_VISIBLE_DEVICES="", TORCH_DEVICE_BACKEND_AUTOLOAD="0"
    )
    assert f"{device} is missing" in without.stderr
    there = json.loads(without.stdout)
    assert (here["device"], there["device"]) == (str(device), "cpu")
    scores = [[label["score"] for label in own["results"][0]["labels"]] for own in (here, there)]
    assert scores[0] == pytest.approx(scores[1], 1e-3)
