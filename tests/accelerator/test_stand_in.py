"""The stand-in must compute what the CPU does, and refuse what a GPU would get wrong."""

import copy
import io
import subprocess
import sys

import pytest
import stand_in
import torch
from torch import nn

only = pytest.mark.stand_in_only


def test_it_is_the_accelerator_here_and_in_a_child(device):
    code = "import torch; print(torch.accelerator.current_accelerator(check_available=True))"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert child.stdout.strip() == device.type != "cpu"


def test_a_model_trains_as_on_the_cpu(device):
    layers = [nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)]
    model, x = nn.Sequential(*layers).double(), torch.randn(2, 3, 10).double()
    moved = copy.deepcopy(model).to(device)
    model(x).sin().sum().backward()
    moved(x.to(device)).sin().sum().backward()
    for ours, theirs in zip(moved.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)
    torch.testing.assert_close(moved[1].running_mean.cpu(), model[1].running_mean)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_compute_as_on_the_cpu(device, kind):
    model, x = kind(4, 5).double(), torch.randn(3, 2, 4).double()
    wanted = model(x)[0]
    torch.testing.assert_close(model.to(device)(x.to(device))[0].cpu(), wanted)


def test_its_tensors_are_plain_ones_that_copy_save_and_export(device):
    model, x = nn.Linear(4, 4).to(device), torch.randn(3, 4, device=device)
    assert type(x) is torch.Tensor
    whole, row = copy.deepcopy([x, x[1]])
    row.zero_()
    assert not whole[1].any() and x[1].all()
    torch.save(x, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), x)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))
    with torch.autocast(device.type, torch.bfloat16):
        assert model(x).dtype == torch.bfloat16


def test_a_module_keeps_its_parameters_when_it_moves(device):
    weight = (model := nn.Linear(2, 2)).weight
    assert model.to(device).weight is weight and weight.device == device
    assert model.cpu().weight is weight and weight.is_cpu


def test_operands_from_two_devices_are_refused(device):
    x = torch.ones(3, device=device)
    assert (x * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2.0]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


def test_it_has_a_generator_of_its_own(device):
    module, ones = torch.get_device_module(device), torch.ones(64, device=device)
    on_cpu, state = torch.get_rng_state(), module.get_rng_state(device)
    first, second = nn.functional.dropout(ones), nn.functional.dropout(ones)
    module.set_rng_state(state, device)
    assert torch.equal(nn.functional.dropout(ones), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), on_cpu)


@only
def test_a_non_blocking_copy_arrives_only_when_waited_for(device):
    early = torch.ones(3, device=device).to("cpu", non_blocking=True)
    event = torch.accelerator.current_stream().record_event()
    late = torch.ones(3, device=device).to("cpu", non_blocking=True)
    assert early.isnan().all()
    event.synchronize()
    assert early.tolist() == [1, 1, 1] and late.isnan().all()


@only
def test_pinned_memory_must_not_change_under_a_copy(device):
    pinned = torch.ones(3).pin_memory()
    pinned.to(device, non_blocking=True)
    pinned.zero_()
    with pytest.raises(RuntimeError, match="a wait is missing"):
        torch.accelerator.synchronize()


@only
def test_streams_must_wait_for_each_other(device):
    x, main = torch.ones(3, device=device), torch.accelerator.current_stream()
    with torch.Stream(device) as side:
        with pytest.raises(RuntimeError, match="a wait is missing"):
            x + 1
        side.wait_stream(main)
        assert (x + 1).tolist() == [2, 2, 2]


@only
def test_memory_freed_under_another_stream_must_be_recorded(device):
    def use_aside(record):
        x, side = torch.ones(3, device=device), torch.Stream(device)
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            x.add_(1)
        if record:
            x.record_stream(side)
        del x
        torch.ones(3, device=device)

    use_aside(record=True)
    with pytest.raises(RuntimeError, match="record_stream"):
        use_aside(record=False)


@only
def test_transfers_and_waits_are_counted(device):
    x = torch.ones(4).to(device, non_blocking=True) * 2
    assert (stand_in.counts().bytes_to_device, stand_in.counts().synchronizations) == (16, 0)
    before = stand_in.counts()
    x.sum().item(), x[x > 0], x.cpu()
    since = stand_in.counts() - before
    assert (since.to_device, since.to_host, since.synchronizations) == (0, 1, 3)


@only
def test_memory_can_run_out(device):
    stand_in.limit_memory(6000)
    x = torch.ones(1000, device=device)
    with pytest.raises(torch.OutOfMemoryError):
        x + 1
    del x
    assert torch.ones(1000, device=device).sum() == 1000


@only
@pytest.mark.parametrize("look_up", [nn.functional.embedding, lambda ids, table: table[ids]])
def test_an_index_out_of_range_ends_the_device(device, look_up):
    table = torch.ones(3, 2, device=device)
    with pytest.raises(torch.AcceleratorError, match="device-side assert"):
        look_up(torch.tensor([3], device=device), table)
    with pytest.raises(torch.AcceleratorError):
        table + 1
    assert stand_in.is_dead()
    stand_in.reset()
    assert table.sum() == 6
