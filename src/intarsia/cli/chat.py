"""`intarsia chat`."""

import contextlib
import io
import re
import signal
import sys
import threading
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from intarsia import files
from intarsia.cli.generating import Draft, JsonSchema, Seed, Temperature, read_options, show_text
from intarsia.cli.options import Artifact
from intarsia.cli.output import Json, ReportedError, emit, warn, working
from intarsia.errors import InputError
from intarsia.units import plural, printable

if TYPE_CHECKING:
    from intarsia.hf.conversation import Conversation

_KEYS = "/clear starts again, and /exit or Ctrl-D ends. Ctrl-C stops an answer."


def chat(
    file: Artifact,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The system message. [default: the template's]")
    ] = None,
    max_new_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most tokens of an answer.")
    ] = 1024,
    temperature: Temperature = None,
    seed: Seed = None,
    json_schema: JsonSchema = None,
    draft: Draft = None,
    device: Annotated[
        str | None,
        typer.Option("--device", metavar="NAME", help="cpu, cuda:0 and so on. [default: the plan's]"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Hold a conversation with a language model's artifact.

    Each line of standard input is a message. /clear starts again, and /exit or Ctrl-D ends. On a terminal,
    Ctrl-C stops an answer.
    """
    options = read_options(max_new_tokens, temperature, seed, json_schema, draft)
    if fault := files.fault_in_text(system or ""):
        raise InputError(f"--system: {fault}.")
    if sys.stdin is None or sys.stdin.closed:
        raise InputError("Standard input is closed. Type the messages on a terminal, or pipe them in.")
    stdout, is_typed = sys.stdout, sys.stdin.isatty()
    with working():
        from intarsia.api.continuations import open_chat
        from intarsia.api.loader import load
        from intarsia.api.module_runner import ModuleRunner
        from intarsia.hf.chat import continues_texts
        from intarsia.hf.conversation import Conversation

        runner = ModuleRunner(load(file, device=device))
        if not continues_texts(runner.module):
            raise InputError(
                f"{file} holds a {printable(runner.module._identity.class_name)}, with no plan to continue a "
                "text. Give it inputs with `intarsia run`, or optimize a causal language model."
            )
        model = open_chat(runner, draft)
        if not model.has_template:
            warn("This model has no chat template, so it continues each line, and doesn't answer it.")
        screen = stdout if not as_json else sys.stderr if is_typed else None
        session = _Session(Conversation(model, options, system), screen, is_typed, max_new_tokens)
        for line in _typed_lines(stdout) if is_typed else _piped_lines():
            if (word := line.strip().lower()) == "/exit":
                break
            if word == "/clear":
                session.clear()
            elif word:
                session.answer(line)
    errors = [result["error"] for result in session.results if "error" in result]
    facts: dict[str, Any] = {"results": session.results, "device": runner.device}
    facts |= {"inputs": len(session.results), "failed": len(errors)}
    # Whoever types has seen each error, and has had the chance to try again.
    if errors and not is_typed:
        facts["error"] = (
            f"{len(errors):,} of {len(session.results):,} messages failed. The first: {errors[0]}"
        )
    if as_json:
        emit(facts, "", as_json)
    if "error" in facts:
        raise ReportedError(facts["error"])


class _Session:
    """It shows answers on the `screen`, if there is one."""

    def __init__(
        self, conversation: "Conversation", screen: IO[str] | None, is_typed: bool, most_tokens: int
    ) -> None:
        self._conversation, self._screen = conversation, screen
        self._is_typed, self._most_tokens = is_typed, most_tokens
        self.results: list[dict[str, Any]] = []

    def clear(self) -> None:
        self._conversation.turns.clear()
        if self._is_typed:
            print("The conversation starts again.", file=sys.stderr)

    def answer(self, message: str) -> None:
        """A message that fails is left out of the conversation."""
        try:
            with _catching_ctrl_c() if self._is_typed else contextlib.nullcontext() as interrupted:
                result = self._answer(message, interrupted)
        except InputError as error:
            print(f"error: {printable(str(error))}", file=sys.stderr)
            result = {"error": str(error)}
        self.results.append({"input": message, **result})

    def _answer(self, message: str, interrupted: threading.Event | None) -> dict[str, Any]:
        from intarsia.hf.conversation import Turn

        if fault := files.fault_in_text(message):
            raise InputError(f"Message {len(self.results) + 1}: {fault}.")
        if re.fullmatch(r"/[a-zA-Z?]+", message.strip()):
            raise InputError(f"There is no command {message.strip()}. {_KEYS}")
        reply, dropped = self._conversation.ask(message)
        if dropped:
            warn(f"The model has no more room, so it forgets its oldest {plural(dropped, 'turn')}.")
        for piece in reply:
            self._show(piece)
            if interrupted and interrupted.is_set():
                reply.cancel()
        self._show("\n")
        text, count = reply.text(), len(reply.tokens)
        self._conversation.turns.append(Turn(message, text))
        if reply.ending == "length":
            limit = "the model's limit" if count < self._most_tokens else "--max-new-tokens"
            warn(f"The answer stops after {plural(count, 'token')}, at {limit}.")
        return {"text": text, "new_tokens": count, "ending": reply.ending, "dropped_turns": dropped}

    def _show(self, text: str) -> None:
        if self._screen:
            show_text(self._screen, text)


@contextlib.contextmanager
def _catching_ctrl_c() -> Iterator[threading.Event]:
    """The answer then stops between two steps, and never within one."""
    pressed = threading.Event()
    before = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)


def _typed_lines(stdout: IO[str]) -> Iterator[str]:
    # `input` edits lines only on the real stdout. If that is a file, the prompt must stay out of it.
    terminal = stdout if stdout.isatty() else sys.stderr
    if terminal is stdout:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    print(_KEYS, file=sys.stderr)
    while True:
        try:
            with contextlib.redirect_stdout(terminal):
                line = input("> ")
        except KeyboardInterrupt:
            print(f"\n{_KEYS}", file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
        else:
            yield line


def _piped_lines() -> Iterator[str]:
    # Unbuffered, since the writer may wait for an answer before it writes more.
    pipe = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
    try:
        yield from (line.removesuffix("\n") for line in files.decode_lines(pipe))
    except UnicodeError as error:
        raise InputError("Standard input is not Unicode text. Save it as UTF-8.") from error
