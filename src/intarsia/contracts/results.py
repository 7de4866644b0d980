"""Verdicts, as data and as text."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from intarsia.contracts.language import Contract
from intarsia.contracts.protocol import Outcome, Verdict
from intarsia.graph.precisions import named
from intarsia.grouping import grouped
from intarsia.units import format_table, plural, printable

COUNTS = "A count is of operations and dtypes: those with that verdict, of those in scope."
KERNELS = ("conforming", "broken", "subtle")


@dataclass(frozen=True)
class Result:
    """One contract on one backend or kernel. It passes if some operation passes and none is violated."""

    contract: str
    backend: str
    verdict: Verdict
    title: str
    signatures: list[str]
    violations: list[Outcome]
    passed: list[Outcome]
    unsupported: list[Outcome]
    reason: str = ""
    device: str = "cpu"
    version: str = ""

    @classmethod
    def of(cls, contract: Contract, backend: str, outcomes: Sequence[Outcome], device: str) -> "Result":
        groups = violations, passed, unsupported = _by_verdict(outcomes)
        verdict: Verdict = "violation" if violations else "pass" if passed else "unsupported"
        signatures = list(dict.fromkeys(str(outcome.signature) for outcome in violations))
        reason = "" if violations or passed else unsupported[0].reason if outcomes else "it is out of scope"
        return cls(contract.identifier, backend, verdict, contract.title, signatures, *groups, reason, device)

    @property
    def counts(self) -> tuple[int, int]:
        """The operations with its verdict, and all those in scope."""
        return len(self.violations or self.passed), len(self.violations + self.passed + self.unsupported)


@dataclass(frozen=True)
class Report:
    """A backend that doesn't run on the `device` has results from the CPU, which say so."""

    results: list[Result]
    device: str = "cpu"
    device_model: str = ""

    @property
    def passed(self) -> bool:
        return all(result.verdict != "violation" for result in self.results)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"figures": "measured"}

    @property
    def by_contract(self) -> dict[tuple[str, str], list[Result]]:
        """By identifier and title."""
        return grouped(self.results, lambda result: (result.contract, result.title))

    def __repr__(self) -> str:
        subjects = dict.fromkeys(result.backend for result in self.results)
        rows = [(name, *map(_cell, group), title) for (name, title), group in self.by_contract.items()]
        lines = format_table([("", *subjects, ""), *rows], "")
        lines += ["", COUNTS, f"Device: {self.device} ({self.device_model})."]
        if elsewhere := dict.fromkeys(r.backend for r in self.results if r.device != self.device):
            lines.append(f"Checked on the CPU, since they don't run there: {', '.join(elsewhere)}.")
        for result in self.results:
            for reason in dict.fromkeys(outcome.reason for outcome in result.passed if outcome.reason):
                lines.append(f"{result.backend} keeps {result.contract}, but {reason}.")
        for result in self.results:
            for found in result.violations:
                at = f" at {found.precision}" if found.precision and named(found.precision).rounds else ""
                breach = f"{result.backend} breaks {result.contract} on {found.operation}, {found.dtype}{at}"
                lines += ["", f"{breach}: {found.signature}", *format_table(found.details)]
        missing = dict.fromkeys((r.backend, r.reason) for r in self.results if r.verdict == "unsupported")
        if missing:
            lines += ["", *(f"Unsupported on {backend}: {reason}" for backend, reason in missing)]
        return printable("\n".join(lines))


def _by_verdict(outcomes: Sequence[Outcome]) -> tuple[list[Outcome], list[Outcome], list[Outcome]]:
    found = grouped(outcomes, lambda outcome: outcome.verdict)
    return found.get("violation", []), found.get("pass", []), found.get("unsupported", [])


def _cell(result: Result) -> str:
    if result.verdict == "unsupported":
        return "unsupported"
    return "{} {}/{}".format("VIOLATION" if result.violations else "pass", *result.counts)


@dataclass(frozen=True)
class State:
    """How one of the three calibration kernels fared."""

    contract: str
    kernel: str
    passes_basic_test: bool
    verdict: Verdict
    signatures: list[str]
    stated_signature: str

    @property
    def as_required(self) -> bool:
        if self.kernel == "subtle":
            return self.passes_basic_test and self.stated_signature in self.signatures
        conforms = self.kernel == "conforming"
        return self.passes_basic_test == conforms and self.verdict == ("pass" if conforms else "violation")


@dataclass(frozen=True)
class Calibration:
    states: list[State]

    @property
    def passed(self) -> bool:
        return all(state.as_required for state in self.states)

    def to_dict(self) -> dict[str, Any]:
        by_contract = grouped(self.states, lambda state: state.contract)
        return {"results": list(map(_summary, by_contract.values())), "figures": "measured"}

    def __repr__(self) -> str:
        results = self.to_dict()["results"]
        rows = [
            (
                result["contract"],
                *(result["states"][kernel]["verdict"] for kernel in ("conforming", "broken")),
                "pass" if result["states"]["subtle"]["passes_basic_test"] else "fail",
                ", ".join(result["states"]["subtle"]["signatures"]) or "pass",
                result["problem"] or "calibrated",
            )
            for result in results
        ]
        header = ("", "conforming", "broken", "subtle: basic test", "subtle: contract", "")
        count = f"{sum(result['calibrated'] for result in results)} of {plural(len(results), 'contract')}"
        return printable("\n".join([*format_table([header, *rows], ""), "", f"{count} calibrated."]))


def _summary(states: Sequence[State]) -> dict[str, Any]:
    """Of one contract."""
    problem = next((_problem(state) for state in states if not state.as_required), None)
    shown = ("passes_basic_test", "verdict", "signatures")
    return {
        "contract": states[0].contract,
        "calibrated": not problem,
        "verdict": "violation" if problem else "pass",
        "problem": problem,
        "signature": states[0].stated_signature,
        "states": {state.kernel: {key: getattr(state, key) for key in shown} for state in states},
    }


def _problem(state: State) -> str:
    if state.kernel == "conforming":
        return "too strict: a correctly rounded kernel fails"
    if state.verdict == "pass":
        return f"under-specified: the {state.kernel} kernel passes"
    if state.kernel == "subtle" and not state.passes_basic_test:
        return f"the fault for {state.stated_signature} is not subtle on these operations"
    return f"the {state.kernel} kernel doesn't fail with the signature {state.stated_signature}"
