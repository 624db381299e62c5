"""The check that most tests end with: conversations return to their caches."""

from itertools import cycle

from harness.client import cached_share, new_chat


def assert_chats_hit_their_caches(client, model, chats=4, turns=2, urls=None):
    """Each turn goes to the next of `urls`. Returns the workers that served the chats."""
    homes = set()
    for _ in range(chats):
        route = cycle(urls or [model.url])
        messages = new_chat()
        reply = client.chat(model, messages, next(route))
        home = reply["worker"]
        assert cached_share(reply) < 0.2, reply
        for _ in range(turns - 1):
            model.wait_until_indexed(messages, home)
            messages += [{"role": "assistant", "content": reply["text"]}, *new_chat(words=20)]
            reply = client.chat(model, messages, next(route))
            assert reply["worker"] == home, reply
            assert cached_share(reply) > 0.75, reply
        homes.add(home)
    return homes
