"""One server with two models under bursts, dropped connections and malformed bodies, in an open loop.

The first half of each cycle comes at half the server's capacity, and the second in a burst.
"""

import argparse
import asyncio
import http.client
import json
import random
import resource
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import workloads  # isort: skip
import numpy as np
import serving_chat
import serving_embeddings
import torch
from arena import Arena
from generation import Files
from serving_clients import (
    FIRST_TOKEN,
    HOST,
    PATIENCE_S,
    Reply,
    chat_request,
    embedding_request,
    post,
    relative_errors,
)
from serving_servers import Figures, Server, ours

import intarsia

CYCLES, CALM, BURST = 10, 0.5, 5
CHATS, CHAT_TOKENS, DROPPED_CHAT_TOKENS = 48, 12, 200
# Far under the distance between any two sentences, and over what another batch changes in the rounding.
SAME_EMBEDDING = 1e-3
SHARES = {
    "embedding": 87,
    "chat": 1,
    "streamed chat": 2,
    "malformed": 5,
    "dropped in the body": 2,
    "dropped while waiting": 2,
    "dropped in mid-stream": 1,
}
RIGHT, LEFT = "right", "left"


class Request(NamedTuple):
    kind: str
    data: bytes
    is_right: Callable[[Reply], bool] = lambda _: False


def prepare_answers(embedder: Path, chatter: Path) -> tuple[None, Figures]:
    """What each input gets from a direct call on the same artifact."""
    import transformers

    plain = serving_embeddings.original()
    texts = serving_embeddings.sentences(plain)
    embeddings = intarsia.load(embedder, model=plain).encode(texts)
    tokenizer, fast = transformers.AutoTokenizer.from_pretrained(workloads.SMOLLM), intarsia.load(chatter)
    chats = {}
    for text in [text for text in texts if len(text) < 80][::5][:CHATS]:
        messages = [{"role": "user", "content": (prompt := f"Say this in other words: {text}")}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids, settings = ids["input_ids"], {"do_sample": False, "max_new_tokens": CHAT_TOKENS}
        answer = fast.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, ids.shape[1] :]
        chats[prompt] = tokenizer.decode(answer, skip_special_tokens=True)
    return None, {"embeddings": list(zip(texts, embeddings, strict=True)), "chats": list(chats.items())}


def malformed(embedder: str, chatter: str) -> list[bytes]:
    embedding, hello = {"model": embedder, "input": "Hello"}, [{"role": "user", "content": "Hello"}]
    chat, whole = {"model": chatter, "messages": hello}, json.dumps(embedding).encode()
    unreadable = [b"", b"null", b"[]", b"{}", whole[:-9], whole.replace(b"Hello", b"\xff\xfe"), b"[" * 20_000]
    embeddings = [
        *({"input": bad} for bad in (None, 7, [], {"text": "a"}, ["a", 1], [10**9], [-1], "word " * 2000)),
        {"model": "no such model"},
        {"model": chatter},
        {"encoding_format": "hex"},
        {"dimensions": -3},
    ]
    chats = [
        *({"messages": bad} for bad in ("Hello", [], [{"content": "a"}], [{"role": "user", "content": 7}])),
        {"messages": [{"role": "user", "content": "word " * 10_000}], "stream": True},
        {"model": embedder},
        {"max_tokens": -1},
        {"temperature": "hot"},
        {"temperature": float("nan")},
    ]
    return [
        *(post(path, body) for path in ("/v1/embeddings", "/v1/chat/completions") for body in unreadable),
        *(post("/v1/embeddings", embedding | change) for change in embeddings),
        *(post("/v1/chat/completions", chat | change) for change in chats),
        post("/v1/nowhere", embedding),
    ]


def requests(answers: Figures, embedder: str, chatter: str, count: int) -> list[Request]:
    chance, bad = random.Random(0), malformed(embedder, chatter)

    def make(kind: str) -> Request:
        (text, vector), (prompt, answer) = (chance.choice(answers[name]) for name in ("embeddings", "chats"))
        embedding = embedding_request(embedder, text)
        story = chat_request(chatter, f"Tell a long story that starts so: {text[:80]}", DROPPED_CHAT_TOKENS)
        match kind:
            case "embedding":
                error = partial(relative_errors, expected=vector)
                return Request(kind, embedding, lambda reply: error(reply.embedding()) <= SAME_EMBEDDING)
            case "chat" | "streamed chat":
                data = chat_request(chatter, prompt, CHAT_TOKENS, streams=kind != "chat")
                return Request(kind, data, lambda reply: reply.chat()[0] == answer)
            case "malformed":
                return Request(kind, chance.choice(bad))
            case "dropped in the body":
                return Request(kind, embedding[: -chance.randint(1, 40)])
            case "dropped while waiting":
                return Request(kind, chance.choice([embedding, embedding, story]))
        return Request(kind, story)

    return [make(kind) for kind in chance.choices(list(SHARES), list(SHARES.values()), k=count)]


