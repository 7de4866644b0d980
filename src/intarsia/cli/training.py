"""Arguments and flags that the commands which train share, and their closing lines."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from intarsia import files
from intarsia.cli.options import check_report
from intarsia.errors import InputError
from intarsia.units import plural

_MODEL_FILES = ("config.json", "tokenizer.json", "vocab.json", "state.json", ".index.json", ".safetensors")

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A causal language model: a Hugging Face id or a folder.")
]
Data = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="Text, CSV or JSON Lines with text, prompt and completion, or messages."
    ),
]
Output = Annotated[
    Path, typer.Option("-o", "--output", metavar="DIR", help="For the model and its checkpoints.")
]
Steps = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Updates in all, those before a resume too.")
]
Epochs = Annotated[
    float | None, typer.Option(min=1e-9, metavar="X", help="Passes over the data.  [default: 1]")
]
BatchSize = Annotated[
    int, typer.Option("--batch-size", "--batch", min=1, metavar="N", help="Examples in a microbatch.")
]
Length = Annotated[
    int | None, typer.Option(min=2, metavar="N", help="Cut examples to this many tokens.  [default: no cut]")
]
Lr = Annotated[float, typer.Option(min=0, metavar="X", help="The peak learning rate.")]
WeightDecay = Annotated[float, typer.Option(min=0, metavar="X", help="AdamW's, on every trained parameter.")]
MaxGradNorm = Annotated[float | None, typer.Option(metavar="X", help="Clip the whole gradient to this norm.")]
Schedule = Annotated[str, typer.Option(metavar="NAME", help="After the warm-up: constant, linear or cosine.")]
Warmup = Annotated[int, typer.Option(min=0, metavar="STEPS", help="Steps over which the rate rises.")]
Seed = Annotated[
    int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="For the data's order and dropout.")
]
EvalData = Annotated[Path | None, typer.Option(metavar="FILE", help="Held-out data, scored first and last.")]
EvalFraction = Annotated[
    float, typer.Option(min=0, max=1, metavar="X", help="Or hold out this share of DATA.")
]
EvalEvery = Annotated[int | None, typer.Option(min=1, metavar="STEPS", help="Score it this often too.")]
CheckpointEvery = Annotated[
    int | None,
    typer.Option(min=0, metavar="STEPS", help="0 for never.  [default: as often as takes 5% of the time]"),
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from the last complete checkpoint in DIR.")]
Precision = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="fp32 or bf16; weights are kept in fp32.  [default: bf16 on a GPU]"),
]
Trace = Annotated[
    Path | None, typer.Option(metavar="FILE.json", help="Also write the timeline for Perfetto.")
]


def check_outputs(
    folder: Path, report: Path | None, trace: Path | None, inputs: Sequence[Path | None] = ()
) -> None:
    """They may lie in the output folder, which the run creates."""
    if trace and any(path and trace.resolve().is_relative_to(path.resolve()) for path in inputs):
        raise InputError(f"--trace {trace} would write over the data or into the model. Choose another file.")
    if trace and trace.resolve().is_relative_to(folder.resolve()) and trace.name.endswith(_MODEL_FILES):
        raise InputError(f"--trace {trace} would write over the trained model. Choose another file.")
    if report and (folder.exists() or report.parent != folder):
        check_report(report)
    if trace and (folder.exists() or trace.parent != folder):
        files.check_writable(trace)


def describe_run(facts: dict[str, Any]) -> list[str]:
    losses = [loss for loss in facts["losses"] if loss is not None]
    lines = [
        f"Trained for {plural(facts['steps'], 'step')}, at {facts['tokens_per_s']:,.0f} tokens a second."
    ]
    if losses:
        lines.append(f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f}.")
    if held_out := facts["eval_losses"]:
        lines.append(
            f"On held-out data it went from {held_out[0]['loss']:.4f} to {held_out[-1]['loss']:.4f}."
        )
    if facts["skipped_steps"]:
        lines.append(f"Skipped {plural(facts['skipped_steps'], 'step')} whose gradient was not finite.")
    return lines
