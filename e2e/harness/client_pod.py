"""Runs in a pod and sends requests for the tests, so that they take a real client's path.

Connections are kept alive and nothing is retried: a dropped connection is a failure.
"""

import asyncio
import json
import time
import uuid

import aiohttp
from aiohttp import web

PORT = 8080
SESSION = web.AppKey("session", aiohttp.ClientSession)
LOADS = web.AppKey("loads", dict)
# A load that its test forgot ends by itself.
MAX_LOAD_SECONDS = 900
THINK_SECONDS = 0.3


async def read_stream(response, reply):
    async for line in response.content:
        if not line.startswith(b"data: "):
            continue
        if line.strip() == b"data: [DONE]":
            reply["finished"] = True
            continue
        event = json.loads(line.removeprefix(b"data: "))
        reply["error"] = event.get("error") or reply["error"]
        reply["usage"] = event.get("usage") or reply["usage"]
        for choice in event.get("choices", []):
            reply["text"] += choice["delta"].get("content") or ""


async def send(session, url, body=None, headers=None):
    reply = {"status": None, "error": None, "text": "", "usage": None, "finished": False}
    reply["sent_at"] = time.strftime("%H:%M:%S")
    started = time.monotonic()
    try:
        method = "POST" if body else "GET"
        async with session.request(method, url, json=body, headers=headers) as response:
            reply["status"] = response.status
            reply["worker"] = response.headers.get("x-kvroute-worker")
            if response.content_type == "text/event-stream":
                await read_stream(response, reply)
            else:
                reply["text"] = await response.text()
    except (aiohttp.ClientError, TimeoutError) as error:
        reply["error"] = repr(error)
    return reply | {"seconds": time.monotonic() - started}


class Load:
    """One loop for each template, of conversations that each have a prompt of their own."""

    def __init__(self, session, templates):
        self.replies = []
        self.deadline = time.monotonic() + MAX_LOAD_SECONDS
        self.loops = asyncio.gather(*(self.loop(session, **template) for template in templates))

    async def loop(self, session, url, body, turns=1):
        while time.monotonic() < self.deadline:
            known = {"conversation": uuid.uuid4().hex, "asked": body["max_tokens"]}
            messages = [{"role": "system", "content": known["conversation"]}, *body["messages"]]
            for turn in range(turns):
                await asyncio.sleep(THINK_SECONDS if turn else 0)
                reply = await send(session, url, body | {"messages": messages})
                self.replies.append(reply | known | {"text": reply["text"][:300]})
                messages.append({"role": "assistant", "content": reply["text"]})
                messages.append({"role": "user", "content": "Go on."})
                if not reply["finished"]:
                    await asyncio.sleep(1)


routes = web.RouteTableDef()


@routes.post("/send")
async def send_all(request):
    sending = (send(request.app[SESSION], **one) for one in (await request.json())["requests"])
    return web.json_response(await asyncio.gather(*sending))


@routes.post("/loads/{name}")
async def start_load(request):
    load = Load(request.app[SESSION], (await request.json())["requests"])
    request.app[LOADS][request.match_info["name"]] = load
    return web.json_response({})


@routes.get("/loads/{name}")
async def describe_load(request):
    load = request.app[LOADS][request.match_info["name"]]
    return web.json_response({"replies": load.replies, "ended": load.loops.done()})


@routes.post("/loads/{name}/stop")
async def stop_load(request):
    request.app[LOADS][request.match_info["name"]].deadline = 0
    return web.json_response({})


async def make_app():
    app = web.Application()
    # OpenAI's Python client keeps an idle connection for as long.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=5)
    app[SESSION] = aiohttp.ClientSession(connector=connector)
    app[LOADS] = {}
    app.add_routes(routes)
    return app


if __name__ == "__main__":
    web.run_app(make_app(), port=PORT, access_log=None, shutdown_timeout=0)
