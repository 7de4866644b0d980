"""`intarsia evolve` on the example problems, and its winners in a recommendation model.

python benchmarks/evolve.py problems [NAME ...] [--json] [flags of the command, such as --budget 10]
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


def problems(names, flags, as_json):
    """The `flags` go to `intarsia evolve`. Gives whether each search found a correct kernel."""
    results = []
    for path in [EXAMPLES / f"problems/{name}.py" for name in names] or sorted(
        EXAMPLES.glob("problems/*.py")
    ):
        with tempfile.TemporaryDirectory() as folder:
            started = time.monotonic()
            command = [sys.executable, "-m", "intarsia", "evolve", path, *flags, "-o", folder, "--json"]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
        facts = json.loads(done.stdout) if done.stdout else {"error": done.stderr[-2000:]}
        facts.pop("files", None)
        results.append({"problem": path.stem, "seconds": time.monotonic() - started, **facts})
        print(_line(results[-1]), file=sys.stderr if as_json else sys.stdout, flush=True)
    speedups = [facts["speedup"] for facts in results if facts.get("speedup")]
    mean = statistics.geometric_mean(speedups) if speedups else None
    if as_json:
        print(json.dumps({"results": results, "geometric_mean": mean, "figures": "measured"}, indent=2))
    elif speedups:
        for bar in (0, 1, 1.5, 2):
            print(f"fast_{bar}: {sum(speedup > bar for speedup in speedups)} of {len(results)}")
        print(f"geometric mean of the correct ones: {mean:.2f}")
    return all(facts.get("correct") for facts in results)


def _line(facts):
    head = f"{facts['problem']:<26} {facts.get('speedup') or 0:5.2f} in {facts['seconds']:3.0f} s"
    if not facts.get("speedup"):
        return f"{head} {facts.get('error') or facts['reason']}"
    keys = ("speedup_interval", "latency_ms", "baselines_ms", "kernels", "failed_kernels")
    details = json.loads(
        json.dumps([facts[key] for key in keys]), parse_float=lambda text: round(float(text), 3)
    )
    return " ".join(map(str, (head, *details)))


def dlrm():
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("problems", "dlrm"))
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--json", action="store_true")
    given, flags = parser.parse_known_args()
    if given.part == "dlrm":
        dlrm()
    elif not problems(given.names, flags, given.json):
        sys.exit(1)
