"""A model's outputs for one input, as a person would want to read them."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from intarsia.hf.processor import Processor

_TOP = 5


def read_out(
    processor: Processor, config: Any, inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.Tensor]
) -> dict[str, Any]:
    """Labels, entities, a transcript or next tokens, depending on the model's task. Else nothing."""
    if "logits" not in outputs:
        return {}
    task, logits, tokenizer = (
        processor.settings["class_name"],
        outputs["logits"][0].float(),
        processor.tokenizer,
    )
    if task.endswith("ForTokenClassification"):
        return {"entities": _entities(logits, inputs["input_ids"][0].tolist(), tokenizer, config.id2label)}
    if "Classification" in task and logits.dim() == 1:
        problem = getattr(config, "problem_type", None)
        independent = problem == "multi_label_classification" or len(logits) == 1
        scores = (
            logits if problem == "regression" else logits.sigmoid() if independent else logits.softmax(-1)
        )
        return {
            "labels": [{"label": config.id2label[index], "score": score} for index, score in _best(scores)]
        }
    if tokenizer is None or logits.dim() != 2:
        return {}
    if task.endswith("ForCTC"):
        return {"transcript": tokenizer.decode(logits.argmax(-1))}

    def likeliest(row: torch.Tensor) -> list[dict[str, Any]]:
        return [
            {"label": tokenizer.decode([index]), "score": score} for index, score in _best(row.softmax(-1))
        ]

    if task.endswith("ForMaskedLM") and tokenizer.mask_token_id in (ids := inputs["input_ids"][0].tolist()):
        return {"masked_tokens": likeliest(logits[ids.index(tokenizer.mask_token_id)])}
    if task.endswith(("LMHeadModel", "ForCausalLM", "ForConditionalGeneration")):
        return {"next_tokens": likeliest(logits[-1])}
    return {}


def _best(scores: torch.Tensor) -> list[tuple[int, float]]:
    top = scores.topk(min(_TOP, len(scores)))
    return list(zip(top.indices.tolist(), top.values.tolist(), strict=True))


def _entities(
    logits: torch.Tensor, ids: list[int], tokenizer: Any, names: Mapping[int, str]
) -> list[dict[str, Any]]:
    """Runs of tokens with one label. `B-` starts a new run, unless the token continues a word."""
    scores, classes = logits.softmax(-1).max(-1)
    runs: list[tuple[str, list[int]]] = []
    for position, (token, index) in enumerate(
        zip(tokenizer.convert_ids_to_tokens(ids), classes.tolist(), strict=True)
    ):
        name = (
            "O"
            if ids[position] in set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
            else names[index]
        )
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
