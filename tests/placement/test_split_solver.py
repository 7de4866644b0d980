"""The placement solver, against brute force."""

import itertools
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from intarsia.hardware.links import Link
from intarsia.placement.split.problem import HOST, Operator, Problem, Value, joint_interval_ms, replicas
from intarsia.placement.split.solver import solve


def everywhere(count, link):
    return dict.fromkeys(itertools.permutations(range(HOST, count), 2), link)


def random_problem(seed, operators, devices):
    draw = random.Random(seed)
    weights = {f"w{index}": draw.randint(1, 100) for index in range(operators)}
    return Problem(
        [f"d{index}" for index in range(devices)],
        [
            Operator(
                tuple(math.inf if draw.random() < 0.1 else draw.uniform(0.1, 5) for _ in range(devices)),
                tuple(draw.sample(sorted(weights), draw.randint(0, 2))),
                draw.randint(0, 40),
            )
            for _ in range(operators)
        ],
        [
            Value(
                None if maker < 0 else maker,
                tuple(reader for reader in range(maker + 1, operators) if draw.random() < 0.4),
                draw.randint(0, 1000),
                draw.random() < 0.3,
            )
            for maker in range(-1, operators)
        ],
        {
            ends: Link(
                draw.random(), draw.uniform(200, 5000), draw.random() / 5, 1e-4, draw.choice(["", "wan"])
            )
            for ends in everywhere(devices, None)
        },
        weights,
        {device: draw.randint(100, 400) for device in range(devices) if draw.random() < 0.5},
        [frozenset({0, 1})] * (draw.random() < 0.3),
        draw.randint(HOST, devices - 1),
    )


@settings(max_examples=120)
@given(
    st.integers(0, 2**32), st.integers(2, 6), st.integers(2, 3), st.sampled_from(["latency", "throughput"])
)
def test_the_solver_matches_brute_force(seed, operators, devices, objective):
    problem = random_problem(seed, operators, devices)
    every = itertools.product(range(devices), repeat=operators)
    best = min(problem.cost(assignment).under(objective) for assignment in every)
    solved = solve(problem, objective, seconds=60)
    assert (solved.ms if solved else math.inf) == pytest.approx(best, rel=1e-5)
    if solved:
        assert solved.bound_ms == pytest.approx(best, rel=1e-4)


def test_a_tensor_is_charged_once_for_each_destination():
    problem = Problem(
        ["a", "b"], [Operator((1, 2))] * 4, [Value(0, (1, 2, 3), 1000)], everywhere(2, Link(1, 100, 0.5))
    )
    cost = problem.cost((0, 1, 1, 1))
    assert cost.latency_ms == 1 + 6 + 11
    assert cost.loads_ms == {"a": 1.5, "b": 6.5, "link 0 to 1": 11}


def test_devices_that_share_cores_are_one_resource():
    operators, links = [Operator((1.2, 2, 2))] * 2, everywhere(3, Link(0, 1e9))
    problem = Problem(["both", "first", "second"], operators, [], links, shared=[{0, 1}, {0, 2}])
    assert problem.cost((0, 1)).interval_ms == 3.2
    assert sorted(solve(problem, "throughput").assignment) == [1, 2]
    assert solve(problem, "latency").assignment == (0, 0)
    assert replicas(problem) == [1, 2]
    assert joint_interval_ms([problem.cost(problem.all_on(device)) for device in (1, 2)]) == 2


@given(st.integers(0, 2**32))
def test_stages_respect_every_dependency(seed):
    problem = random_problem(seed, 12, 3)
    assignment = tuple(random.Random(seed).choices(range(3), k=12))
    stages = problem.stages(assignment)
    position = {index: (number, index) for number, stage in enumerate(stages) for index in stage}
    assert sorted(position) == list(range(12))
    assert all(len({assignment[index] for index in stage}) == 1 for stage in stages)
    assert all(
        position[v.maker] < position[r] for v in problem.values if v.maker is not None for r in v.readers
    )
