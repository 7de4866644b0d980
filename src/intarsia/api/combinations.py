"""Inputs that go together: a query with each text after it, and pictures with texts that may fit them."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from intarsia import progress
from intarsia.api.predictions import Outcome, Prediction, Predictor, predict
from intarsia.api.runner import Runner
from intarsia.errors import InputError
from intarsia.hf.base_processor import SCENE_TASKS
from intarsia.hf.readout import best_labels, label_scores
from intarsia.inputs.items import Argument, Failure, Item, items_of

Items = Iterable[Item | Failure]


def predict_together(
    runner: Runner, arguments: Sequence[Argument], truncate: bool, pair: bool, threshold: float | None
) -> Iterator[Outcome]:
    """As `predict`, once the items are combined as the model takes them."""
    settings, items = runner.settings, items_of(arguments)
    if threshold is not None and not settings.get("class_name", "").endswith(SCENE_TASKS):
        raise InputError("--threshold is for boxes and segments, and this model finds none. Leave it out.")
    if runner.towers():
        return _with_towers(runner, arguments)
    return predict(runner, _in_pairs(items) if pair or settings.get("pairs") else items, truncate, threshold)


def _in_pairs(items: Items) -> Iterator[Item | Failure]:
    """A first text that is itself an argument is paired with each of the others. Else a tab parts a line."""
    items = iter(items)
    opening = list(itertools.islice(items, 2))
    query = opening[0] if len(opening) == 2 and _is_one_text(opening[0]) else None
    if isinstance(query, Item) and not query.place:
        for item in itertools.chain(opening[1:], items):
            yield item.after(query.content) if isinstance(item, Item) and _is_one_text(item) else item
    else:
        for item in itertools.chain(opening, items):
            yield item.parted() if isinstance(item, Item) else item


def _is_one_text(item: Item | Failure) -> bool:
    return isinstance(item, Item) and isinstance(item.content, str)


def _with_towers(runner: Runner, arguments: Sequence[Argument]) -> Iterator[Outcome]:
    """Each input's embedding. A picture also gets those texts among the arguments that fit it best."""
    predictors = {kind: Predictor(tower) for kind, tower in runner.towers().items()}
    whole, meter = Predictor(runner), progress.Meter("inputs")
    if not all(argument.is_text for argument in arguments):
        # A picture may come before the texts, and a named pipe gives them only once.
        arguments = [replace(each, items=list(each.items)) if each.is_text else each for each in arguments]

    def run(items: Items, meter: progress.Meter) -> Iterator[Outcome]:
        for kind, alike in itertools.groupby(items, lambda item: getattr(item, "modality", "text")):
            predictor = predictors.get(kind, whole)
            while window := predictor.take_window(alike):
                yield from predictor.run_window(window, meter)

    @functools.cache
    def candidates() -> tuple[list[str], np.ndarray | None]:
        texts = items_of(argument for argument in arguments if argument.is_text)
        outcomes = run(texts, progress.Meter("texts", is_shown=False))
        found = {x.item.label: x.tensors["embedding"] for x in outcomes if isinstance(x, Prediction)}
        found.pop("", None)
        return list(found), np.concatenate(list(found.values())) if found else None

    for outcome in run(items_of(arguments), meter):
        if isinstance(outcome, Prediction) and outcome.item.modality == "image":
            names, embeddings = candidates()
            if embeddings is not None:
                scores = label_scores(_scoring(runner), outcome.tensors["embedding"], embeddings)
                outcome = replace(outcome, reading={"labels": best_labels(scores, names)})
        yield outcome


def _scoring(runner: Runner) -> dict[str, float]:
    if not (scoring := runner.settings["scoring"]):
        raise InputError(
            "This model doesn't score a text against a picture by their cosine, as CLIP does. Run texts and "
            "pictures apart for their embeddings."
        )
    return scoring
