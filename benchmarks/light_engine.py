"""A light stand-in for an LLM engine: `python light_engine.py PORT INSTANCE_TYPE`.

It echoes a request's `user`. Its `pace_ms` is the time between tokens, and `die_after` ends the process after
so many. In the working folder, a file `sold-out-INSTANCE_TYPE` refuses the launch, and `hold` delays it.
Like vLLM, it asks for the key in `VLLM_API_KEY`.
"""

import asyncio
import json
import os
import sys
from collections import Counter
from pathlib import Path

from aiohttp import web

counts: Counter[str] = Counter()


async def complete(request: web.Request) -> web.StreamResponse:
    if (key := os.environ.get("VLLM_API_KEY")) and request.headers.get("Authorization") != f"Bearer {key}":
        return web.json_response({"error": "Unauthorized"}, status=401)
    body = await request.json()
    tokens, head = (
        body.get("max_tokens", 4),
        {"id": body.get("user", ""), "model": body["model"], "created": 0},
    )
    usage = {
        "prompt_tokens": len(body.get("prompt", "")) // 4,
        "completion_tokens": tokens,
        "total_tokens": 0,
    }
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    counts["started"] += 1
    try:
        if body.get("stream"):
            await response.prepare(request)
        for token in range(tokens):
            if token == body.get("die_after"):
                os._exit(1)
            if pace_ms := body.get("pace_ms"):
                await asyncio.sleep(pace_ms / 1e3)
            if body.get("stream"):
                await response.write(
                    f"data: {json.dumps(head | {'choices': [{'text': f'{token} '}]})}\n\n".encode()
                )
    except (asyncio.CancelledError, ConnectionError):
        counts["cancelled"] += 1
        raise
    if not body.get("stream"):
        return web.json_response(
            head | {"choices": [{"text": "".join(f"{n} " for n in range(tokens))}], "usage": usage}
        )
    await response.write_eof(
        f"data: {json.dumps(head | {'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n".encode()
    )
    return response


async def health(_: web.Request) -> web.Response:
    counts["ready"] |= not Path("hold").exists()
    return web.json_response({"pid": os.getpid(), **counts}, status=200 if counts["ready"] else 503)


if __name__ == "__main__":
    if Path(f"sold-out-{sys.argv[2]}").exists():
        sys.exit("InsufficientInstanceCapacity")
    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete), web.get("/health", health)])
    web.run_app(
        app,
        host="127.0.0.1",
        port=int(sys.argv[1]),
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=0.1,
    )
