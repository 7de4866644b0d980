"""Verdicts, as data and as text."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from intarsia.contracts.language import Contract
from intarsia.contracts.protocol import Outcome, Verdict
from intarsia.graph.precisions import named
from intarsia.units import format_table, plural, printable


@dataclass(frozen=True)
class Result:
    """One contract on one backend or kernel. It passes if some operation passes and none is violated."""

    contract: str
    backend: str
    verdict: Verdict
    title: str
    signatures: list[str] = field(default_factory=list)
    violations: list[Outcome] = field(default_factory=list)
    passed: list[Outcome] = field(default_factory=list)
    unsupported: list[Outcome] = field(default_factory=list)
    reason: str = ""
    version: str = ""
    device: str = "cpu"

    @classmethod
    def of(cls, contract: Contract, backend: str, outcomes: Sequence[Outcome], device: str) -> "Result":
        violations, passed, unsupported = (
            [o for o in outcomes if o.verdict == v] for v in ("violation", "pass", "unsupported")
        )
        verdict: Verdict = "violation" if violations else "pass" if passed else "unsupported"
        signatures = list(dict.fromkeys(str(outcome.signature) for outcome in violations))
        reason = (
            "" if verdict != "unsupported" else unsupported[0].reason if unsupported else "it is out of scope"
        )
        return cls(
            contract.identifier,
            backend,
            verdict,
            contract.title,
            signatures,
            violations,
            passed,
            unsupported,
            reason,
            device=device,
        )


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

    def __repr__(self) -> str:
        subjects = list(dict.fromkeys(result.backend for result in self.results))
        rows: dict[tuple[str, str], list[str]] = {}
        for result in self.results:
            rows.setdefault((result.contract, result.title), []).append(_cell(result))
        table = format_table(
            [("", *subjects, ""), *((name, *cells, title) for (name, title), cells in rows.items())], ""
        )
        lines = [
            *table,
            "",
            "A count is of operations and dtypes: those with that verdict, of those in scope.",
            f"Device: {self.device} ({self.device_model}).",
        ]
        if elsewhere := dict.fromkeys(r.backend for r in self.results if r.device != self.device):
            lines.append(f"Checked on the CPU, since they don't run there: {', '.join(elsewhere)}.")
        for result in self.results:
            for reason in dict.fromkeys(outcome.reason for outcome in result.passed if outcome.reason):
                lines.append(f"{result.backend} keeps {result.contract}, but {reason}.")
        for result in self.results:
            for found in result.violations:
                precision = (
                    f" at {found.precision}" if found.precision and named(found.precision).rounds else ""
                )
                lines += [
                    "",
                    f"{result.backend} breaks {result.contract} on {found.operation}, "
                    f"{found.dtype}{precision}: {found.signature}",
                ]
                details = [("case", found.reason), *(("input", text) for text in found.inputs)]
                details += [("expected", found.expected or ""), ("actual", found.actual or "")]
                lines += format_table([row for row in details if row[1]])
        missing = dict.fromkeys((r.backend, r.reason) for r in self.results if r.verdict == "unsupported")
        if missing:
            lines += ["", *(f"Unsupported on {backend}: {reason}" for backend, reason in missing)]
        return printable("\n".join(lines))


def _cell(result: Result) -> str:
    total = len(result.violations) + len(result.passed) + len(result.unsupported)
    if result.verdict == "unsupported":
        return "unsupported"
    return (
        f"VIOLATION {len(result.violations)}/{total}"
        if result.violations
        else f"pass {len(result.passed)}/{total}"
    )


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
        by_contract: dict[str, list[State]] = {}
        for state in self.states:
            by_contract.setdefault(state.contract, []).append(state)
        results = [
            {
                "contract": name,
                "calibrated": all(state.as_required for state in states),
                "verdict": "pass" if all(state.as_required for state in states) else "violation",
                "problem": next((_problem(state) for state in states if not state.as_required), None),
                "signature": states[0].stated_signature,
                "states": {
                    s.kernel: {
                        "passes_basic_test": s.passes_basic_test,
                        "verdict": s.verdict,
                        "signatures": s.signatures,
                    }
                    for s in states
                },
            }
            for name, states in by_contract.items()
        ]
        return {"results": results, "figures": "measured"}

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
        table = format_table(
            [("", "conforming", "broken", "subtle: basic test", "subtle: contract", ""), *rows], ""
        )
        count = sum(result["calibrated"] for result in results)
        return printable(
            "\n".join([*table, "", f"{count} of {plural(len(results), 'contract')} calibrated."])
        )


def _problem(state: State) -> str:
    if state.kernel == "conforming":
        return "too strict: a correctly rounded kernel fails"
    if state.verdict == "pass":
        return f"under-specified: the {state.kernel} kernel passes"
    if state.kernel == "subtle" and not state.passes_basic_test:
        return f"the fault for {state.stated_signature} is not subtle on these operations"
    return f"the {state.kernel} kernel doesn't fail with the signature {state.stated_signature}"
