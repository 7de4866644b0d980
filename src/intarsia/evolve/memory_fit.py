"""Whether a problem fits in memory, found without allocating it, and which smaller sizes would."""

import contextlib
import shlex
from typing import Any

import torch

from intarsia.errors import InputError
from intarsia.evolve.problem import Script, draw_inputs, load_problem
from intarsia.evolve.runner import tensors_in
from intarsia.evolve.watch import Mode
from intarsia.hardware.memory import available_bytes
from intarsia.units import format_bytes

# The judge keeps cases, fp64 answers and their tolerances, and three more processes keep copies.
_INPUT_COPIES, _RESULT_COPIES, _WEIGHT_COPIES, _INTERMEDIATE_COPIES = 14, 24, 12, 8
_PROCESSES_BYTES = 2**30
# A hint aims at a size at which a search of a minute gets somewhere.
_COMFORTABLE_BYTES = 3 * 2**30


def check_fit(problem: Script) -> int:
    """About how many bytes the judge will need."""
    load_problem(problem)
    needed, room = _estimate(problem, strict=False), available_bytes()
    if room is None or needed <= room:
        return needed
    smaller = _shrink(problem, min(room, _COMFORTABLE_BYTES))
    flags = " ".join(f"--set {shlex.quote(f'{name}={value!r}')}" for name, value in smaller.items())
    raise InputError(
        f"{problem.path} needs about {format_bytes(needed)} of memory, with its copies in float64, and "
        f"{format_bytes(room)} is free. "
        + (f"Try: {flags}" if flags else "Shrink its sizes, in the file or with --set.")
    )


class _Sizes(Mode):
    largest = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.largest = max(self.largest, 0 if func.is_view else _bytes(result))
        return result


def _bytes(value: object) -> int:
    return sum(tensor.numel() * max(tensor.itemsize, 4) for tensor in tensors_in(value))


def _estimate(problem: Script, strict: bool) -> int:
    """What depends on values can't run without data. Unless `strict`, the count then ends there."""
    total, sizes = _PROCESSES_BYTES, _Sizes()
    ignored = () if strict else (Exception,)
    with contextlib.suppress(*ignored), torch.device("meta"), torch.no_grad(), sizes:
        variables = problem.run()
        total += _INPUT_COPIES * _bytes(inputs := draw_inputs(variables))
        model = variables["Model"](*variables["get_init_inputs"]() or ())
        total += _WEIGHT_COPIES * _bytes(model.state_dict())
        total += _RESULT_COPIES * _bytes(model(*inputs))
    return total + _INTERMEDIATE_COPIES * sizes.largest


def _shrink(problem: Script, room: int) -> dict[str, Any]:
    """Halve one size after another: whichever saves most, and of equals the largest."""
    chosen: dict[str, Any] = {}
    try:
        needed, strict = _estimate(problem, strict=True), True
    except Exception:
        needed, strict = _estimate(problem, strict=False), False
    while needed > room:
        with torch.device("meta"):
            variables = problem.with_values(chosen).run()
        tried = []
        for name in problem.variables:
            value = variables[name]
            sizes = list(value) if isinstance(value, tuple | list) else [value]
            if sizes and all(type(size) is int for size in sizes) and (largest := max(sizes)) >= 4:
                sizes[sizes.index(largest)] //= 2
                half = chosen | {name: sizes[0] if type(value) is int else type(value)(sizes)}
                # A size that breaks the model, as a width that its heads don't divide, makes no hint.
                with contextlib.suppress(Exception):
                    tried.append((_estimate(problem.with_values(half), strict), -largest, half))
        if not tried or (best := min(tried, key=lambda attempt: attempt[:2]))[0] >= needed:
            return {}
        needed, _, chosen = best
    return chosen
