"""A self-contained page. All text is escaped by the template, so it stays text."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import jinja2

from intarsia import files
from intarsia.report.kit import Section
from intarsia.units import printable


@dataclass(frozen=True)
class Page:
    title: str
    lead: str
    sections: Sequence[Section]

    def write(self, path: Path) -> None:
        from intarsia.report.svg import draw

        environment = jinja2.Environment(
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            finalize=lambda value: printable(value) if type(value) is str else value,
        )
        environment.globals |= {"draw": draw, "kind_of": lambda part: type(part).__name__}
        template = (resources.files("intarsia.report") / "page.html").read_text(encoding="utf-8")
        files.write_text(path, environment.from_string(template).render(page=self))
