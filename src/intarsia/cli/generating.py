"""What the commands that generate text share."""

import json
import re
from pathlib import Path
from typing import IO, Annotated

import typer

from intarsia.cli.options import check_finite
from intarsia.errors import InputError
from intarsia.generate.options import Options

Temperature = Annotated[
    float | None, typer.Option(min=0, metavar="X", help="0 is greedy. [default: the model's own setting]")
]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Sample the same text each time.")]
JsonSchema = Annotated[
    Path | None,
    typer.Option("--json-schema", metavar="FILE", help="Answer in JSON that is valid under this schema."),
]
Draft = Annotated[
    Path | None,
    typer.Option(
        "--draft", metavar="FILE", help="A smaller model's artifact, whose guesses speed this one up."
    ),
]
# Control characters, and those that turn the direction of a line round. Joiners and spaces are text.
_STEERING = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def read_options(
    most_tokens: int,
    temperature: float | None,
    seed: int | None,
    json_schema: Path | None,
    draft: Path | None,
) -> Options:
    """Before the model loads, which may take long."""
    check_finite("--temperature", temperature)
    if draft and not draft.is_file():
        raise InputError(f"There is no file {draft}. --draft names an artifact of `intarsia optimize`.")
    schema = None
    if json_schema:
        from intarsia.files.settings import read_document
        from intarsia.generate.grammar import Schema

        is_json = json_schema.suffix.lower() not in (".yaml", ".yml")
        schema = Schema(read_document(json_schema, is_json), str(json_schema))
    return Options(most_tokens, {"temperature": temperature}, seed, schema)


def show_text(stdout: IO[str], text: str) -> None:
    """What could steer a terminal is escaped as in JSON, so that an answer in JSON keeps its value."""
    if text:
        print(_STEERING.sub(lambda found: json.dumps(found[0])[1:-1], text), end="", file=stdout, flush=True)
