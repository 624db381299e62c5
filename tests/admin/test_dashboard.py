"""The dashboard in a real Chromium."""

import json

import pytest
from playwright.async_api import async_playwright, expect

from support.pool import chat
from support.processes import find_program

MARKUP = "<img src=x onerror=alert(1)>"
WAIT = {"timeout": 30_000}


@pytest.fixture
async def page():
    chromium = find_program("chromium", "sudo apt-get install chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        yield await browser.new_page()
        await browser.close()


async def test_it_shows_the_pool_and_explains_a_request(start_pool, page):
    pool = await start_pool([MARKUP, "w1"], engine={"model": "<b>m</b>"})
    fetched, errors = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", errors.append)
    body = chat(400, model="<b>m</b>", stream=True)
    for _ in range(2):
        await pool.send(body)

    await page.goto(pool.router.admin_url)
    await expect(page.locator("#health")).to_have_text("Cache routing is exact", **WAIT)
    await expect(page.locator("#workers td:first-child")).to_have_text([MARKUP, "w1"])
    await expect(page.locator("#pool")).to_contain_text("<b>m</b>")
    await expect(page.locator("#ttft-chart path[d*='L']")).to_have_count(2, **WAIT)
    assert await page.locator("img, b").count() == 0
    question = body["messages"][0]["content"]
    assert question[:30] not in await page.content()
    assert question[:30] not in json.dumps(await pool.admin("/dashboard/state"))

    home = (await pool.admin("/route", body))["worker"]
    await page.fill("#request", json.dumps(body))
    await page.click("button")
    await expect(page.locator("#verdict")).to_contain_text(f"To {home}, because", **WAIT)
    await expect(page.locator("#candidates .chosen td").first).to_have_text(home)

    await page.fill("#request", "{not json")
    await page.click("button")
    await expect(page.locator("#verdict")).to_contain_text("JSON", **WAIT)
    assert errors == []
    assert all(url.startswith(pool.router.admin_url) for url in fetched)
