"""A simulated engine, step by step: continuous batching, chunked prompts, and a cache that can fill."""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from intarsia.fleet.costs.rater import Rater
from intarsia.fleet.inputs.prices import NodeKind
from intarsia.fleet.plan import Replica

# Steps this alike take the same time, which is worked out once.
_TOKEN_GRAIN = 32
_CONTEXT_GRAIN = 1.1


@dataclass(eq=False, slots=True)
class Request:
    """Times are in ms. `prefilled` counts its prompt's tokens that are done."""

    arrival: float
    input: int
    output: int
    first_token: float = math.inf
    finish: float = math.inf
    prefilled: int = 0


class Speed:
    """What the engines of alike replicas share."""

    def __init__(self, replica: Replica, kinds: Sequence[NodeKind], rater: Rater) -> None:
        self._members = list(dict.fromkeys(rater.members(replica, kinds)))
        self.replica, context = replica, rater.service.lengths.context
        self.cache_tokens = context * min(
            member.unit.sequences(member.layers, context) / member.share for member in self._members
        )
        largest_share = max(member.share for member in self._members)
        self.budget = round(replica.chunk_tokens * len(replica.stages) / largest_share)
        self.first_token_ms = self._members[0].unit.constants.first_token_ms
        self.handover_ms_per_token = rater.handover_ms_per_token(replica, kinds)
        self._known: dict[tuple[int, ...], float] = {}

    def cycle_ms(self, decodes: int, context: float, tokens: int, prompt: float) -> float:
        chunks = math.ceil(min(tokens, self.replica.chunk_tokens) / _TOKEN_GRAIN)
        context_grains = round(math.log(context + 1, _CONTEXT_GRAIN))
        prompt_grains = 3 * round(math.log(prompt + 1, _CONTEXT_GRAIN**3))
        if (key := (decodes, context_grains, chunks, prompt_grains)) not in self._known:
            work = _CONTEXT_GRAIN**context_grains, chunks * _TOKEN_GRAIN, _CONTEXT_GRAIN**prompt_grains
            self._known[key] = max(
                member.unit.cycle_ms(member.layers, decodes * member.share, *work) for member in self._members
            )
        return self._known[key]


class Engine:
    """A request reserves the cache that it needs on average, so none is ever preempted."""

    def __init__(self, speed: Speed) -> None:
        self._speed, self._phase = speed, speed.replica.phase
        self._rate = max(speed.replica.rate, 1e-6) / speed.replica.copies
        self._waiting: deque[Request] = deque()
        self._running: list[tuple[int, int, Request]] = []
        self._clock, self._steps, self._admitted, self._reserved, self._backlog = 0.0, 0, 0, 0.0, 0
        self.handed_over: list[Request] = []

    @property
    def requests(self) -> list[Request]:
        return [*self._waiting, *(request for *_, request in self._running)]

    def load(self, mean_input: float) -> float:
        """Its requests over its rate.

        A prompt that waits counts for more, since it delays the next at once.
        """
        return (len(self._running) + len(self._waiting) + 1 + 3 * self._backlog / mean_input) / self._rate

    def add(self, request: Request, now: float) -> None:
        self._clock = max(self._clock, now)
        self._waiting.append(request)
        self._backlog += request.input - request.prefilled

    def advance(self, until: float) -> None:
        """Run each step that starts before then."""
        while self._clock < until and (self._waiting or self._running):
            decodes = len(self._running)
            context = self._reserved / decodes if decodes else 0
            tokens, prompt, ready = self._take_prompts()
            cycle_ms = self._speed.cycle_ms(decodes, context, tokens, prompt)
            steps = 1
            if not tokens and not ready:
                # Nothing changes until a sequence ends or another request comes.
                steps = math.ceil(min(self._running[0][0] - self._steps, (until - self._clock) / cycle_ms))
            self._clock += steps * cycle_ms
            self._steps += steps
            for request in ready:
                self._start_decoding(request)
            while self._running and self._running[0][0] <= self._steps:
                request = heapq.heappop(self._running)[2]
                request.finish = max(self._clock + self._speed.first_token_ms, request.first_token)
                self._reserved -= request.input + request.output / 2

    def _take_prompts(self) -> tuple[int, float, list[Request]]:
        """This step's tokens of prompts, the mean length of those prompts, and the ones that it completes."""
        speed, tokens, weighted, ready = self._speed, 0, 0.0, list[Request]()
        reserved = self._reserved
        while self._waiting and tokens < speed.budget:
            request, count = self._waiting[0], len(self._running) + len(ready)
            reserved += request.input + request.output / 2
            is_crowded = count >= speed.replica.max_sequences and self._phase != "prefill"
            if count and (is_crowded or reserved > speed.cache_tokens):
                break
            taken = min(request.input - request.prefilled, speed.budget - tokens)
            request.prefilled += taken
            tokens, weighted = tokens + taken, weighted + taken * request.input
            if request.prefilled == request.input:
                ready.append(self._waiting.popleft())
        self._backlog -= tokens
        return tokens, weighted / (tokens or 1), ready

    def _start_decoding(self, request: Request) -> None:
        if self._phase != "decode":
            request.first_token = self._clock + self._speed.first_token_ms
        if self._phase == "prefill":
            request.first_token += self._speed.handover_ms_per_token * request.input
            self.handed_over.append(request)
            return
        self._reserved += request.input + request.output / 2
        self._admitted += 1
        heapq.heappush(self._running, (self._steps + request.output - 1, self._admitted, request))
