"""A command's whole run: the data, the steps, the evaluations and the checkpoints."""

import contextlib
import math
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import filelock
import torch

from intarsia import files, progress
from intarsia.errors import CapacityError, InputError
from intarsia.files.settings import validate
from intarsia.training import checkpoints
from intarsia.training.checkpoints import Checkpoint
from intarsia.training.corpus import Corpus, Sampler
from intarsia.training.pretrained import is_weights_file
from intarsia.training.recipe import Recipe
from intarsia.training.stack import LayerStack
from intarsia.training.trainer import Learner
from intarsia.units import format_bytes

# Left to itself, a run spends at most a twentieth of its time on checkpoints.
_LEAST_STEPS_BETWEEN, _PATIENCE = 5, 20
# A resumed run must repeat what picks its examples, and what sets its rates.
_DATA = ("batch_size", "accumulate", "length", "seed", "eval_fraction")
_RATES = ("lr", "weight_decay", "schedule", "warmup")


@dataclass
class History:
    """One entry for each step. A skipped step has no loss."""

    losses: list[float | None] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    eval_losses: dict[int, float] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {
            "steps": len(self.losses),
            "loss": next((loss for loss in reversed(self.losses) if loss is not None), None),
            "losses": self.losses,
            "skipped_steps": self.losses.count(None),
            "eval_losses": [{"step": step, "loss": loss} for step, loss in sorted(self.eval_losses.items())],
            "step_s": statistics.median(self.seconds),
            "tokens_per_s": sum(self.tokens) / sum(self.seconds),
        }


