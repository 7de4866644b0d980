"""`intarsia run`."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from intarsia import files, progress
from intarsia.cli.generating import Draft, JsonSchema, Seed, Temperature, read_options, show_text
from intarsia.cli.options import Artifact, Columns, check_finite
from intarsia.cli.output import Json, ReportedError, warn, working
from intarsia.cli.readings import lines_for
from intarsia.errors import InputError
from intarsia.generate.options import Options
from intarsia.units import plural

if TYPE_CHECKING:
    from intarsia.api.answering import Answerer
    from intarsia.api.predictions import Outcome
    from intarsia.api.runner import Runner

# Of the results that go to a file, a terminal shows so many.
_SHOWN_RESULTS = 20
_NEW_TOKENS, _NEW_TOKENS_OF_JSON = 128, 1024
_MOST_BEAMS = 64


def run(
    file: Artifact,
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="Texts, or files or folders of texts, images, sounds or tensors. - is standard input.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write each result to .jsonl, subtitles to .srt or .vtt, a drawing to .png, or tensors to "
            ".npy, .npz, .safetensors or .pt.",
        ),
    ] = None,
    columns: Columns = None,
    pair: Annotated[
        bool,
        typer.Option("--pair", help="Pair the first text with each other one, as a reranker does by itself."),
    ] = False,
    threshold: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, metavar="X", help="The least score of a box or a segment. [default: 0.5; 0.9]"
        ),
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="The most tokens to generate. [default: 128; 1024 with a schema; all of a "
            "transcript or a translation]",
        ),
    ] = None,
    beams: Annotated[
        int | None,
        typer.Option(
            min=1, max=_MOST_BEAMS, metavar="N", help="Search for the likeliest text with so many beams."
        ),
    ] = None,
    language: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="What a recording is in, such as German or de. [default: detected]"
        ),
    ] = None,
    temperature: Temperature = None,
    seed: Seed = None,
    json_schema: JsonSchema = None,
    draft: Draft = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")
    ] = False,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut a sound that is longer than the model takes.")
    ] = False,
    device: Annotated[
        str | None,
        typer.Option("--device", metavar="NAME", help="cpu, cuda:0 and so on. [default: the plan's]"),
    ] = None,
    devices: Annotated[
        str | None, typer.Option(metavar="A,B", help="The devices that stand in for those of its plan.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run an artifact on inputs, through the model's own tokenizer or processor.

    Files of any length are streamed, in batches. An input that fails is reported, and the rest still run.
    A causal language model streams its continuation of each text, unless -o names a file. Whisper
    transcribes a recording of any length, and another encoder-decoder writes its text for each input.
    """
    stdout, tally = sys.stdout, _Tally()
    check_finite("--threshold", threshold)
    if output:
        files.check_writable(output)
    most_tokens = max_new_tokens or (_NEW_TOKENS_OF_JSON if json_schema else _NEW_TOKENS)
    options = read_options(most_tokens, temperature, seed, json_schema, draft)
    with working(), tempfile.TemporaryFile("w+") if as_json else contextlib.nullcontext() as listed:
        from intarsia.api import results, subtitles
        from intarsia.api.answering import answer_each
        from intarsia.api.combinations import predict_together
        from intarsia.api.quick_start import open_runner
        from intarsia.inputs.items import items_of, read_arguments

        for word in () if columns else filter(os.path.isdir, inputs):
            if "/" not in word and not Path(word).suffix:
                warn(f"{word!r} is taken as a text. For the folder of that name, write {word}/.")
        write = results.writer_for(output, inputs, columns or ()) if output else None
        # A wrong column or a damaged file shows before the model is loaded.
        arguments = read_arguments(inputs, columns or ())
        runner = open_runner(file, device, devices)
        if not runner.is_spread:
            progress.say(f"Running on {runner.device}")
        to_lines = write is results.write_lines
        to_subtitles = write is subtitles.write_subtitles
        generates = runner.generates and not pair and (to_lines or to_subtitles or not output)
        if (to_subtitles or language is not None) and not (generates and _transcribes(runner)):
            what = output if to_subtitles else "--language"
            raise InputError(f"{what} is for a transcript by Whisper, and this run makes none. Leave it out.")
        if generates:
            streams, items = not (output or as_json), items_of(arguments)
            answerer = _answerer(
                runner, options, max_new_tokens, beams, draft, raw, language, to_subtitles, streams
            )
            given = subtitles.one_recording(items, output) if output and to_subtitles else items
            outcomes = answer_each(runner, given, answerer, partial(show_text, stdout) if streams else None)
            if not (max_new_tokens or json_schema) and _is_causal(runner):
                outcomes = _warning_of_limit(outcomes, most_tokens)
        else:
            if json_schema:
                raise InputError(
                    "--json-schema shapes an answer, and this run generates no text. Leave it out."
                )
            if raw or temperature is not None:
                warn("--temperature and --raw have no effect, since this run generates no text.")
            if draft or seed is not None:
                warn("--seed and --draft have no effect, since this run generates no text.")
            if beams:
                warn("--beams has no effect, since this run generates no text.")
            outcomes = predict_together(runner, arguments, truncate, pair, threshold)
        outcomes = tally.counted(outcomes)
        if not to_lines:
            most = _SHOWN_RESULTS if output and stdout.isatty() else None
            outcomes = _listed(outcomes, listed) if listed else _printed(outcomes, stdout, most, output)
        if output and write:
            output = write(output, outcomes)
        else:
            deque(outcomes, maxlen=0)
        error = tally.conclude(output)
        if listed:
            facts: dict[str, Any] = {"output": output and str(output), "device": runner.device}
            facts |= {"inputs": tally.inputs, "failed": tally.failed} | ({"error": error} if error else {})
            _print_object(facts, None if to_lines else listed, stdout)
        elif output:
            print(f"Wrote {output}.", file=stdout)
    if error:
        raise ReportedError(error)


