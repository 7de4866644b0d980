"""The PIM compiler and its simulators, against NumPy and against times worked out by hand."""

import itertools
import math
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from intarsia.errors import CapacityError, InputError, ToleranceError
from intarsia.pim import host
from intarsia.pim.commands import Op
from intarsia.pim.compiler import compile_kernel
from intarsia.pim.drafts import all_drafts, fixed_layouts
from intarsia.pim.expression import parse
from intarsia.pim.kernels import make_kernel
from intarsia.pim.lowering import lower
from intarsia.pim.predictor import training_nests
from intarsia.pim.search import Search
from intarsia.pim.target import load_target
from intarsia.pim.tiling import Schedule, Tiling
from intarsia.pim.timing import time_of
from intarsia.pim.value_check import check

ATTACC, HBM_PIM = load_target("attacc"), load_target("hbm-pim")
HBM2 = load_target(str(Path(__file__).parents[2] / "examples/pim/hbm2-pim.yaml"))


def changed(target, **parts):
    return target.model_copy(update={k: getattr(target, k).model_copy(update=v) for k, v in parts.items()})


ODD = changed(
    ATTACC,
    system={"groups": 3, "staging_kib": 0},
    group={"cores": 6, "broadcast": False, "adds_across": 2},
    core={"lanes": 4, "input_registers": 3, "scalars": 7, "accumulators": 2, "relu": True},
    dram={"burst_bytes": 8, "columns": 4},
)
TARGETS = [ATTACC, HBM_PIM, HBM2, ODD]


def windows(x, width, stride):
    return np.lib.stride_tricks.sliding_window_view(x, width, axis=-1)[..., ::stride, :]


NUMPY = {
    "gemv": lambda w, x: np.einsum("hnk,bhk->bhn", w, x),
    "reduce": lambda x: x.sum(-1),
    "add": lambda x, z: x + z,
    "relu": lambda x: np.maximum(x, 0),
    "y[n,b] += w[k,n] * x[b,k]": lambda w, x: (x @ w).T,
    "y[o,i] += w[o,k] * x[2*i+k+1]": lambda w, x: w @ windows(x[1:], w.shape[1], 2).T,
    "y[b,n] = relu(0.5 * a[b,n] * g[n] - s[b] + 2)": lambda a, g, s: np.maximum(
        a * g / 2 - s[:, None] + 2, 0
    ),
    "total += x[i] * x[i]": lambda x: x @ x,
    "y[i] += m[i,i,j] * c": lambda m, c: np.einsum("iij->i", m) * c,
    "y[i,j] = u[i] * v[j]": lambda u, v: np.outer(u, v),
}


def random_inputs(kernel, seed=0):
    random = np.random.default_rng(seed)
    names = {own.tensor: nest.shapes[own.tensor] for nest in kernel.nests for own in nest.reads}
    return {name: random.standard_normal(shape).astype(np.float16) for name, shape in names.items()}


def exact(inputs):
    return {name: own.astype(np.float64) for name, own in inputs.items()}


@st.composite
def kernels(draw, most=40):
    text = draw(st.sampled_from(list(NUMPY)))
    variables = parse(text).variables if "=" in text else list(make_kernel(text, []).shape)
    sizes = {
        name: draw(st.integers(1, most if len(variables) < 4 or name in "nk" else 3)) for name in variables
    }
    target = draw(st.sampled_from([own for own in TARGETS if own.core.relu or "relu" not in text]))
    return make_kernel(text, sizes, draw(st.sampled_from([None, []]))), target


