"""Streamed chats, several at once, against llama-server at a KL divergence no lower than ours."""

import argparse
import itertools
import random
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import workloads  # isort: skip
import generation
import llama_peer
import numpy as np
from arena import Arena
from generation import Files
from serving_clients import chat_request
from serving_servers import OURS, Figures, Server, described_use, llama_server, ours

from intarsia.timing import Estimate, alternate

PEER, CLIENTS = "llama-server", 8
# A round has every pair of these: the words that a prompt quotes, and the most tokens of its answer.
QUOTED_WORDS, ANSWER_TOKENS = (8, 15, 25, 40, 60, 90, 150, 300), (32, 64, 96)
TASKS = (
    "Explain this to a beginner, in detail and with an example.",
    "Write five exam questions about this, each with its answer.",
    "Write a blog post on why this matters to programmers.",
    "Which mistakes do people make with this? Describe each one at length.",
)
CHOICES = (
    ["-no-kvu", "-kvu"],
    ["-b 2048 -ub 512", "-b 128 -ub 128"],
    [
        "--spec-type none",
        "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4",
    ],
)


def artifact(files: Files, form: str) -> Path:
    if not (path := files / f"{form}.intarsia").exists():
        llama_peer.build(files.work)
        generation.optimize(files, form, generation.peers_quality(files, form)["kl"])
    return path


def prompts(number: int) -> list[tuple[str, int]]:
    """Those of one round. Each starts at a sentence of its own, so only the template is worth caching."""
    sentences, chance = workloads.sentences(), random.Random(number)
    sizes = list(itertools.product(QUOTED_WORDS, ANSWER_TOKENS))
    chance.shuffle(sizes)
    starts = random.Random(0).sample(range(len(sentences)), len(sentences))
    found = []
    for place, (words, tokens) in enumerate(sizes, number * len(sizes)):
        start = starts[place % len(starts)]
        quoted = " ".join(sentences[start:] + sentences[:start]).split()[:words]
        found.append((f"{' '.join(quoted)}\n\n{chance.choice(TASKS)}", tokens))
    return found


def turn(server: Server, model: str, number: int, count: int | None = None) -> Figures:
    run = server.load([chat_request(model, *each) for each in prompts(number)[:count]], CLIENTS)
    usages = [reply.chat()[1] for reply in run.replies]
    tokens = sum(usage["completion_tokens"] for usage in usages)
    return {
        "per_second": tokens / run.seconds,
        "clients_cores": run.cores,
        "others_cores": run.others,
        "answer_tokens": tokens / len(usages),
        "prompt_tokens": statistics.mean(usage["prompt_tokens"] for usage in usages),
        "first_token_s": [reply.first_token_s for reply in run.replies],
        "longest_pause_s": [reply.longest_pause_s for reply in run.replies],
    }


def _turns(server: Server, model: str) -> Iterator[Figures]:
    return (turn(server, model, number) for number in itertools.count(1))


def _trial(model: str, server: Server, number: int) -> Figures:
    turn(server, model, 0, 2)
    figures = turn(server, model, 1 + number)
    return {name: figures[name] for name in ("per_second", "others_cores")}


def _prepare_quality(files: Files, form: str) -> tuple[None, Figures]:
    return None, generation.Ours(files, form).turns("kl")()


def _our_quality(files: Files, form: str) -> Figures:
    with Arena(turn_s=None) as arena:
        arena.enter(OURS, partial(_prepare_quality, files, form))
    return arena.facts.get(OURS) or sys.exit(f"{files / form}.intarsia failed: {arena.failures[OURS]}")


def _summary(turns: list[Figures]) -> Figures:
    """The first requests of a round come together. Those that join later find the others streaming."""
    found = {}
    waits = {
        "first_token_s": [each["first_token_s"] for each in turns],
        "joining_first_token_s": [each["first_token_s"][CLIENTS:] for each in turns],
        "longest_pause_s": [each["longest_pause_s"] for each in turns],
    }
    for name, values in waits.items():
        found[name] = {f"p{share}": float(np.percentile(values, share)) for share in (50, 95)}
    return found | {x: statistics.median(each[x] for each in turns) for x in turns[0] if x not in waits}


def measure(options: argparse.Namespace) -> Iterator[Figures]:
    program = llama_peer.build(options.work, "llama-server")
    llama_peer.build(options.work)
    for model, form in itertools.product(options.models, options.formats):
        files = Files(options.work, model)
        path, qualities = artifact(files, form), {PEER: generation.peers_quality(files, form)}
        made = int(path.stat().st_mtime)
        qualities[OURS] = files.recall(f"{form}.{made}.our-kl", partial(_our_quality, files, form))
        # It would copy each finished chat to a cache in memory, which no later prompt here could use.
        flags = f"-np {CLIENTS} -c {1024 * CLIENTS} --cache-ram 0 --samplers top_k --top-k 1"
        peer = llama_server(program, files / f"{form}.gguf", flags, CHOICES)
        tuned = files.recall(f"{form}.serving", partial(peer.tune, partial(_trial, form)))
        with ours(path) as mine, peer.serving(tuned["settings"]) as theirs:
            servers = {OURS: mine, PEER: theirs}
            for server in servers.values():
                turn(server, form, 0, CLIENTS)
            turns = {name: partial(next, _turns(server, form)) for name, server in servers.items()}
            rounds = alternate(turns, options.rounds).rounds_ms
        ratios = [a["per_second"] / b["per_second"] for a, b in zip(rounds[OURS], rounds[PEER], strict=True)]
        yield {
            "model": model,
            "format": form,
            **{name: _summary(each) | qualities[name] for name, each in rounds.items()},
            "settings": tuned["settings"],
            "speedup": vars(Estimate.of(ratios)),
            "kl_is_higher": qualities[OURS]["kl"] > qualities[PEER]["kl"],
        }


def described(row: Figures) -> Iterator[str]:
    speedup = "{median:.2f} ({low:.2f} to {high:.2f}) times as fast".format(**row["speedup"])
    title = f"{Path(row['model']).name} {row['format']}, {CLIENTS} chats at once"
    yield f"{title}: {speedup}{', at a HIGHER KL' * row['kl_is_higher']}"
    for name in (OURS, PEER):
        each = row[name]
        yield (
            f"  {name:<13} {each['per_second']:4.0f} tokens a second, KL {each['kl']:.1e}; prompts of "
            f"{each['prompt_tokens']:.0f} tokens and answers of {each['answer_tokens']:.0f}; "
            f"{described_use(each)}"
        )
        first, joining, pause = (
            "{p50:.2f} and {p95:.2f} s".format(**each[key])
            for key in ("first_token_s", "joining_first_token_s", "longest_pause_s")
        )
        yield f"  {'':<13} p50 and p95: first token {first}, when joining {joining}; longest pause {pause}"
    yield f"  {'':<13} {' '.join(row['settings'])}"
