"""The fleet's planner: its time, gap, memory and baselines, and replays of real traces.

DATA is a folder with `models/`, `prices/aws_us_east_1_on_demand.csv`, `traces/` and `helix_cluster.json`.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from intarsia.fleet import best_layout
from intarsia.fleet.inputs.traces import random_trace
from intarsia.fleet.planner.replicas import BASELINES, Planner
from intarsia.fleet.scenario import read_scenario
from intarsia.fleet.simulator.simulation import Simulation, traces_of
from intarsia.fleet.sizing import make_plan

MODELS = [
    ("Qwen--Qwen3-8B", 40, 900, 50),
    ("microsoft--phi-4", 20, 1200, 60),
    ("openai--gpt-oss-20b", 40, 900, 40),
    ("Qwen--Qwen3-32B", 15, 1500, 80),
    ("openai--gpt-oss-120b", 15, 1500, 60),
    ("meta-llama--Meta-Llama-3.1-70B", 8, 1800, 120),
]
TYPES = [
    "g4dn.xlarge",
    "g4dn.12xlarge",
    "g5.xlarge",
    "g5.12xlarge",
    "g5.48xlarge",
    "g6.xlarge",
    "g6.12xlarge",
    "g6.48xlarge",
    "g6e.xlarge",
    "g6e.4xlarge",
    "g6e.12xlarge",
    "g6e.48xlarge",
    "g7e.2xlarge",
    "g7e.12xlarge",
    "g7e.24xlarge",
    "p4d.24xlarge",
    "p4de.24xlarge",
    "p5.4xlarge",
    "p5.48xlarge",
    "p5en.48xlarge",
]
# The other two regions are made up: the same instances at higher prices.
REGIONS = {"us-east-1": 1.0, "second": 1.06, "third": 1.15}


def write_prices(data: Path, folder: Path) -> dict[str, int]:
    """Returns each type's count of GPUs."""
    with (data / "prices" / "aws_us_east_1_on_demand.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["instance_type"] in TYPES]
    with (folder / "prices.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        for region, factor in REGIONS.items():
            writer.writerows(
                row | {"region": region, "usd_per_hour": float(row["usd_per_hour"]) * factor} for row in rows
            )
    return {row["instance_type"]: int(row["gpu_count"]) for row in rows}


def write_fleet(data: Path, path: Path, load: float, gpus_in_stock: int | None, gpus: dict[str, int]) -> Path:
    models = [
        {
            "name": name,
            "model": str(data / "models" / f"{name}.json"),
            "requests_per_s": rate * load,
            "ttft_ms": ttft,
            "tpot_ms": tpot,
        }
        | {"input_tokens": 1200, "output_tokens": 200}
        for name, rate, ttft, tpot in MODELS
    ]
    stock = (
        {region: {name: gpus_in_stock // count for name, count in gpus.items()} for region in REGIONS}
        if gpus_in_stock
        else {}
    )
    path.write_text(json.dumps({"models": models, "prices": "prices.csv", "available": stock}))
    return path


def timed_plan(cache: Path, *arguments: object) -> dict:
    command = [sys.executable, "-m", "intarsia", "fleet", "plan", *map(str, arguments), "--json"]
    started, environment = time.perf_counter(), os.environ | {"INTARSIA_CACHE_DIR": str(cache)}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
    ) as child:
        plan = json.loads(child.stdout.read())
        peak_mb = os.wait4(child.pid, 0)[2].ru_maxrss / 1e3
    figures = {key: plan[key] for key in ("usd_per_hour", "lower_bound_usd_per_hour", "gap")}
    return {"seconds": time.perf_counter() - started, "peak_mb": peak_mb, **figures}


def against_baselines(path: Path) -> dict:
    """Each is replayed on two minutes of random arrivals, of which it admits as many as it is rated for."""
    planner = Planner(scenario := read_scenario(path))
    plan, rates, results = (
        make_plan(planner, baselines=False),
        [own.requests_per_s for own in scenario.demands],
        {},
    )
    fleets = {"plan": plan.replicas} | {
        name: planner.baseline(name, rates, scenario.stock, 3).replicas for name in BASELINES
    }
    for name, replicas in fleets.items():
        traces = {}
        for seed, demand in enumerate(scenario.demands):
            rated = Counter()
            for own in replicas:
                rated[own.phase] += own.count * own.rate * (own.model == demand.name)
            admitted = min(demand.requests_per_s, rated["both"] + min(rated["prefill"], rated["decode"]))
            traces[demand.name] = random_trace(admitted, 1200, 200, 120, seed)
        replay = Simulation(planner, plan.model_copy(update={"replicas": replicas}), traces).run()
        results[name] = {
            "usd_per_hour": replay["usd_per_hour"],
            "simulated_goodput_per_s": replay["goodput_per_s"],
        }
    return results


def replay_trace(data: Path, folder: Path, trace: str) -> dict:
    model = {
        "name": "chat",
        "model": str(data / "models" / "Qwen--Qwen3-32B.json"),
        "trace": str(data / "traces" / trace),
    }
    prices = str(data / "prices" / "aws_us_east_1_on_demand.csv")
    (path := folder / "trace.json").write_text(
        json.dumps({"models": [model | {"ttft_ms": 2000, "tpot_ms": 80}], "prices": prices})
    )
    started, planner = time.perf_counter(), Planner(read_scenario(path))
    plan, seconds = make_plan(planner), time.perf_counter() - started
    replay = Simulation(planner, plan, traces_of(planner.scenario, None, {})).run()
    figures = {"usd_per_hour": plan.usd_per_hour, "headroom": plan.headroom["chat"], "seconds": seconds}
    return figures | {"simulated_attainment": replay["attainment"]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    data, results = options.data.resolve(), {}

    def report(name: str, figures: dict) -> None:
        results[name] = figures
        if not options.json:
            print(f"{name}: " + "; ".join(f"{key} {value:.5g}" for key, value in figures.items()), flush=True)

    helix, started = json.loads((data / "helix_cluster.json").read_text()), time.perf_counter()
    nodes = [kind for kind, count in helix["nodes"].items() for _ in range(count)]
    layout = best_layout(helix["layers"], nodes, helix["tokens_per_s_by_layers_held"])
    report("helix", {"tokens_per_s": layout.rate, "seconds": time.perf_counter() - started})
    with tempfile.TemporaryDirectory() as name:
        gpus = write_prices(data, folder := Path(name))
        for label, stock, load in (("ample", None, 1), ("scarce", 4, 1), ("too little", 4, 4)):
            first, later = (write_fleet(data, folder / f"{n}.json", load * n, stock, gpus) for n in (1, 1.3))
            report(f"{label}, cold", timed_plan(folder / label, first, "-o", folder / "plan.json"))
            report(
                f"{label}, again for 1.3 times the demand",
                timed_plan(folder / label, later, "--current", folder / "plan.json"),
            )
            report(f"{label}, all layouts", timed_plan(folder / label, first, "--layouts", "all"))
            for rival, figures in against_baselines(first).items():
                report(f"{label}, {rival}", figures)
        for trace in ("azure_2023_conv.csv", "azure_2023_code.csv"):
            report(trace, replay_trace(data, folder, trace))
    if options.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
