"""How long `intarsia run` takes to answer one text, from the start of its process to its end.

    python benchmarks/quick_start.py ARTIFACT [--rounds 9] [--json]

The artifact is a text model's, with all its pieces on `native`. A first run warms the cache.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

TEXT = "How long does it take to get a first answer?"
HEAVY = ("torch", "transformers", "sentence_transformers")


def measure(artifact: Path, rounds: int = 9) -> dict[str, Any]:
    """`first_s` includes making the build, unless the cache had it. `imports` should be empty."""

    def run(*flags: str) -> tuple[float, str]:
        command = [sys.executable, *flags, "-m", "intarsia", "run", str(artifact), TEXT]
        started = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"`intarsia run` failed: {done.stderr}")
        return time.perf_counter() - started, done.stderr

    first, *warm = (run()[0] for _ in range(1 + rounds))
    imported = re.findall(r"(?m)\| +(\w+)$", run("-X", "importtime")[1])
    return {
        "first_s": first,
        "median_s": statistics.median(warm),
        "slowest_s": max(warm),
        "imports": [name for name in HEAVY if name in imported],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    found = measure(options.artifact, options.rounds)
    if options.json:
        print(json.dumps({"figures": "measured", **found}, indent=2))
        return
    print(f"The first run took {found['first_s']:.2f} s.")
    print(f"Later ones took a median of {found['median_s']:.2f} s, and at most {found['slowest_s']:.2f} s.")
    print(f"Of {', '.join(HEAVY)}, they import {', '.join(found['imports']) or 'none'}.")


if __name__ == "__main__":
    main()