class Clients:
    """A request takes an idle connection, or opens one."""

    def __init__(self, port: int) -> None:
        self._port, self._idle = port, []

    async def send(self, request: Request) -> Reply | str:
        try:
            async with asyncio.timeout(PATIENCE_S):
                return await self._exchange(request)
        except (OSError, EOFError) as failure:
            return f"FAULT: {type(failure).__name__}"

    async def _exchange(self, request: Request) -> Reply | str:
        while self._idle and self._idle[-1][0].at_eof():
            self._idle.pop()[1].close()
        reader, writer = self._idle.pop() if self._idle else await asyncio.open_connection(HOST, self._port)
        reply, keeps = Reply(), False
        try:
            writer.write(request.data)
            if request.kind in ("dropped in the body", "dropped while waiting"):
                await asyncio.sleep(0.002)
                return LEFT
            while data := await reader.read(1 << 16):
                if reply.feed(data):
                    keeps = not reply.closes
                    return reply
                if request.kind == "dropped in mid-stream" and FIRST_TOKEN.search(reply.raw):
                    return LEFT
            raise EOFError
        finally:
            self._idle.append((reader, writer)) if keeps else writer.close()

    async def arrive(self, some: list[Request], rate: float) -> tuple[list[asyncio.Task], float]:
        """At random times, whether or not the earlier ones have their answers. Also the rate reached."""
        began, tasks = time.perf_counter(), []
        times = np.sort(np.random.default_rng(0).uniform(0, len(some) / rate, len(some)))
        for request, due in zip(some, times, strict=True):
            await asyncio.sleep(began + due - time.perf_counter())
            tasks.append(asyncio.create_task(self.send(request)))
        return tasks, len(some) / (time.perf_counter() - began)

    async def capacity(self, some: list[Request]) -> float:
        """Requests a second in a closed loop, of the same mix."""
        began, waiting = time.perf_counter(), iter(some)

        async def client() -> None:
            for request in waiting:
                await self.send(request)

        await asyncio.gather(*(client() for _ in range(serving_embeddings.CLIENTS)))
        return len(some) / (time.perf_counter() - began)

    async def hang_up(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()
        await asyncio.sleep(1)


def outcome(request: Request, reply: Reply | str) -> str:
    if isinstance(reply, str):
        return reply
    try:
        if reply.status == 200:
            if request.kind == "dropped in mid-stream":
                return "ended first"
            return RIGHT if request.is_right(reply) else "FAULT: wrong answer"
        message = json.loads(reply.body())["error"]["message"]
    except (ValueError, LookupError, TypeError, http.client.HTTPException):
        return f"FAULT: unreadable {reply.status}"
    is_deserved = reply.status in (429, 503) or (request.kind == "malformed" and 400 <= reply.status < 500)
    return f"error {reply.status}" if is_deserved and message else f"FAULT: status {reply.status}"


async def soak(server: Server, everything: list[Request]) -> tuple[list[Reply | str], Figures]:
    clients, half, files = Clients(server.port), len(everything) // (2 * CYCLES), server.open_files()
    await clients.capacity(everything[:300])
    capacity = await clients.capacity(everything[-2000:])
    tasks, bursts, memory = [], [], [server.resident_mib()]
    began, used = time.perf_counter(), time.process_time()
    for start in range(0, 2 * CYCLES * half, 2 * half):
        tasks += (await clients.arrive(everything[start : start + half], CALM * capacity))[0]
        sent, rate = await clients.arrive(everything[start + half : start + 2 * half], BURST * capacity)
        tasks += sent
        bursts.append(rate / capacity)
        memory.append(server.resident_mib())
    replies = await asyncio.gather(*tasks)
    seconds, used = time.perf_counter() - began, time.process_time() - used
    await clients.hang_up()
    return replies, {
        "capacity_per_second": capacity,
        "burst_over_capacity": float(np.median(bursts)),
        "seconds": seconds,
        "clients_cores": used / seconds,
        "resident_mib": memory,
        "second_half_growth_mib": memory[-1] - memory[CYCLES // 2],
        "files_left_open": server.open_files() - files,
    }


def measure(options: argparse.Namespace) -> Iterator[Figures]:
    embedder = serving_embeddings.artifact(options.work)
    chatter = serving_chat.artifact(Files(options.work, workloads.SMOLLM), options.formats[-1])
    with Arena(turn_s=None) as arena:
        arena.enter("the direct answers", partial(prepare_answers, embedder, chatter))
    if arena.failures:
        sys.exit(f"A direct call failed: {arena.failures}")
    everything = requests(*arena.facts.values(), embedder.stem, chatter.stem, options.requests)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ours(embedder, chatter) as server:
        replies, figures = asyncio.run(soak(server, everything))
    outcomes, faults = defaultdict(Counter), []
    for request, reply in zip(everything, replies, strict=False):
        outcomes[request.kind][found := outcome(request, reply)] += 1
        if found.startswith("FAULT"):
            got = "" if isinstance(reply, str) else repr(bytes(reply.raw).partition(b"\r\n\r\n")[2][:300])
            faults.append({"fault": found, "sent": repr(request.data[:300]), "got": got})
    yield figures | {
        "requests": len(replies),
        "outcomes": {kind: dict(outcomes[kind].most_common()) for kind in SHARES},
        "faults": len(faults),
        "first_faults": faults[:10],
        "exit_status": server.process.returncode,
    }


def described(row: Figures) -> Iterator[str]:
    yield (
        "{requests:,} requests in {seconds:.0f} s, with bursts at {burst_over_capacity:.1f} times the "
        "capacity of {capacity_per_second:.0f}/s: {faults} faults; "
        "clients at {clients_cores:.1%} of a core".format(**row)
    )
    for kind, counts in row["outcomes"].items():
        yield f"  {kind:<22} " + ", ".join(f"{count:,} {name}" for name, count in counts.items())
    yield from ("  {fault}\n    sent {sent}\n    got {got}".format(**each) for each in row["first_faults"])
    yield "  MiB resident, at first and after each burst: " + " ".join(
        f"{x:.0f}" for x in row["resident_mib"]
    )
    yield (
        "  {second_half_growth_mib:+.1f} MiB in the second half, {files_left_open} files left open, "
        "exit status {exit_status} after SIGTERM".format(**row)
    )
