"""The root, to which huggingface_hub's client sends every task. What is sent shows which is meant."""

from aiohttp import web

from intarsia.http.exchange import Exchange
from intarsia.serve.catalog import Catalog
from intarsia.serve.encoder import CLASSIFIER, EMBEDDING, RERANKER
from intarsia.serve.routes import tei, transcriptions


async def run_task(catalog: Catalog, exchange: Exchange) -> web.StreamResponse:
    headers = exchange.request.headers
    if exchange.request.content_type.startswith(("audio/", "video/")) or "Content-Type" not in headers:
        return await transcriptions.transcribe_body(catalog, exchange)
    fields = await exchange.json()
    if "query" in fields:
        return await tei.rerank(catalog, exchange)
    if isinstance(fields.get("inputs"), dict):
        return await tei.similarity(catalog, exchange)
    if "parameters" not in fields:
        name = name if isinstance(name := fields.get("model"), str) else None
        if catalog.lane(exchange, name, EMBEDDING, CLASSIFIER, RERANKER, or_first=True).kind == EMBEDDING:
            return await tei.embed(catalog, exchange)
    return await tei.predict(catalog, exchange)
