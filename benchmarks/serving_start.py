"""From the start of the server's process to its first good answer, with a warm cache."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import workloads  # isort: skip
import serving_chat
import serving_embeddings
from generation import Files
from serving_clients import Reply, chat_request, closed_loop, embedding_request, relative_errors
from serving_servers import Figures, ours

from intarsia.timing import alternate

TEXT = "How long does it take to get a first answer?"


def seconds_to_answer(model: object, request: bytes, is_good: Callable[[Reply], object]) -> float:
    began = time.perf_counter()
    with ours(model) as server:
        (reply,) = closed_loop(server.port, [request], 1).replies
        seconds = time.perf_counter() - began
    if not is_good(reply):
        raise ValueError(f"{model} gave a wrong answer: {reply.body()[:200]!r}")
    return seconds


def measure(options: argparse.Namespace) -> Iterator[Figures]:
    embedder, by_id = serving_embeddings.artifact(options.work), workloads.MINILM
    chatter = serving_chat.artifact(Files(options.work, workloads.SMOLLM), options.formats[-1])
    expected = serving_embeddings.original().encode(TEXT)

    def is_close(reply: Reply) -> bool:
        return relative_errors(reply.embedding(), expected) <= serving_embeddings.TOLERANCE

    cases = {
        "MiniLM by artifact": (embedder, embedding_request(embedder.stem, TEXT), is_close),
        "MiniLM by id": (by_id, embedding_request(by_id, TEXT), is_close),
        f"SmolLM2 at {chatter.stem}'s KL": (
            chatter,
            chat_request(chatter.stem, TEXT, 1),
            lambda x: x.chat()[0],
        ),
    }
    turns = {name: partial(seconds_to_answer, *case) for name, case in cases.items()}
    for warm_the_cache in turns.values():
        warm_the_cache()
    rounds = alternate(turns, options.rounds).rounds_ms
    yield {"models": {x: {"median_s": statistics.median(y), "slowest_s": max(y)} for x, y in rounds.items()}}


def described(row: Figures) -> Iterator[str]:
    yield "From the start of the process to its first answer"
    for name, each in row["models"].items():
        yield f"  {name:<24} {each['median_s']:.2f} s, and at most {each['slowest_s']:.2f} s"
