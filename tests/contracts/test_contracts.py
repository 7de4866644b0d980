"""The contract language, the suite, and `intarsia check`."""

import ctypes
import json
import os
import re
import time
from pathlib import Path

import pytest
import torch
from helpers import command
from hypothesis import given, settings
from hypothesis import strategies as st

import intarsia
from intarsia.contracts.checker import calibrate
from intarsia.contracts.language import PARTS, built_in, parse
from intarsia.contracts.operations import OPERATIONS
from intarsia.contracts.protocol import passes_basic_test
from intarsia.contracts.subjects import Functions
from intarsia.files.functions import load_function
from intarsia.testing import assert_conforms

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/contracts.md").read_text()
EXAMPLE = re.search(r"```contract\n(.*?)```", MANUAL, re.DOTALL)[1]


def violations(report):
    return {
        (result.contract, found.operation): found for result in report.results for found in result.violations
    }


def test_the_suite_has_every_class_and_the_manual_every_name():
    counts = {"PRC": 4, "ORD": 3, "CMP": 3, "EXC": 2, "INT": 3}
    assert [c.identifier for c in built_in()] == [
        f"C-{family}-0{n + 1}" for family in counts for n in range(counts[family])
    ]
    assert all(len({op for op, _ in contract.scope}) > 2 for contract in built_in())
    assert [op for op in OPERATIONS if f"`{op}`" not in MANUAL] == []


def test_every_contract_calibrates():
    calibration = calibrate()
    assert calibration.passed, calibration
    subtle = [state for state in calibration.states if state.kernel == "subtle"]
    assert all(state.passes_basic_test and state.verdict == "violation" for state in subtle)
    assert len(subtle) == len(built_in())


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_a_backend_passes_every_contract(backend):
    report = intarsia.check(backends=backend)
    assert {result.verdict for result in report.results} == {"pass"}, report


def test_the_faults_of_real_runtimes_are_found():
    done = command(
        "check", "--backend", "openvino", "--contract", "C-EXC-02", "--contract", "C-INT-01", "--json"
    )
    found = {
        (r["contract"], v["operation"]): v
        for r in json.loads(done.stdout)["results"]
        for v in r["violations"]
    }
    assert done.returncode == 1
    assert found["C-INT-01", "sum"]["inputs"] == ["[[5000000000, 3000000000]]"]
    assert found["C-INT-01", "sum"]["expected"] == "8000000000"
    assert found["C-EXC-02", "embedding"]["signature"] == "index_accepted"
    for backend, op in (("openvino", "relu"), ("onnxruntime", "max")):
        lost = violations(intarsia.check(op=op, backends=backend, contracts="C-EXC-01"))["C-EXC-01", op]
        assert (lost.signature, lost.expected) == ("special_value_lost", "nan")


