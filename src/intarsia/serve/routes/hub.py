"""The root, to which huggingface_hub's client sends every task. What is sent shows which is meant."""

import codecs

from aiohttp import web

from intarsia.http.exchange import Exchange
from intarsia.http.refusals import invalid
from intarsia.serve.catalog import Catalog
from intarsia.serve.encoder import CLASSIFIER, EMBEDDING, RERANKER
from intarsia.serve.generator import LANGUAGE_MODEL
from intarsia.serve.routes import tei, transcriptions


async def run_task(catalog: Catalog, exchange: Exchange) -> web.StreamResponse:
    if await _is_recording(catalog, exchange):
        return await transcriptions.transcribe_body(catalog, exchange)
    fields = await exchange.json()
    if all(lane.kind == LANGUAGE_MODEL for lane in catalog.lanes.values()):
        raise invalid(None, "Text is generated at /v1/chat/completions and /v1/completions.", "wrong_model")
    if "query" in fields:
        return await tei.rerank(catalog, exchange)
    if isinstance(inputs := fields.get("inputs"), dict):
        return await (tei.predict if "text" in inputs else tei.similarity)(catalog, exchange)
    if "parameters" not in fields:
        name = name if isinstance(name := fields.get("model"), str) else None
        if catalog.lane(exchange, name, EMBEDDING, CLASSIFIER, RERANKER, or_first=True).kind == EMBEDDING:
            return await tei.embed(catalog, exchange)
    return await tei.predict(catalog, exchange)


async def _is_recording(catalog: Catalog, exchange: Exchange) -> bool:
    """The client names no type for bytes."""
    if "Content-Type" in exchange.request.headers:
        return exchange.request.content_type.startswith(("audio/", "video/"))
    async with exchange.receiving(most := catalog.limits.max_upload_bytes):
        exchange.body = await exchange.request.content.readany()
        exchange.hold(len(exchange.body), most)
    return not exchange.body.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
