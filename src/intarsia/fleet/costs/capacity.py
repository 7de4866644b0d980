"""The rate of randomly arriving requests that a pipeline stage can take within the latency targets.

An engine batches continuously, and mixes a chunk of the waiting prompts into its decoding steps. A pipeline
of `stages` has as many batches under way, and all its stages keep the pace of the slowest.
"""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from intarsia.fleet.costs import steps
from intarsia.fleet.costs.steps import Constants, Number, Shard, least, most
from intarsia.fleet.inputs.demand import Service

Phase: TypeAlias = Literal["both", "prefill", "decode"]
CHUNKS = (256, 512, 1024, 2048, 4096, 8192)
_PACES = (0.8, 0.6, 0.42)
SETTINGS = [(chunk, 0.0) for chunk in CHUNKS] + [(chunk, pace) for pace in _PACES for chunk in CHUNKS[:4]]
"""A chunk and a pace: the cycle that all stages keep, as a share of the target, or 0 for the stage's own.

A fast stage beside a slow one holds each sequence for longer. Fixing the pace lets stages be rated apart.
"""
MOST_SEQUENCES = 512
# The share of requests that may wait in the queue for longer than is allowed for.
_LATE_SHARE = 0.02
_DEVIATIONS = 2.2
# A queue near its limit is sensitive to every error in these formulas.
_MARGIN = 0.95
_MOST_NETWORK_USE = 0.7
_LOADS = 128


@dataclass(frozen=True)
class Unit:
    """The GPUs that run a stage together. They send its results at `bytes_per_ms`."""

    shard: Shard
    constants: Constants
    stages: int
    bytes_per_ms: float

    def cycle_ms(
        self, layers: Number, decodes: Number, context: Number, tokens: Number = 0, prompt: Number = 0
    ) -> Number:
        """The time between a sequence's tokens. `tokens` of prompts are in each of the batches."""
        batch = most(decodes / self.stages, least(decodes, 1))
        sending_ms = (self.stages > 1) * (batch + tokens) * 2 * self.shard.token_bytes / self.bytes_per_ms
        step_ms = steps.step_ms(self.shard, self.constants, layers, batch, context, tokens, prompt)
        return self.stages * (step_ms + sending_ms)

    def sequences(self, layers: Number, context: Number) -> Number:
        return self.shard.sequences(layers, context, is_whole=self.stages == 1)


def rates(
    unit: Unit, service: Service, phase: Phase, layers: NDArray[np.int64], handover_ms_per_byte: float
) -> NDArray[np.float32]:
    """Requests a second, for each of `SETTINGS` and each count of layers."""
    held, chunk = layers[None, :, None], np.array(CHUNKS, float)[:, None, None]
    if phase == "prefill":
        by_pace = [_prefilling(unit, service, held, chunk, handover_ms_per_byte)] * (1 + len(_PACES))
    else:
        by_pace = _decoding(unit, service, held, chunk, phase == "both")
    own, *paced = (np.broadcast_to(by_load.max(axis=-1), (len(CHUNKS), len(layers))) for by_load in by_pace)
    best = np.concatenate([own, *(by_chunk[:4] for by_chunk in paced)])
    if phase != "both":
        handover_ms = handover_ms_per_byte * layers * unit.shard.cache_bytes(service.lengths.input)
        best = np.minimum(best, _MOST_NETWORK_USE / handover_ms)
    return (1e3 * _MARGIN * best * (unit.sequences(layers, service.max_tokens) >= 1)).astype(np.float32)


def most_sequences(unit: Unit, service: Service, layers: int) -> int:
    """How many may decode at once: as many as fit, while a step stays within the target."""
    counts, context = np.arange(1, MOST_SEQUENCES + 1), service.lengths.context
    is_in_time = unit.cycle_ms(layers, counts, context) <= service.tpot_ms
    return max(int(is_in_time[counts <= unit.sequences(layers, context)].sum()), 1)


