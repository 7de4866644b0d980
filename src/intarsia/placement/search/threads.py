"""Giving the leader fewer threads, where waiting for many costs more than they gain."""

import torch

from intarsia.placement.search.field import Covering, LocalField
from intarsia.units import plural

# A smaller lead may come from other work on the machine, and would not last.
_CLEAR_GAIN = 1.05
# Of two threads, a backend itself knows when the second doesn't pay.
_FEWEST_TO_HALVE = 3


def try_fewer_threads(field: LocalField) -> None:
    """Halve them until that is slower. The best count enters the field if it clearly beats them all."""
    threads, backends = torch.get_num_threads(), field.support.backends
    if threads < _FEWEST_TO_HALVE or field.large or not field.eligible:
        return
    leader = field.leaders[0]
    if not any(backends[c.backend].limits_threads for c in leader.cover if c.backend in backends):
        return
    best, best_gain = None, _CLEAR_GAIN
    while (threads := threads // 2) and field.affords(field.compile_guess(leader.cover)):
        name = f"{leader.name}, {plural(threads, 'thread')}"
        rival = Covering(name, cover=leader.cover, faults=leader.faults, threads=threads)
        field.prepare(rival)
        result = field.race([leader, rival], field.evidence.example, field.race_s / 5)
        gain = result.speedup(name, over=leader.name)
        if gain.median > best_gain and gain.low > 1:
            best, best_gain = rival, gain.median
        elif gain.median * _CLEAR_GAIN < (best_gain if best else 1):
            break
    if best:
        field.enter(field.check(best))