class Course(contextlib.ExitStack):
    def __init__(
        self, recipe: Recipe, stack: LayerStack, settings: Mapping[str, object], folder: Path, resume: bool
    ) -> None:
        """`settings` are the trainer's own that a resumed run must repeat. Its length it takes over."""
        super().__init__()
        stack.source.check_destination(folder)
        progress.say(f"Reading {recipe.data}")
        self._folder, self._resumes, self._is_locked = folder, resume, False
        if recipe.length is None and resume and (checkpoint := checkpoints.latest(folder)):
            recipe = replace(recipe, length=_run_of(checkpoint).length)
        self.recipe, self.history = recipe, History()
        length = recipe.length and min(recipe.length, stack.max_length or recipe.length)
        tokenizer, vocabulary = stack.source.load_tokenizer(), stack.embedding.num_embeddings
        reading = tokenizer, length, vocabulary, stack.context_length
        self._corpus = self._held_out = self.enter_context(contextlib.closing(Corpus(recipe.data, *reading)))
        held = math.ceil(recipe.eval_fraction * len(self._corpus))
        if (count := len(self._corpus) - held) < 1:
            raise InputError(f"Holding out {held} of the examples in {recipe.data} leaves none to train on.")
        everything = range(len(self._corpus))
        order = Sampler(everything, recipe.seed).take(0, len(everything)) if held else everything
        self._sampler, self._held_indices = Sampler(order[held:], recipe.seed), sorted(order[:held])
        if recipe.eval_data:
            self._held_out = self.enter_context(contextlib.closing(Corpus(recipe.eval_data, *reading)))
            self._held_indices = list(range(len(self._held_out)))
        self.examples, self.longest = count, max(self._corpus.longest, self._held_out.longest)
        self.steps = recipe.steps or max(math.ceil((recipe.epochs or 1) * count / self._examples_a_step), 1)
        self.notes = list(dict.fromkeys([*self._corpus.notes, *self._held_out.notes]))
        if length != recipe.length:
            self.notes.append(f"The model has {length} positions, so examples are no longer than that.")
        self._settings = {**{key: getattr(recipe, key) for key in (*_DATA, *_RATES)}, **settings}

    @property
    def checkpoints_at_once(self) -> int:
        """The last one stays until the next is whole."""
        every = self.recipe.checkpoint_every
        return 0 if every == 0 else 1 + (self.steps > (every or _LEAST_STEPS_BETWEEN))

    def describe(self) -> dict[str, Any]:
        sizes = {"examples": self.examples, "length": self.longest, "steps": self.steps}
        return sizes | {"output": str(self._folder), "notes": self.notes}

    def lock(self) -> None:
        """Become the folder's only writer. This creates it."""
        if not self._is_locked:
            self.enter_context(_sole_writer(self._folder))
            self._is_locked = True

    def starting_point(self) -> Checkpoint | None:
        checkpoint = checkpoints.latest(folder := self._folder)
        has_model = any(path.name == "config.json" or is_weights_file(path.name) for path in folder.glob("*"))
        if not self._resumes:
            if checkpoint or has_model:
                raise InputError(f"{folder} holds a model or a run. Choose another, or go on with --resume.")
            return None
        if checkpoint is None:
            if has_model:
                raise InputError(f"{folder} holds a model, but no checkpoint to resume from. Choose another.")
            self.notes.append(f"{folder} has no complete checkpoint, so the run starts from its first step.")
            return None
        run = _run_of(checkpoint)
        for key, was in run.settings.items():
            if self._settings.get(key, was) != was:
                value = "unset" if was in (None, []) else was
                raise InputError(
                    f"The run in {folder} has --{key.replace('_', '-')} {value}. Resume it with the settings "
                    "that it began with."
                )
        if run.data != self._corpus.fingerprint:
            raise InputError(
                f"The run in {folder} had other data than {self.recipe.data}. Resume with the same."
            )
        if checkpoint.state.step > self.steps:
            raise InputError(
                f"The run in {folder} is at step {checkpoint.state.step}, beyond {self.steps}. Raise --steps."
            )
        if run.steps not in (None, self.steps) and self.recipe.schedule != "constant":
            self.notes.append(
                f"The run began with {run.steps} steps and now has {self.steps}, so its learning "
                f"rate follows another curve."
            )
        self.history = run.history
        return checkpoint

    def claim_disk(self, trained_parameters: int, model_bytes: int) -> int:
        """The most that checkpoints and the model will add to the disk, which must have that much."""
        one, count = 4 * len(checkpoints.KINDS) * trained_parameters, self.checkpoints_at_once
        needed = max(one, model_bytes) if count and len(self.history.losses) < self.steps else model_bytes
        if count and not self.history.losses:
            needed = one + (needed if count > 1 else model_bytes)
        if needed > (free := shutil.disk_usage(files.nearest_existing(self._folder)).free):
            hint = " and its checkpoints. Choose another folder, or go without by --checkpoint-every 0"
            raise CapacityError(
                f"{self._folder} has {format_bytes(free)} free, and needs {format_bytes(needed)} for the "
                f"model{hint if count else ''}."
            )
        return needed

    def follow(self, learner: Learner, agree: Callable[[bool], bool] = bool) -> dict[str, Any]:
        """Train, and save the model. `agree` makes a decision by the clock the same for all processes."""
        recipe, history = self.recipe, self.history
        saved_step, next_save = learner.steps, 0.0
        if not learner.steps:
            self._evaluate(learner)
        while (step := learner.steps) < self.steps:
            batches = self._batches(self._corpus, self._sampler.take(step, self._examples_a_step))
            started = time.perf_counter()
            outcome = learner.step(batches, recipe.lr_at(step, self.steps), recipe.weight_decay)
            history.seconds.append(time.perf_counter() - started)
            history.losses.append(None if outcome.is_skipped else outcome.loss)
            history.tokens.append(outcome.tokens)
            step, is_last = step + 1, step + 1 == self.steps
            progress.say(
                outcome.explain_skip(step)
                if outcome.is_skipped
                else f"Step {step} of {self.steps}: loss {outcome.loss:.4f}, "
                f"gradient norm {outcome.grad_norm:.3g}, "
                f"{outcome.tokens / history.seconds[-1]:,.0f} tokens a second"
            )
            if is_last or (recipe.eval_every and step % recipe.eval_every == 0):
                self._evaluate(learner)
            if (every := recipe.checkpoint_every) is None:
                is_due = agree(step - saved_step >= _LEAST_STEPS_BETWEEN and time.monotonic() >= next_save)
            else:
                is_due = bool(every) and step % every == 0
            if is_due or (is_last and every != 0):
                started = time.monotonic()
                run = _Run(self._settings, self._corpus.fingerprint, history, self.steps)
                progress.say(f"Saved {learner.save_checkpoint(self._folder, asdict(run))}")
                saved_step, next_save = step, time.monotonic() + _PATIENCE * (time.monotonic() - started)
        progress.say(f"Saving {self._folder}")
        learner.save(self._folder, torch.float32)
        return history.to_dict() | {"figures": "measured"}

    @property
    def _examples_a_step(self) -> int:
        return self.recipe.batch_size * self.recipe.accumulate

    def _batches(self, corpus: Corpus, indices: list[int]) -> list[dict[str, torch.Tensor]]:
        return [corpus.batch(group) for group in _in_groups(indices, self.recipe.batch_size)]

    def _evaluate(self, learner: Learner) -> None:
        groups = _in_groups(self._held_indices, self._examples_a_step)
        if scores := [learner.evaluate(self._batches(self._held_out, group)) for group in groups]:
            loss = sum(mean * count for mean, count in scores) / sum(count for _, count in scores)
            self.history.eval_losses[learner.steps] = loss
            progress.say(f"Held-out loss at step {learner.steps}: {loss:.4f}")


@contextlib.contextmanager
def _sole_writer(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = filelock.FileLock(folder / ".lock", blocking=False).acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another run is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        raise files.disk_error(f"Can't write in {folder}", error) from error
    with held:
        checkpoints.discard_unfinished(folder)
        shutil.rmtree(folder / files.UNFINISHED, ignore_errors=True)
        yield


@dataclass(frozen=True)
class _Run:
    settings: dict[str, Any]
    data: str
    history: History
    steps: int | None = None

    @property
    def length(self) -> int | None:
        length = self.settings.get("length")
        return length if isinstance(length, int) and length > 1 else None


def _run_of(checkpoint: Checkpoint) -> _Run:
    return validate(checkpoint.state.run, _Run, f"{checkpoint.folder} was not written by this command")


def _in_groups(items: list[int], size: int) -> list[list[int]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
