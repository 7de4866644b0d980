"""Inputs that go together: a query with each text after it, and pictures with texts that may fit them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from intarsia import progress
from intarsia.api.predictions import Outcome, Prediction, Predictor, predict
from intarsia.errors import InputError
from intarsia.hf.processor import settings_in
from intarsia.hf.readout import best_labels
from intarsia.hf.scenes import SCENE_TASKS
from intarsia.hf.towers import TOWERS, label_scores
from intarsia.inputs.items import Failure, Item
from intarsia.runtime.module import OptimizedModule

Items = Iterable[Item | Failure]


def predict_together(
    module: OptimizedModule,
    items: Items,
    texts: Callable[[], Items],
    truncate: bool,
    pair: bool,
    threshold: float | None,
) -> Iterator[Outcome]:
    """As `predict`, once the items are combined as the model takes them. `texts` reads the texts again."""
    settings = settings_in(module._identity.processor_files)
    if threshold is not None and not settings.get("class_name", "").endswith(SCENE_TASKS):
        raise InputError("--threshold is for boxes and segments, and this model finds none. Leave it out.")
    if "scoring" in settings and module._entry_points.keys() >= set(TOWERS.values()):
        return _with_towers(module, items, texts)
    return predict(module, _in_pairs(items) if pair or settings.get("pairs") else items, truncate, threshold)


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


def _with_towers(module: OptimizedModule, items: Items, texts: Callable[[], Items]) -> Iterator[Outcome]:
    """Each input's embedding. A picture also gets those of the `texts` that fit it best."""
    predictors = {kind: Predictor(module, method=name) for kind, name in TOWERS.items()}
    whole, meter = Predictor(module), progress.Meter("inputs")

    def run(items: Items, meter: progress.Meter) -> Iterator[Outcome]:
        for kind, alike in itertools.groupby(items, lambda item: getattr(item, "modality", "text")):
            predictor = predictors.get(kind, whole)
            while window := predictor.take_window(alike):
                yield from predictor.run_window(window, meter)

    @functools.cache
    def candidates() -> tuple[list[str], torch.Tensor | None]:
        outcomes = run(texts(), progress.Meter("texts", is_shown=False))
        found = {x.item.label: x.tensors["embedding"] for x in outcomes if isinstance(x, Prediction)}
        found.pop("", None)
        return list(found), torch.cat(list(found.values())) if found else None

    for outcome in run(items, meter):
        if isinstance(outcome, Prediction) and outcome.item.modality == "image":
            names, embeddings = candidates()
            if embeddings is not None:
                scores = label_scores(_scoring(predictors["image"]), outcome.tensors["embedding"], embeddings)
                outcome = replace(outcome, reading={"labels": best_labels(scores, names)})
        yield outcome


def _scoring(predictor: Predictor) -> dict[str, float]:
    assert predictor.processor is not None
    if not (scoring := predictor.processor.settings["scoring"]):
        raise InputError(
            "This model doesn't score a text against a picture by their cosine, as CLIP does. Run texts and "
            "pictures apart for their embeddings."
        )
    return scoring
