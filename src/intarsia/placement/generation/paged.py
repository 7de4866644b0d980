"""Planning a model's `step`: the fewest bits for its weights and its cache that keep its answers."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.export import Dim

from intarsia import progress
from intarsia.errors import CaptureError, ToleranceError
from intarsia.generate.decoder import Context, Run
from intarsia.generate.pages import PagedDecoder
from intarsia.generate.step_graph import StepGraphs, as_entry
from intarsia.graph import operators
from intarsia.graph.capture import Capture, trace
from intarsia.graph.copies import identity
from intarsia.graph.entry import Entry
from intarsia.graph.narrowing import NarrowMatrix, NarrowTable, lookups, narrowed, products
from intarsia.graph.precisions import LEAST_REDUCED_ERROR
from intarsia.graph.signature import Signature
from intarsia.placement.contest.task import Goal
from intarsia.placement.conventions import TextModel
from intarsia.placement.generation import building
from intarsia.placement.generation.rounding import Rounder, rounded_table
from intarsia.placement.generation.texts import (
    Exam,
    Quality,
    Text,
    Writer,
    as_given,
    hard_texts,
    sample_texts,
)
from intarsia.placement.generation.widths import EXACT, Choice, Menu, faithful
from intarsia.placement.verification.accuracy import Accuracy
from intarsia.runtime.executable import Executable, graph_to_run
from intarsia.runtime.plan import CHOSEN, ENCODE, STEP, Generation, Piece, Trial
from intarsia.timing import race

_NAMES = ("ids", "positions", "source")
_TRACED_TOKENS = 7
# Below this, bytes are too coarse for more than a stray layer.
_LEAST_COARSE_ERROR = 4e-3
# With more error than this in 16 bits, the step is not the model's.
_FAULT = 0.05
# For the length of the texts, a thread is taken to do this many operations a second, whatever the machine.
_NOMINAL_FLOPS = 1e11
_MOST_ATTEMPTS = 6
# A choice that uses this much of the limit leaves too little to be worth another.
_NEAR_ENOUGH, _AIM = 0.85, 0.95
_TIMING_S = 0.2


@dataclass(frozen=True)
class _Lengths:
    """In tokens: of each text, of those that rounding learns from, and of each of the two exams."""

    text: int
    studied: int
    exam: int
    long: int

    @classmethod
    def within(cls, budget_s: float, weights: int, is_coarse: bool) -> "_Lengths":
        affordable = budget_s * _NOMINAL_FLOPS * torch.get_num_threads() / (2 * weights)
        long = int(min(max(affordable / 20, 280), 1100))
        if not is_coarse:
            return cls(48, 192, 144, long)
        # A small model has few channels to learn about.
        studied = int(max(min(affordable / 16, math.sqrt(weights), 16384), 2048))
        return cls(256, studied, max(studied // 4, 1024), long)


@dataclass(frozen=True, eq=False)
class Built:
    """A choice of bits, compiled."""

    choice: Choice
    matrices: Mapping[Hashable, NarrowMatrix]
    tables: Mapping[Hashable, NarrowTable]
    steps: Mapping[str, tuple[Entry, Executable]]
    decoder: PagedDecoder

    @property
    def weights_read(self) -> tuple[int, float]:
        return building.weights_read(graph_to_run(self.steps[STEP][0]))

    def __str__(self) -> str:
        return f"{self.weights_read[1]:.1f} bits a weight, cache in {self.choice.mean_cache_bits:g}"


@dataclass(frozen=True)
class PagedPlan:
    built: Built
    quality: Quality
    summary: Generation
    pieces: Sequence[Piece]
    trials: Sequence[Trial]


class PagedSteps:
    """Captured from the model that `whole` was, and so with the same weights in memory.

    Raises `CaptureError` if the model has no such step, here or in `place`.
    """

    def __init__(self, model: TextModel, whole: Capture) -> None:
        progress.say("Capturing the step")
        self._model, self._samples = model, sample_texts(whole, model)
        source = self._samples[0].source
        example = Text((self._samples[0].ids * _TRACED_TOKENS)[:_TRACED_TOKENS], source)
        tokens = Dim("tokens", max=model.most_tokens)
        shapes = {"ids": {1: tokens}, "positions": {1: tokens}}
        if source is not None and not source.is_floating_point():
            shapes["source"] = {1: Dim("source", max=model.most_source_tokens)}
        call = dict(zip(_NAMES, example.inputs, strict=False))
        self._reference = trace(model.whole, Signature.of(model.whole), [call], shapes).reference
        entry = self._reference.entry
        span = entry.graph.ranges.get("tokens")
        if span is None or (span.low, span.high) != (1, model.most_tokens) or not _guards_hold(entry):
            raise CaptureError("its graph doesn't take a text of any length")
        self._graphs = StepGraphs(entry.graph, list(call), model.most_tokens)
        self._graph = replace(
            entry.graph, inputs=entry.graph.inputs[: len(call)], outputs=entry.graph.outputs[:1]
        )
        if "horizon" in self._graphs.graphs(32)[STEP].inputs and not model.rope_switch:
            raise CaptureError("its positions change with the length of the text")
        self._rounder = Rounder(self._graph, products(self._graph))
        self._trials: list[Trial] = []
        self._chosen_trial = 0

    def place(self, goal: Goal) -> PagedPlan:
        accuracy, rounder = goal.accuracy.for_a_step(), self._rounder
        # Any rounding can make a router choose another expert, which only a mean divergence allows for.
        is_routed = any(node.kind == operators.EXPERTS for node in self._graph.nodes) and not accuracy.max_kl
        rounds = accuracy.may_err_by(LEAST_REDUCED_ERROR)
        is_coarse = accuracy.may_err_by(_LEAST_COARSE_ERROR) and not is_routed
        plain = faithful(rounder, keeps_inputs=is_routed) if rounds else EXACT
        weights = sum(matrix.stack.numel() for matrix in rounder.matrices.values())
        built: Built | None = self._build(plain)
        assert built is not None
        lengths = _Lengths.within(goal.budget_s, weights or 1, is_coarse)
        studied, choosing, held_out = self._texts(built, lengths, of_kl=bool(accuracy.max_kl))
        if (error := choosing.first(2).quality_of(built.decoder).error) > _FAULT:
            raise CaptureError(f"over a cache in pages, its logits are off by {error:.1e}")
        if rounds and not is_routed:
            # A large model has no room for its weights twice.
            built = None
            progress.say(f"Studying {sum(len(text.ids) for text in studied):,} tokens")
            rounder.study(studied, is_coarse)
            built = None if is_coarse else self._build(plain)
        found = built and self._confirmed(built, self._try(built, choosing, accuracy), held_out, accuracy)
        del built
        if not found and rounds and not is_routed:
            found = self._search(choosing, held_out, accuracy, is_coarse, goal)
        for choice in (faithful(rounder, keeps_inputs=True), EXACT):
            if not found and choice != plain and plain != EXACT and (choice.widths or choice is EXACT):
                built = self._build(choice)
                found = self._confirmed(built, self._try(built, choosing, accuracy), held_out, accuracy)
                del built
        if not found:
            raise ToleranceError(f"even in fp32, its step is off by {self._trials[-1].error:.1e}")
        return self._described(*found)

    def _texts(self, first: Built, lengths: _Lengths, of_kl: bool) -> tuple[list[Text], Exam, Exam]:
        """Samples that are held out start no other text, unless there are too few."""
        progress.say("Writing texts with the model")
        samples, writer = self._samples, Writer(first.decoder, self._model)
        shares = [samples[0::2], samples[1::4] or samples, samples[3::4] or samples[-1:]]
        counts = lengths.studied, lengths.exam, lengths.exam
        studied, choosing, held_out = writer.write(zip(shares, counts, strict=True), lengths.text)
        if not of_kl:
            first_text, limit, kept_back = choosing[0], self._model.most_tokens, samples[3::4]
            hard = hard_texts(choosing, lengths.long, self._model)
            choosing += [
                *as_given([text for text in samples if text not in kept_back], first_text, limit),
                *hard,
            ]
            held_out += as_given(kept_back, first_text, limit)
        return studied, Exam(choosing, self._reference), Exam(held_out, self._reference)

    def _search(
        self, choosing: Exam, held_out: Exam, accuracy: Accuracy, is_coarse: bool, goal: Goal
    ) -> tuple[Built, Quality] | None:
        """The estimates rank the options, and each measurement corrects their scale."""
        progress.say("Weighing each layer")
        errors = choosing.errors | held_out.errors
        worst = sorted(errors, key=errors.__getitem__, reverse=True)
        # A coarse search starts with no trial, and so takes the hard texts, which stand last.
        some = choosing.texts[:6] if accuracy.max_kl else choosing.texts[-6:] if is_coarse else worst[:3]
        texts = [replace(text, ids=text.ids[:128]) for text in some]
        menu = Menu(self._graph, self._graphs, self._rounder, texts, accuracy.max_kl is not None, is_coarse)
        limit, scale, least_cost = accuracy.harm_limit, 1.0, math.inf
        if not is_coarse and (estimate := menu.within(math.inf)[2]):
            # The cheapest choice has just been tried, and missed.
            scale = max(min(errors[worst[0]], _FAULT) ** 2, limit / _NEAR_ENOUGH) / estimate
        best: tuple[Choice, Quality] | None = None
        built: Built | None = None
        tried: list[Choice] = []
        for attempt in range(1, _MOST_ATTEMPTS + 1):
            choice, cost, estimate = menu.within(_AIM * limit / scale)
            if cost >= least_cost:
                break
            if choice in tried:
                scale *= 2
                continue
            tried.append(choice)
            # Memory holds one at a time, so the best is built again unless it came last.
            built, left_s = None, goal.deadline.left_s
            built = self._build(choice)
            quality = self._try(built, choosing, accuracy)
            harm = accuracy.harm(quality.error, quality.kl)
            if found := self._confirmed(built, quality, held_out, accuracy):
                best, least_cost = (choice, found[1]), cost
            elif harm <= limit and accuracy.max_kl:
                limit = _NEAR_ENOUGH * harm
            elif harm <= limit:
                harm = accuracy.harm(max(held_out.errors.values()), 0)
            del found
            # Another attempt may miss, and then the best is built again. `forward` comes after that.
            is_late = goal.deadline.left_s < 2 * (left_s - goal.deadline.left_s)
            if best and (_NEAR_ENOUGH * limit <= harm <= limit or not is_coarse or is_late):
                break
            scale = min(max(harm / estimate, scale / 30), scale * 30) if estimate else scale
            # Measurements scatter, so each miss aims lower.
            scale *= 1 if best else 1.2 ** (attempt - 1) * (1 if is_coarse else 1.5)
        if best is None:
            return None
        built = built if tried[-1] == best[0] else None
        return built or self._build(best[0]), best[1]

    def _build(self, choice: Choice) -> Built:
        matrices = self._rounder.round(choice.widths)
        originals = {identity(table): table for table in lookups(self._graph).values()}
        tables = {key: rounded_table(originals[key]) for key in choice.tables}  # type: ignore[index]
        steps = {}
        for name, graph in self._graphs.graphs(choice.cache_bits).items():
            graph = narrowed(graph, matrices, tables)
            # With the model's own module names, and not its wrapper's.
            nodes = tuple(replace(node, module=node.module.partition(".")[2]) for node in graph.nodes)
            entry = as_entry(replace(graph, nodes=nodes))
            steps[name] = (
                entry,
                building.compiled(entry, rounds=name == ENCODE and choice.mean_cache_bits < 32),
            )
        decoder = PagedDecoder(steps, self._model.most_tokens, self._model.rope_switch)
        return Built(choice, matrices, tables, steps, decoder)

    def _try(self, built: Built, exam: Exam, accuracy: Accuracy) -> Quality:
        progress.say(f"Trying {built}")
        quality = exam.quality_of(built.decoder)
        fits = accuracy.harm(quality.error, quality.kl) <= accuracy.harm_limit
        outcome = "holds" if fits else "over the limit"
        outcome += f", with a KL of {quality.kl:.1e}" if accuracy.max_kl else ""
        self._trials.append(Trial(STEP, str(built), outcome, error=min(quality.error, 1e30)))
        return quality

    def _confirmed(
        self, built: Built, chosen_on: Quality, held_out: Exam, accuracy: Accuracy
    ) -> tuple[Built, Quality] | None:
        """With the held-out texts' KL, and the worst error of all. Nothing is more exact than fp32."""
        limit = accuracy.most_harm if built.choice == EXACT else accuracy.harm_limit
        if accuracy.harm(chosen_on.error, chosen_on.kl) > limit:
            return None
        quality = held_out.quality_of(built.decoder)
        if accuracy.harm(quality.error, quality.kl) > accuracy.most_harm:
            self._trials[-1] = replace(self._trials[-1], outcome="over the limit on held-out text")
            return None
        self._chosen_trial = len(self._trials) - 1
        return built, replace(quality, error=max(quality.error, chosen_on.error))

    def _described(self, built: Built, quality: Quality) -> PagedPlan:
        decoder, model = built.decoder, self._model
        sample = self._samples[0]
        prompt = sample.ids[: (model.most_tokens or len(sample.ids) + 1) - 1]

        def read() -> Context:
            context = Context(source=None if sample.source is None else decoder.encode(sample.source))
            decoder.step([Run(context, prompt)])
            return context

        def decode() -> None:
            context.length = len(prompt)
            decoder.step([Run(context, prompt[-1:])])

        context = read()
        times = race({"first": read, "next": decode}, _TIMING_S)
        weight_bytes, bits = built.weights_read
        summary = Generation(
            prompt_tokens=len(prompt),
            first_token_ms=times.latency_ms("first").median,
            next_token_ms=times.latency_ms("next").median,
            error=quality.error,
            top1_agreement=quality.top1_agreement,
            kl=quality.kl,
            bits_per_weight=bits,
            weight_bytes=weight_bytes,
            cache_bits=built.choice.mean_cache_bits,
            most_tokens=model.most_tokens,
            rope_switch=model.rope_switch,
        )
        trials = list(self._trials)
        trials[self._chosen_trial] = replace(trials[self._chosen_trial], outcome=CHOSEN)
        found = [piece for name, step in built.steps.items() for piece in building.pieces(name, *step)]
        return PagedPlan(built, quality, summary, found, trials)


def _guards_hold(entry: Entry) -> bool:
    """At the ends of the ranges, and at some sizes between."""
    ranges = entry.graph.ranges
    for size in (1, 2, 3, 64, 257, 2**20):
        sizes = {name: min(max(size, span.low), span.high or size) for name, span in ranges.items()}
        if not all(guard.holds(sizes) for guard in entry.guards):
            return False
    return True
