"""Embed a file of lines with Ray Data, on two workers of this machine.

    pip install "ray[data]"
    python examples/ray_embeddings.py lines.txt embeddings/ [--model ID] [--budget SECONDS]

The model is optimized once, here. Ray pickles it, so each worker gets its artifact and searches for nothing.
To outgrow the machine, call `ray.init(address=...)` in the place of `private_ray`, and name shared storage.
"""

import argparse
import contextlib
import itertools
import os
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

WORKERS = 2


class Embed:
    """Ray makes one of these in each worker."""

    def __init__(self, encoder: Any) -> None:
        self.encoder = encoder

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        embeddings = self.encoder.encode(list(batch["text"]))
        return {"text": batch["text"], "embedding": embeddings, "worker": [os.getpid()] * len(embeddings)}


def embed(ray: Any, encoder: Any, lines: Path, output: Path, threads: int) -> None:
    # Ray gives a worker as many threads as it has CPUs.
    texts = ray.data.read_text(str(lines.absolute())).repartition(4 * WORKERS)
    texts.map_batches(
        Embed,
        fn_constructor_args=(encoder,),
        batch_size=256,
        num_cpus=threads,
        compute=ray.data.ActorPoolStrategy(size=WORKERS, max_tasks_in_flight_per_actor=1),
    ).write_parquet(str(output.absolute()))


@contextlib.contextmanager
def private_ray(cpus: int) -> Iterator[Any]:
    """A Ray that listens on loopback alone, has no dashboard, and contacts nobody."""
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    with tempfile.TemporaryDirectory() as home:
        # Even with its statistics off, Ray asks the clouds' metadata services where it runs, unless the
        # home folder has this file. Packages and caches stay where they are.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
        os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        os.environ["HOME"] = home
        import ray

        with ray.init(address="local", num_cpus=cpus, include_dashboard=False):
            yield ray


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("lines", type=Path)
    parser.add_argument("output", type=Path, help="A folder for Parquet files.")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--budget", type=float, default=60, metavar="SECONDS")
    options = parser.parse_args()
    import torch
    from sentence_transformers import SentenceTransformer

    import intarsia

    with options.lines.open(encoding="utf-8") as file:
        samples = [line.strip() for line in itertools.islice(file, 32)]
    # The plan is made for the threads that a worker will have.
    torch.set_num_threads(threads := max(1, torch.get_num_threads() // WORKERS))
    plain = SentenceTransformer(options.model, device="cpu")
    encoder = intarsia.optimize(plain, samples=samples, budget_s=options.budget)
    # One more for the tasks that read and write.
    with private_ray(WORKERS * threads + 1) as ray:
        embed(ray, encoder, options.lines, options.output, threads)


if __name__ == "__main__":
    main()
