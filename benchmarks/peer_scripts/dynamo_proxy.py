"""Dynamo's own index, load tracker and cost function, in front of vLLM-style workers.

Usage: dynamo_proxy.py PORT MODEL_DIR URL,EVENTS,REPLAY...
"""

import asyncio
import itertools
import sys
from importlib import import_module

import aiohttp
import msgspec
import uvloop
from aiohttp import web


async def serve(port: str, model: str, *engines: str) -> None:
    selector = import_module("dynamo._core").SelectionService(indexer_threads=1)
    # Dynamo pins an older tokenizers than ours, with other types.
    tokenizer = import_module("tokenizers").Tokenizer.from_file(f"{model}/tokenizer.json")
    for number, engine in enumerate(engines, start=1):
        url, events, replay = engine.split(",")
        await selector.upsert_worker(
            {
                "worker_id": number,
                "model_name": "m",
                "endpoint": url,
                "block_size": 16,
                "kv_events_endpoints": {0: events},
                "replay_endpoint": replay,
            }
        )
    connector, no_timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    http = aiohttp.ClientSession(connector=connector, timeout=no_timeout)
    serial = itertools.count()

    async def complete(request: web.Request) -> web.StreamResponse:
        body, reservation = await request.read(), str(next(serial))
        prompt = msgspec.json.decode(body)["prompt"]
        ids = prompt if isinstance(prompt, list) else tokenizer.encode(prompt).ids
        choice = await selector.select_and_reserve(
            {"model_name": "m", "selection_id": reservation, "token_ids": ids}
        )
        url, headers = choice["endpoint"] + request.path, {"content-type": "application/json"}
        try:
            async with http.post(url, data=body, headers=headers) as upstream:
                headers = {"content-type": upstream.content_type}
                response = web.StreamResponse(status=upstream.status, headers=headers)
                await response.prepare(request)
                prefilling = True
                async for data in upstream.content.iter_any():
                    if prefilling:
                        prefilling = False
                        await selector.prefill_complete(reservation)
                    await response.write(data)
                return response
        finally:
            await asyncio.shield(selector.free_reservation(reservation))

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/completions", complete)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", int(port)).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