@st.composite
def schedules(draw):
    """Any that is within the target's limits, however wasteful."""
    kernel, target = draw(kernels())
    (nest,) = kernel.nests

    def cut(units):
        counts = []
        for _ in nest.variables:
            counts.append(draw(st.integers(1, min(7, units // math.prod(counts)))))
        return draw(st.permutations(counts))

    lane, ones = draw(st.sampled_from(nest.variables)), [1] * len(nest.variables)
    tiling = Tiling.of(nest, target, Schedule(lane, cut(target.system.groups), cut(target.group.cores), ones))
    for axis in draw(st.permutations(range(len(ones)))):
        blocks = tiling.blocks.copy()
        blocks[axis] = draw(st.integers(1, tiling.steps[axis]))
        users = [nest.output, *(term.held for term in nest.terms)]
        if all(tiling.product(blocks, own.variables) <= tiling.room(own) for own in users):
            tiling = replace(tiling, blocks=blocks)
    return kernel, tiling


@settings(max_examples=250)
@given(schedules())
def test_any_schedule_gives_numpys_values(case):
    kernel, tiling = case
    inputs, program = random_inputs(kernel), lower(tiling)
    expected = NUMPY[kernel.name](**exact(inputs))
    terms = math.prod(tiling.nest.extents[name] for name in tiling.nest.summed)
    # Each of the additions rounds a partial sum, whose size grows as the root of their number.
    np.testing.assert_allclose(kernel.run([program], inputs), expected, 4e-3, 2**-11 * (20 + 4 * terms))
    check(program, every_group=True)


@pytest.mark.parametrize("target", TARGETS, ids=lambda own: f"{own.name} of {own.system.groups}")
@pytest.mark.parametrize("shape", ["b=2,r=2,h=1,l=37,d=20", "h=81,l=17,d=16"])
def test_attention_gives_numpys_values(target, shape):
    kernel = make_kernel("attention", [shape])
    q, k, v = (exact(inputs := random_inputs(kernel))[name] for name in "qkv")
    weights = np.exp(q @ k.transpose(0, 2, 1) / math.sqrt(q.shape[-1]))
    actual = kernel.run(compile_kernel(kernel, target, every_group=True).programs, inputs)
    np.testing.assert_allclose(actual, weights / weights.sum(-1, keepdims=True) @ v, atol=6e-3)


def fixed_program(text, shape, target):
    nest = make_kernel(text, [shape]).nests[0]
    return lower(Tiling.of(nest, target, fixed_layouts(nest, target).schedule(0)))


def test_the_cores_round_to_fp16():
    nest = make_kernel("reduce", ["n=3"]).nests[0]
    program = lower(Tiling.of(nest, HBM_PIM, Schedule("b", [1, 1], [1, 1], [1, 1])))
    assert host.run(program, {"x": np.array([[2048, 1, 1]])}) == 2048
    assert host.run(program, {"x": np.array([[1, 1, 2048]])}) == 2050
    assert host.run(program, {"x": np.array([[60_000, 60_000, 0]])}) == np.inf


@pytest.mark.parametrize("op", [Op.PLACE, Op.LOAD, Op.MAC, Op.STORE, Op.READ], ids=lambda own: own.name)
def test_the_check_notices_one_lost_command(op):
    program = fixed_program("gemv", "n=700,k=4096", HBM_PIM)
    assert 2 <= check(program) < program.tiling.groups.prod()
    lost = np.flatnonzero(program.commands["op"] == op)[0]
    with pytest.raises(ToleranceError, match="differ from NumPy's"):
        check(replace(program, commands=np.delete(program.commands, lost)))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"core": {"input_registers": 2}}, "input registers"),
        ({"core": {"accumulators": 1}}, "accumulators"),
        ({"core": {"adder_tree": False}}, "adder trees"),
        ({"core": {"results": "banks"}}, "paths from accumulators"),
        ({"dram": {"rows": 1}}, "columns in a core's banks"),
        ({"group": {"cores": 32}}, "cores in a group"),
        ({"system": {"groups": 1}}, "groups"),
    ],
)
def test_the_machine_refuses_a_program_past_its_limits(parts, message):
    program = fixed_program("gemv", "h=2,n=600,k=256", ATTACC)
    with pytest.raises(CapacityError, match=message):
        check(replace(program, tiling=replace(program.tiling, target=changed(ATTACC, **parts))))


