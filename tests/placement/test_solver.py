import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from intarsia.placement.pieces.solver import Option, allot, solve

options = st.builds(
    Option, st.sampled_from("abc"), st.just("fp32"), st.integers(0, 50), st.sampled_from([0, 0, 1, 2, 3, 5])
)


@settings(max_examples=200)
@given(
    st.lists(st.lists(options, min_size=1, max_size=4), min_size=1, max_size=5),
    st.integers(0, 7),
    st.integers(0, 20),
)
def test_the_solver_matches_brute_force(segments, budget, switch_ms):
    def hand_over(previous, following):
        return 1 if previous is None else switch_ms + "abc".index(following)

    def total(path):
        names = [None, *(option.backend for option in path)]
        return sum(option.ms for option in path) + sum(
            hand_over(a, b) for a, b in itertools.pairwise(names) if a != b
        )

    feasible = [path for path in itertools.product(*segments) if sum(o.error**2 for o in path) <= budget**2]
    # A knapsack rounds each error up a little.
    found, allotted = solve(segments, hand_over, budget), allot(segments, 1.001 * budget)
    if not feasible:
        assert found is allotted is None
    else:
        assert allotted.options in feasible
        assert allotted.ms == min(sum(option.ms for option in path) for path in feasible)
        assert found.options in feasible
        assert found.ms == total(found.options) == min(map(total, feasible))


def test_a_long_chain_spends_its_budget_on_the_cheapest_errors():
    segments = [[Option("a", "fp32", 2), Option("a", "int16", 1, 1 + index / 1000)] for index in range(200)]
    found = solve(segments, lambda *_: 0, budget=10.5)
    assert found.ms == pytest.approx(400 - 100)


def test_slack_buys_the_most_exactness_that_is_nearly_free():
    segments = [[Option("a", "int16", 100, 1), Option("a", "fp32", 100 + extra)] for extra in (1, 2, 50)]
    paths = [solve(segments, lambda *_: 0, 2, slack) for slack in (0, 0.005, 0.02)]
    assert [(path.ms, path.squared_error) for path in paths] == [(300, 3), (301, 2), (303, 1)]
    assert [allot(segments, 2, slack) for slack in (0, 0.005, 0.02)] == paths
