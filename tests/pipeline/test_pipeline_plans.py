"""The pipeline's simulator, baselines and tuner, against formulas and an independent replay."""

import json
import math
import random
import re

import pytest
from helpers import in_process, python
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import random_plan

import intarsia
from intarsia.pipeline import planner
from intarsia.pipeline.baselines import BASELINES
from intarsia.pipeline.plan import read_plan
from intarsia.pipeline.profile import Layer, Problem, read_profile, write_profile
from intarsia.pipeline.schedule import Schedule, Work


def replay(problem, plan):
    """The makespan, and each device's peak, by relaxing start times until none moves."""
    stages, end, peaks = plan["stages"], {}, []
    rows = [problem.layers[slice(*stage["layers"])] for stage in stages]
    orders = [
        [(int(s), a, int(n)) for s, a, n in re.findall(r"(\d+)(\D)(\d+)", " ".join(own))]
        for own in plan["order"]
    ]
    for _ in range(sum(map(len, orders)) + 1):
        before = dict(end)
        for device, order in enumerate(orders):
            now = 0
            for stage, action, number in order:
                other = {"F": stage - 1, "W": stage}.get(action, stage + 1)
                if action == "W" or other == len(stages):
                    now = max(now, end.get((stage, action != "W", number), 0))
                elif other >= 0:
                    size = rows[min(stage, other)][-1].output_bytes
                    delay = (problem.link_ms + size / problem.link_bytes_per_ms) * (
                        stages[other]["device"] != device
                    )
                    now = max(now, end.get((other, action == "F", number), 0) + delay)
                columns = {"F": ["f_ms"], "I": ["input_grad_ms"], "W": ["weight_grad_ms"]}.get(
                    action, ["input_grad_ms", "weight_grad_ms"]
                )
                now += (
                    sum(getattr(row, own) for row in rows[stage] for own in columns) / problem.speeds[device]
                )
                end[stage, "W" if action == "W" else action == "F", number] = now
        if end == before:
            break
    for device, order in enumerate(orders):
        held = [
            sum(
                row.state_bytes
                for stage, own in zip(stages, rows, strict=True)
                if stage["device"] == device
                for row in own
            )
        ]
        for stage, action, _ in order:
            held.append(
                held[-1] + {"F": 1, "I": 0}.get(action, -1) * sum(row.activation_bytes for row in rows[stage])
            )
        peaks.append(max(held))
    return max(end.values()), peaks


def uniform(layers, ranks, microbatches, times, link_ms=0.0):
    return Problem(
        [Layer("block", *times, 1)] * layers, microbatches, [1] * ranks, [math.inf] * ranks, link_ms
    )


@st.composite
def problems(draw):
    ranks, ms = draw(st.integers(1, 4)), st.integers(0, 9)
    layer = st.builds(
        Layer, st.just("layer"), st.integers(1, 9), ms, ms, st.integers(0, 4), st.integers(0, 3), ms
    )
    layers = draw(st.lists(layer, min_size=ranks, max_size=12))
    speeds = draw(st.lists(st.sampled_from([1, 1, 0.5, 0.1]), min_size=ranks, max_size=ranks))
    memory = [draw(st.sampled_from([math.inf, 40, 20, 12]))] * ranks
    return Problem(
        layers,
        draw(st.integers(1, 9)),
        speeds,
        memory,
        draw(st.sampled_from([0, 0.5, 30])),
        draw(st.sampled_from([math.inf, 4])),
    )


