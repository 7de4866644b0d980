"""The routes of text-embeddings-inference."""

import importlib.metadata
from typing import Any, Literal

import numpy as np
from aiohttp import web
from pydantic import PositiveInt

from intarsia.http.exchange import Exchange, json_response
from intarsia.http.refusals import invalid
from intarsia.serve.catalog import Catalog
from intarsia.serve.encoder import BATCH_TOKENS, CLASSIFIER, EMBEDDING, RERANKER, Encoder
from intarsia.serve.readers import Content, Side
from intarsia.serve.routes.embeddings import check_dimensions
from intarsia.serve.routes.fields import Fields, Listed, check_filled, parse, texts_or_ids
from intarsia.standalone.model_text import of_unit_length, sigmoid, softmax

_FUNCTIONS: dict[str | None, Any] = {"sigmoid": sigmoid, "softmax": softmax, "none": np.asarray}


class _Cutting(Fields):
    truncate: bool = False
    truncation_direction: Literal["right", "left", "Right", "Left"] = "right"

    @property
    def cut(self) -> Side | None:
        if not self.truncate:
            return None
        return "left" if self.truncation_direction.lower() == "left" else "right"


class _Prompting(_Cutting):
    prompt_name: str | None = None


class _Embed(_Prompting):
    neutral = {"encoding_format": ("float",)}  # noqa: RUF012
    inputs: Any
    model: str | None = None
    normalize: bool = True
    dimensions: PositiveInt | None = None


class _Sentences(Fields):
    source_sentence: str
    sentences: Listed[str]


class _Similarity(Fields):
    inputs: _Sentences
    model: str | None = None
    parameters: _Prompting | None = None


class _Rerank(_Cutting):
    query: str
    texts: Listed[str]
    model: str | None = None
    raw_scores: bool = False
    return_text: bool = False


class _Labelling(Fields):
    """What huggingface_hub's client adds."""

    top_k: PositiveInt | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


class _Predict(_Cutting):
    inputs: Any
    model: str | None = None
    raw_scores: bool = False
    parameters: _Labelling | None = None


async def embed(catalog: Catalog, exchange: Exchange) -> web.Response:
    request = parse(_Embed, await exchange.json())
    encoder: Encoder = catalog.lane(exchange, request.model, EMBEDDING, or_first=True)
    check_dimensions(encoder, request.dimensions)
    contents = texts_or_ids("inputs", request.inputs)
    vectors = (await _encode(catalog, exchange, encoder, "inputs", contents, request))[
        :, : request.dimensions
    ]
    return json_response(np.ascontiguousarray(of_unit_length(vectors) if request.normalize else vectors))


async def similarity(catalog: Catalog, exchange: Exchange) -> web.Response:
    request = parse(_Similarity, await exchange.json())
    encoder: Encoder = catalog.lane(exchange, request.model, EMBEDDING, or_first=True)
    contents: list[Content] = [request.inputs.source_sentence, *request.inputs.sentences]
    options = request.parameters or _Prompting()
    vectors = of_unit_length(
        await _encode(catalog, exchange, encoder, "inputs", contents, options, sources=1)
    )
    return json_response((vectors[1:] * vectors[0]).sum(1))


async def rerank(catalog: Catalog, exchange: Exchange) -> web.Response:
    if "documents" in (fields := await exchange.json()):
        raise invalid("documents", "This route takes `texts`. Send `documents` to /v1/rerank.")
    request = parse(_Rerank, fields)
    encoder: Encoder = catalog.lane(exchange, request.model, RERANKER, or_first=True)
    pairs: list[Content] = [(request.query, text) for text in request.texts]
    logits = (await _encode(catalog, exchange, encoder, "texts", pairs, request))[:, 0]
    scores = logits if request.raw_scores else sigmoid(logits)
    ranks = [{"index": index, "score": scores[index]} for index in best_first(logits)]
    if request.return_text:
        ranks = [rank | {"text": request.texts[rank["index"]]} for rank in ranks]
    return json_response(ranks)


