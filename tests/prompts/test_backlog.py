import asyncio
import threading
import weakref

from kvroute_router.prompts.backlog import Backlog
from support.proxied import HELLO, Proxied
from support.scripted import answer


async def test_short_and_urgent_work_goes_first_and_abandoned_work_is_dropped():
    backlog, has_begun, may_go, order = Backlog(), threading.Event(), threading.Event(), []

    def job(name, mib, priority=0):
        return asyncio.create_task(backlog.run(lambda: order.append(name), mib << 20, priority))

    blocker = asyncio.create_task(backlog.run(lambda: has_begun.set() or may_go.wait(60), 0))
    await asyncio.to_thread(has_begun.wait, 60)
    body = {"a body"}
    jobs = [job("long", 60), job("short", 0), job("urgent", 60, 100)]
    abandoned, body = job(body, 0), weakref.ref(body)
    await asyncio.sleep(0)
    abandoned.cancel()
    await asyncio.wait([abandoned])
    del abandoned
    assert body() is None
    may_go.set()
    await asyncio.gather(blocker, *jobs)
    assert order == ["urgent", "short", "long"]
    backlog.close()


async def test_text_far_beyond_the_context_is_not_tokenized_and_an_image_is_no_text():
    def chat(*parts):
        return {**HELLO, "messages": [{"role": "user", "content": list(parts)}]}

    text = {"type": "text", "text": "ACGT" * 100_000}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + text["text"]}}
    async with Proxied() as proxy:
        await proxy.start()
        await proxy.add(answer, max_model_len=8192)
        for body, fallbacks in ((chat(image), 0), (chat(text), 1)):
            assert (await proxy.post(body)).status == 200
            assert proxy.metric("fallbacks_total", reason="too_long") == fallbacks
        await proxy.add(answer, max_model_len=262_144)
        await proxy.post(chat(text))
        assert proxy.metric("fallbacks_total", reason="too_long") == 1
        assert proxy.metric("self_checks_total", check="tokenized") == 2
