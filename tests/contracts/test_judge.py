import math

import pytest
import torch

from intarsia.contracts.judge import Judge


def error(expected, actual, typical=None, logits=()):
    return Judge([[typical if typical is not None else expected]], logits).score([expected], [actual]).error


def test_the_error_is_the_relative_l2_difference():
    assert error(torch.tensor([3.0, 4.0]), torch.tensor([3.0, 4.5])) == pytest.approx(0.1)


def test_a_near_zero_output_is_measured_against_the_typical_norm():
    tiny = torch.tensor([1e-9, 0.0])
    assert error(tiny, tiny + 1e-6, typical=torch.ones(2)) == pytest.approx(1e-6, rel=1e-3)


def test_logits_are_centred_so_a_large_mean_hides_nothing():
    logits = torch.randn(4, 100) - 62
    flat = logits.mean(-1, keepdim=True).expand(4, 100)
    assert error(logits, flat) < 0.02
    assert error(logits, flat, logits=[0]) == pytest.approx(1)


def test_top1_agreement_counts_rows():
    expected = torch.eye(4)
    assert Judge([[expected]], [0]).score([expected], [expected[[0, 1, 2, 2]]]).top1_agreement == 0.75


@pytest.mark.parametrize(
    ("expected", "actual", "same"),
    [
        ([math.nan, 1], [math.nan, 1], True),
        ([math.inf, 1], [math.inf, 1], True),
        ([math.nan, 1], [0.0, 1], False),
        ([0.0, 1], [math.nan, 1], False),
        ([math.inf, 1], [-math.inf, 1], False),
        ([0.0, 0], [0.0, 0], True),
        ([0.0, 0], [0.0, 1e-20], False),
        ([10**12, 1], [10**12 + 1, 1], False),
        ([True], [False], False),
        ([1.0], [1.0, 1.0], False),
        ([1.0], [1], False),
    ],
)
def test_special_values_integers_and_shapes_must_match(expected, actual, same):
    assert error(torch.tensor(expected), torch.tensor(actual)) == (0 if same else math.inf)
