"""Which kernel to rewrite next, and perhaps a second one to cross it with. Some kernel must work already."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from random import Random

from intarsia.evolve.tree import Kernel, Tree

Policy = Callable[[Tree, Random], tuple[Kernel, Kernel | None]]
# Rewards are shares of the best speed, and so differ by a few hundredths.
_EXPLORATION = 0.05
_POPULATION, _TOURNAMENT, _CROSSING = 8, 3, 0.4


def greedy(tree: Tree, random: Random) -> tuple[Kernel, None]:
    return tree.ranked[0], None


def mcts(tree: Tree, random: Random) -> tuple[Kernel, None]:
    """UCT on the best reward below each kernel. Rewriting the kernel itself again is one more arm."""
    visits, rewards, best = Counter[int | None](), defaultdict[int, float](float), tree.ranked[0].fitness
    for kernel in tree.kernels.values():
        visits[None] += 1
        for ancestor in tree.lineage(kernel):
            visits[ancestor.id] += 1
            rewards[ancestor.id] = max(rewards[ancestor.id], kernel.fitness / best)
    at: Kernel | None = None
    while True:
        here = at.id if at else None
        children = tree.children(here)
        arms = [(child, rewards[child.id], visits[child.id]) for child in children if rewards[child.id]]
        arms += [(at, at.fitness / best, len(children) + 1)] if at and not at.fault else []
        bonus = _EXPLORATION * math.sqrt(math.log(visits[here]))
        if (chosen := max(arms, key=lambda arm: arm[1] + bonus / math.sqrt(arm[2]))[0]) is at:
            return chosen, None
        at = chosen


def evolution(tree: Tree, random: Random) -> tuple[Kernel, Kernel | None]:
    population = tree.ranked[:_POPULATION]
    first, second = (population[min(random.choices(range(len(population)), k=_TOURNAMENT))] for _ in range(2))
    return first, second if second is not first and random.random() < _CROSSING else None


POLICIES: Mapping[str, Policy] = {"greedy": greedy, "mcts": mcts, "evolution": evolution}
