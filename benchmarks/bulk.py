"""`intarsia run` from a file of lines to JSON Lines, against `encode` in Python on the same artifact.

    python benchmarks/bulk.py [--lines 100000] [--model ID] [--artifact FILE] [--json]

`run` takes all the lines, and a tenth of them to compare its memory. `encode` is timed on a tenth just before
the long run and on another just after, with its texts in memory and nothing to write.
"""

import argparse
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import workloads  # isort: skip
import numpy as np
from sentence_transformers import SentenceTransformer

import intarsia


def lines_of(count: int) -> list[str]:
    """Runs of real prose, as long as its sentences. Repeats would sort into batches with no padding."""
    sentences, chance = [sentence.split() for sentence in workloads.sentences()], random.Random(0)
    words = [word for sentence in sentences for word in sentence]
    starts = (chance.randrange(len(words)) for _ in range(count))
    return [" ".join(words[start : start + len(chance.choice(sentences))]) for start in starts]


def run(artifact: Path, lines: list[str], output: Path) -> dict[str, float]:
    """The memory is read from /proc, since `getrusage` would count this process's too."""
    (source := output.with_suffix(".txt")).write_text("\n".join(lines), encoding="utf-8")
    command = [sys.executable, "-m", "intarsia", "run", artifact, source, "-o", output]
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = 1024 * int(found[1])
            time.sleep(0.05)
    if process.returncode:
        sys.exit("`intarsia run` failed.")
    return {"lines": len(lines), "seconds": time.perf_counter() - started, "peak_bytes": peak}


def measure(model: str, artifact: Path, count: int, folder: Path) -> dict[str, Any]:
    lines, tenth, plain = lines_of(count), count // 10, SentenceTransformer(model, device="cpu")
    if not artifact.exists():
        intarsia.optimize(plain, samples=workloads.sentences()[:32], backends=["native"]).save(artifact)
    encoder, output = intarsia.load(artifact, model=plain), folder / "results.jsonl"

    def encode(texts: list[str]) -> tuple[np.ndarray, float]:
        started = time.perf_counter()
        return encoder.encode(texts), time.perf_counter() - started

    encode(lines[:64])
    # The first run builds the model for this machine, which would count towards the short run's memory.
    run(artifact, lines[:64], output)
    short = run(artifact, lines[:tenth], output)
    expected, before = encode(lines[:tenth])
    long = run(artifact, lines, output)
    _, after = encode(lines[-tenth:])
    with output.open() as file:
        actual = np.array([json.loads(line)["embedding"] for line in itertools.islice(file, tenth)])
        assert tenth + sum(1 for _ in file) == count
    rates = {
        "encode": 2 * tenth / (before + after),
        "run": count / long["seconds"],
        "run_once_started": (count - tenth) / (long["seconds"] - short["seconds"]),
    }
    return {
        "per_second": rates,
        "share_of_encode": rates["run"] / rates["encode"],
        "memory_ratio": long["peak_bytes"] / short["peak_bytes"],
        "difference": float(np.linalg.norm(actual - expected, axis=1).max()),
        "runs": [short, long],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--lines", type=int, default=100_000)
    parser.add_argument("--model", default=workloads.MINILM)
    parser.add_argument("--artifact", type=Path, help="The model's artifact. It is made if it is missing.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        artifact = options.artifact or Path(folder, "model.intarsia")
        found = measure(options.model, artifact, options.lines, Path(folder))
    if options.json:
        print(json.dumps({"machine": workloads.machine(), "figures": "measured", **found}, indent=2))
        return
    rates = found["per_second"]
    print(f"{options.model}, {options.lines:,} lines, measured on {workloads.machine()}")
    for key, name in (
        ("encode", "encode"),
        ("run", "run, whole command"),
        ("run_once_started", "run, once started"),
    ):
        print(f"  {name:<20} {rates[key]:5.0f}/s  {rates[key] / rates['encode']:4.0%}")
    peaks = " and ".join(f"{row['peak_bytes'] / 2**20:.0f} MiB for {row['lines']:,}" for row in found["runs"])
    print(f"  Peak memory is {peaks} lines: {found['memory_ratio']:.2f} times as much.")
    print(f"  The embeddings differ by at most {found['difference']:.1e}.")


if __name__ == "__main__":
    main()
