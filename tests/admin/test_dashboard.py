"""The dashboard in a real Chromium."""

import json

import pytest
from playwright.async_api import async_playwright, expect

from kvroute_common.wire import Goodbye
from support.pool import chat
from support.processes import find_program

MARKUP = "<img src=x onerror=alert(1)>"
WAIT = {"timeout": 30_000}


@pytest.fixture(params=[(1280, "light"), (360, "dark")], ids=["desktop-light", "phone-dark"])
async def page(request):
    width, theme = request.param
    chromium = find_program("chromium", "sudo apt-get install chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        page = await browser.new_page(viewport={"width": width, "height": 800}, color_scheme=theme)
        errors = []
        page.on("pageerror", errors.append)
        yield page
        await browser.close()
        assert errors == []


async def says(page, selector, text):
    await expect(page.locator(selector)).to_contain_text(text, **WAIT)


async def explained(page, text, answer):
    await page.fill("#request", text)
    await page.click("button")
    await says(page, "#verdict", answer)


async def test_it_shows_the_pool_and_explains_a_request(start_pool, page):
    pool = await start_pool([MARKUP, "w1"], engine={"model": "<b>m</b>"})
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    body = chat(400, model="<b>m</b>", stream=True)
    for _ in range(2):
        await pool.send(body)

    await page.goto(pool.router.admin_url)
    await says(page, "#serving.good", "Serving with 2 workers")
    await says(page, "#health.good", "Cache routing is exact")
    await expect(page.locator("#workers td:first-child")).to_have_text([MARKUP, "w1"])
    await says(page, "#pool", "<b>m</b>")
    await expect(page.locator("#ttft-chart path[d*='L']")).to_have_count(2, **WAIT)
    assert await page.locator("img, b").count() == 0
    question = body["messages"][0]["content"]
    assert question[:30] not in await page.content()
    assert question[:30] not in json.dumps(await pool.admin("/dashboard/state"))
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert (await page.locator("header").bounding_box())["height"] < 80

    await page.locator("#workers td:first-child").last.select_text()
    await pool.send(body)
    await says(page, "#requests", "3")
    assert (await page.evaluate("getSelection().toString()")).strip() == "w1"

    home = (await pool.admin("/route", body))["worker"]
    await explained(page, json.dumps(body), f"To {home}, because")
    await expect(page.locator("#candidates .chosen td").first).to_have_text(home)
    await says(page, "#verdict", "Costs are in tokens")
    await explained(page, json.dumps({**body, "system": "Be brief."}), "Read as /v1/messages")
    await explained(page, json.dumps({"input": "Hello"}), "Read as /v1/responses")
    await explained(page, '{"messages": []', "not valid JSON")
    await explained(page, "Who is there?", "Read as /v1/chat/completions")
    await explained(page, '"messages": []}', "at position")
    assert all(url.startswith(pool.router.admin_url) for url in fetched)


async def test_it_is_green_only_while_all_is_well(start_pool, page):
    pool = await start_pool(["w0", "w1"], policy="round-robin")
    fleet = pool.router.table.own.core.fleet
    await page.goto(pool.router.admin_url)
    await says(page, "#health.warn", "The cache is not used")
    await says(page, "#advice", "Use --policy kv.")
    await explained(page, "Hello", "2 workers tie")

    # Too short for a block, so no event tells when its prefill ends.
    for _ in range(2):
        await pool.send({"model": "m", "prompt": [5, 6, 7]}, "/v1/completions")
    await says(page, "#latency-name", "whole reply")
    await says(page, "#ttft", "s")
    await expect(page.locator("#hit-chart path[d*='L']")).to_have_count(2, **WAIT)

    for engine in pool.engines.values():
        await engine.close()
    await says(page, "#serving.bad", "Not serving")
    await says(page, "#advice", "No worker is ready.")
    async with pool.http.post(f"{pool.router.url}/v1/chat/completions", json=chat(5)) as reply:
        assert reply.status == 503
    await says(page, "#failed", "1")
    await says(page, "#errors", "1 no worker")
    # As when a sidecar has died with its engine, and both have been given up on.
    fleet.on_message = lambda payload, now: None
    fleet.apply(Goodbye("w0"), 0)
    await says(page, "#workers", "lost")

    pool.router._pages.is_stopping = True
    await says(page, "#advice", "The router is stopping.")
