"""The generator's Triton on a GPU, against float64 on the CPU."""

import random

import pytest
import torch
from evolving import BAGS, EXAMPLES, captured, example, generated, problem

from intarsia.evolve.runner import tensors_in
from intarsia.native.codegen.tuning import OPTIONS, likeness

pytestmark = pytest.mark.gpu
NAMES = sorted(path.stem for path in EXAMPLES.glob("problems/*.py"))
SIZES = {"net_small_unet": {"size": 12}, "net_lstm": {"length": 3}}


def faults(script, device, folder, choose=None):
    task, cases = captured(script)
    if task.loops is None:
        pytest.skip(f"With this PyTorch, the generator declines it: {task.unsupported}")
    schedule = {
        likeness(nest, task.loops): {knob: choose(values) for knob, values in OPTIONS.items()}
        for nest in (task.loops.nests if choose else ())
    }
    model = generated(task, schedule, "triton", folder / "solution.py").to(device)
    smallest = 1 if cases.groups and len(task.sizes) == len(cases.groups) and choose else 0
    found = {}
    for case in cases.at(smallest, every_kind=True):
        results = tensors_in(model(*(given.to(device) for given in case.inputs)))
        found[str(case)] = case.answer.fault([result.cpu() for result in results])
    return {case: fault for case, fault in found.items() if fault}


@pytest.mark.parametrize("name", NAMES)
def test_each_example_is_right_on_every_kind_of_input(name, device, tmp_path):
    assert not faults(example(name, **SIZES.get(name, {})), device, tmp_path)


@pytest.mark.parametrize("name", ["op_matmul", "op_conv2d", "op_cumsum", "op_layer_norm", "op_sum_middle"])
def test_other_schedules_are_right_at_another_shape(name, device, tmp_path):
    assert not faults(example(name, width=300), device, tmp_path, random.Random(name).choice)


def test_an_index_out_of_range_raises_and_leaves_the_gpu_usable(device, tmp_path):
    model = generated(captured(BAGS)[0], {}, "triton", tmp_path / "bags.py").to(device)
    with pytest.raises(IndexError):
        model(torch.full([30], 2**32, device=device), torch.tensor([0, 4, 4, 11, 29], device=device))
    assert not faults(BAGS, device, tmp_path)


def test_a_tensor_may_have_more_elements_than_32_bits_count(device, tmp_path):
    if torch.accelerator.get_memory_info(device)[0] < 8 * 2**30:
        pytest.skip("needs 8 GiB")
    task, _ = captured(problem("~x", inputs="torch.rand(batch_size, width) > 0.5"))
    given = torch.zeros(2**16 + 1, 2**15, dtype=torch.bool, device=device)
    given[-1, -3] = True
    result = generated(task, {}, "triton", tmp_path / "solution.py")(given)
    assert result[:-1].all() and torch.equal(result[-1], ~given[-1])
    del given, result
    torch.accelerator.empty_cache()
