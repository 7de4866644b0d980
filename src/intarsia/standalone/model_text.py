"""The text half of an exported model: its tokenizer, and what sentence-transformers does with its outputs.

`model.py` loads this file for `tokenize` and `encode`. It needs numpy and tokenizers.
"""

import contextlib
import json
import math
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from intarsia.runtime.row_groups import Group, groups_to_run

Arrays = dict[str, np.ndarray]
SETTINGS_FILE, TOKENIZER_FILE, HEAD_FILE = "text.json", "tokenizer.json", "head.npz"
_FIELDS = {"input_ids": "ids", "token_type_ids": "type_ids", "attention_mask": "attention_mask"}
_TOKENS, _VECTOR = "token_embeddings", "sentence_embedding"


class Text:
    """What an export lacks is None in its settings, and their `refusal` says why."""

    def __init__(self, folder: Path) -> None:
        self.settings = settings = json.loads((folder / SETTINGS_FILE).read_bytes())
        if settings["tokenizer"] is None:
            raise ValueError(f"This export can't take texts, because {settings['refusal']}.")
        self.tokenizer = Tokenizer(folder / TOKENIZER_FILE, settings["tokenizer"])
        self._weights: Arrays = {}
        if settings["head"]:
            with np.load(folder / HEAD_FILE) as stored:
                self._weights = dict(stored)

    def encode(
        self,
        model: Any,
        texts: Any,
        prompt_name: str | None,
        prompt: str | None,
        batch_size: int,
        normalize_embeddings: bool,
        truncate_dim: int | None,
    ) -> np.ndarray:
        if (head := self.settings["head"]) is None:
            raise ValueError(
                f"This export has no encode, because {self.settings['refusal']}. "
                "For its outputs, call model(**model.tokenize(texts))."
            )
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ValueError(f"batch_size must be a whole number above 0, not {batch_size!r}.")
        if truncate_dim is not None and not (isinstance(truncate_dim, int | np.integer) and truncate_dim > 0):
            raise ValueError(f"truncate_dim must be a whole number above 0, or None, not {truncate_dim!r}.")
        prompt, ranks = self._prompt(prompt_name, prompt), head["result"] == "scores"
        items, is_lone = _items_in(texts, ranks)
        if not items:
            return np.array([])
        # The library's own batches, since a model that is padded on the left may depend on them.
        order = np.argsort([-len("".join(item)) for item in items])
        run = partial(self.run, model, is_padded=self.settings["skips_padding"])
        batches = (order[start : start + batch_size] for start in range(0, len(items), batch_size))
        parts = [self.embed([items[at] for at in batch], run, prompt, truncate_dim) for batch in batches]
        results = np.concatenate(parts)[np.argsort(order)]
        if normalize_embeddings:
            results = of_unit_length(results)
        if ranks and results.shape[1] == 1:
            results = results[:, 0]
        return results[0] if is_lone else results

    def tokenize(self, model: Any, texts: Any) -> Arrays:
        items, _ = _items_in(texts, takes_pairs=False)
        if not items:
            raise ValueError("There are no texts to tokenize. Give at least one.")
        return {name: x for name, x in self.inputs(items).items() if name in model.inputs}

    def inputs(self, items: Sequence[Any], prompt: str | None = None) -> Arrays:
        return self.tokenizer.batch(self.prompted(items, prompt))

    def prompted(self, items: Sequence[Any], prompt: str | None = None) -> list[Any]:
        prompt = self._prompt(None, prompt)
        return [prompt + item if isinstance(item, str) else (prompt + item[0], item[1]) for item in items]

    def embed(
        self,
        items: Sequence[Any],
        run: Callable[[Arrays], Arrays],
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> np.ndarray:
        """One batch, with `run` as the transformer."""
        prompt = self._prompt(None, prompt)
        inputs, length = self.inputs(items, prompt), self.tokenizer.length_as_prompt(prompt) if prompt else 0
        return self.pool(inputs, run(inputs), length, dimensions)

    def pool(
        self,
        inputs: Arrays,
        outputs: Arrays,
        prompt_length: Any,
        dimensions: int | None = None,
        raw: bool = False,
    ) -> np.ndarray:
        """`prompt_length` may be a column, with each row's. `raw` results lack a last norm or activation."""
        head = self.settings["head"]
        modules, activation = head["modules"], "Identity" if raw else head["activation"]
        if raw and modules and modules[-1]["kind"] == "Normalize":
            modules = modules[:-1]
        outputs = {name: x.astype(np.float32, copy=False) for name, x in outputs.items()}
        features: dict[str, Any] = {
            head["gives"]: outputs[head["reads"]],
            "layers": [outputs[name] for name in head["layers"]],
            "mask": inputs.get("attention_mask", np.ones_like(inputs["input_ids"])) != 0,
            "prompt_length": prompt_length,
        }
        for module in modules:
            weights = {name: self._weights[key] for name, key in module["weights"].items()}
            features.update(MODULES[module["kind"]](features, module["config"], weights))
        results = ACTIVATIONS[activation](features[head["result"]]).reshape(len(inputs["input_ids"]), -1)
        if head["active_dimensions"]:
            results = results.copy()
            smallest = np.argsort(-abs(results), axis=1, kind="stable")[:, head["active_dimensions"] :]
            np.put_along_axis(results, smallest, 0, axis=1)
        return results[:, : head["dimensions"] if dimensions is None else dimensions]

    def run(self, model: Any, inputs: Arrays, is_padded: bool) -> Arrays:
        """With `is_padded`, outputs may be zero at the padding. Rows run packed, or else in groups."""
        count, width = inputs["input_ids"].shape
        if is_padded and not model.packs:
            # A row with no tokens depends on all its padding.
            lengths = [length or width for length in np.count_nonzero(inputs["attention_mask"], 1).tolist()]
            # The model may take only some lengths. Any other fault shows again with the whole batch.
            with contextlib.suppress(ValueError):
                if groups := groups_to_run(lengths, width):
                    return self._run_groups(model, inputs, groups, is_padded)
        return self._run_groups(model, inputs, [(list(range(count)), width)], is_padded)

    def _run_groups(self, model: Any, inputs: Arrays, groups: Sequence[Group], is_padded: bool) -> Arrays:
        batching, (count, width) = self.settings["batching"], inputs["input_ids"].shape
        most = batching["most_rows"] or count
        calls = [
            (rows[at : at + most], length) for rows, length in groups for at in range(0, len(rows), most)
        ]
        outputs: Arrays = {}
        for rows, length in calls:
            part = {
                name: x[rows, :length] if name in batching["inputs_by_token"] else x[rows]
                for name, x in inputs.items()
                if name in model.inputs
            }
            results = model.run(part, ignores_padding=is_padded)
            if length == width and rows == list(range(count)):
                return results
            for name, y in results.items():
                by_token = name in batching["outputs_by_token"]
                if name not in outputs:
                    shape = (count, width, *y.shape[2:]) if by_token else (count, *y.shape[1:])
                    outputs[name] = np.zeros(shape, y.dtype)
                (outputs[name][:, :length] if by_token else outputs[name])[rows] = y
        return outputs

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        prompts = self.settings["prompts"]
        if prompt is not None or name is None:
            return self.settings["prompt"] if prompt is None else prompt
        if name not in prompts:
            known = ", ".join(map(repr, prompts)) or "none"
            raise ValueError(
                f"There is no prompt named {name!r}. This export has {known}. Give its text as prompt."
            )
        return prompts[name]


class Tokenizer:
    """As transformers calls the same file. Threads may share one."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise ImportError("Texts need the package tokenizers. Run: pip install tokenizers") from error
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing more specific.
            raise ValueError(f"Can't read {path}: {error}. Copy the folder again.") from error
        self.settings, self._turns = settings, threading.Lock()
        # From release 1 on, a tokenizer is compiled, with the length limit that its file has.
        self._compiled = self.backend.compile() if hasattr(self.backend, "compile") else None
        if self._compiled is None:
            self.backend.encode_special_tokens = settings["split_special_tokens"]
        for item, expected in settings["trials"] if tokenizers.__version__ != settings["release"] else ():
            if fingerprint(self.batch([item])) != expected:
                raise ValueError(
                    f"tokenizers {tokenizers.__version__} gives other ids for {item!r:.60} than the model "
                    f"gets. Run: pip install tokenizers=={settings['release']}"
                )

    def batch(self, items: Sequence[Any]) -> Arrays:
        settings, items = self.settings, [item if isinstance(item, str) else tuple(item) for item in items]
        if self._compiled is None:
            return self.arrays(self.encodings(items))
        options = {
            "add_special_tokens": settings["add_special_tokens"],
            "encode_special_tokens": settings["split_special_tokens"],
        }
        return self.arrays(self._compiled.encode_batch(items, **options))

    def encodings(self, items: Sequence[Any], is_cut: bool = True, overlap: int | None = None) -> list[Any]:
        """Before release 1. With an `overlap`, they have offsets, and what is cut off in `overflowing`."""
        settings, backend = self.settings, self.backend
        encode = backend.encode_batch_fast if overlap is None else backend.encode_batch
        with self._turns:
            if is_cut and settings["truncation"]:
                backend.enable_truncation(**settings["truncation"], stride=overlap or 0)
            else:
                backend.no_truncation()
            return encode(list(items), add_special_tokens=settings["add_special_tokens"])

    def arrays(self, encodings: Sequence[Any]) -> Arrays:
        settings, lengths = self.settings, [len(encoding) for encoding in encodings]
        width = max(*lengths, settings["least_width"])
        if min(lengths) < width and settings["padding"]["input_ids"] is None:
            raise ValueError(
                "The texts differ in length, and the tokenizer has no padding. Give one at a time."
            )
        arrays: Arrays = {}
        for name, padding in settings["padding"].items():
            arrays[name] = np.full((len(encodings), width), padding or 0, np.int64)
            for row, encoding in zip(arrays[name], encodings, strict=True):
                start = width - len(encoding) if settings["padding_side"] == "left" else 0
                row[start : start + len(encoding)] = getattr(encoding, _FIELDS[name])
        if settings["decoder_start"] is not None:
            arrays["decoder_input_ids"] = np.full((len(encodings), 1), settings["decoder_start"], np.int64)
        return arrays

    def length_as_prompt(self, prompt: str) -> int:
        """Its tokens at the start of a text, where no closing token follows them."""
        ids = self.batch([prompt])["input_ids"][0].tolist()
        return len(ids) - 1 if ids and ids[-1] in self.settings["special_ids"] else len(ids)


def fingerprint(inputs: Arrays) -> int:
    return zlib.crc32(json.dumps({name: x.tolist() for name, x in inputs.items()}, sort_keys=True).encode())


def _items_in(texts: Any, takes_pairs: bool) -> tuple[list[Any], bool]:
    """Each text or pair, and whether the only one stood alone."""
    if isinstance(texts, bytes | Mapping) or not hasattr(texts, "__iter__"):
        raise ValueError(f"Give a text or a list of them, not {type(texts).__name__}.")
    items = [texts] if isinstance(texts, str) else list(texts)
    is_lone_pair = takes_pairs and len(items) == 2 and all(isinstance(item, str) for item in items)
    if is_lone_pair:
        items = [items]
    for number, item in enumerate(items):
        is_pair = (
            isinstance(item, tuple | list | np.ndarray) and [isinstance(x, str) for x in item] == [True] * 2
        )
        if not is_pair and (takes_pairs or not isinstance(item, str)):
            wanted = "a pair of texts" if takes_pairs else "a text, or a pair of them"
            raise ValueError(f"Item {number} is {item!r:.60}, and must be {wanted}.")
        # Raises a ValueError for a lone surrogate, which the tokenizer would call a wrong type.
        "".join(item).encode()
    is_lone = is_lone_pair or isinstance(texts, str)
    return [item if isinstance(item, str) else tuple(item) for item in items], is_lone


# sentence-transformers' modules. Each takes the features so far, its config and its weights, and gives more.
# Products go through einsum, since the threads of NumPy's BLAS would spin on the model's cores.


def _pooling(features: Mapping[str, Any], config: Mapping[str, Any], _: Arrays) -> Arrays:
    tokens, mask, modes = features[_TOKENS], features["mask"], config["pooling_mode"]
    if mask.shape != tokens.shape[:2]:
        mask = np.ones(tokens.shape[:2], bool)
    # Each token's place in its text, from 1 on, whichever side the padding is on.
    places = np.arange(1, mask.shape[1] + 1) - mask.argmax(1)[:, None]
    if not config["include_prompt"]:
        mask = mask & (places > features["prompt_length"])
    modes = [modes] if isinstance(modes, str) else modes
    return {_VECTOR: np.concatenate([POOLINGS[mode](tokens, mask, places) for mode in modes], axis=1)}


def _weighted(tokens: np.ndarray, weights: np.ndarray, power: float = 1) -> np.ndarray:
    weights = weights.astype(np.float32)
    return np.einsum("bt,btd->bd", weights, tokens) / weights.sum(1, keepdims=True).clip(1e-9) ** power


def _last_token(tokens: np.ndarray, mask: np.ndarray, _: np.ndarray) -> np.ndarray:
    return tokens[np.arange(len(mask)), -1 - mask[:, ::-1].argmax(1)] * mask.any(1, keepdims=True)


POOLINGS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]] = {
    "cls": lambda tokens, mask, _: tokens[np.arange(len(mask)), mask.argmax(1)],
    "max": lambda tokens, mask, _: tokens.max(1, where=mask[..., None], initial=-math.inf),
    "mean": lambda tokens, mask, _: _weighted(tokens, mask),
    "mean_sqrt_len_tokens": lambda tokens, mask, _: _weighted(tokens, mask, power=0.5),
    "weightedmean": lambda tokens, mask, places: _weighted(tokens, mask * places),
    "lasttoken": _last_token,
}


def _splade_pooling(features: Mapping[str, Any], config: Mapping[str, Any], _: Arrays) -> Arrays:
    def saturated(logits: np.ndarray) -> np.ndarray:
        once = np.log1p(np.maximum(logits, 0))
        return np.log1p(once) if config["activation_function"] == "log1p_relu" else once

    rows = (logits[mask] for logits, mask in zip(features[_TOKENS], features["mask"], strict=True))
    if config["pooling_strategy"] == "max":
        return {_VECTOR: np.stack([saturated(row.max(0, initial=0)) for row in rows])}
    return {_VECTOR: np.stack([saturated(row).sum(0) for row in rows])}


def _weighted_layer_pooling(
    features: Mapping[str, Any], config: Mapping[str, Any], weights: Arrays
) -> Arrays:
    if not features["layers"]:
        return {}
    shares = weights["layer_weights"] / weights["layer_weights"].sum()
    return {_TOKENS: np.einsum("l,lbtd->btd", shares, np.stack(features["layers"][config["layer_start"] :]))}


def _dense(features: Mapping[str, Any], config: Mapping[str, Any], weights: Arrays) -> Arrays:
    x = features[config.get("module_input_name", _VECTOR)]
    y = np.einsum("...i,oi->...o", x, weights["linear.weight"]) + weights.get("linear.bias", 0)
    y = ACTIVATIONS[config["activation_function"]](y)
    if config.get("use_residual"):
        y = y + (
            np.einsum("...i,oi->...o", x, weights["residual.weight"]) if "residual.weight" in weights else x
        )
    return {config.get("module_output_name", _VECTOR): y}


def _layer_norm(features: Mapping[str, Any], _: Mapping[str, Any], weights: Arrays) -> Arrays:
    x = features[_VECTOR]
    standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return {_VECTOR: standard * weights["norm.weight"] + weights["norm.bias"]}


def _normalize(features: Mapping[str, Any], config: Mapping[str, Any], _: Arrays) -> Arrays:
    x = features.get(config.get("module_input_name", _VECTOR))
    return {} if x is None else {config.get("module_output_name", _VECTOR): of_unit_length(x)}


def of_unit_length(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=-1, keepdims=True).clip(1e-12)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


MODULES: dict[str, Callable[[Mapping[str, Any], Mapping[str, Any], Arrays], Arrays]] = {
    "Pooling": _pooling,
    "SpladePooling": _splade_pooling,
    "WeightedLayerPooling": _weighted_layer_pooling,
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": _normalize,
    "Dropout": lambda *_: {},
}
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * np.vectorize(math.erfc, [np.float32])(-x / math.sqrt(2)) / 2,
    "SiLU": lambda x: x * sigmoid(x),
    "Sigmoid": sigmoid,
    "Softmax": softmax,
}
