"""The page for `check`: a table of verdicts, and the smallest case behind each violation."""

from intarsia.contracts.protocol import Outcome
from intarsia.contracts.results import COUNTS, KERNELS, Calibration, Report, Result
from intarsia.report import kit
from intarsia.report.page import Page
from intarsia.units import plural

_SHADES = {"pass": kit.GOOD, "violation": kit.BAD, "unsupported": kit.PLAIN}


def page(found: Report | Calibration) -> Page:
    if isinstance(found, Calibration):
        return _calibration(found)
    results = found.results
    subjects = {result.backend: result.version for result in results}
    rows: list[list[str | kit.Value]] = [
        [name, *map(_verdict, group), title] for (name, title), group in found.by_contract.items()
    ]
    sections = [kit.Section("Verdicts", [kit.Table(("contract", *subjects, ""), rows)], COUNTS)]
    cases = [(result.backend, _case(result, outcome)) for result in results for outcome in result.violations]
    for subject in subjects:
        if tables := [case for name, case in cases if name == subject]:
            title = f"{plural(len(tables), 'violation')} on {subject}"
            sections.append(kit.Section(title, tables, folded=len(cases) > 6))
    missing = [f"{r.backend}, {r.contract}: {r.reason}" for r in results if r.verdict == "unsupported"]
    sections.append(kit.Section("Unsupported", [kit.Sentences(list(dict.fromkeys(missing)))], folded=True))
    versions = [(name, version) for name, version in subjects.items() if version]
    sections.append(kit.Section("Versions", [kit.Table(("backend", "version"), versions)]))
    broken = sum(result.verdict == "violation" for result in results)
    lead = f"Violated: {broken} of {plural(len(results), 'measured verdict')}."
    return Page("Kernel contracts", lead, sections)


def _verdict(result: Result) -> kit.Value:
    note = "" if result.verdict == "unsupported" else "{} of {}".format(*result.counts)
    return kit.Value(result.verdict, _SHADES[result.verdict], note)


def _case(result: Result, violation: Outcome) -> kit.Table:
    caption = f"{result.contract} on {violation.operation}, {violation.dtype}"
    return kit.Table(("signature", violation.signature or ""), violation.details, caption=caption)


def _calibration(calibration: Calibration) -> Page:
    rows = [
        (
            result["contract"],
            kit.Value(result["problem"] or "calibrated", _SHADES[result["verdict"]]),
            *(result["states"][kernel]["verdict"] for kernel in KERNELS),
            result["signature"],
        )
        for result in calibration.to_dict()["results"]
    ]
    table = kit.Table(("contract", "", *KERNELS, "signature"), rows)
    lead = "A conforming kernel must pass each contract, and a broken and a subtly wrong one must fail it."
    return Page("Calibration of contracts", lead, [kit.Section("", [table])])
