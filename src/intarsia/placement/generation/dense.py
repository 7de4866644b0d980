"""Planning a causal language model's `prefill` and `decode`, and checking them together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.export import Dim

from intarsia import progress
from intarsia.contracts.judge import Judge, Score
from intarsia.errors import CaptureError
from intarsia.generate.stepper import (
    CausalModel,
    DenseCache,
    Stepper,
    decode_in_buckets,
    positions,
    prefill_in_buckets,
)
from intarsia.graph.capture import Capture, capture, trace
from intarsia.graph.dimensions import resize
from intarsia.graph.reference import agree, repeatable
from intarsia.graph.signature import Call, Signature
from intarsia.placement.contest.task import Goal, Placed
from intarsia.placement.planner import place
from intarsia.placement.verification.evidence import spread
from intarsia.runtime.entrypoint import EntryPoint, Tally
from intarsia.runtime.plan import DECODE, PREFILL, Generation

_MOST_PROMPTS = 8
_LEAST_TOKENS = 4
_CHECKED_PROMPTS, _CHECKED_STEPS = 3, 12
# The decode graph is compared with the model after so many tokens too, to pass any short sliding window.
_LONG_PAST = 1100


@dataclass(frozen=True)
class Generating:
    placed: Mapping[str, Placed]
    summary: Generation
    notes: Sequence[str]


class DenseSteps:
    """Both steps, captured from the model that `whole` was, and so with the same weights in memory."""

    def __init__(self, model: CausalModel, whole: Capture, bounded: bool) -> None:
        """Raises `CaptureError` or `InputError` if the model's cache is not a plain one."""
        progress.say("Capturing prefill and decode")
        self.model, self.prompts, self.limit = model, _prompts(whole), model.most_tokens
        batch, length, prefill = Dim("batch"), Dim("length", max=self.limit), self.model.prefill
        calls = [_prompt(ids, mask) for ids, mask in self.prompts]
        shapes = {name: {0: batch, 1: length} for name in calls[0]}
        first = capture(prefill, Signature.of(prefill), calls, shapes, bounded)
        steps = [_step_after(call, prefill(**call)["added"]) for call in calls]
        self.captures = {
            PREFILL: replace(first, pads_on_the_left=True),
            DECODE: self._capture_decode(steps, bounded),
        }
        self._takes_buckets = first.entry.graph.device.type != "cpu" and self._ignores_left_padding(calls[0])

    def place(self, forward: Placed, goal: Goal) -> Generating:
        """Each step is as accurate as asked. If their errors add up to more, they get full precision."""
        asked, notes = goal.accuracy.for_a_step(), []
        exact = asked.at_full_precision()
        placed: dict[str, Placed] = {}
        goal = replace(goal, favourite=forward.winner, captures=self._takes_buckets)
        for wanted in ((asked, asked), (asked, exact), (exact, exact)):
            for left, (name, step), accuracy in zip((2, 1), self.captures.items(), wanted, strict=True):
                if name not in placed or placed[name].accuracy != accuracy:
                    progress.say(f"Placing {name}")
                    share = replace(goal.share(1 / left), accuracy=accuracy)
                    placed[name] = place(name, _like(step, forward), step.reference.model, share)
            score = self._score(placed)
            if asked.allows(score.error):
                break
            notes.append(
                f"With prefill and decode held to {wanted[0]} and {wanted[1]}, "
                f"generation was off by {score.error:.1e}."
            )
        else:
            raise CaptureError(f"with a cache, its logits are off by {score.error:.1e}")
        prefill, decode = placed[PREFILL].plan, placed[DECODE].plan
        summary = Generation(
            prompt_tokens=self.prompts[0][0].shape[1],
            first_token_ms=prefill.latency_ms,
            next_token_ms=decode.latency_ms,
            error=score.error,
            top1_agreement=score.top1_agreement,
        )
        return Generating(placed, summary, notes)

    def _ignores_left_padding(self, prompt: Call) -> bool:
        """Not so for a model that counts positions by its cache. Three tokens leave room to pad."""
        prefill, decode = self.model.prefill, self.model.decode
        prompt = {name: x[:, : _LEAST_TOKENS - 1] for name, x in prompt.items()}
        with repeatable(prompt["input_ids"].device):
            first = prefill(**prompt)
            step = _step_after(prompt, first["added"]).values()
            padded = (
                *prefill_in_buckets(prefill, self.limit, *prompt.values()).values(),
                *decode_in_buckets(decode, self.limit and self.limit - 1, *step).values(),
            )
            plain = [*first.values(), *decode(*step).values()]
        return "length" in self.captures[PREFILL].entry.graph.ranges and agree(plain, list(padded))

    def _capture_decode(self, calls: Sequence[Call], bounded: bool) -> Capture:
        """The past and the cache vary together, which the usual test of each range's ends can't follow."""
        batch, decode = Dim("batch"), self.model.decode
        shapes = {
            "input_ids": {0: batch},
            "past_mask": {0: batch, 1: Dim("past", max=self.limit and self.limit - 1)},
            "position_ids": {0: batch},
            "cache": {1: batch, 3: Dim("room")},
        }
        traced = trace(decode, Signature.of(decode), calls, shapes, bounded)
        entry, (ids, mask, _, cache) = traced.reference.entry, traced.samples[0]
        if missing := {"batch", "past", "room"} - entry.graph.ranges.keys():
            raise CaptureError(f"its decode step takes only one size of {min(missing)}")
        sizes = entry.sizes_for(traced.samples[0])
        ranges = {name: replace(span, typical=sizes[name]) for name, span in entry.graph.ranges.items()}
        entry = replace(entry, graph=replace(entry.graph, ranges=ranges))
        ends = []
        for past in (1, min(_LONG_PAST, ranges["past"].high or _LONG_PAST)):
            roomy = resize(cache, [*cache.shape[:3], past + 1])
            ends.append([ids, resize(mask, [1, past]), torch.full_like(ids, past), roomy])
        if not all(map(traced.reference.matches_graph, (traced.samples[0], traced.samples[-1], *ends))):
            raise CaptureError("the graph of its decode step doesn't give its answers at every length")
        return Capture(entry, replace(traced.reference, entry=entry), traced.samples, [], [])

    def _score(self, placed: Mapping[str, Placed]) -> Score:
        """Continue some prompts greedily, and compare each step with the model's pass over the whole text."""
        points = [EntryPoint(placed[n].entry, placed[n].executable, None, Tally()) for n in (PREFILL, DECODE)]
        stepper = Stepper.over(*points)
        scores = []
        for ids, mask in self.prompts[::-1][:_CHECKED_PROMPTS]:
            # Room for the continuation.
            end = self.limit and max(self.limit - _CHECKED_STEPS, self.limit // 2)
            ids, mask = (ids[:, -end:], mask[:, -end:]) if end else (ids, mask)
            cache, logits = DenseCache(stepper), []
            for _ in range(min(_CHECKED_STEPS, end or _CHECKED_STEPS)):
                new = slice(cache.get_seq_length(), None)
                logits.append(cache.step(ids[:, new], mask, positions(mask)[:, new], 1))
                ids = torch.cat([ids, logits[-1].argmax(-1)], 1)
                mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
            with repeatable(ids.device):
                expected = [self.model.logits(**_prompt(ids[:, :-1], mask[:, :-1]))[:, -len(logits) :]]
            scores.append(Judge([expected], [0]).score(expected, [torch.cat(logits, 1)]))
        return Score.worst(scores)


def _like(step: Capture, forward: Placed) -> Capture:
    """With the model's own module names, and with `forward`'s balances so as to share its packed weights.

    It starts from the envelopes of `forward`'s products too, since a step's samples have few rows.
    """
    graph, whole = step.entry.graph, forward.entry.graph
    graph = replace(
        graph,
        nodes=tuple(replace(node, module=node.module.partition(".")[2]) for node in graph.nodes),
        balances={f"model.{name}": exponents for name, exponents in whole.balances.items()},
        envelopes={f"model.{name}": rows for name, rows in whole.envelopes.items() if name in whole.weights},
    )
    return replace(step, entry=replace(step.entry, graph=graph))


def _prompts(whole: Capture) -> list[tuple[Tensor, Tensor]]:
    """The ids and masks of the samples' rows, one at a time, and last a batch with padding on the left."""
    rows = []
    for sample in whole.samples:
        call = whole.entry.signature.unflatten(sample)
        if "input_ids" not in call:
            raise CaptureError("its samples have no input_ids to use as prompts")
        mask = call.get("attention_mask", torch.ones_like(call["input_ids"]))
        if mask.dim() != 2 or mask.shape != call["input_ids"].shape:
            raise CaptureError("its samples' input_ids and attention_mask are not both [batch, length]")
        pairs = zip(call["input_ids"], mask, strict=True)
        rows += [row[kept != 0][None].long() for row, kept in pairs if kept.any()]
    rows = [resize(row, [1, max(row.shape[1], _LEAST_TOKENS)]) for row in spread(rows, _MOST_PROMPTS)]
    batch = torch.cat([rows[0], resize(rows[-1], rows[0].shape)])
    mask = torch.ones_like(batch)
    mask[1, : batch.shape[1] // 2] = 0
    return [*((row, torch.ones_like(row)) for row in rows), (batch, mask)]


def _prompt(ids: Tensor, mask: Tensor) -> Call:
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions(mask)}


def _step_after(prompt: Call, cache: Tensor) -> Call:
    """The prompt's last token as a decode step. The cache gets room to spare."""
    ids, mask, position_ids = prompt.values()
    step = {"input_ids": ids[:, -1:], "past_mask": mask[:, :-1], "position_ids": position_ids[:, -1:]}
    return step | {"cache": torch.cat([cache, torch.zeros_like(cache)], 3)}
