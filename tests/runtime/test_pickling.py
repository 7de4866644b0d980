"""Optimized modules travel to other processes as their artifacts."""

import copy
import pickle
from dataclasses import replace
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
import transformers
from helpers import Function, assert_same, mlp, optimize, python, tiny_bert, word_tokenizer
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import nn

import intarsia
from intarsia.api import pickles

TEXTS = ["one", "two three one", "three three", "query one two three"]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.head, self.tied = mlp(16, 4096), nn.Linear(16, 16), nn.Linear(16, 16)
        self.tied.weight = self.head.weight
        self.register_buffer("calls", torch.zeros(2))
        self.first_count = self.calls[:1]

    def forward(self, x):
        self.calls += 1
        y = self.wide(x)
        return (self.head(y) if x.sum() > 0 else self.tied(y)) * self.first_count


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    for part in (tiny_bert(layers=1), word_tokenizer()):
        part.save_pretrained(folder)
    parts = [modules.Transformer(str(folder)), modules.Pooling(32), modules.Dense(32, 8)]
    plain = SentenceTransformer(modules=parts, device="cpu")
    return plain, optimize(plain, samples=TEXTS, on="eager")


def test_copies_share_their_compiled_pieces_but_not_their_state(monkeypatch):
    model, x = Function(lambda m, x: m.layer(x) + m.total.add_(1), layer=mlp()), torch.randn(2, 16)
    model.register_buffer("total", torch.zeros(16))
    fast = optimize(model, (x,), on="eager")
    assert_same(fast(x), model(x))
    data, expected, loads = pickle.dumps(fast), [model(x), model(x)], []
    monkeypatch.setattr(pickles, "load", lambda *a, **k: loads.append(a) or intarsia.load(*a, **k))
    for twin in (pickle.loads(data) for _ in range(3)):
        assert pickle.dumps(twin) == data
        assert_same([twin(x), twin(x)], expected)
        assert twin.stats == {"optimized_calls": 2, "fallbacks": 0}
    assert len(loads) == 1

    fast.register_forward_hook(lambda module, args, y: -y)
    assert_same(cloudpickle.loads(cloudpickle.dumps(fast))(x), -expected[0])
    fast.plan = replace(fast.plan, spread=object())
    with pytest.raises(intarsia.IntarsiaError, match=r"spread over devices can't be pickled.*save\(\)"):
        pickle.dumps(fast)


def test_a_model_in_parts_carries_its_code_and_its_weights_once():
    model, x = Branching().eval().requires_grad_(False), torch.rand(2, 16)
    fast = optimize(model, (x,), samples=[(-x,)], on="eager")
    assert fast.plan.needs_model
    data = pickle.dumps(fast)
    assert len(data) < 1.2 * sum(parameter.nbytes for parameter in model.parameters())
    assert pickle.dumps(fast) == data
    expected = [model(x), model(-x)]
    for twin in (pickle.loads(data), pickle.loads(data), cloudpickle.loads(cloudpickle.dumps(fast))):
        assert_same([twin(x), twin(-x)], expected)
        assert twin.stats == {"optimized_calls": 4, "fallbacks": 0}


def test_a_sentence_transformer_and_a_pipeline_come_back_as_themselves(encoders):
    plain, fast = encoders
    for twin in (pickle.loads(pickle.dumps(fast)), cloudpickle.loads(cloudpickle.dumps(fast))):
        assert isinstance(twin, SentenceTransformer) and twin.plan == fast.plan
        np.testing.assert_allclose(twin.encode(TEXTS), plain.encode(TEXTS), atol=2e-3)
        assert twin.stats == {"optimized_calls": 1, "fallbacks": 0}
    assert copy.copy(fast)[0] is fast[0] and copy.deepcopy(fast)[0].model is fast[0].model
    options = {"task": "feature-extraction", "tokenizer": word_tokenizer()}
    pipeline = transformers.pipeline(model=plain[0].model, **options)
    twin = pickle.loads(pickle.dumps(optimize(pipeline, samples=TEXTS, on="eager")))
    assert_same(torch.tensor(twin(TEXTS[1])), torch.tensor(pipeline(TEXTS[1])))
    assert twin.stats == {"optimized_calls": 1, "fallbacks": 0}


def test_datasets_maps_in_two_processes_and_finds_its_cache_again(encoders, tmp_path):
    import datasets

    plain, fast = encoders
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path / "texts")

    def mapped():
        return datasets.load_from_disk(tmp_path / "texts").map(
            lambda rows: {"embedding": fast.encode(rows["text"])}, batched=True, num_proc=2
        )

    first = mapped()
    np.testing.assert_allclose(first["embedding"][:], plain.encode(TEXTS), atol=2e-3)
    fast.encode(TEXTS)
    assert mapped().cache_files == first.cache_files


RAY_JOB = """
import pickle, runpy, sys, types
from pathlib import Path

import torch

example, folder = types.SimpleNamespace(**runpy.run_path(sys.argv[1])), Path(sys.argv[2])
fast = pickle.loads((folder / "model.pickle").read_bytes())
encoder = types.SimpleNamespace(encode=lambda texts: fast(torch.tensor([[float(x)] for x in texts])).numpy())
with example.private_ray(3) as ray:
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    ray.data.DataContext.get_current().wait_for_min_actors_s = 150
    example.embed(ray, encoder, folder / "lines.txt", folder / "out", 1)
"""


def test_the_ray_example_embeds_every_line_on_two_workers(tmp_path):
    """With a model that spares three processes the import of sentence-transformers."""
    import pyarrow.parquet

    model, x = nn.Sequential(nn.Linear(1, 8), nn.Tanh()).eval(), torch.arange(2048.0)[:, None] / 2048
    (tmp_path / "lines.txt").write_text("\n".join(f"{value:.11f}" for value in x.flatten().tolist()))
    (tmp_path / "model.pickle").write_bytes(
        pickle.dumps(optimize(model, (x,), samples=[(x[:1],)], on="eager"))
    )
    done = python("-c", RAY_JOB, Path(__file__).parents[2] / "examples" / "ray_embeddings.py", tmp_path)
    assert done.returncode == 0, done.stderr
    found = pyarrow.parquet.read_table(tmp_path / "out").sort_by("text").to_pydict()
    assert list(map(float, found["text"])) == x.flatten().tolist() and len(set(found["worker"])) == 2
    assert_same(torch.tensor(found["embedding"]), model(x))