@pytest.mark.parametrize(("p", "m"), [(2, 4), (4, 8), (8, 24)])
def test_idle_times_are_the_published_formulas(p, m):
    def idle(name, layers, times, link_ms=0.0):
        schedule = BASELINES[name].evenly(uniform(layers, p, m, times, link_ms))
        return schedule.busy_ms[0] * (1 / (1 - schedule.bubble_rate) - 1)

    f, i, w = times = 7, 6, 4
    assert idle("GPipe", p, times) == idle("1F1B", p, times) == pytest.approx((p - 1) * (f + i + w))
    assert idle("interleaved 1F1B", 2 * p, (f / 2, i / 2, w / 2)) == pytest.approx((p - 1) * (f + i + w) / 2)
    assert idle("ZB-H1", p, times) == pytest.approx((p - 1) * (f + i - w))
    assert idle("ZB-H2", p, times, 0.25) == pytest.approx((p - 1) * (f + i + 2 * 0.25 - 2 * w))
    assert idle("ZB-V", 2 * p, (1, 1, 1)) == pytest.approx(0)
    peaks = {
        name: max(own.evenly(uniform(2 * p, p, m, times)).peak_bytes) / 2 for name, own in BASELINES.items()
    }
    assert [peaks[name] for name in ("GPipe", "1F1B", "ZB-H1", "ZB-H2", "ZB-V")] == [m, p, p, 2 * p - 1, p]


@settings(max_examples=60)
@given(problems(), st.integers(0, 10**6))
def test_the_simulator_agrees_with_a_replay_of_any_valid_plan(problem, seed):
    document = random_plan(random.Random(seed), len(problem.layers), problem.ranks, problem.microbatches)
    plan = read_plan(document)
    schedule = Schedule.of(Work(problem, plan.stages), plan.order)
    makespan, peaks = replay(problem, document)
    assert (schedule.makespan_ms, schedule.peak_bytes) == (pytest.approx(makespan), peaks)
    assert [
        busy + sum(idle) for busy, idle in zip(schedule.busy_ms, schedule.idle_ms, strict=True)
    ] == pytest.approx([makespan] * problem.ranks)
    assert not schedule.fits or problem.lower_bound_ms() <= makespan + 1e-9


@settings(max_examples=60)
@given(problems())
def test_a_tuned_plan_is_valid_fits_and_beats_every_baseline_that_fits(problem):
    try:
        planned = planner.plan(problem, 0.05)
    except intarsia.IntarsiaError:
        assert not any(own.fits for baseline in BASELINES.values() if (own := baseline.evenly(problem)))
        sizes = [layer.state_bytes + layer.activation_bytes for layer in problem.layers]
        assert sum(sizes) > problem.ranks * (problem.memory[0] - max(sizes))
        return
    document = planned.to_dict()
    read_plan(document)
    makespan, peaks = replay(problem, document)
    assert document["makespan_ms"] == pytest.approx(makespan) and max(peaks) <= problem.memory[0]
    assert (
        problem.lower_bound_ms() - 1e-9
        <= makespan
        <= min(document["baselines"].values(), default=math.inf) + 1e-9
    )


@pytest.fixture
def heavy_head(tmp_path):
    blocks = [Layer(f"block_{n}", 2, 2 + n % 2, 2, 1) for n in range(16)]
    write_profile(tmp_path / "profile.csv", [Layer("embedding", 0.5, 1, 0), *blocks, Layer("head", 9, 9, 8)])
    return tmp_path / "profile.csv"


