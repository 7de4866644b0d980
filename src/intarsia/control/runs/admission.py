"""The checks of a run that need no telemetry. Each raises its refusal."""

from collections.abc import Mapping, Sequence

from intarsia.control.contract import Operation
from intarsia.control.refusals import RefusalError
from intarsia.control.state.lifecycle import Resource
from intarsia.errors import suggest


def find_operation(resource: Resource, name: str) -> Operation:
    if not (operations := resource.contract.operations):
        raise RefusalError("INADMISSIBLE", f"{resource.id} has no operations: it can only be leased.")
    if name not in operations:
        raise RefusalError("INADMISSIBLE", f"{resource.id} can't {name!r}. {suggest(name, operations)}")
    return operations[name]


def complete_parameters(operation: Operation, given: Mapping[str, float]) -> dict[str, float]:
    known, complete = operation.parameters, {}
    if unknown := sorted(given.keys() - known):
        hint = suggest(unknown[0], known) if known else "This operation takes none."
        raise RefusalError("INADMISSIBLE", f"There is no parameter {unknown[0]!r}. {hint}")
    for name, bounds in known.items():
        if (value := given.get(name, bounds.default)) is None or not bounds.holds(value):
            raise RefusalError(
                "INADMISSIBLE", f"{name} is {'missing' if value is None else value}, and must be {bounds}."
            )
        complete[name] = int(value) if bounds.integer else float(value)
    return complete


def check_input(operation: Operation, values: Sequence[float]) -> None:
    bounds = operation.input
    if len(values) != (size := bounds.size if bounds else 0):
        raise RefusalError("INADMISSIBLE", f"The input has {len(values)} numbers, and must have {size}.")
    for index, value in enumerate(values):
        if bounds and not bounds.holds(value):
            raise RefusalError("INADMISSIBLE", f"input[{index}] is {value}, and must be {bounds}.")


def dose_left(resource: Resource) -> float | None:
    """A run counts until a whole window has passed since it ended, or since it could have."""
    if not (budget := resource.contract.safety and resource.contract.safety.dose):
        return None
    query = "SELECT total(dose) FROM doses WHERE resource = ? AND ended > ?"
    return budget.budget - resource.store.one(query, resource.id, resource.store.now() - budget.window_s)


def check_dose(resource: Resource, dose: float) -> None:
    budget = resource.contract.safety and resource.contract.safety.dose
    if dose and budget and dose > (left := dose_left(resource) or 0):
        raise RefusalError(
            "INADMISSIBLE" if dose > budget.budget else "DOSE_EXCEEDED",
            f"This run's dose is {dose:.4g}, and {resource.id} has {max(left, 0):.4g} left of its "
            f"{f'{budget.budget:g} {budget.unit}'.strip()} in {budget.window_s:g} s.",
            dose=dose,
            left=left,
        )


def check_rest(resource: Resource) -> None:
    rest_s = resource.contract.timing.rest_s
    if rest_s and resource.used_at and (left_s := resource.used_at + rest_s - resource.store.now()) > 0:
        raise RefusalError(
            "RESOURCE_RESTING", f"{resource.id} rests for {left_s:.3g} s more.", retry_after_s=left_s
        )
