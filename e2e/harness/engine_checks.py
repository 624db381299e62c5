"""What must hold on any real engine. A subclass names the engine's traits, and needs a `pool`."""

import random
import subprocess
import sys

import openai

from harness.real_pool import ADAPTER, KEYS, MODEL
from kvroute_router.prompts.builtin import WORDS
from support.agent_cases import ALL_CASES
from support.processes import free_port
from support.prompt_cases import CHAT, COMPLETIONS, MESSAGES, RESPONSES, said

CHATS, TURNS = 20, 5
ENGLISH = WORDS[:400]
UNSALTED, FIRST_TENANT, SECOND_TENANT = KEYS
ROUTES = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)
WRONG_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=UNSALTED, max_retries=0)


def sentence(seed, words):
    return " ".join(random.Random(seed).choices(ENGLISH, k=words))


def chat(url, messages, stream=False):
    """The worker, the answer's text and its usage."""
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    raw = client(url).chat.completions.with_raw_response.create(
        model=MODEL, messages=messages, max_tokens=2, temperature=0, **options
    )
    if stream:
        chunks = list(raw.parse())
        text = "".join(choice.delta.content or "" for c in chunks for choice in c.choices)
        return raw.headers["x-kvroute-worker"], text, chunks[-1].usage.model_dump()
    answer = raw.parse()
    text = answer.choices[0].message.content or ""
    return raw.headers["x-kvroute-worker"], text, answer.usage.model_dump()


def asking(path, question, model=MODEL):
    fields = {
        COMPLETIONS: {"prompt": question, "max_tokens": 6},
        RESPONSES: {"input": question, "max_output_tokens": 6},
    }
    usual = {"messages": [said("user", question)], "max_tokens": 6}
    return {"model": model, "temperature": 0} | fields.get(path, usual)


def text_of(reply):
    if "choices" in reply:
        choice = reply["choices"][0]
        return choice["message"]["content"] if "message" in choice else choice["text"]
    return (reply.get("content") or reply["output"][0]["content"])[0]["text"]


def cached_tokens(usage):
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return details.get("cached_tokens") or usage.get("cache_read_input_tokens") or 0


def prompt_tokens(usage):
    apart = (usage.get(f"cache_{part}_input_tokens") or 0 for part in ("read", "creation"))
    return usage.get("prompt_tokens") or usage["input_tokens"] + sum(apart)