def _decoding(unit: Unit, service: Service, layers: Number, chunk: Number, prefills: bool) -> list[Number]:
    """For each pace and each mean count of sequences under way: the rate, or 0 if that isn't in time."""
    lengths, budget = service.lengths, chunk * unit.stages
    running = np.geomspace(0.005, MOST_SEQUENCES, _LOADS)
    inputs = lengths.input if prefills else 0.0

    def cycle_ms(decodes: Number, tokens: Number = 0) -> Number:
        return unit.cycle_ms(layers, decodes, lengths.context, tokens, lengths.prompt)

    def mean_cycle_ms(decodes: Number, tokens: Number) -> Number:
        """With so many tokens of prompts in the mean cycle. They come in lumps."""
        if not prefills:
            return cycle_ms(decodes)
        lump = np.minimum(tokens + inputs, budget)
        # With more than its budget, every cycle is a full one.
        busy_share = np.minimum(tokens / lump, 1)
        return (1 - busy_share) * cycle_ms(decodes) + busy_share * cycle_ms(decodes, np.minimum(lump, chunk))

    usual_ms = mean_cycle_ms(running + 1, running * inputs / lengths.output)
    # A crowd slows the steps, which keeps it there longer, and so it varies more than a Poisson count does.
    slowing = np.minimum(np.gradient(np.log(usual_ms), axis=-1) / np.log(running[1] / running[0]), 0.99)
    crowd = running + _DEVIATIONS * (running / (1 - slowing)) ** 0.5 + 1
    # A short answer is the one that a few prompts can spoil.
    prompts = running * lengths.short_output / lengths.output
    prompts = prompts + _DEVIATIONS * (prompts * (1 + lengths.spread) / (1 - slowing)) ** 0.5
    is_met = mean_cycle_ms(crowd, prompts * inputs / lengths.short_output) <= service.tpot_ms
    is_met &= crowd <= np.minimum(unit.sequences(layers, lengths.context), MOST_SEQUENCES)
    cycles = [cycle_ms(running + 1, tokens) for tokens in (chunk, np.minimum(lengths.long_input, chunk))]
    by_pace = []
    for pace_ms in (usual_ms, *(pace * service.tpot_ms for pace in _PACES)):
        per_ms = running / (lengths.output * pace_ms)
        ttft_ms = pace_ms + _first_token_ms(unit, service, per_ms, budget, *cycles) if prefills else 0
        by_pace.append(per_ms * (is_met & (usual_ms <= pace_ms) & (ttft_ms <= service.ttft_ms)))
    return by_pace


def _prefilling(
    unit: Unit, service: Service, layers: Number, chunk: Number, handover_ms_per_byte: float
) -> Number:
    lengths, budget = service.lengths, chunk * unit.stages
    sizes = chunk, np.minimum(lengths.long_input, chunk)
    cycles = [unit.cycle_ms(layers, 0, 0, tokens, lengths.prompt) for tokens in sizes]
    per_ms = np.linspace(0.005, 0.995, _LOADS) * budget / (lengths.input * cycles[0])
    handover_ms = handover_ms_per_byte * layers * unit.shard.cache_bytes(lengths.long_input)
    return per_ms * (handover_ms + _first_token_ms(unit, service, per_ms, budget, *cycles) <= service.ttft_ms)


def _first_token_ms(
    unit: Unit, service: Service, per_ms: Number, budget: Number, full_ms: Number, long_ms: Number
) -> Number:
    """A long prompt's own cycles, and a high quantile of its wait, taking the prompts' queue to be M/G/1."""
    lengths = service.lengths
    work_ms = lengths.input / budget * full_ms
    busy = per_ms * work_ms
    tail = np.log(np.maximum(busy / _LATE_SHARE, 1))
    queued_ms = tail * work_ms * (1 + lengths.spread) / 2 / np.maximum(1 - busy, 1e-9)
    wait_ms = np.where(busy < 1, queued_ms, math.inf)
    # It may just miss a cycle, and then share its own with other prompts.
    shared_ms = np.minimum(busy / (5 * _LATE_SHARE), 1) * np.minimum(full_ms, long_ms + wait_ms)
    own_ms = np.ceil(lengths.long_input / budget) * long_ms
    return unit.constants.first_token_ms + own_ms + wait_ms + shared_ms / 2
