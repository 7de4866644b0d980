"""What each of two ranks runs for `test_pipeline_on_device.py`."""

import datetime
import random
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import pytest
import torch.distributed as dist
from pipelines import random_plan
from training import assert_same_change, load, make_steps, train_plainly

import intarsia
from intarsia.hardware.accelerators import choose_device

# The tied table is on both ranks, and every result crosses between them.
PLAN = {
    "stages": [{"layers": [layer, layer + 1], "device": layer % 2} for layer in range(4)],
    "order": [
        ["0F0", "0F1", "2F0", "2F1", "2B0", "2B1", "0B0", "0B1"],
        ["1F0", "1F1", "3F0", "3B0", "3F1", "3B1", "1I0", "1I1", "1W0", "1W1"],
    ],
}


def train(source, output, plan, device, precision):
    steps, expected = make_steps(3), load(source)
    with intarsia.PipelineTrainer(
        source, plan, 1e-3, device=device, precision=precision, timeout_s=60
    ) as trainer:
        losses = [trainer.step(batches) for batches in steps]
        trainer.save(output)
    assert losses == pytest.approx(train_plainly(expected, steps, lr=1e-3), rel=1e-4)
    assert_same_change(load(output), expected, load(source), tolerance=1e-2)
    print("passed", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    source, folder, shared = Path(sys.argv[1]), Path(sys.argv[2]), choose_device(None)
    train(source, folder / "shared", PLAN, shared, "fp32")
    train(source, folder / "random", random_plan(random.Random(1), 4, 2, 2), shared, "fp32")
    # With a rank on the CPU, the default precision is fp32 for all.
    train(source, folder / "mixed", PLAN, "cpu" if dist.get_rank() else shared, None)
    dist.destroy_process_group()
