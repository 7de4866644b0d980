"""Each family's step against transformers, past its window. `test_generation.py` has Mistral and GPT-2."""

import numpy as np
import pytest
import torch
from helpers import optimize, relative_error, tiny_lm

from intarsia.generate.decoder import Context, Run
from intarsia.generate.engine import Engine, Request
from intarsia.graph.capture import capture
from intarsia.graph.signature import Signature
from intarsia.hf.conventions import TRANSFORMERS
from intarsia.placement.generation.paged import PagedSteps
from intarsia.placement.job import make_goal

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
LAYERS = ["sliding_attention", "full_attention"]
FAMILIES = {
    "llama": {"rope_parameters": YARN, "num_hidden_layers": 1},
    "qwen3": {"head_dim": 24, "num_hidden_layers": 1},
    "gemma3_text": {"head_dim": 8, "sliding_window": 9, "layer_types": LAYERS, "tie_word_embeddings": False},
    "phi": {"num_hidden_layers": 1},
    "mixtral": {"num_local_experts": 4, "sliding_window": 70, "num_hidden_layers": 1},
}


class Prompted(torch.nn.Module):
    """Its capture holds the samples, and spares the test a plan for `forward`."""

    def forward(self, input_ids):
        return input_ids + 1


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_step_gives_the_logits_of_transformers(family):
    model, texts = tiny_lm(family, **FAMILIES[family]), torch.randint(3, 100, (2, 150))
    expected = model(texts).logits
    continued = model.generate(texts[:1, :60], max_new_tokens=20, eos_token_id=None)[0].tolist()
    TRANSFORMERS.prepare(model)
    samples = capture(Prompted(), Signature.of(Prompted()), [{"input_ids": texts[:1, :7]}], None)
    goal, _ = make_goal(1e-5, None, ["native"], 5, torch.device("cpu"))
    plan = PagedSteps(TRANSFORMERS.text_model(model), samples).place(goal)
    assert {(piece.entry, piece.backend) for piece in plan.pieces} == {("step", "native")}

    contexts, rows = [Context(), Context()], [[], []]
    for counts in ((1, 66), (70, 1), (1, 1), (3, 81), (75, 1)):
        pairs = zip(contexts, texts.tolist(), counts, strict=True)
        logits = plan.built.decoder.step([Run(c, ids[c.length :][:n], n) for c, ids, n in pairs])
        for row, part in zip(rows, np.split(logits, counts[:1]), strict=True):
            row.append(torch.from_numpy(part))
    assert relative_error(torch.stack([torch.cat(row) for row in rows]), expected) < 1e-5
    assert Engine(plan.built.decoder).complete([Request(continued[:60], 20)])[0].tokens == continued


def test_attention_of_another_kind_generates_without_pages_and_says_so():
    model, prompt = tiny_lm("bloom", num_hidden_layers=1), torch.randint(3, 100, (1, 7))
    fast = optimize(model, (prompt,), tolerance=1e-5)
    assert {piece.entry for piece in fast.plan.pieces} == {"forward", "prefill", "decode"}
    assert any("without a cache in pages" in note for note in fast.plan.notes)
    assert torch.equal(fast.generate(prompt, max_new_tokens=20), model.generate(prompt, max_new_tokens=20))
    assert fast.stats["fallbacks"] == 0
