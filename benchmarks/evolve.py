"""`intarsia evolve` on the example problems, and its winners in a recommendation model.

python benchmarks/evolve.py problems [NAME ...]
python benchmarks/evolve.py dlrm    # after the two dlrm problems
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def problems(names):
    speedups = []
    for path in [EXAMPLES / f"problems/{name}.py" for name in names] or sorted(
        EXAMPLES.glob("problems/*.py")
    ):
        with tempfile.TemporaryDirectory() as folder:
            started = time.monotonic()
            command = [
                sys.executable,
                "-m",
                "intarsia",
                "evolve",
                path,
                "--budget",
                "60",
                "-o",
                folder,
                "--json",
            ]
            facts = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
        is_own = facts.get("correct") and not facts["pytorch_operators"]
        speedups.append(facts["speedup"] if is_own else 0)
        details = {
            key: facts.get(key)
            for key in ("speedup_interval", "latency_ms", "baselines_ms", "kernels", "failed_kernels")
        }
        details = json.loads(json.dumps(details), parse_float=lambda text: round(float(text), 2))
        print(
            f"{path.stem:<26} {speedups[-1]:5.2f} in {time.monotonic() - started:3.0f} s",
            *details.values() if is_own else [facts],
            flush=True,
        )
    for bar in (0, 1, 1.5, 2):
        print(f"fast_{bar}: {sum(own > bar for own in speedups)} of {len(speedups)}")
    print(f"geometric mean of the correct ones: {statistics.geometric_mean(filter(None, speedups)):.2f}")


def dlrm(_):
    os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import torch

    import intarsia
    from intarsia import backends
    from intarsia.timing import race

    build = runpy.run_path(EXAMPLES / "dlrm.py")["build"]
    (model, inputs), samples = build(), [build()[1] for _ in range(4)]
    plans = {
        name: intarsia.optimize(model, inputs, samples=samples, backends=named)
        for name, named in (("with", None), ("without", backends.names()))
    }
    with torch.no_grad():
        result = race({name: partial(own, *inputs) for name, own in {**plans, "eager": model}.items()}, 5)
    for name, own in plans.items():
        print(f"{name} evolved kernels:\n{own.plan}")
    for name in ("without", "eager"):
        print(name, result.latency_ms(name), "ms; speed-up:", result.speedup("with", over=name))


if __name__ == "__main__":
    parts = {"problems": problems, "dlrm": dlrm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*", metavar="NAME")
    given = parser.parse_args()
    parts[given.part](given.names)
