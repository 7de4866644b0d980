"""A model's outputs for one input, as a person would want to read them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from intarsia.hf.base_processor import BaseProcessor
from intarsia.inputs.arrays import Arrays, widened
from intarsia.standalone.model_text import sigmoid, softmax

_TOP = 5
_TOWER_CLASSES = ("TextModel", "VisionModel", "ModelWithProjection")


def read_out(processor: BaseProcessor, config: Any, inputs: Arrays, outputs: Arrays) -> dict[str, Any]:
    """Labels, entities, a transcript, next tokens or an embedding, depending on the task. Else nothing."""
    if (labels := processor.settings.get("labels")) is not None:
        # timm's models return one tensor, which is an embedding if they have no classes.
        row = widened(next(iter(outputs.values()))[0])
        return {"labels": best_labels(softmax(row), labels)} if labels else {"embedding": row.tolist()}
    if processor.settings["class_name"].endswith(_TOWER_CLASSES):
        pooled = [
            outputs[name] for name in ("text_embeds", "image_embeds", "pooler_output") if name in outputs
        ]
        return {"embedding": pooled[0][0].tolist()} if pooled else {}
    if "logits" not in outputs:
        return {}
    task, logits, tokenizer = (
        processor.settings["class_name"],
        widened(outputs["logits"][0]),
        processor.tokenizer,
    )
    if task.endswith("ForTokenClassification"):
        return {"entities": _entities(logits, inputs["input_ids"][0].tolist(), tokenizer, config.id2label)}
    if "Classification" in task and logits.ndim == 1:
        problem = getattr(config, "problem_type", None)
        independent = problem == "multi_label_classification" or len(logits) == 1
        scores = logits if problem == "regression" else sigmoid(logits) if independent else softmax(logits)
        return {"labels": best_labels(scores, config.id2label)}
    if tokenizer is None or logits.ndim != 2:
        return {}
    if task.endswith("ForCTC"):
        return {"transcript": tokenizer.decode(logits.argmax(-1).tolist())}

    def likeliest(row: np.ndarray) -> list[dict[str, Any]]:
        return [{"label": tokenizer.decode([index]), "score": score} for index, score in _best(softmax(row))]

    if task.endswith("ForMaskedLM") and tokenizer.mask_token_id in (ids := inputs["input_ids"][0].tolist()):
        return {"masked_tokens": likeliest(logits[ids.index(tokenizer.mask_token_id)])}
    if task.endswith(("LMHeadModel", "ForCausalLM", "ForConditionalGeneration")):
        return {"next_tokens": likeliest(logits[-1])}
    return {}


def read_scores(scores: np.ndarray, config: Any) -> dict[str, Any]:
    """Those that a `CrossEncoder` predicts for one pair."""
    names = [config.id2label.get(index, f"LABEL_{index}") for index in range(len(scores))]
    return ({"score": scores.item()} if len(scores) == 1 else {}) | {"labels": best_labels(scores, names)}


def best_labels(scores: np.ndarray, names: Sequence[str] | Mapping[int, str]) -> list[dict[str, Any]]:
    return [{"label": names[index], "score": score} for index, score in _best(scores)]


def label_scores(scoring: Mapping[str, Any], picture: np.ndarray, texts: np.ndarray) -> np.ndarray:
    """CLIP chooses among the texts, and SigLIP judges each alone."""
    logits = cosine_logits(scoring, picture, texts)[0]
    return sigmoid(logits) if scoring["independent"] else softmax(logits)


def cosine_logits(scoring: Mapping[str, Any], pictures: np.ndarray, texts: np.ndarray) -> np.ndarray:
    pictures, texts = (
        x / np.linalg.norm(x, axis=-1, keepdims=True).clip(1e-12) for x in map(widened, (pictures, texts))
    )
    return scoring["scale"] * np.einsum("pd,td->pt", pictures, texts) + scoring["bias"]


def _best(scores: np.ndarray) -> list[tuple[int, float]]:
    top = np.sort(np.argpartition(scores, -min(_TOP, len(scores)))[-_TOP:])
    top = top[np.argsort(-scores[top], kind="stable")]
    return list(zip(top.tolist(), scores[top].tolist(), strict=True))


def _entities(
    logits: np.ndarray, ids: list[int], tokenizer: Any, names: Mapping[int, str]
) -> list[dict[str, Any]]:
    """Runs of tokens with one label. `B-` starts a new run, unless the token continues a word."""
    scores, classes = softmax(logits).max(-1), logits.argmax(-1)
    special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    runs: list[tuple[str, list[int]]] = []
    for position, (token, index) in enumerate(
        zip(tokenizer.convert_ids_to_tokens(ids), classes.tolist(), strict=True)
    ):
        name = "O" if ids[position] in special else names[index]
        label = name[2:] if name[:2] in ("B-", "I-") else name
        if runs and (token.startswith("##") or (runs[-1][0] == label and not name.startswith("B-"))):
            runs[-1][1].append(position)
        else:
            runs.append((label, [position]))
    return [
        {
            "label": label,
            "text": tokenizer.decode([ids[p] for p in span]).strip(),
            "score": float(scores[span].mean()),
        }
        for label, span in itertools.filterfalse(lambda run: run[0] == "O", runs)
    ]