def test_a_transfer_cant_move_more_than_it_is_charged_for():
    program = fixed_program("gemv", "h=2,n=64,k=256", ATTACC)
    program.commands["count"][program.commands["op"] == Op.LOAD] -= 1
    with pytest.raises(CapacityError, match="bursts"):
        check(program)


def test_computing_takes_the_cycles_of_its_rows():
    program = fixed_program("gemv", "h=80,n=1024,k=128", ATTACC)
    assert program.counts()["MAC"] == 128
    # Four rows, each activated, read in 32 columns, and closed.
    cycles = 4 * (19 + 31 * 6 + 8 + 19)
    assert time_of(program).computing == pytest.approx(cycles * 0.769 / (1 - 456 / 5070))


def test_staging_and_broadcast_each_save_time():
    def time(**parts):
        return time_of(fixed_program("gemv", "h=80,n=1024,k=1024", changed(ATTACC, **parts)))

    usual, unstaged, singly = time(), time(system={"staging_kib": 0}), time(group={"broadcast": False})
    assert unstaged.computing == usual.computing and unstaged.rearranging_in > 10 * usual.rearranging_in
    assert singly.computing > 5 * usual.computing and singly.rearranging_in > 2 * usual.rearranging_in


@settings(max_examples=20)
@given(kernels(most=600))
def test_no_draft_beats_its_bound_or_breaks_a_limit(case):
    kernel, target = case
    drafts = all_drafts(nest := kernel.nests[0], target)
    near = np.flatnonzero(drafts.bound < 5 * drafts.bound.min())
    for number in np.random.default_rng(0).permutation(near)[:8]:
        tiling = Tiling.of(nest, target, drafts.schedule(number))
        assert time_of(lower(tiling)).total >= drafts.bound[number] * (1 - 1e-9)
        assert tiling.groups.prod() <= target.system.groups and tiling.cores.prod() <= target.group.cores
        for own in (nest.output, *(term.held for term in nest.terms)):
            assert tiling.product(tiling.blocks, own.variables) <= tiling.room(own)


@pytest.mark.parametrize(("text", "shape"), [("gemv", "n=50,k=70"), ("reduce", "b=5,n=300")])
def test_the_exhaustive_search_finds_the_best_of_all_cuts(text, shape):
    (nest,) = (kernel := make_kernel(text, [shape])).nests
    long = [axis for axis, name in enumerate(nest.variables) if nest.extents[name] > 1]

    def cuts(units):
        ranges = [range(1, units + 1) if axis in long else [1] for axis in range(len(nest.variables))]
        return [cut for cut in itertools.product(*ranges) if math.prod(cut) <= units]

    unblocked = min(
        time_of(lower(Tiling.of(nest, ODD, Schedule(nest.variables[lane], *pair, [1] * len(pair[0]))))).total
        for lane, *pair in itertools.product(long, cuts(3), cuts(6))
    )
    drafts = all_drafts(nest, ODD)
    times = (time_of(lower(Tiling.of(nest, ODD, drafts.schedule(n)))).total for n in range(len(drafts.bound)))
    assert compile_kernel(kernel, ODD, exhaustive=True).time.total == min(times) <= unblocked


@settings(max_examples=25)
@given(kernels(most=500))
def test_joint_tuning_never_loses(case):
    compiled = compile_kernel(*case)
    assert compiled.time.total <= min(compiled.fixed.total, compiled.compute_only.total)
    assert compiled.compute_only.computing <= compiled.time.computing * (1 + 1e-6)


def test_the_predictor_picks_well_on_new_shapes():
    shares = []
    for shape in ("b=3,n=900,k=1500", "h=7,n=333,k=200", "n=5000,k=300", "b=5,h=3,n=70,k=3000"):
        search = Search(make_kernel("gemv", [shape]).nests[0], ATTACC)
        pick = search.time(search.ranked()[0]).total
        search.time_all()
        shares.append(search.times[search.best()].total / pick)
    assert np.mean(shares) > 0.97