class EngineChecks:
    # The router's, which is a multiple of the engine's.
    block_tokens = 0
    refuses_salts_on = refuses_adapters_on = ()

    def whole_blocks(self, tokens):
        return tokens // self.block_tokens * self.block_tokens

    def converse(self, url, seed):
        """For each later turn, whether it hit all of the turn before. And every usage."""
        histories = [[] for _ in range(CHATS)]
        lengths, found, usages, workers = {}, [], [], set()
        for turn in range(TURNS):
            for number, history in enumerate(histories):
                history.append(
                    said("user", sentence(f"{seed}/{number}/{turn}", 24 if turn else 70))
                )
                worker, text, usage = chat(url, history, stream=number % 2)
                history.append(said("assistant", text))
                if turn:
                    found.append(cached_tokens(usage) > lengths[number] - self.block_tokens)
                lengths[number] = prompt_tokens(usage)
                usages.append(usage)
                workers.add(worker)
        assert workers == {"a", "b"}
        return found, usages

    def test_chats_hit_their_caches_and_the_self_check_agrees(self, pool):
        before = pool.self_checks()
        found, usages = self.converse(pool.url, "chats")
        counts = {key: count - before[key] for key, count in pool.self_checks().items()}
        cached, prompted = sum(map(cached_tokens, usages)), sum(map(prompt_tokens, usages))
        print(f"\n{len(usages)} requests, {cached} of {prompted} prompt tokens cached; {counts}")
        assert all(found)
        for check in ("prompt_length", "cached_tokens"):
            assert counts[check, "disagree"] <= 0.02 * len(usages) < counts[check, "agree"]
        assert counts["blocks_reported", "disagree"] <= 0.01 * len(usages)
        assert pool.admin("/status")["cache_routing"]["ok"]

    def test_every_shape_of_request_has_the_engines_length_and_blocks(self, pool):
        answered = 0
        for name, (path, fields) in ALL_CASES.items():
            body = {"model": MODEL} | fields
            reply, worker = pool.post(pool.url + path, body)
            if not reply.get("usage"):
                continue
            answered += 1
            length = prompt_tokens(reply["usage"])
            assert pool.admin(f"/route?path={path}", body)["prompt_tokens"] == length, name
            pool.wait_until_held(worker, path, body, self.whole_blocks(length))
        print(f"\n{answered} of {len(ALL_CASES)} shapes answered, and all of those matched")
        assert answered > 0.85 * len(ALL_CASES)
        assert pool.admin("/status")["matched_by"]["router"] == 1

    def test_two_tenants_never_share_a_cache_on_any_route(self, pool):
        for path in ROUTES:
            body = asking(path, sentence(f"tenants{path}", 150))
            # Both engines hold the unsalted prompt, so a dropped salt would hit wherever it went.
            for name in pool.engines:
                pool.post(pool.engine_url(name) + path, body)
            for key in (FIRST_TENANT, SECOND_TENANT):
                first, home = pool.post(pool.url + path, body, key)
                if path in self.refuses_salts_on:
                    assert "cannot go to" in first["error"]["message"]
                    continue
                again, worker = pool.post(pool.url + path, body, key)
                # Its salt's earlier prompts began with the same few tokens of the template.
                assert cached_tokens(first["usage"]) < self.block_tokens, path
                assert worker == home
                assert cached_tokens(again["usage"]) > 100, path

    def test_an_adapter_answers_for_itself_on_every_route(self, pool):
        for path in ROUTES:
            question = sentence(f"adapter{path}", 150)
            base, _ = pool.post(pool.url + path, asking(path, question))
            body = asking(path, question, ADAPTER)
            first, home = pool.post(pool.url + path, body)
            if path in self.refuses_adapters_on:
                assert "would answer with the base model" in first["error"]["message"]
                continue
            assert text_of(first) != text_of(base), path
            assert cached_tokens(first["usage"]) < self.block_tokens, path
            pool.wait_until_held(home, path, body, self.whole_blocks(prompt_tokens(first["usage"])))
            again, worker = pool.post(pool.url + path, body)
            assert (worker, text_of(again)) == (home, text_of(first))
            assert cached_tokens(again["usage"]) > 100, path

    def test_later_turns_find_their_cache_through_a_router_with_a_wrong_template(self, pool):
        template, port, admin_port = pool.processes.folder / "wrong.jinja", free_port(), free_port()
        template.write_text(WRONG_TEMPLATE)
        flags = ["--tokenizer", pool.spec.model, "--chat-template", template, "--min-workers", 2]
        ports = ["--port", port, "--admin-port", admin_port]
        router = pool.processes.kvroute("router", *pool.bus, *flags, *ports)
        try:
            router.wait_for_port(port)

            def status():
                return pool.admin("/status", url=f"http://127.0.0.1:{admin_port}")

            pool.wait_for(lambda: status()["ready"], "the second router")
            found, _ = self.converse(f"http://127.0.0.1:{port}", "wrong")
            print(f"\n{sum(found)} of {len(found)} later turns hit; {status()['matched_by']}")
            assert sum(found) >= 0.95 * len(found)
            assert status()["matched_by"]["engine"] > 0.8
            pool.wait_for(
                lambda: status()["cache_routing"]["reason"] == "TemplateMismatch", "the cause"
            )
        finally:
            router.kill()

    def test_the_doctor_finds_nothing_wrong(self, pool):
        template = f"{pool.addresses['a'].files_dir}/chat-template.jinja"
        for arguments in ([pool.admin_url], [pool.engine_url("a"), "--chat-template", template]):
            argv = [sys.executable, "-m", "kvroute", "doctor", *arguments]
            done = subprocess.run(argv, capture_output=True, text=True)
            print(f"\n{done.stdout}")
            assert done.returncode == 0, done.stderr
            assert "ok      tokens" in done.stdout
