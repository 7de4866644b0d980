"""Models whose weights fit in memory only once: half weights that stay half, and mapped files."""

import copy
import json
import mmap
import re
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from clocks import Priced
from helpers import optimize, relative_error, reloaded, tiny_lm
from torch.nn import functional

import intarsia
from intarsia.api import loader
from intarsia.graph import lazy_fp32
from intarsia.graph.capture import capture, with_fp32_weights
from intarsia.graph.half_weights import staying_half
from intarsia.graph.onednn import times_transposed
from intarsia.graph.residence import release
from intarsia.graph.signature import Signature
from intarsia.placement.search import field
from intarsia.placement.verification.evidence import Evidence
from intarsia.runtime import shards
from intarsia.timing import timed_by

IDS = torch.tensor([[5, 9, 200, 31, 7, 77, 150, 3]])


def resident_bytes(path):
    """Of this process's mappings of the file."""
    found = re.findall(
        rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text()
    )
    return 1024 * sum(map(int, found))


def test_releasing_a_checkpoints_tensor_frees_its_pages_and_keeps_the_users_changes(tmp_path):
    expected, path = torch.randn(1024, 1024), tmp_path / "weights.safetensors"
    safetensors.torch.save_file({"weight": expected}, path)
    weight = safetensors.torch.load_file(path)["weight"]
    for tensor in (weight, expected):
        tensor[0, 0], tensor[500, 7], tensor[-1, -1] = 1, 2, 3
    assert torch.equal(weight, expected) and resident_bytes(path) >= weight.nbytes
    release(weight)
    assert resident_bytes(path) == 3 * mmap.PAGESIZE
    assert torch.equal(weight, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("use", "is_lean"),
    [
        (lambda x, w: functional.linear(x[None], w[0]), True),
        (lambda x, w: functional.linear(x[:1], w[1], x[0, :96]), True),
        (lambda x, w: torch.addmm(x[0], x[:, :96], w[2]), True),
        (lambda x, w: functional.embedding(IDS % 96, w[0]), True),
        (lambda x, w: torch._grouped_mm(x, w.transpose(1, 2), torch.tensor([2, 2, 5]).int()), True),
        (lambda x, w: (w.to(torch.float64) + 1).sum(1), False),
    ],
)
def test_a_lazily_widened_matrix_acts_as_its_copy_in_fp32(monkeypatch, dtype, use, is_lean):
    x, stack = torch.randn(5, 128), torch.randn(3, 96, 128).to(dtype)
    monkeypatch.setattr(lazy_fp32, "_CHUNK", 5000)
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        actual = use(x, lazy_fp32.lazily_widened(stack))
    torch.testing.assert_close(actual, use(x, stack.float()), atol=1e-4, rtol=0)
    assert (max(event.self_cpu_memory_usage for event in profile.events()) < 2 * stack[0].nbytes) == is_lean


@pytest.mark.parametrize("rows", [0, 1, 37, 256, 300])
def test_a_product_with_padded_rows_is_the_plain_one(rows):
    left, right = torch.randn(512, rows).T, torch.randn(500, 512)
    for matrix in (right, right.T.contiguous().T):
        expected = (left.double() @ matrix.double().T).float()
        torch.testing.assert_close(times_transposed(left, matrix), expected, atol=1e-3, rtol=0)


def test_a_capture_that_stayed_half_can_still_get_weights_in_fp32():
    model, x = torch.nn.Linear(128, 128).bfloat16().eval(), torch.randn(2, 128).bfloat16()
    with staying_half():
        half = capture(model, Signature.of(model), [{"input": x}], None)
    (wide,) = with_fp32_weights([half], model)
    for captured, dtype in ((half, torch.bfloat16), (wide, torch.float32)):
        assert {weight.dtype for weight in captured.entry.graph.weights.values()} == {dtype}
        (actual,) = captured.reference.interpret([x.float()])
        torch.testing.assert_close(
            actual, functional.linear(x.float(), model.weight.float(), model.bias.float())
        )


