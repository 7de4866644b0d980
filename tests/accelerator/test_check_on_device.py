"""`intarsia check` on an accelerator. The kernels are at the top level, where a worker can import them."""

import json
import os
import time

import pytest
import torch
from evolving import EXAMPLES
from helpers import command

import intarsia
from intarsia.contracts.protocol import DEVICE_LOST


def softmax_only_on_the_device(x):
    assert not x.is_cpu
    return x.softmax(-1)


def lookup_that_wraps_negatives(indices, table):
    return torch.nn.functional.embedding(torch.where(indices < 0, 0, indices), table)


def relu_that_ends_the_device_on_subnormals(x):
    if x.abs().max() < 1e-30:
        x.gather(1, torch.full(x.shape, 10**6, device=x.device))
    return x.relu()


def relu_that_crashes_or_hangs(x):
    if x.abs().max() < 1e-30:
        os.abort()
    if x.isnan().any():
        time.sleep(600)
    return x.relu()


def verdicts(report):
    return {result.contract: result.signatures or result.verdict for result in report.results}


def test_eager_runs_on_the_accelerator_and_native_on_the_cpu_and_both_say_so(device):
    flags = ("check", "--backend", "eager,native", "--contract", "C-INT-01", "--op", "add")
    done = command(*flags, "--json")
    assert done.returncode == 0, done.stderr
    facts = json.loads(done.stdout)
    assert facts["device"] == str(device)
    assert [(r["device"], r["verdict"]) for r in facts["results"]] == [(str(device), "pass"), ("cpu", "pass")]
    refused = command(*flags, "--device", device)
    assert refused.returncode == 2 and f"native doesn't run on {device}" in refused.stderr


def test_an_assert_on_the_device_is_an_error_and_every_case_still_runs(device):
    report = intarsia.check(op="embedding", backends="eager", contracts="C-EXC-02", device=device)
    (passed,) = report.results[0].passed
    assert passed.cases >= 6 and passed.reason == DEVICE_LOST and DEVICE_LOST in str(report)
    # The index past the end comes first, and ends the device.
    report = intarsia.check(lookup_that_wraps_negatives, "embedding", contracts="C-EXC-02", device=device)
    (found,) = report.results[0].violations
    assert (found.signature, found.cases, found.inputs[0]) == ("index_accepted", 2, "[-1]")


def test_a_lost_device_spoils_no_later_verdict(device):
    contracts = ["C-PRC-03", "C-PRC-04", "C-CMP-03"]
    report = intarsia.check(
        relu_that_ends_the_device_on_subnormals, "relu", contracts=contracts, device=device
    )
    assert verdicts(report) == {"C-PRC-03": ["raises"], "C-PRC-04": "pass", "C-CMP-03": "pass"}


def test_checking_goes_on_after_a_crash_and_a_hang(device):
    contracts = ["C-PRC-03", "C-EXC-01", "C-CMP-03"]
    report = intarsia.check(
        relu_that_crashes_or_hangs, "relu", contracts=contracts, timeout_s=15, device=device
    )
    assert verdicts(report) == {"C-PRC-03": ["crash"], "C-EXC-01": ["hang"], "C-CMP-03": "pass"}


def test_a_kernel_gets_tensors_on_the_device_although_this_process_has_used_it(device):
    torch.ones(1, device=device).item()
    report = intarsia.check(softmax_only_on_the_device, "softmax", device=device)
    assert report.passed and verdicts(report)["C-CMP-03"] == "pass", report
    assert verdicts(report)["C-CMP-02"] == "unsupported"
    with pytest.raises(intarsia.IntarsiaError, match="top level of a module"):
        intarsia.check(lambda x: x, "relu", device=device)


def test_an_incident_in_a_file_shows_its_signature(device):
    kernel = f"{EXAMPLES}/incidents/narrow_accumulator.py:matmul"
    report = intarsia.check(kernel, "matmul", contracts="C-PRC-01", device=device)
    assert verdicts(report) == {"C-PRC-01": ["excess_rounding"]}


def test_a_file_that_checks_itself_on_import_is_refused(device, tmp_path):
    (path := tmp_path / "endless.py").write_text(
        f"import intarsia, torch\nrelu = torch.relu\n"
        f"intarsia.check(relu, 'relu', contracts='C-PRC-03', device='{device}')"
    )
    with pytest.raises(intarsia.IntarsiaError, match="starts a check whenever it is imported"):
        intarsia.check(f"{path}:relu", "relu", contracts="C-PRC-03", device=device)


@pytest.mark.gpu
def test_inductor_compiles_for_the_gpu(device):
    report = intarsia.check(op="mul_softmax", backends="inductor", device=device)
    assert verdicts(report) == {"C-CMP-01": "pass"}, report
