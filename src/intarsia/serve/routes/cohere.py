"""Cohere's rerank, in both versions. A long document is read in parts, and scores as its best."""

import itertools
import uuid
from typing import Annotated, Any

import numpy as np
from aiohttp import web
from pydantic import Field, PositiveInt

from intarsia.http.exchange import Exchange, json_response
from intarsia.http.refusals import invalid
from intarsia.serve.catalog import Catalog
from intarsia.serve.encoder import RERANKER, Encoder, places_for
from intarsia.serve.readers import Row
from intarsia.serve.routes.fields import Fields, Listed, parse
from intarsia.serve.routes.tei import best_first
from intarsia.standalone.model_text import sigmoid

_MOST_PARTS = 10_000


class _Request(Fields):
    neutral = {"priority": (0,)}  # noqa: RUF012
    query: Annotated[str, Field(min_length=1)]
    documents: list[Any]
    model: str | None = None
    top_n: PositiveInt | None = None
    rank_fields: Annotated[Listed[str], Field(min_length=1, max_length=64)] = Field(default=["text"])
    return_documents: bool = False
    max_chunks_per_doc: PositiveInt = 10
    max_tokens_per_doc: PositiveInt | None = None


async def rerank(catalog: Catalog, exchange: Exchange) -> web.Response:
    request = parse(_Request, await exchange.json())
    encoder: Encoder = catalog.lane(exchange, request.model, RERANKER)
    catalog.check_batch("documents", len(request.documents))
    documents = [{"text": x} if isinstance(x, str) else x for x in request.documents]
    pairs = [(request.query, _text_of(n, x, request.rank_fields)) for n, x in enumerate(request.documents)]
    counter = itertools.count(1)

    def read(_: int, pair: tuple[str, str]) -> list[Row]:
        rows = encoder.reader.windows(*pair, request.max_tokens_per_doc, request.max_chunks_per_doc)
        if max(next(counter) for _ in rows) > _MOST_PARTS:
            raise invalid(
                "documents", f"The documents have over {_MOST_PARTS:,} parts. Send several requests."
            )
        return rows

    with encoder.admitting(places_for(len(pairs))):
        parts = await encoder.read_each(read, pairs)
    rows = [row for each in parts for row in each]
    with encoder.admitting(places_for(len(rows))):
        logits = (await encoder.vectors_of(rows))[:, 0]
    best = np.maximum.reduceat(logits, np.cumsum([0, *map(len, parts)])[:-1])
    results = [
        {"index": index, "relevance_score": sigmoid(best[index])}
        | ({"document": documents[index]} if request.return_documents else {})
        for index in best_first(best)[: request.top_n]
    ]
    exchange.tokens = sum(map(len, rows)), 0
    meta: dict[str, Any] = {"tokens": {"input_tokens": exchange.tokens[0]}}
    if cut := [str(number) for number, each in enumerate(parts) if each[-1].was_cut]:
        meta["warnings"] = [
            f"For these documents, the end of the text or the query is left out: {', '.join(cut)}."
        ]
    return json_response({"id": str(uuid.uuid4()), "results": results, "meta": meta})


def _text_of(number: int, document: Any, fields: list[str]) -> str:
    if isinstance(document, str):
        return document
    if not isinstance(document, dict) or not all(isinstance(document.get(name), str) for name in fields):
        wanted = ", ".join(f"`{name[:40]}`" for name in fields)
        raise invalid("documents", f"Document {number} must be a text, or an object with a text in {wanted}.")
    return "\n".join(document[name] for name in fields)