def test_the_command_fills_the_bubbles_of_a_heavy_head_and_of_slow_devices(heavy_head, tmp_path):
    files = {"-o": "plan.json", "--report": "plan.html", "--trace": "trace.json", "--torch-csv": "order.csv"}
    outputs = [own for flag, name in files.items() for own in (flag, tmp_path / name)]
    options = "--ranks", 4, "--microbatches", 8, "--speeds", "1,1,0.5,0.5", "--link-ms", 0.1, "--memory", 40
    plan = in_process("pipeline", "plan", heavy_head, *options, "--budget", 2, *outputs)
    assert plan["makespan_ms"] < 0.85 * min(plan["baselines"].values())
    assert plan["makespan_ms"] < 1.2 * plan["lower_bound_ms"] and plan["figures"] == "simulated"
    assert json.loads((tmp_path / "plan.json").read_text()) == plan
    assert [line.split(",") for line in (tmp_path / "order.csv").read_text().split()] == plan["order"]
    assert all(name in (tmp_path / "plan.html").read_text() for name in (*BASELINES, "Memory over time"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert max(own.get("ts", 0) + own.get("dur", 0) for own in events) == pytest.approx(
        1e3 * plan["makespan_ms"]
    )


def test_planning_needs_no_torch(heavy_head):
    script = (
        "import sys; from intarsia.cli import app; app(standalone_mode=False); assert 'torch' not in "
        "sys.modules"
    )
    done = python(
        "-c", script, "pipeline", "plan", heavy_head, "--ranks", 2, "--microbatches", 4, "--budget", 0.1
    )
    assert done.returncode == 0 and "simulated" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (("--speeds", "1,1"), "must be 4 numbers"),
        (("--speeds", "1,1,0,nan"), "above 0"),
        (("--memory", "3"), "at least 4 bytes"),
        (("--memory", "lots"), "such as 24GiB"),
        (("--link-gbps", "10"), "no output_bytes"),
        (("--ranks", "19"), "18 layers can't fill"),
    ],
)
def test_a_bad_flag_is_refused(heavy_head, options, reason):
    with pytest.raises(intarsia.IntarsiaError, match=reason):
        in_process("pipeline", "plan", heavy_head, "--ranks", 4, "--microbatches", 8, *options)


def test_a_profile_is_read_as_a_spreadsheet_saves_it(tmp_path):
    (path := tmp_path / "p.csv").write_text(
        "My run\nLayer;F_ms;Input grad ms;weight_grad_ms\na;1,5;2;0\n;;;\n", "utf-16"
    )
    assert read_profile(path) == [Layer("a", 1.5, 2, 0)]
    path.write_text("layer,f_ms,input_grad_ms,weight_grad_ms\na,1,1,1\nb,1,-1,1\n")
    with pytest.raises(intarsia.IntarsiaError, match="line 3: input_grad_ms is '-1'"):
        read_profile(path)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            {"order": [["0F0", "0B0", "0F1", "0B1"], ["1F1", "1B1", "1F0", "1B0"]]},
            "deadlock: 0B0, 1F1 can never",
        ),
        ({"order": [["0F0", "0W0", "0I0"], ["1F0", "1B0"]]}, "deadlock: 0W0"),
        ({"order": [["0F0", "0I0"], ["1F0", "1B0"]]}, "stage 0 needs .* has F, I"),
        ({"order": [["0F0", "0F0", "0B0"], ["1F0", "1B0"]]}, "has F, F, B"),
        ({"order": [["0F0", "0B0", "1F0"], ["1B0"]]}, "device 0 has 1F0"),
        ({"order": [["0F0", "0B0", "0F999999999"], ["1F0", "1B0"]]}, "microbatch 1, and has none"),
        ({"order": [["forward"], []]}, "has the cell 'forward'"),
        (
            {"stages": [{"layers": [0, 1], "device": 0}, {"layers": [2, 3], "device": 1}]},
            "must start at layer 1",
        ),
        ({"stages": [{"layers": [0, 1], "device": 2}]}, "device 2, which has no order"),
        ({"stages": None}, "stages"),
        ({"format": 2}, "Upgrade Intarsia"),
    ],
)
def test_a_plan_that_can_not_run_is_refused_before_launch(change, reason):
    stages = [{"layers": [0, 1], "device": 0}, {"layers": [1, 3], "device": 1}]
    with pytest.raises(intarsia.IntarsiaError, match=reason):
        read_plan({"format": 1, "stages": stages, "order": [["0F0", "0B0"], ["1F0", "1B0"]]} | change)


def test_a_spreadsheets_total_is_not_taken_for_a_layer(tmp_path):
    (path := tmp_path / "p.csv").write_text("layer,f_ms,input_grad_ms,weight_grad_ms\na,1,1,1\nTotal,1,1,1\n")
    with pytest.raises(intarsia.IntarsiaError, match="line 3: this row is a total"):
        read_profile(path)
