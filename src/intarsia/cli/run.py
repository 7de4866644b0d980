"""`intarsia run`."""

import sys
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer

from intarsia import files, progress
from intarsia.cli.options import Artifact
from intarsia.cli.output import Json, emit, warn, working

_SHOWN_VALUES = 6


def run(
    file: Artifact,
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="Texts, or files or folders of text lines, images, WAV or tensors. - is standard input.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Write the tensors: .npy, .npz, .safetensors or .pt."
        ),
    ] = None,
    max_new_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most tokens to generate.")
    ] = 128,
    temperature: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="0 is greedy. [default: the model's own setting]")
    ] = None,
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

    A causal language model streams its continuation of each text, unless -o asks for its logits.
    """
    stdout = sys.stdout
    if output:
        files.check_writable(output)
    with working():
        from intarsia.api.loader import load
        from intarsia.api.predictions import predict
        from intarsia.inputs import tensor_files
        from intarsia.inputs.items import read_argument

        if output:
            tensor_files.check_suffix(output)
        items = [item for argument in inputs for item in read_argument(argument)]
        module, answers = load(file, device=device, devices=devices), []
        if not module.plan.spread:
            progress.say(f"Running on {module.device}")
        if module.plan.generation and not output and all(item.modality == "text" for item in items):
            from intarsia.hf.chat import continue_texts

            write = (lambda _: None) if as_json else partial(print, end="", file=stdout, flush=True)
            answers = continue_texts(module, items, write, max_new_tokens, temperature, raw)
            if not as_json:
                return
        elif raw or temperature is not None:
            warn("--temperature and --raw have no effect, since this run generates no text.")
        predictions = list(predict(module, items, truncate))
        if cut := sum(prediction.was_cut for prediction in predictions):
            kind = "sounds" if any(item.modality == "audio" for item in items) else "texts"
            warn(f"{cut} of {len(items)} {kind} are longer than the model's limit, and were cut to it.")
        if output:
            tensor_files.write_tensors(output, [prediction.tensors for prediction in predictions])
    results, lines = [], []
    for item, prediction, answer in zip_longest(items, predictions, answers):
        shapes = {name: list(tensor.shape) for name, tensor in prediction.tensors.items()}
        result = {"input": item.label, **(answer or {}), **prediction.reading, "shapes": shapes}
        if "embedding" in shapes:
            result["embedding"] = prediction.tensors["embedding"][0].tolist()
        results.append(result)
        lines.append(repr(item.label if len(item.label) <= 80 else f"{item.label[:77]}..."))
        lines += _reading_lines(prediction.reading) or [
            _tensor_line(*named) for named in prediction.tensors.items()
        ]
    if output:
        lines.append(f"Wrote {output}.")
    emit(
        {"results": results, "output": output and str(output), "device": str(module.device)},
        "\n".join(lines),
        as_json,
    )


def _reading_lines(reading: dict[str, Any]) -> list[str]:
    lines = []
    for kind, found in reading.items():
        if isinstance(found, str):
            lines.append(f"  {found}")
            continue
        for row in found:
            label = repr(row["label"]) if kind.endswith("tokens") else row["label"]
            lines.append(f"  {row['score']:.4f}  {label}" + (f"  {row['text']!r}" if "text" in row else ""))
        if not found:
            lines.append(f"  no {kind}")
    return lines


def _tensor_line(name: str, tensor: Any) -> str:
    values = ", ".join(f"{value:.4g}" for value in tensor.flatten()[:_SHOWN_VALUES].tolist())
    return f"  {name} {list(tensor.shape)}: {values}{', ...' if tensor.numel() > _SHOWN_VALUES else ''}"
