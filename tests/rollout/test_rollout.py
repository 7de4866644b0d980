"""The rollout's engine, with sides whose results can be worked out by hand."""

import itertools
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from intarsia.errors import InputError, WorkerError
from intarsia.rollout import Rollout
from intarsia.rollout.chooser import SERIAL, Chooser, Tally


class Walk:
    """Adds its actions up. `hook` runs in each step."""

    action_low, action_high = np.array([-1.0]), np.array([1.0])

    def __init__(self, envs, hook=lambda: None):
        self.envs, self.hook, self.x, self.fields = envs, hook, np.zeros(envs), {"x": ((), float)}

    def reset(self, envs, randoms):
        self.x[envs] = [random.random() for random in randoms]

    def step(self, envs, actions):
        self.hook()
        self.x[envs] += actions[:, 0]

    def write(self, envs, state):
        state["x"][:] = self.x[envs]


class Double:
    def __init__(self, hook=lambda: None):
        self.hook, self.fields = hook, {"rgb": ((), float)}

    def render(self, envs, state, frames):
        self.hook()
        frames["rgb"][:] = 2 * state["x"]


def by_hand(envs, steps, most):
    """Rows of x, reward and first."""
    for env in range(envs):
        random, is_over, x, age, rows = np.random.default_rng([5, env]), True, 0, 0, []
        for _ in range(steps):
            x, age = (random.random(), 0) if is_over else (x + np.cos(2 * x), age + 1)
            rows.append((x, 0 if is_over else -x, is_over))
            is_over = age == most or (age > 0 and x > 1.02)
        yield rows


@settings(max_examples=60)
@given(
    st.sampled_from(["generate", "interact", "step"]),
    st.sampled_from(["auto", "overlap", "serial"]),
    st.integers(1, 7),
    st.integers(0, 7),
    st.lists(st.integers(1, 15), min_size=1, max_size=3),
    st.randoms(use_true_random=True),
)
def test_every_loop_and_mode_gives_the_run_worked_out_by_hand(loop, mode, envs, groups, calls, random):
    def dawdle():
        time.sleep(random.choice([0, 0, 1e-3]))

    def policy(seen):
        return np.cos(2 * seen["x"] if loop == "generate" else seen["rgb"])[:, None]

    def stepped(seen):
        while True:
            yield seen
            seen = rollout.step(policy(seen))

    settings = {"mode": mode, "groups": min(groups, envs) or None, "episode_steps": 4, "seed": 5}
    with Rollout(
        Walk(envs, dawdle), Double(dawdle), task=lambda s: (-s["x"], s["x"] > 1.02), **settings
    ) as rollout:
        if loop == "step":
            records = itertools.islice(stepped(rollout.reset()), sum(calls))
        else:
            records = itertools.chain.from_iterable(getattr(rollout, loop)(n, policy) for n in calls)
        rows = [(own.step, [own["rgb"] / 2, own["reward"].copy(), own["first"].copy()]) for own in records]
    assert [step for step, _ in rows] == list(range(sum(calls)))
    expected = np.transpose(list(by_hand(envs, sum(calls), 4)), (1, 2, 0))
    np.testing.assert_allclose([own for _, own in rows], expected, 1e-12)


@pytest.mark.parametrize("loop", ["generate", "interact"])
def test_both_sides_are_at_work_at_once(loop):
    stepping, drawing, renders = threading.Event(), threading.Event(), itertools.count()

    def step():
        stepping.set()
        assert drawing.wait(60)

    def render():
        if next(renders) == (loop == "interact"):
            drawing.set()
            assert stepping.wait(60)

    with Rollout(Walk(2, step), drawer := Double(), mode="overlap") as rollout:
        rollout.reset()
        drawer.hook = render
        assert len(list(getattr(rollout, loop)(3, lambda _: 0))) == 3


