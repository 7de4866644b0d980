"""`intarsia ptx`, on what nvcc makes of the kernels in `data/kernels.cu`."""

import contextlib
import itertools
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import command, command_json
from hypothesis import given, settings
from hypothesis import strategies as st

import intarsia
from intarsia.placement.ptx.analysis import Accesses, analyse
from intarsia.placement.ptx.launches import Launch, Launches, dependencies
from intarsia.placement.ptx.parsing import parse

SOURCE = Path(__file__).parents[1] / "data" / "kernels.cu"
EXPECTED = {
    name: [list(map(int, own.split())) for own in listed]
    for *listed, name in re.findall(
        r"// reads(.*); writes(.*); unknown(.*)\nKERNEL (\w+)", SOURCE.read_text()
    )
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    paths = {flag: tmp_path_factory.mktemp("ptx") / "kernels.ptx" for flag in ("-O3", "-lineinfo", "-G")}
    for flag, path in paths.items():
        subprocess.run(["nvcc", "-ptx", "-arch=sm_90", flag, SOURCE, "-o", path], check=True)
    return paths


@pytest.mark.parametrize("flag", ["-O3", "-lineinfo"])
def test_each_kernels_accesses_are_found_exactly(compiled, flag):
    kernels = command_json("ptx", compiled[flag])["kernels"]
    assert {name: [own["reads"], own["writes"], own["unknown"]] for name, own in kernels.items()} == EXPECTED
    assert [name for name, own in kernels.items() if own["indirect"]] == [
        "pointer_table",
        "pointer_in_halves",
    ]
    assert kernels["counts"]["variables_written"] == ["counter"]


def test_a_debug_build_misses_no_access(compiled):
    for name, own in analyse(parse(compiled["-G"].read_text(), "")).items():
        assert set(own.reads) >= set(EXPECTED[name][0]) and set(own.writes) >= set(EXPECTED[name][1]), name


def test_what_goes_to_code_elsewhere_is_unknown():
    text = """.version 8.0 .target sm_80 .address_size 64
    .extern .func elsewhere(.param .b64 p);
    .visible .entry k(.param .u64 a, .param .u64 b) {
        ld.param.u64 %rd1, [a]; ld.param.u64 %rd2, [b];
        { .param .b64 param0; st.param.b64 [param0+0], %rd1; call.uni elsewhere, (param0); }
        loop: @!%p1 st.global.v2.f32 [%rd2+8], {%f1, %f2};
    }"""
    (kernel,) = analyse(parse(text, "")).values()
    assert (kernel.reads, kernel.writes, kernel.unknown, kernel.indirect) == ([0], [0, 1], [0], True)


@settings(max_examples=60)
@given(st.data())
def test_damaged_ptx_is_read_or_refused(compiled, data):
    text = compiled["-O3"].read_text()[:6000]
    start = data.draw(st.integers(0, len(text)))
    damaged = text[:start] + data.draw(st.text("{}[](),;.@%a1 ", max_size=4)) + text[start + 9 :]
    with contextlib.suppress(intarsia.IntarsiaError):
        kernels = analyse(parse(damaged[: damaged.rfind("\n}") + 2], "k.ptx"))
        assert all(index < own.parameters for own in kernels.values() for index in own.reads + own.writes)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abc"), st.booleans()), max_size=8))
def test_launches_are_ordered_exactly_when_they_conflict(listed):
    kernels = {str(own): Accesses(2, [0], [1], [], own, [], []) for own in (False, True)}
    launches = [Launch(kernel=str(indirect), args=[read, written]) for read, written, indirect in listed]
    edges = {(edge.start, edge.end) for edge in dependencies(Launches(launches=launches), kernels)}
    conflicts = {
        (i, j)
        for (i, first), (j, second) in itertools.combinations(enumerate(listed), 2)
        if first[1] in second[:2] or second[1] == first[0] or first[2] or second[2]
    }
    assert edges <= conflicts
    for middle in range(len(listed)):
        edges |= {(i, j) for i, m in edges if m == middle for n, j in edges if n == middle}
    assert edges >= conflicts


def test_launches_with_times_are_placed(compiled, tmp_path):
    launches = [
        {"kernel": "add", "args": ["a", "b", "c", 9], "ms": {"old": 1, "new": 5}},
        {"kernel": "vectors", "args": ["a", "c"], "ms": {"old": 9, "new": 1}},
    ]
    (path := tmp_path / "launches.json").write_text(
        json.dumps({"launches": launches, "buffers": {"c": 25e6}})
    )
    result = command_json("ptx", compiled["-O3"], "--launches", path)
    assert [(edge["buffer"], edge["kind"]) for edge in result["edges"]] == [
        ("a", "write after read"),
        ("c", "read after write"),
    ]
    assert result["placement"]["devices"] == ["old", "new"]
    assert result["placement"]["ms"] == pytest.approx(3.04)
    path.write_text(json.dumps([{"kernel": "ad", "args": []}]))
    assert "Did you mean 'add'" in command("ptx", compiled["-O3"], "--launches", path).stderr


def test_other_text_is_refused():
    done = command("ptx", SOURCE)
    assert done.returncode == 2 and "nvcc -ptx" in done.stderr
