"""Everything that needs a GPU, with no network, and a report to attach to a bug.

    python benchmarks/gpu_check.py [PART ...] [-o gpu-report.txt]

Each part ends within 10 minutes, and all of them within 35. With no GPU they run on the tests' stand-in, at
small sizes.
"""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
PART_S, TOTAL_S = 570, 35 * 60
PACKAGES = "torch triton transformers onnxruntime onnxruntime-gpu torch-tensorrt liger-kernel"


def parts(has_gpu: bool) -> dict[str, str]:
    """Each one's arguments to Python."""
    workers = min(len(os.sched_getaffinity(0)), 12)
    found = {"tests": f"-m pytest --accelerator --quiet --tb=short --show-capture=no -n {workers}"}
    evolve = "benchmarks/evolve.py problems {} --target triton --eager-only --budget 20"
    if not has_gpu:
        return found | {
            "optimize": "benchmarks/gpu.py --small --together --budget 10 --rounds 3",
            "finetune": "benchmarks/finetune_gpu.py --small",
            "evolve": evolve.format("op_softmax --set batch_size=4 --set width=64"),
            "check": "-m intarsia check --backend eager --op softmax",
        }
    return found | {
        "encoders": "benchmarks/gpu.py --together minilm-1x128 bert-base-32x128",
        "vision": "benchmarks/gpu.py --together resnet-50-8 vit-base-8",
        "decoders": "benchmarks/gpu.py --together --budget 240 gpt2-1x256 qwen2-0.5b-1x512",
        "finetune": "benchmarks/finetune_gpu.py",
        "evolve": evolve.format("op_softmax chain_rms_norm"),
        "check": "-m intarsia check --backend eager --dtype float32,float16,int64",
    }


def describe_machine(has_gpu: bool) -> str:
    from intarsia.hardware.accelerators import choose_device, device_key

    lines = [
        device_key(choose_device(None))
        if has_gpu
        else "There is no GPU here, so this runs on a stand-in, at small sizes. Its times mean nothing.",
        f"{platform.platform()}, Python {platform.python_version()}, {len(os.sched_getaffinity(0))} cores",
    ]
    for name in PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            lines.append(f"{name} {importlib.metadata.version(name)}")
    return "\n".join(lines)


def run(arguments: str, seconds: float) -> tuple[str, str]:
    """The outcome, and the output. Progress and tracebacks are kept only if it fails."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, *arguments.split()]
        process = subprocess.Popen(command, stdout=output, stderr=log, cwd=ROOT, start_new_session=True)
        try:
            outcome = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "TIMED OUT"
        finally:
            # Its workers would keep the GPU's memory.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        log.seek(0)
        return outcome, output.read() + log.read() * (outcome != "passed")


def main() -> None:
    has_gpu = torch.accelerator.is_available()
    known = parts(has_gpu)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(known))
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-report.txt"))
    options = parser.parse_args()
    if unknown := set(options.parts) - known.keys():
        parser.error(f"there is no part {min(unknown)!r} here: choose from {', '.join(known)}")
    paths = [ROOT / "src", *[ROOT / "tests/accelerator/plugin"] * (not has_gpu), os.environ.get("PYTHONPATH")]
    sys.path.insert(0, str(paths[0]))
    print(machine := describe_machine(has_gpu), end="\n\n", flush=True)
    summary, details, ends, passed = [], [], time.monotonic() + TOTAL_S, True
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            PYTHONPATH=os.pathsep.join(map(str, filter(None, paths))),
            INTARSIA_CACHE_DIR=f"{folder}/cache",
            INTARSIA_DATA_DIR=f"{folder}/data",
            HF_HUB_OFFLINE="1",
            OMP_WAIT_POLICY="passive",
            PYTHONUNBUFFERED="1",
        )
        for name in options.parts or known:
            started = time.monotonic()
            outcome, output = run(known[name], min(PART_S, ends - started))
            passed &= outcome == "passed"
            summary.append(f"{name:<10} {outcome} in {time.monotonic() - started:.0f} s")
            details.append(f"== {name}: python {known[name]}\n\n{output.strip()}")
            print(summary[-1], flush=True)
            report = "\n\n".join([machine, "\n".join(summary), *details]) + "\n"
            options.output.write_text(report.replace(str(ROOT), ".").replace(f"{Path.home()}/", "~/"))
    print(f"\nThe report is in {options.output}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
