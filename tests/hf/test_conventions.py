from dataclasses import dataclass

import torch
from helpers import assert_same, tiny_bert
from torch import nn
from transformers.utils import ModelOutput

import intarsia


def test_an_output_class_that_is_not_at_hand_gets_a_stand_in(tmp_path):
    @dataclass
    class Scores(ModelOutput):
        first: torch.Tensor | None = None
        second: torch.Tensor | None = None

    class Scorer(nn.Linear):
        def forward(self, x):
            return Scores(super().forward(x), x.tanh())

    model, x = Scorer(4, 3).eval(), torch.randn(2, 4)
    fast = intarsia.optimize(model, (x,), backends=["eager"], budget_s=2)
    fast.save(tmp_path / "m.intarsia")
    loaded = intarsia.load(tmp_path / "m.intarsia")(x)
    assert type(fast(x)) is Scores and type(loaded) is not Scores and isinstance(loaded, ModelOutput)
    assert_same((loaded.first, loaded[1]), model(x).to_tuple())


class Branching(nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.encoder = tiny_bert()
        self.encoder.name_or_path = self.encoder.config.name_or_path = folder

    def forward(self, ids):
        hidden = self.encoder(ids).last_hidden_state
        return hidden if ids.sum() > 0 else -hidden


def test_a_part_may_come_from_another_folder_than_when_it_was_saved(tmp_path):
    model, ids = Branching("here").eval(), torch.randint(1, 100, (2, 5))
    fast = intarsia.optimize(model, (ids,), backends=["eager"], budget_s=2)
    fast.save(tmp_path / "m.intarsia")
    loaded = intarsia.load(tmp_path / "m.intarsia", model=Branching("there").eval())
    assert_same(loaded(ids), model(ids))
    assert fast.plan.needs_model and loaded.stats == {"optimized_calls": 1, "fallbacks": 0}