def test_shards_are_what_safetensors_reads_and_writes():
    values = torch.arange(24).view(2, 3, 4)
    tensors = {str(dtype): values.to(dtype).mT for dtype in shards._CODES}
    tensors |= {
        "number": torch.tensor(3.5),
        "empty": torch.empty(0, 2),
        "odd": torch.ones(3, dtype=torch.bool),
    }
    ours = b"".join(shards.encode({key: shards.Stored(x, x.dtype) for key, x in tensors.items()}))
    theirs = safetensors.torch.save({key: x.contiguous() for key, x in tensors.items()}, {"by": "them"})
    unaligned = torch.frombuffer(bytearray(b" " + theirs), dtype=torch.uint8)[1:]
    for found in (safetensors.torch.load(ours), dict(shards.decode(unaligned))):
        assert {key: (x.dtype, x.shape, x.tolist()) for key, x in found.items()} == {
            key: (x.dtype, x.shape, x.tolist()) for key, x in tensors.items()
        }


@pytest.fixture(scope="module")
def optimized(tmp_path_factory):
    """A half model from a checkpoint, taken for a large one. It is changed before optimizing, and after."""
    folder = tmp_path_factory.mktemp("large")
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512, "num_hidden_layers": 1}
    tiny_lm(**sizes).bfloat16().save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data[100:110] *= 2
    before = copy.deepcopy(model)
    with pytest.MonkeyPatch.context() as patch, timed_by(Priced()):
        patch.setattr(field, "LARGE_BYTES", 0)
        fast = intarsia.optimize(model, kwargs={"input_ids": IDS}, budget_s=0.01)
    assert all(map(torch.equal, model.parameters(), before.parameters()))
    for weight in model.parameters():
        weight.data.zero_()
    fast.save(folder / "large.intarsia")
    return fast, before.float(), folder / "large.intarsia"


def assert_answers_as(fast, model):
    torch.testing.assert_close(fast(IDS).logits.float(), model(IDS).logits, atol=0.005, rtol=2**-8)
    settings = {"max_new_tokens": 6, "do_sample": False}
    assert torch.equal(fast.generate(IDS, **settings), model.generate(IDS, **settings))
    assert not fast.stats["fallbacks"]


def test_a_large_half_model_has_no_matrix_in_fp32(optimized):
    fast, model, _ = optimized
    assert_answers_as(fast, model)
    for point in fast._entry_points.values():
        matrices = [x for x in point.executable._graph.weights.values() if x.numel() >= 128 * 128]
        assert {x.dtype for x in matrices} == {torch.int32, torch.bfloat16}


def test_originals_that_stay_in_the_artifact_outlast_it(optimized, tmp_path, monkeypatch):
    _, model, saved = optimized
    monkeypatch.setattr(loader, "_MOST_COPIED_BYTES", 0)
    (path := tmp_path / "copy.intarsia").write_bytes(saved.read_bytes())
    loaded = intarsia.load(path)
    with path.open("rb+") as file:
        path.unlink()
        loaded.save(again := tmp_path / "again.intarsia")
        file.truncate(0)
    assert again.read_bytes() == saved.read_bytes()
    assert_answers_as(loaded, model)
    with pytest.raises(intarsia.IntarsiaError, match="overwritten after it was loaded"):
        loaded.save(again)
    loaded.save(again, compact=True)
    assert "origins" not in json.loads(zipfile.ZipFile(again).read("manifest.json"))["entries"]["step"]


def test_only_padded_calls_get_exact_inputs_if_only_they_miss_the_tolerance(monkeypatch, tmp_path):
    verify = Evidence.verify

    def strict_on_padding(evidence, run):
        score, holds = verify(evidence, run)
        has_padding = any(not case.inputs[1].all() for case in evidence.cases)
        return score, holds and not (has_padding and "w12a16" in {choice.precision for choice in run.cover})

    monkeypatch.setattr(Evidence, "verify", strict_on_padding)
    monkeypatch.setattr(field, "LARGE_BYTES", 0)
    model, ids = tiny_lm(num_hidden_layers=1).bfloat16(), torch.randint(3, 100, (1, 40))
    fast = reloaded(optimize(model, (ids,)), tmp_path)
    narrow = {(piece.entry, piece.precision) for piece in fast.plan.pieces if piece.precision != "fp32"}
    assert narrow == {("forward", "w12a16"), ("forward#2", "w12a32"), ("step", "w12a16")}
    for mask in (torch.ones_like(ids), (torch.arange(40) < 9).long()[None]):
        assert relative_error(fast(ids, mask).logits, model.float()(ids, mask).logits) < 2**-8
    assert fast.stats == {"optimized_calls": 2, "fallbacks": 0}