def _transcribes(runner: "Runner") -> bool:
    return runner.settings.get("modality") == "audio" and runner.config.model_type == "whisper"


def _is_causal(runner: "Runner") -> bool:
    from intarsia.api.module_runner import ModuleRunner
    from intarsia.hf.chat import continues_texts

    return isinstance(runner, ModuleRunner) and continues_texts(runner.module)


def _answerer(
    runner: "Runner",
    options: Options,
    max_new_tokens: int | None,
    beams: int | None,
    draft: Path | None,
    raw: bool,
    language: str | None,
    timed: bool,
    streams: bool,
) -> "Answerer":
    from intarsia.api import whole_answers
    from intarsia.api.continuations import Continuations
    from intarsia.api.module_runner import ModuleRunner

    assert isinstance(runner, ModuleRunner)
    is_causal = _is_causal(runner)
    if is_causal and beams in (None, 1):
        return Continuations(runner, options, draft, raw, only_text=streams)
    if options.schema or draft:
        flag = "--draft" if draft else "--json-schema"
        raise InputError(f"{flag} is for a causal language model, without --beams. Leave it out.")
    most_tokens = options.most_tokens if is_causal else max_new_tokens
    wishes = whole_answers.Wishes(most_tokens, beams, options.settings["temperature"], options.seed)
    if is_causal:
        return whole_answers.SearchedContinuations(runner, wishes, raw)
    if _transcribes(runner):
        return whole_answers.Transcripts(runner, wishes, language, timed)
    return whole_answers.Rewritings(runner, wishes)


def _warning_of_limit(outcomes: Iterable["Outcome"], most_tokens: int) -> Iterator["Outcome"]:
    from intarsia.api.predictions import Prediction

    count = 0
    for outcome in outcomes:
        count += isinstance(outcome, Prediction) and outcome.reading.get("new_tokens") == most_tokens
        yield outcome
    if count:
        warn(f"{plural(count, 'answer')} reached {most_tokens} tokens. For more, raise --max-new-tokens.")


@dataclass
class _Tally:
    inputs: int = 0
    failed: int = 0
    blank: int = 0
    cut: int = 0
    cut_kind: str = "texts"
    first_error: str = ""

    def counted(self, outcomes: Iterable["Outcome"]) -> Iterator["Outcome"]:
        """Reports each failure. If nothing else came, it raises, so that no earlier output is replaced."""
        from intarsia.inputs.items import Failure

        for outcome in outcomes:
            self.inputs += 1
            if isinstance(outcome, Failure):
                self.failed += 1
                self.first_error = self.first_error or outcome.message
            elif not outcome.item.label.strip():
                self.blank += 1
            elif outcome.was_cut:
                self.cut += 1
                self.cut_kind = "sounds" if outcome.item.modality == "audio" else "texts"
            # The failure of a lone input is the command's one message.
            if self.inputs == 2 and self.failed > isinstance(outcome, Failure):
                print(f"error: {self.first_error}", file=sys.stderr)
            if self.inputs > 1 and isinstance(outcome, Failure):
                print(f"error: {outcome.message}", file=sys.stderr)
            yield outcome
        if self.failed == self.inputs:
            count = f"All {self.inputs:,} inputs failed. The first: " if self.inputs > 1 else ""
            raise InputError(count + self.first_error)

    def conclude(self, output: Path | None) -> str:
        """Gives the warnings, and returns the error if there is one."""
        if self.blank:
            warn(f"{self.blank:,} of {self.inputs:,} texts are empty. Each has its result, like any other.")
        if self.cut:
            warn(
                f"{self.cut:,} of {self.inputs:,} {self.cut_kind} are longer than the model's limit, "
                "and were cut to it."
            )
        if not self.failed:
            return ""
        others = f", and the others' results are in {output}" if output else ""
        return f"{self.failed:,} of {self.inputs:,} inputs failed{others}. The first: {self.first_error}"


def _listed(outcomes: Iterable["Outcome"], listed: IO[str]) -> Iterator["Outcome"]:
    """The results wait on disk, so that stdout gets one whole object whatever happens."""
    from intarsia.api.results import json_line

    for number, outcome in enumerate(outcomes):
        listed.write(f"{',' if number else ''}\n    {json_line(outcome, with_outputs=False).decode()}")
        yield outcome


def _print_object(facts: dict[str, Any], listed: IO[str] | None, stdout: IO[str]) -> None:
    stdout.write("{")
    if listed:
        stdout.write('\n  "results": [')
        listed.seek(0)
        shutil.copyfileobj(listed, stdout)
        stdout.write("\n  ],")
    print(json.dumps(facts, indent=2).removeprefix("{"), file=stdout)


def _printed(
    outcomes: Iterable["Outcome"], stdout: IO[str], most: int | None, output: Path | None
) -> Iterator["Outcome"]:
    """The `output` is finished even if the reader leaves, as `head` does."""
    from intarsia.api.predictions import Prediction

    for number, outcome in enumerate(outcomes):
        with contextlib.suppress(BrokenPipeError) if output else contextlib.nullcontext():
            if number == most:
                print("...", file=stdout)
            # A streamed answer has no tensors, and is printed already.
            elif isinstance(outcome, Prediction) and outcome.tensors and (most is None or number < most):
                print(*lines_for(outcome), sep="\n", file=stdout)
        yield outcome
