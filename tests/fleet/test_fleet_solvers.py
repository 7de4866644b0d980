"""The fleet's two stages, against brute force."""

import functools
import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import intarsia
from intarsia.fleet import best_layout
from intarsia.fleet.planner.allocation import Column, Market, Supply, allocate
from intarsia.fleet.planner.layouts import best_rates, layout_with


def brute_force_rate(layers, nodes, rates):
    """Every node goes to one of the stages or to none, and every split of the layers is tried."""
    best = 0
    for stages in range(1, min(len(nodes), layers) + 1):
        for cuts in itertools.combinations(range(1, layers), stages - 1):
            held = np.diff([0, *cuts, layers]).tolist()
            for places in itertools.product(range(stages + 1), repeat=len(nodes)):
                own = [
                    [kind for kind, at in zip(nodes, places, strict=True) if at == s] for s in range(stages)
                ]
                best = max(
                    best,
                    min(sum(rates[k].get(n, 0) for k in kinds) for kinds, n in zip(own, held, strict=True)),
                )
    return best


def random_rates(draw, layers, falling):
    rates = {
        kind: [draw.choice([0, draw.uniform(1, 9), draw.randint(1, 4)]) for _ in range(layers)]
        for kind in "abc"
    }
    return {
        kind: dict(enumerate(sorted(own, reverse=True) if falling else own, 1)) for kind, own in rates.items()
    }


@settings(max_examples=80)
@given(st.integers(0, 2**32), st.integers(1, 6), st.lists(st.sampled_from("abc"), max_size=4), st.booleans())
def test_the_best_layout_is_the_best_there_is(seed, layers, nodes, falling):
    rates = random_rates(random.Random(seed), layers, falling)
    layout = best_layout(layers, nodes, rates)
    assert layout.rate == pytest.approx(brute_force_rate(layers, nodes, rates))
    assert sum(stage.layers for stage in layout.stages) == layers * bool(layout.rate)
    assert Counter(kind for stage in layout.stages for kind in stage.nodes) <= Counter(nodes)
    assert all(
        sum(rates[kind][stage.layers] for kind in stage.nodes) >= layout.rate - 1e-9
        for stage in layout.stages
    )


@given(st.integers(0, 2**32), st.integers(1, 9), st.lists(st.sampled_from("abc"), min_size=1, max_size=4))
def test_screening_finds_the_rate_that_the_dynamic_program_does(seed, layers, nodes):
    rates = random_rates(random.Random(seed), layers, falling=True)
    screened = best_rates(layers, [np.array(list(rates[kind].values())) for kind in nodes])
    assert screened == pytest.approx(layout_with(layers, nodes, rates, stages=len(nodes)).rate)


def test_a_table_from_json_is_taken_and_a_wrong_one_refused():
    assert best_layout(3, ["a", "a"], {"a": {"1": 5, "2": 2}}).rate == 2
    for arguments in [
        (0, ["a"], {"a": {}}),
        (2, ["b"], {"a": {}}),
        (2, ["a"], {"a": {1: -1}}),
        (2, "aa", {"a": {}}),
    ]:
        with pytest.raises(intarsia.IntarsiaError):
            best_layout(*arguments)


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_the_two_stages_equal_the_joint_optimum(seed):
    """Each node goes to a replica of some model or to none, and each is laid out by brute force."""
    draw, layers = random.Random(seed), (3, 2)
    nodes, prices = sorted(draw.choices("abc", k=4)), {kind: draw.uniform(1, 5) for kind in "abc"}
    rates, demand = [random_rates(draw, own, True) for own in layers], [draw.uniform(0.5, 7) for _ in layers]
    rate_of = functools.cache(lambda model, group: brute_force_rate(layers[model], group, rates[model]))
    outcomes = []
    for places in itertools.product([None, *itertools.product(range(2), range(4))], repeat=4):
        served = [0, 0]
        for replica in set(places) - {None}:
            served[replica[0]] += rate_of(
                replica[0], tuple(k for k, at in zip(nodes, places, strict=True) if at == replica)
            )
        usd = sum(prices[kind] for kind, at in zip(nodes, places, strict=True) if at)
        outcomes.append((-round(sum(map(min, served, demand)), 6), usd))
    sets = {own for count in range(1, 5) for own in itertools.combinations(nodes, count)}
    columns = [
        Column(m, "both", best_layout(layers[m], own, rates[m]).rate, own)
        for m in range(2)
        for own in sorted(sets)
    ]
    supplies = [Supply(kind, usd, (kind,)) for kind, usd in prices.items()]
    found = allocate(Market(supplies, columns, demand, {kind: nodes.count(kind) for kind in "abc"}), 30)
    assert (-sum(found.served), found.usd_per_hour) == pytest.approx(min(outcomes), rel=1e-5)
    assert found.bound <= found.usd_per_hour + 1e-6


def test_the_bound_holds_when_columns_are_filtered(monkeypatch):
    draw, pools = random.Random(1), range(12)
    speeds, supplies = (
        [draw.uniform(1, 9) for _ in pools],
        [Supply(pool, draw.uniform(1, 9), (pool,)) for pool in pools],
    )
    columns = [
        Column(model, "both", sum(speeds[pool] for pool in own) * draw.uniform(0.6, 1.2), own)
        for model in range(3)
        for own in itertools.combinations_with_replacement(pools, 2)
    ]
    market = Market(supplies, columns, [41, 37, 29], dict.fromkeys(pools, 3))
    whole = allocate(market, 60)
    monkeypatch.setattr("intarsia.fleet.planner.allocation._FIRST_COLUMNS", 8)
    monkeypatch.setattr("intarsia.fleet.planner.allocation._MOST_COLUMNS", 12)
    filtered = allocate(market, 60)
    assert 0 < filtered.bound <= whole.usd_per_hour + 1e-6 and whole.bound <= filtered.usd_per_hour < math.inf
