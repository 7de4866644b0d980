"""A form of call is checked once. Each later call must still get its own answer."""

import pytest
import torch
from helpers import optimize
from torch import nn


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, left, right):
        return self.layer(left) - 2 * right


@pytest.mark.filterwarnings("ignore:This call runs on plain PyTorch")
def test_the_second_call_of_a_form_is_answered_like_the_first():
    model, (x, y) = Difference().eval(), torch.randn(2, 3, 8)
    fast = optimize(model, (x, y), tolerance=1e-5)
    for left, right in ((x, x), (x, y), (y.clone().requires_grad_(), x.T.contiguous().T)):
        results = fast(left, right), fast(left, right=right), fast(right=right, left=left)
        torch.testing.assert_close(results, [model(left, right)] * 3)
        assert not any(result.requires_grad for result in results)
    assert fast.stats["fallbacks"] == 0
    with torch.autocast("cpu"):
        assert torch.equal(fast(x, y), model(x, y))
    assert fast.stats["fallbacks"] == 1
