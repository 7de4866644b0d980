"""The page for `check`: a table of verdicts, and the smallest case behind each violation."""

from typing import Any

from intarsia.report import kit
from intarsia.report.page import Page
from intarsia.units import plural

_SHADES = {"pass": kit.GOOD, "violation": kit.BAD, "unsupported": kit.PLAIN}


def page(results: list[dict[str, Any]]) -> Page:
    if results and "states" in results[0]:
        return _calibration(results)
    subjects = {result["backend"]: result["version"] for result in results}
    rows: dict[tuple[str, str], dict[str, kit.Value]] = {}
    cases = []
    for result in results:
        counts = [len(result[key]) for key in ("violations", "passed", "unsupported")]
        note = f"{counts[0] or counts[1]} of {sum(counts)}" if result["verdict"] != "unsupported" else ""
        rows.setdefault((result["contract"], result["title"]), {})[result["backend"]] = kit.Value(
            result["verdict"], _SHADES[result["verdict"]], note
        )
        cases += [_case(result, violation) for violation in result["violations"]]
    table = kit.Table(
        ("contract", *subjects, ""),
        [
            (name, *(by_subject.get(subject, "") for subject in subjects), title)
            for (name, title), by_subject in rows.items()
        ],
    )
    broken = sum(result["verdict"] == "violation" for result in results)
    sections = [
        kit.Section(
            "Verdicts",
            [table],
            "A count is of operations and dtypes: those with that verdict, of those in scope.",
        )
    ]
    for subject in subjects:
        tables = [case for name, case in cases if name == subject]
        if tables:
            sections.append(
                kit.Section(f"{plural(len(tables), 'violation')} on {subject}", tables, folded=len(cases) > 6)
            )
    missing = dict.fromkeys(
        f"{result['backend']}, {result['contract']}: {result['reason']}"
        for result in results
        if result["verdict"] == "unsupported"
    )
    if missing:
        sections.append(kit.Section("Unsupported", [kit.Sentences(list(missing))], folded=True))
    versions = [(name, version) for name, version in subjects.items() if version]
    if versions:
        sections.append(kit.Section("Versions", [kit.Table(("backend", "version"), versions)]))
    return Page(
        "Kernel contracts", f"Violated: {broken} of {plural(len(results), 'measured verdict')}.", sections
    )


def _case(result: dict[str, Any], violation: dict[str, Any]) -> tuple[str, kit.Table]:
    rows = [
        ("case", violation["reason"]),
        *(("input", text) for text in violation["inputs"]),
        ("expected", violation["expected"]),
        ("actual", violation["actual"]),
    ]
    caption = f"{result['contract']} on {violation['operation']}, {violation['dtype']}"
    return result["backend"], kit.Table(
        ("signature", violation["signature"] or ""), [row for row in rows if row[1]], caption=caption
    )


def _calibration(results: list[dict[str, Any]]) -> Page:
    kernels = ("conforming", "broken", "subtle")
    rows = [
        (
            result["contract"],
            kit.Value(result["problem"] or "calibrated", _SHADES[result["verdict"]]),
            *(result["states"][kernel]["verdict"] for kernel in kernels),
            result["signature"],
        )
        for result in results
    ]
    lead = "A conforming kernel must pass each contract, and a broken and a subtly wrong one must fail it."
    return Page(
        "Calibration of contracts",
        lead,
        [kit.Section("", [kit.Table(("contract", "", *kernels, "signature"), rows)])],
    )
