"""What `intarsia optimize` itself costs: time, peak memory and the artifact's size.

    python benchmarks/cost.py [--model MODEL] [--json]    cold and warm caches, loading, and `--help`
    python benchmarks/cost.py --large [--json]            a model with over 2 GB of weights

Memory is the peak resident size of the process and its children together, sampled every 50 ms on Linux.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

INTARSIA = [sys.executable, "-m", "intarsia"]
_LOAD_AND_CALL = """
import json, re, sys, time
import torch, intarsia.api.loader
from intarsia.hf.sources import load_source

source, example = sys.argv[1:]
inputs = torch.load(example)
started = time.perf_counter()
model = intarsia.load(source) if source.endswith(".intarsia") else load_source(source).model
seconds = time.perf_counter() - started
with torch.no_grad():
    model(**inputs)
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps({"seconds": seconds, "peak_bytes": 1024 * int(peak)}))
"""


def large() -> Any:
    """16 residual blocks, with 2.15 GB of weights in all."""
    import torch

    class Block(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm, self.up, self.down = (
                torch.nn.LayerNorm(2048),
                torch.nn.Linear(2048, 8192),
                torch.nn.Linear(8192, 2048),
            )

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x + self.down(torch.nn.functional.gelu(self.up(self.norm(x))))

    torch.manual_seed(0)
    return torch.nn.Sequential(*(Block() for _ in range(16))).eval(), (torch.randn(8, 2048),)


def resident_bytes(pid: int) -> int:
    total = 0
    # A compiler's process may end at any moment.
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        total = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(resident_bytes(int(child)) for child in children.read_text().split())
    return total


def run(command: list[str], cache: str) -> tuple[dict[str, float], str]:
    environment = os.environ | {
        "INTARSIA_CACHE_DIR": cache,
        "INTARSIA_DATA_DIR": cache,
        "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor",
        "TMPDIR": cache,
    }
    with tempfile.TemporaryFile("w+") as output:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, stdout=output, env=environment)
        while process.returncode is None:
            peak = max(peak, resident_bytes(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
        seconds = time.perf_counter() - started
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed")
        output.seek(0)
        return {"seconds": seconds, "peak_bytes": peak}, output.read()


def compare_loading(model: str, artifact: str, cache: str) -> dict[str, dict[str, float]]:
    """Each in a new process, which then makes one call. The seconds are those of the loading alone."""
    import torch

    from intarsia.api.jobs import job_from_source
    from intarsia.hf.sources import load_source

    torch.save(job_from_source(load_source(model), []).calls[0], f"{cache}/example.pt")
    steps = {}
    for name, source in (("load the artifact", artifact), ("load the eager model", model)):
        steps[name], printed = run(
            [sys.executable, "-c", _LOAD_AND_CALL, source, f"{cache}/example.pt"], cache
        )
        steps[name] |= json.loads(printed)
    return steps


def weight_bytes(model: str) -> int:
    from intarsia.hf.sources import load_source

    return sum(parameter.nbytes for parameter in load_source(model).model.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--tolerance", default="1e-3")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    model = f"{__file__}:large" if options.large else options.model
    # This also downloads the model, which is not part of the cost.
    weights, steps = weight_bytes(model), {}
    with tempfile.TemporaryDirectory() as cache:
        artifact = f"{cache}/model.intarsia"
        optimize = [*INTARSIA, "optimize", model, "-o", artifact, "--tolerance", options.tolerance, "--json"]
        steps["optimize, cold cache"], printed = run(optimize, cache)
        steps["optimize, warm cache"], _ = run(optimize, cache)
        steps |= compare_loading(model, artifact, cache)
        steps["--help"], _ = run([*INTARSIA, "--help"], cache)
    plan = json.loads(printed)
    if options.json:
        print(json.dumps({"model": model, "weight_bytes": weights, "steps": steps, "plan": plan}, indent=2))
        return
    print(f"{model}: {weights / 1e9:.3f} GB of weights, measured on {plan['machine']}")
    for name, step in steps.items():
        peak = step["peak_bytes"]
        print(f"  {name:<22} {step['seconds']:7.2f} s  {peak / 1e9:5.2f} GB  {peak / weights:5.2f} x weights")
    print(f"  the artifact is {plan['artifact_bytes'] / weights:.3f} times the weights")
    print(
        f"  the plan takes {plan['latency_ms']:.1f} ms with error {plan['error']:.1e}; "
        f"eager takes {plan['baselines_ms']['eager']:.1f} ms"
    )


if __name__ == "__main__":
    main()
