"""Predicts a draft's time, by learning how far above its bound a time lies.

What a bound leaves out is mostly some count times a delay, so a linear model fits. A target's weights are
fitted on first use, to the simulated times of random kernels, and are cached.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from intarsia import files, progress
from intarsia.pim.bounds import FEATURES
from intarsia.pim.drafts import Drafts, all_drafts
from intarsia.pim.kernels import ATTENTION, make_kernel
from intarsia.pim.lowering import lower
from intarsia.pim.nest import Nest
from intarsia.pim.target import Target
from intarsia.pim.tiling import Array, Tiling
from intarsia.pim.timing import time_of

MODEL_VERSION = 1
"""Raise it when drafts, commands or times change, so that cached weights and winners are rebuilt."""
_KERNELS, _DRAFTS_OF_EACH = 24, 10
_RIDGE = 1e-3
# For each lane. A target with few cores gets smaller kernels, or its training would take minutes.
_MOST_STEPS = 2**12
# The most of each size. Small kernels keep the training short, and the features don't depend on scale.
_LARGEST = (
    ("gemv", {"b": 8, "n": 2048, "k": 2048}),
    ("gemv", {"h": 32, "n": 2048, "k": 256}),
    (ATTENTION, {"h": 64, "l": 2048, "d": 128}),
    ("gemv", {"n": 8192, "k": 4096}),
    ("reduce", {"b": 256, "n": 65536}),
    ("add", {"b": 64, "n": 65536}),
)


def predict(drafts: Drafts, chosen: Array, target: Target) -> Array:
    """The times of the chosen drafts, in nanoseconds."""
    return drafts.bound[chosen] * (1 + np.maximum(drafts.features[chosen] @ _weights(target), 0))


def training_nests(target: Target) -> Iterator[Nest]:
    random, lanes = np.random.default_rng(0), target.system.groups * target.group.cores * target.core.lanes
    for number in range(_KERNELS):
        name, largest = _LARGEST[number % len(_LARGEST)]
        shape = {v: round(most ** random.uniform(0.6 if most > 100 else 0, 1)) for v, most in largest.items()}
        while math.prod(shape.values()) > _MOST_STEPS * lanes:
            shape[max(shape, key=shape.__getitem__)] //= 2
        variants = make_kernel(name, shape).variants(target)
        nests = [nest for variant in variants for nest in variant]
        yield nests[random.integers(len(nests))]


@functools.cache
def _weights(target: Target) -> Array:
    key = files.digest("weights", MODEL_VERSION, target.model_dump())
    if not (weights := files.recall("pim", key)):
        progress.say(f"Training the predictor for {target.name}, which is done once")
        weights = _fitted(list(_examples(target))).tolist()
        files.remember("pim", key, weights)
    return np.array(weights)


def _fitted(examples: Sequence[tuple[Array, float]]) -> Array:
    """Ridge regression. With no example, on a target too small for any, the bounds stand as they are."""
    features = np.array([row for row, _ in examples]).reshape(-1, FEATURES)
    scales = np.linalg.norm(features, axis=0) + 1e-12
    features = features / scales
    excess = features.T @ np.array([above_bound for _, above_bound in examples])
    return np.linalg.solve(features.T @ features + _RIDGE * np.eye(FEATURES), excess) / scales


def _examples(target: Target) -> Iterator[tuple[Array, float]]:
    random = np.random.default_rng(0)
    for nest in training_nests(target):
        drafts = all_drafts(nest, target, most=1000)
        # Only drafts near the best are ever ranked.
        least = drafts.bound.min(initial=np.inf)
        near = np.flatnonzero(np.isfinite(drafts.bound) & (drafts.bound <= 1.5 * least))
        for number in random.permutation(near)[:_DRAFTS_OF_EACH]:
            time = time_of(lower(Tiling.of(nest, target, drafts.schedule(number))))
            yield drafts.features[number], float(time.total / drafts.bound[number]) - 1