def test_a_small_target_is_trained_on_small_kernels():
    tiny = changed(HBM_PIM, system={"groups": 1}, group={"cores": 1})
    assert all(math.prod(nest.extents.values()) <= 2**16 for nest in training_nests(tiny))


@pytest.mark.parametrize("text", ["y[i] = x[1000*i]", "y[i] = x[i+100000000]", "y[i] = x[i,i]"])
def test_the_gpu_reads_only_the_elements_that_are_used(text):
    kernel = make_kernel(text, ["3000"])
    assert kernel.roofline_ns(HBM_PIM) == pytest.approx(2 * 6000 / 2715.1)
    assert compile_kernel(kernel, HBM_PIM).to_dict()["gain_over_gpu"] < 1


def test_a_check_that_runs_out_of_memory_says_so(monkeypatch):
    monkeypatch.setattr(host, "run", Mock(side_effect=MemoryError))
    with pytest.raises(CapacityError, match="too little memory"):
        check(fixed_program("add", "n=99", HBM_PIM))


@pytest.mark.parametrize("which", [0, -1])
def test_the_check_of_a_long_vector_has_values_in_both_ends(which):
    program = fixed_program("add", f"n={80 * 32 * 16 * 600}", HBM_PIM)
    assert check(program) == 2
    lost = np.flatnonzero(program.commands["op"] == Op.MAC)[which]
    with pytest.raises(ToleranceError, match="give 1,024 values"):
        check(replace(program, commands=np.delete(program.commands, lost)))


def test_a_winner_is_cached_by_its_target_too(monkeypatch):
    kernel = make_kernel("gemv", ["n=123,k=456"])
    first = compile_kernel(kernel, ATTACC).to_dict()
    monkeypatch.setattr("intarsia.pim.search.Search", None)
    assert compile_kernel(kernel, ATTACC).to_dict() == first
    with pytest.raises(TypeError):
        compile_kernel(kernel, changed(ATTACC, dram={"t_rp": 20}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y[n] = w[n,k] * x[k]", "must be summed"),
        ("y[n] += w[n,k] * x[k] + b[n]", "once for each k"),
        ("y[n] = a[n] * b[n] * c[n]", "two tensors at a time"),
        ("y[n] = exp(x[n])", "can't compute exp"),
        ("y[n] += relu(x[n,k])", "can't compute relu"),
        ("y[n] = x[n-1]", "not a sum of variables"),
        ("y[2*n] = x[n]", "variable of its own"),
        ("y[n] = y[n] + x[n]", "which it writes"),
        ("y[n] = x[n] + x[n,n]", "numbers of indices"),
        ("y[n] = 1e9 * x[n]", "too large for fp16"),
        ("y[n] = 1e-9 * x[n]", "too small for fp16"),
        ("y[n] = x[n, 99999999999999999999*n]", "has a number over"),
        ("y[n] = x[n] * n", "both a tensor and a variable"),
        ("y[n] = __import__('os').system('true')", "can't compute"),
        ("y[n] = " + "(" * 240 + "x[n]" + ")" * 240, "nested"),
        ("gemm", "Did you mean 'gemv'"),
    ],
    ids=lambda own: own[:24],
)
def test_a_bad_kernel_is_explained(text, message):
    with pytest.raises(InputError, match=message):
        make_kernel(text, {"n": 4, "k": 4})


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"xwnk0 2+-*/[](),.\0", "x[n]", "w[n,k]", "relu(", "1e400"]), max_size=7))
def test_any_text_is_compiled_or_refused(words):
    for start in ("y[n] = ", "y[n] += w[n,k] * "):
        try:
            kernel = make_kernel(start + "".join(words), dict.fromkeys("xwnk", 3))
        except InputError:
            continue
        assert compile_kernel(kernel, HBM2, exhaustive=True).parts[0].checked_groups
