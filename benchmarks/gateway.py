"""The gateway in front of stand-in engines, while demand shifts, a replica is killed and stock shrinks.

`lost` counts requests with neither one whole, right answer nor a clear error. An error counts as
`failed_by_drain` unless its stream came from the replica that was killed.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp

from intarsia.fleet.serving.reports import status_of

CONFIG = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
CONFIG |= {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
PRICES = "instance_type,gpu,gpu_count,usd_per_hour\ncheap,H100,1,3\ndear,H200,1,6\n"
RATE, TOKENS, PROMPT = 150, 8, "word " * 400


def write_fleet(folder: Path, cheap: int) -> Path:
    demand = {
        "model": "config.json",
        "input_tokens": 500,
        "output_tokens": TOKENS,
        "ttft_ms": 1000,
        "tpot_ms": 100,
    }
    engine = [
        sys.executable,
        str(Path(__file__).absolute().with_name("light_engine.py")),
        "{port}",
        "{instance_type}",
    ]
    fleet = {
        "models": [
            {"name": "a", "requests_per_s": 0.85 * RATE, **demand},
            {"name": "b", "requests_per_s": 0.15 * RATE, **demand},
        ],
        "prices": "prices.csv",
        "available": {"cheap": cheap},
        "serve": {"command": engine, "replan_s": 5, "check_s": 0.5},
    }
    for name, text in {
        "config.json": json.dumps(CONFIG),
        "prices.csv": PRICES,
        "fleet.yaml": json.dumps(fleet),
    }.items():
        (folder / name).write_text(text)
    return folder / "fleet.yaml"


async def ask(
    session: aiohttp.ClientSession, url: str, number: int, model: str, stream: bool, pace_ms: float
) -> tuple[str, str]:
    """`answered`, `error` or `lost`, and the replica."""
    body = {
        "model": model,
        "prompt": PROMPT,
        "user": str(number),
        "max_tokens": TOKENS,
        "stream": stream,
        "pace_ms": pace_ms,
    }
    try:
        async with session.post(f"{url}/completions", json=body) as response:
            text, replica = await response.text(), response.headers.get("Intarsia-Replica", "")
        is_stream = response.content_type == "text/event-stream"
        parts = [
            json.loads(own[6:] if is_stream else own)
            for own in text.split("\n\n")
            if own and own != "data: [DONE]"
        ]
        if parts[-1].get("error", {}).get("message"):
            return "error", replica
        said = "".join(choice["text"] for part in parts for choice in part["choices"])
        is_own = all((part["id"], part["model"]) == (str(number), model) for part in parts)
        is_whole = said == "".join(f"{n} " for n in range(TOKENS)) and text.count("[DONE]") == stream
        return "answered" if is_own and is_whole else "lost", replica
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError):
        return "lost", ""


async def added_ms(
    session: aiohttp.ClientSession, gateway: str, state: Path, done: asyncio.Event
) -> list[float]:
    """Pairs of one request through the gateway and one straight to the same engine, beside the load."""
    differences, urls = [], {}
    for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
        started = time.perf_counter()
        _, replica = await ask(session, gateway, number, "b", bool(number % 2), 0)
        through = time.perf_counter() - started
        urls = urls if urls.get(replica) else {own["id"]: own["url"] for own in status_of(state)["replicas"]}
        await asyncio.sleep(0.03)
        started = time.perf_counter()
        if (
            urls.get(replica)
            and (await ask(session, f"{urls[replica]}/v1", number, "b", bool(number % 2), 0))[0] == "answered"
        ):
            differences.append(1e3 * (through - (time.perf_counter() - started)))
        await asyncio.sleep(0.03)
    return differences


async def kill_the_busiest(session: aiohttp.ClientSession, state: Path) -> str:
    victim = max(
        (own for own in status_of(state)["replicas"] if own["state"] == "ready"),
        key=lambda own: own["running"],
    )
    async with session.get(f"{victim['url']}/health") as response:
        os.kill((await response.json())["pid"], signal.SIGKILL)
    return victim["id"]


async def drive(url: str, folder: Path, count: int) -> dict:
    state, draw, done, asked = folder / "fleet.db", random.Random(0), asyncio.Event(), []
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(120),
        # Some requests go straight to an engine.
        headers={"Authorization": f"Bearer {os.environ['VLLM_API_KEY']}"},
    ) as session:
        while {own["state"] for own in status_of(state)["replicas"]} != {"ready"}:
            await asyncio.sleep(0.5)
        probing, due = asyncio.create_task(added_ms(session, url, state, done)), time.monotonic()
        for number in range(count):
            due += draw.expovariate(RATE)
            await asyncio.sleep(max(due - time.monotonic(), 0))
            model = "a" if draw.random() < (0.85 if number < 0.3 * count else 0.15) else "b"
            # One in fifty lasts long enough to be under way when its replica starts to drain.
            pace_ms = 400 if number % 50 == 0 else 10
            asked.append(asyncio.create_task(ask(session, url, number, model, draw.random() < 0.5, pace_ms)))
            if number == int(0.55 * count):
                killed = await kill_the_busiest(session, state)
            if number == int(0.75 * count):
                write_fleet(folder, cheap=1)
        results = await asyncio.gather(*asked)
        done.set()
        added = await probing
    outcomes = Counter(outcome for outcome, _ in results)
    by_kill = sum(result == ("error", killed) for result in results)
    return {
        "requests": len(results),
        "answered": outcomes["answered"],
        "lost": outcomes["lost"],
        "failed_by_kill": by_kill,
        "failed_by_drain": outcomes["error"] - by_kill,
        "added_ms_p50": statistics.median(added),
        "added_ms_p99": statistics.quantiles(added, n=100)[-1],
        "replicas_used": len({replica for _, replica in results} - {""}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w+") as log:
        command = [
            sys.executable,
            "-m",
            "intarsia",
            "fleet",
            "serve",
            write_fleet(Path(name), cheap=8),
            "--port",
            "0",
            "--json",
        ]
        os.environ["VLLM_API_KEY"] = secrets.token_hex(16)
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as server:
            try:
                results = asyncio.run(
                    drive(json.loads(server.stdout.readline())["url"], Path(name), options.requests)
                )
                said = Path(log.name).read_text()
            finally:
                server.terminate()
    results |= {"drains": said.count("Draining"), "figures": "measured"}
    print(
        json.dumps(results, indent=2)
        if options.json
        else said + "\n".join(f"{key:16} {value}" for key, value in results.items())
    )


if __name__ == "__main__":
    main()