async def predict(catalog: Catalog, exchange: Exchange) -> web.Response:
    request = parse(_Predict, await exchange.json())
    encoder: Encoder = catalog.lane(exchange, request.model, CLASSIFIER, RERANKER, or_first=True)
    is_for_hub = request.parameters is not None or exchange.request.path == "/"
    contents, is_batch = _texts_or_pairs(_as_rows(request.inputs) if is_for_hub else request.inputs)
    logits = await _encode(catalog, exchange, encoder, "inputs", contents, request)
    wishes = request.parameters or _Labelling()
    function = _FUNCTIONS.get(
        "none" if request.raw_scores else wishes.function_to_apply, encoder.probabilities
    )
    labels = [
        [{"score": row[at], "label": encoder.labels[at]} for at in best_first(row)[: wishes.top_k]]
        for row in function(logits)
    ]
    return json_response(labels if is_batch else labels[0])


async def info(catalog: Catalog, exchange: Exchange) -> web.Response:
    encoder: Encoder = catalog.lane(exchange, None, EMBEDDING, RERANKER, CLASSIFIER, or_first=True)
    exchange.model, labels = "", encoder.labels
    kind: dict[str, Any] = {"embedding": {"pooling": encoder.reader.pooling}}
    if encoder.kind != EMBEDDING:
        by_id, by_label = {str(n): x for n, x in enumerate(labels)}, {x: n for n, x in enumerate(labels)}
        kind = {encoder.kind: {"id2label": by_id, "label2id": by_label}}
    facts = {
        "model_id": encoder.name,
        "served_model_name": encoder.name,
        "model_dtype": "float32",
        "model_type": kind,
        "max_concurrent_requests": encoder.width + catalog.limits.max_waiting,
        "max_input_length": encoder.reader.limit,
        "max_batch_tokens": max(BATCH_TOKENS, encoder.reader.limit),
        "max_client_batch_size": catalog.limits.max_batch,
        "auto_truncate": False,
        "tokenization_workers": 1,
        "version": importlib.metadata.version("intarsia"),
    }
    return json_response(facts)


def best_first(scores: np.ndarray) -> list[int]:
    return np.argsort(-scores, kind="stable").tolist()


async def _encode(
    catalog: Catalog,
    exchange: Exchange,
    encoder: Encoder,
    field: str,
    contents: list[Content],
    options: _Cutting,
    sources: int = 0,
) -> np.ndarray:
    # A source that the others are compared with doesn't count.
    catalog.check_batch(field, len(contents) - sources)
    check_filled(field, contents)
    prompt_name, advice = getattr(options, "prompt_name", None), "Shorten it, or set `truncate` to true."
    vectors, tokens = await encoder.encode(contents, field, options.cut, prompt_name, advice)
    exchange.tokens = tokens, 0
    return vectors


def _as_rows(inputs: Any) -> list[Any]:
    """In the hub's task, a list of texts is a batch, a pair is an object, and any answer is a batch."""

    def row(item: Any) -> Any:
        if isinstance(item, dict) and item.keys() <= {"text", "text_pair"}:
            return [item.get("text"), item["text_pair"]] if "text_pair" in item else [item.get("text")]
        return [item] if isinstance(item, str) else item

    return list(map(row, inputs if isinstance(inputs, list) else [inputs]))


def _texts_or_pairs(inputs: Any) -> tuple[list[Content], bool]:
    """With whether they came as a batch. Two texts in a list are one pair."""
    is_batch = isinstance(inputs, list) and not (inputs and isinstance(inputs[0], str))
    rows = inputs if is_batch else [[inputs] if isinstance(inputs, str) else inputs]
    if not all(isinstance(row, list) and [*map(type, row)] in ([str], [str, str]) for row in rows):
        message = '`inputs` must be a text, a pair as ["a", "b"], or a batch as [["a"], ["b", "c"]].'
        raise invalid("inputs", message)
    return [row[0] if len(row) == 1 else (row[0], row[1]) for row in rows], is_batch
