"""The dashboard in a real Chromium. Each scenario is watched at two widths and in both themes."""

import asyncio
import json
import re
from itertools import product

import pytest
from playwright.async_api import async_playwright, expect

from kvroute_common.wire import Goodbye
from support.pool import chat
from support.processes import find_program

MARKUP = "<img src=x onerror=alert(1)>"
WAIT = {"timeout": 30_000}
VIEWS = list(product((1280, 360), ("light", "dark")))
# The least contrast of any text with its background, as WCAG reckons it, and the page's lightness.
COLOURS = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((each) => each / 255)
    .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4))
    .reduce((sum, c, at) => sum + c * [0.2126, 0.7152, 0.0722][at], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : light(colour);
  };
  const ratios = [...document.querySelectorAll("body :not(svg *, progress, option)")]
    .map((node) => light(getComputedStyle(node).color) / behind(node));
  return [Math.min(...ratios.map((r) => Math.max(r, 1 / r))), behind(document.body)];
}"""
# Whatever reaches past the screen's edge, other than inside a table that scrolls.
OVERFLOWING = """() => [...document.querySelectorAll("body :not(.scroll *, svg *, option)")]
  .filter((node) => node.getBoundingClientRect().right > innerWidth
    || (!node.matches(".scroll, textarea, select") && node.scrollWidth > node.clientWidth + 1))
  .map((node) => node.id || node.tagName)"""


class Screens:
    """Does the same on the page of every view."""

    def __init__(self, pages):
        self.pages = pages

    async def each(self, act):
        return await asyncio.gather(*map(act, self.pages))

    async def open(self, url):
        await self.each(lambda page: page.goto(url))

    async def say(self, selector, text):
        await self.each(lambda page: expect(page.locator(selector)).to_contain_text(text, **WAIT))

    async def count(self, selector, number):
        await self.each(lambda page: expect(page.locator(selector)).to_have_count(number, **WAIT))

    async def explain(self, text, answer):
        await self.each(lambda page: page.fill("#request", text))
        await self.each(lambda page: page.click("button"))
        await self.say("#verdict", answer)

    async def are_readable(self):
        for page, (_, theme) in zip(self.pages, VIEWS, strict=True):
            contrast, lightness = await page.evaluate(COLOURS)
            assert contrast >= 4.5
            assert (lightness > 0.5) == (theme == "light")
            assert await page.evaluate(OVERFLOWING) == []
            assert (await page.locator("header").bounding_box())["height"] < 80
            # The three answers start on the first screen.
            assert (await page.locator("#advice").bounding_box())["y"] < 500


@pytest.fixture
async def screens():
    chromium = find_program("chromium", "sudo apt-get install chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        opening = [
            browser.new_page(viewport={"width": width, "height": 800}, color_scheme=theme)
            for width, theme in VIEWS
        ]
        pages, errors = await asyncio.gather(*opening), []
        for page in pages:
            page.on("pageerror", errors.append)
        yield Screens(pages)
        await browser.close()
        assert errors == []


async def refused(pool, body):
    async with pool.http.post(f"{pool.router.url}/v1/chat/completions", json=body) as reply:
        return reply.status


async def test_it_shows_the_pool_and_explains_a_request(start_pool, screens):
    pool = await start_pool([MARKUP, "w1"], engine={"model": "<b>m</b>"})
    fetched = []
    screens.pages[0].on("request", lambda request: fetched.append(request.url))
    body = chat(400, model="<b>m</b>", stream=True)
    for _ in range(2):
        await pool.send(body)

    await screens.open(pool.router.admin_url)
    await screens.say("#serving.good", "Serving with 2 workers")
    await screens.say("#health.good", re.compile(r"Working, with [1-9]\d% hits"))
    await screens.say("#advice", "Nothing.")
    await screens.say("#workers td:first-child", [MARKUP, "w1"])
    await screens.say("#pool", "<b>m</b>")
    await screens.say("#working-set", "%")
    await screens.count("#ttft-chart path[d*='L']", 2)
    await screens.count("img, b", 0)
    question = body["messages"][0]["content"]
    assert question[:30] not in await screens.pages[0].content()
    assert question[:30] not in json.dumps(await pool.admin("/dashboard/state"))

    # A selection and the focus outlive a refresh.
    await screens.each(lambda page: page.locator(".scroll:has(#workers)").focus())
    await screens.each(lambda page: page.locator("#workers td:first-child").last.select_text())
    await pool.send(body)
    await screens.say("#requests", "3")
    kept = "[getSelection().toString().trim(), document.activeElement.firstChild.id]"
    assert await screens.each(lambda page: page.evaluate(kept)) == [["w1", "workers"]] * 4

    home = (await pool.admin("/route", body))["worker"]
    await screens.explain(json.dumps(body), f"To {home}, because")
    await screens.say("#candidates .chosen td:first-child", home)
    await screens.say("#verdict", "Costs are in tokens")
    await screens.are_readable()
    await screens.explain(json.dumps({**body, "system": "Be brief."}), "Read as /v1/messages")
    await screens.explain(json.dumps({"input": "Hello"}), "Read as /v1/responses")
    await screens.explain('{"messages": []', re.compile("not valid JSON.*(position|line) 1"))
    await screens.explain("Who is there?", "Read as /v1/chat/completions")
    await screens.explain('"messages": []}', "at position")
    assert all(url.startswith(pool.router.admin_url) for url in fetched)


async def test_it_is_green_only_while_all_is_well(start_pool, screens):
    pool = await start_pool(["w0", "w1"], policy="round-robin")
    fleet = pool.router.table.own.core.fleet
    await screens.open(pool.router.admin_url)
    await screens.say("#health.warn", "The cache is not used")
    await screens.say("#advice", "Use --policy kv.")
    await screens.explain("Hello", "2 workers tie")
    await screens.say("#verdict", "Costs are in the policy's own units")

    # Not streamed, and too short for a block, so no event tells when its prefill ends.
    for _ in range(2):
        await pool.send({"model": "m", "prompt": [5, 6, 7]}, "/v1/completions")
    await screens.say("#latency-name", "Time to a reply")
    await screens.say("#ttft", re.compile(r"\d m?s"))
    # Round-robin brings the third back to the first one's cache.
    for _ in range(3):
        await pool.send(chat(400))
    await screens.say("#hit-rate", re.compile(r"[1-9]\d%"))
    await screens.count("#hit-chart path[d*='L']", 2)

    for engine in pool.engines.values():
        await engine.close()
    await screens.say("#serving.bad", "Not serving")
    await screens.say("#advice", "No worker is ready.")
    assert await refused(pool, chat(5)) == 503
    await screens.say("#requests", "6")
    await screens.say("#failed", "1")
    await screens.say("#errors", "no worker (1)")
    # As when a sidecar has died with its engine, and both have been given up on.
    fleet.on_message = lambda payload, now: None
    fleet.apply(Goodbye("w0"), 0)
    await screens.say("#workers", "lost")
    await screens.are_readable()

    pool.router._pages.is_stopping = True
    await screens.say("#advice", "The router is stopping.")
    await screens.each(lambda page: page.context.set_offline(True))
    await screens.say("#serving.bad", "No answer")


async def test_no_models_trouble_hides_behind_another(start_pool, screens, tmp_path):
    pools = [
        {"pool": "default"},
        {"pool": "empty", "model": "m-empty"},
        {"pool": "asleep", "model": "m-asleep", "wake-seconds": 600},
        {"pool": "typo", "polcy": "kv"},
    ]
    path = tmp_path / "models.yaml"
    path.write_text(json.dumps({"pools": pools}))
    no_events = {"events": None, "replay": None}
    pool = await start_pool(["w0"], no_events, models_file=path, min_workers=0)
    await screens.open(pool.router.admin_url)
    await screens.say("#serving.bad", "Not serving: 2 of 4 models")
    await screens.say("#advice", "empty: No worker is ready.")
    await screens.say("#advice", "polcy")
    await screens.say("#advice", re.compile("default: No usable KV events come from w0.*--events"))

    waiting = asyncio.create_task(refused(pool, chat(5, model="m-asleep")))
    assert await refused(pool, chat(5, model="m-empty")) == 503
    assert await refused(pool, chat(5, model="nobodys")) == 404
    await screens.say("#pools tr:has-text('m-asleep')", re.compile("Waking.*1 for a worker to st"))
    await screens.say("#pools tr:has-text('m-empty')", "no worker (1)")
    await screens.say("#waiting-why", "1 for a worker to start")
    await screens.say("#unrouted", "bad request (1)")
    await screens.are_readable()

    await screens.each(lambda page: page.click("#pools a:text-is('empty')"))
    await screens.say("#chosen", "pool empty")
    await screens.say("#errors", "no worker (1)")
    waiting.cancel()
    # A link to a pool that has stopped still leads to the others.
    await screens.open(f"{pool.router.admin_url}/?pool=typo")
    await screens.count("#pools a", 3)