@pytest.mark.parametrize(
    "path", sorted((ROOT / "examples/incidents").glob("*.py")), ids=lambda path: path.stem
)
def test_an_incident_passes_a_basic_test_and_shows_its_signature(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    arguments = re.search(r"intarsia (check .*)", path.read_text())[1].split()
    done = command(*arguments)
    assert done.returncode == 1
    assert re.search(r"Signature: (\w+)", path.read_text())[1] in done.stdout
    assert passes_basic_test(Functions(lambda _: load_function(arguments[2])), arguments[4], "float32")


@pytest.mark.parametrize(
    ("kernel", "op", "contract", "signature"),
    [
        (lambda x: ctypes.string_at(0), "relu", "C-EXC-01", "crash"),
        (lambda x: os._exit(0), "relu", "C-EXC-01", "crash"),
        (lambda x: time.sleep(600), "relu", "C-EXC-01", "hang"),
        (lambda x: 1 / 0, "relu", "C-EXC-01", "raises"),
        (lambda x: None, "relu", "C-EXC-01", "raises"),
        (lambda x: x.relu().double(), "relu", "C-EXC-01", "wrong_type"),
        (lambda x: torch.where(x > 0, x, 0), "relu", "C-EXC-01", "special_value_lost"),
        (lambda x: x.square().mean(-1) - x.mean(-1).square(), "var", "C-PRC-02", "excess_rounding"),
        (lambda x: torch.zeros(len(x)), "sum", "C-ORD-01", "wrong_values"),
        (lambda x: x[:, :65_536].sum(-1) + x[:, 65_537:].sum(-1), "sum", "C-ORD-01", "order_dependent"),
        (lambda x, y: (x.double() + y.double()).long(), "add", "C-INT-01", "rounded_differently"),
        (lambda x: (x + 0.5).floor(), "round", "C-INT-03", "rounded_differently"),
    ],
)
def test_a_users_faulty_kernel_gets_its_verdict(kernel, op, contract, signature):
    dtype = "int64" if op == "add" else "float32"
    report = intarsia.check(kernel, op, contracts=contract, dtypes=dtype, timeout_s=3)
    assert [found.signature for found in violations(report).values()] == [signature]


def test_a_plain_sequential_sum_conforms():
    assert_conforms(lambda x: torch.from_numpy(x.numpy().cumsum(-1)[:, -1]), "sum")


def test_checking_goes_on_after_a_crash_and_the_helper_fails_the_test():
    def fragile(x):
        return os.abort() if x.isnan().any() else x.relu()

    with pytest.raises(AssertionError, match="SIGABRT"):
        assert_conforms(fragile, "relu")
    verdicts = [
        result.verdict for result in intarsia.check(fragile, "relu", contracts=["C-EXC", "C-CMP"]).results
    ]
    assert verdicts == ["violation", "pass"]


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [("", "", None), ("normal, large", "normal", "under-specified"), ("gamma(n + 16)", "0", "too strict")],
)
def test_a_users_contract_is_calibrated(tmp_path, old, new, problem):
    (path := tmp_path / "my.contract").write_text(EXAMPLE.replace(old, new), encoding="utf-16")
    (result,) = calibrate(path).to_dict()["results"]
    assert result["problem"] is None if problem is None else problem in result["problem"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("operations softmax", "operations sofmax", "line 2.*Did you mean 'softmax'"),
        ("dtypes float32", "dtypes int64", "line 2.*takes none of these dtypes"),
        ("finite(x)", "finite(result)", "line 3.*'result' means nothing here"),
        ("finite(x)", "__import__('os')", "line 3.*no function '__import__'"),
        ("finite(x)", "x.__class__", "line 3.*not allowed"),
        ("result >= 0 and abs(sum(result) - 1) <= tolerance", "true", "line 4.*no kernel could fail"),
        ("gamma(n + 16)", "gamma(n +", "line 5.*not a formula"),
        ("gamma(n + 16)", "abs(result)", "line 5.*'result' means nothing here"),
        ("oracle:", "orcale:", "line 6.*Did you mean 'oracle'"),
        ("oracle:        float64", "oracle: itself", "line 6.*needs a `vary`"),
        ("; shapes 1x2", "\n shapes 1by2", "line 8.*not a shape"),
        ("4x64", "99999x99999", "line 7.*elements"),
        ("signature:     overflow", "signature: overflow\nscope: x", "line 9.*exactly once"),
        *((f"{part}:", "#", f"line 1.*lacks its {part}") for part in PARTS),
    ],
)
def test_a_mistake_is_reported_with_its_line(old, new, message):
    with pytest.raises(intarsia.IntarsiaError, match=f"my.contract, {message}"):
        parse(EXAMPLE.replace(old, new), "my.contract")


@settings(max_examples=500)
@given(st.integers(0, len(EXAMPLE)), st.integers(0, 20), st.text("x1(),;:#\n -*e.\0é", max_size=6))
def test_the_parser_accepts_or_names_a_line(start, removed, inserted):
    try:
        assert parse(EXAMPLE[:start] + inserted + EXAMPLE[start + removed :], "f")[0].scope
    except intarsia.IntarsiaError as error:
        assert re.match(r"f, line \d+: ", str(error))