@pytest.mark.parametrize("mode", ["overlap", "serial"])
@pytest.mark.parametrize("loop", ["generate", "interact"])
@pytest.mark.parametrize("side", ["simulator", "renderer", "policy"])
def test_an_error_reaches_the_caller_and_a_reset_recovers(side, loop, mode):
    calls, threads = itertools.count(), threading.active_count()

    def hook(name):
        return lambda *_: 0 * (1 // (name != side or next(calls) != 5))

    with Rollout(Walk(4, hook("simulator")), Double(hook("renderer")), mode=mode) as rollout:
        with pytest.raises(ZeroDivisionError):
            list(getattr(rollout, loop)(50, hook("policy")))
        with pytest.raises(InputError, match="Call reset"):
            rollout.step(0)
        rollout.reset()
        assert [own.step for own in getattr(rollout, loop)(3, hook("policy"))] == [0, 1, 2]
    assert threading.active_count() <= threads


def test_a_stall_is_an_error():
    released = threading.Event()
    with Rollout(Walk(2, released.wait), Double(), mode="overlap", timeout_s=1) as rollout:
        with pytest.raises(WorkerError, match="simulator has not answered"):
            list(rollout.generate(5, lambda _: 0))
        released.set()


def test_the_ring_refuses_to_lose_or_to_serve_stale_data():
    with Rollout(Walk(2), Double(), mode="overlap") as rollout:
        first = rollout.reset()
        with pytest.raises(ValueError, match="read-only"):
            first["x"][0] = 1
        start = first["x"].copy()
        rollout.render_async()
        for _ in range(3):
            rollout.step_async(1)
        with pytest.raises(InputError, match="overwrite step 0"):
            rollout.step_async(1)
        assert (rollout.wait_render()["rgb"] == 2 * start).all()
        rollout.step_async(1)
        assert [rollout.wait_step()["x"] - start for _ in range(4)][-1] == pytest.approx([4, 4])
        with pytest.raises(InputError, match="overwritten"):
            first["x"]
        with pytest.raises(InputError, match="Call step_async"):
            rollout.wait_step()


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda _: None, "not NoneType"),
        (lambda _: np.zeros((3, 2)), r"must have \(3, 1\)"),
        (lambda _: np.nan, "NaN"),
        (lambda seen: seen["rgb"], "--loop rl"),
    ],
)
def test_a_bad_policy_is_explained(policy, message):
    with Rollout(Walk(3), Double()) as rollout, pytest.raises(InputError, match=message):
        next(rollout.generate(1, policy))


@pytest.mark.parametrize(
    ("sides", "ms", "best"),
    [
        ((5, 5), {SERIAL: 10, 2: 6.5, 4: 5.5}, 4),
        ((5, 5), {SERIAL: 10, 2: 6, 4: 8}, 2),
        ((5, 5), {SERIAL: 10, 2: 13, 4: 20}, SERIAL),
        ((9.5, 0.5), {SERIAL: 10}, SERIAL),
        ((5, 0.1), {SERIAL: 10, 2: 5.5, 4: 6}, 2),
    ],
)
def test_auto_finds_the_best_way_and_loses_little_to_its_trials(sides, ms, best):
    chooser, total = Chooser([SERIAL, 2, 4]), 0
    for _ in range(10_000):
        total += ms[chooser.groups]
        chooser.record(Tally(1, *np.array([ms[chooser.groups], *sides]) / 1e3))
    assert chooser.chosen == best and total < 1.02 * 10_000 * ms[best]


def test_a_slow_first_step_doesnt_decide_for_auto():
    chooser = Chooser([SERIAL, 2])
    for step in range(30):
        chooser.record(Tally(1, (step == 0) + (0.006 if chooser.groups else 0.01), 0.005, 0.005))
    assert chooser.chosen == 2


@pytest.mark.parametrize("loop", ["generate", "interact"])
def test_a_learning_policy_and_a_task_see_the_same_in_every_mode(loop):
    def run(mode):
        learned, parts = [0.0], set()

        def task(state):
            parts.add((state.envs.start, state.envs.stop))
            return state["x"].mean(), False

        def nap():
            time.sleep(2e-3)

        with Rollout(Walk(8, nap), Double(nap), mode=mode, task=task, timeout_s=float("inf")) as rollout:
            for record in getattr(rollout, loop)(40, lambda _: np.sin(learned[-1])):
                learned.append(record["reward"][0])
        return learned, parts

    assert run("auto") == run("overlap") == run("serial")
