"""One result of `intarsia run`, as lines for a person."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from intarsia.api.predictions import Prediction

_SHOWN_VALUES = 6
_MOST_CHARACTERS = 80
_LISTS = ("labels", "entities", "boxes", "segments", "next_tokens", "masked_tokens")


def lines_for(prediction: "Prediction") -> list[str]:
    item = prediction.item
    heading = repr(item.label)
    if item.modality == "text":
        heading = ", ".join(map(_quoted, item.content if isinstance(item.content, tuple) else [item.label]))
    body = _reading_lines(prediction.reading) or [
        _tensor_line(*named) for named in prediction.tensors.items()
    ]
    return [heading, *(f"  {line}" for line in body)]


def _quoted(text: str) -> str:
    return repr(text if len(text) <= _MOST_CHARACTERS else f"{text[: _MOST_CHARACTERS - 3]}...")


def _reading_lines(reading: dict[str, Any]) -> list[str]:
    if "score" in reading:
        return [f"{reading['score']:.4f}" + (f"  {reading['answer']!r}" if "answer" in reading else "")]
    if depth := reading.get("depth"):
        return [f"depth from {depth['min']:.4g} to {depth['max']:.4g}, median {depth['median']:.4g}"]
    lines = []
    for kind, found in reading.items():
        if isinstance(found, str):
            lines.append(found)
        elif kind in _LISTS:
            lines += [_row_line(kind, row) for row in found] or [f"no {kind}"]
    return lines


def _row_line(kind: str, row: dict[str, Any]) -> str:
    fields = [] if row["score"] is None else [f"{row['score']:.4f}"]
    fields.append(repr(row["label"]) if kind.endswith("tokens") else row["label"])
    if "text" in row:
        fields.append(repr(row["text"]))
    if "box" in row:
        fields.append("({xmin}, {ymin}) to ({xmax}, {ymax})".format_map(row["box"]))
    if "share" in row:
        fields.append(f"{row['share']:.1%} of the picture")
    return "  ".join(fields)


def _tensor_line(name: str, tensor: Any) -> str:
    values = ", ".join(f"{value:.4g}" for value in tensor.flat[:_SHOWN_VALUES].tolist())
    return f"{name} {list(tensor.shape)}: {values}{', ...' if tensor.size > _SHOWN_VALUES else ''}"
