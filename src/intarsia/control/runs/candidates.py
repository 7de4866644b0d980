"""Which resources suit a task, best first, and which constraint rules out each of the others."""

from collections.abc import Iterable
from typing import Annotated, Any

import pydantic
from pydantic import Field

from intarsia.control.contract import EVIDENCE, Evidence, Operation
from intarsia.control.runs import admission
from intarsia.control.state import leases
from intarsia.control.state.health import Health
from intarsia.control.state.lifecycle import Resource, State

Text = Annotated[str, Field(min_length=1, max_length=200)]
RequestKey = Annotated[
    Text | None, Field(description="A repeat with this key gives the first call's result.")
]
_BEST_FIRST = ("healthy", "unmonitored", "needs recovery", "unfit", "unknown")
_UNKNOWN = float("inf")


class Arguments(pydantic.BaseModel):
    """Nothing is dropped and nothing is converted: a misspelt limit must not pass for no limit."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)


class Needs(Arguments):
    """List the resources that suit a task, best first. `excluded` says why the others don't."""

    operation: Text | None = None
    modality: Text | None = Field(None, description="Of the input or the output.")
    substrate: Text | None = None
    min_evidence: Evidence | None = Field(None, description="E5 is hardware. All below it is simulated.")
    max_latency_ms: float | None = None
    max_cost: float | None = None
    max_drift: float | None = None
    max_telemetry_age_s: float | None = None
    unattended: bool = Field(False, description="Only what runs without a person's approval.")
    available: bool = Field(False, description="Only what is free and fit now.")


def summary(resource: Resource) -> dict[str, Any]:
    contract, lease = resource.contract, resource.lease
    blocked = resource.state == State.READY and leases.stragglers(resource.store, resource.id)
    return {
        "resource_id": resource.id,
        "substrate": contract.substrate,
        "description": contract.description,
        **contract.provenance,
        "evidence_level": EVIDENCE[contract.evidence],
        "operations": list(contract.operations),
        "state": str(resource.state),
        "version": resource.version,
        "reason": f"{resource.id} {blocked}." if blocked else resource.reason,
        "holder": lease and lease.principal,
        "expires_in_s": lease and round(lease.expires - resource.store.now(), 3),
        "waiting": leases.waiting(resource.store, resource.id),
        **Health(resource).to_dict(),
        "dose_left": admission.dose_left(resource),
    }


def match(resources: Iterable[Resource], needs: Needs) -> dict[str, Any]:
    ranked, excluded = [], []
    for resource in resources:
        facts = summary(resource)
        operations, constraint = _suitable_operations(resource, needs)
        if constraint := constraint or _broken_constraint(facts, needs):
            excluded.append({"resource_id": resource.id, "constraint": constraint})
        else:
            ranked.append((_rank(facts, operations), facts))
    return {"resources": [facts for _, facts in sorted(ranked)], "excluded": excluded}


def _suitable_operations(resource: Resource, needs: Needs) -> tuple[list[Operation], str | None]:
    """One operation must meet all the constraints together."""
    left = resource.contract.operations
    tests = {
        "operation": lambda name, _: name == needs.operation,
        "modality": lambda _, operation: (
            needs.modality in [side.modality for side in (operation.input, operation.output) if side]
        ),
        "unattended": lambda _, operation: not operation.needs_approval,
        "max_latency_ms": lambda _, operation: _is_within(operation.latency_ms, needs.max_latency_ms),
        "max_cost": lambda _, operation: _is_within(operation.cost, needs.max_cost),
    }
    for constraint, test in tests.items():
        if (wish := getattr(needs, constraint)) is not None and wish is not False:
            left = {name: operation for name, operation in left.items() if test(name, operation)}
            if not left:
                return [], constraint
    return list(left.values()), None


def _broken_constraint(facts: dict[str, Any], needs: Needs) -> str | None:
    is_free = facts["state"] == State.READY and not facts["waiting"]
    holds = {
        "substrate": needs.substrate in (None, facts["substrate"]),
        "min_evidence": facts["evidence"] >= (needs.min_evidence or "E0"),
        "max_drift": _is_within(facts["drift"], needs.max_drift),
        "max_telemetry_age_s": _is_within(facts["telemetry_age_s"], needs.max_telemetry_age_s),
        "available": not needs.available or (is_free and facts["health"] not in ("unfit", "unknown")),
    }
    return next((constraint for constraint, is_met in holds.items() if not is_met), None)


def _is_within(value: float | None, ceiling: float | None) -> bool:
    """What is unknown fails any ceiling."""
    return ceiling is None or (value is not None and value <= ceiling)


def _rank(facts: dict[str, Any], operations: list[Operation]) -> tuple[Any, ...]:
    def least(values: Iterable[float | None]) -> float:
        return min((value for value in values if value is not None), default=_UNKNOWN)

    return (
        facts["state"] == State.QUARANTINED,
        _BEST_FIRST.index(facts["health"]),
        facts["state"] != State.READY,
        # Rounded, so that the later figures can decide between resources that drift alike.
        round(least([facts["drift"]]), 1),
        least(operation.latency_ms for operation in operations),
        least(operation.cost for operation in operations),
        facts["resource_id"],
    )
