"""OpenAI's embeddings."""

import base64
from typing import Any, Literal

import numpy as np
from aiohttp import web
from pydantic import PositiveInt

from intarsia.http.exchange import Exchange, json_response
from intarsia.http.refusals import invalid
from intarsia.serve.catalog import Catalog
from intarsia.serve.encoder import EMBEDDING, Encoder
from intarsia.serve.routes.fields import Fields, check_filled, parse, texts_or_ids
from intarsia.standalone.model_text import of_unit_length


class _Request(Fields):
    input: Any
    model: str | None = None
    dimensions: PositiveInt | None = None
    encoding_format: Literal["float", "base64"] = "float"
    user: str = ""


async def embed(catalog: Catalog, exchange: Exchange) -> web.Response:
    request = parse(_Request, await exchange.json())
    encoder: Encoder = catalog.lane(exchange, request.model, EMBEDDING)
    contents = texts_or_ids("input", request.input)
    catalog.check_batch("input", len(contents))
    check_filled("input", contents)
    check_dimensions(encoder, request.dimensions)
    advice = "Shorten it, or send it to /embed with `truncate`."
    vectors, tokens = await encoder.encode(contents, "input", advice=advice)
    exchange.tokens = tokens, 0
    data = [
        {"object": "embedding", "index": index, "embedding": written(vector, request.encoding_format)}
        for index, vector in enumerate(of_unit_length(vectors[:, : request.dimensions]))
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "data": data, "model": encoder.name, "usage": usage})


def check_dimensions(encoder: Encoder, dimensions: int | None) -> None:
    if dimensions and dimensions > encoder.dimensions:
        raise invalid("dimensions", f"`dimensions` is {dimensions}, and the model has {encoder.dimensions}.")


def written(vector: np.ndarray, form: str) -> Any:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode() if form == "base64" else vector
