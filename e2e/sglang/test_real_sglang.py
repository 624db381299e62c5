"""Run with `make e2e-sglang`. The figures that the docs quote are printed."""

import os
from pathlib import Path

import pytest

from harness.engine_checks import EngineChecks, asking, cached_tokens, prompt_tokens, sentence
from harness.real_pool import ADAPTER, MODEL, TOOLS, real_engines, tiny_models
from kvroute_operator.spec import Spec, Worker
from support.prompt_cases import CHAT, MESSAGES, RESPONSES, TOOLS_TEMPLATE

pytestmark = pytest.mark.timeout(3600)

VERSION = os.environ.get("SGLANG_VERSION", "1.0.1")
# What a user would put in `worker.args` for a small CPU engine.
USER_ARGS = """
--device cpu --attention-backend torch_native --dtype float32 --sleep-on-idle
--context-length 4096 --max-total-tokens 65536 --max-running-requests 4 --tool-call-parser hermes
--enable-lora --lora-backend torch_native
"""
ENV = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "PYTHONPATH": f"{Path(__file__).with_name('shim')}:{TOOLS}/sglang/release-{VERSION}",
}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    models = tiny_models("sglang")
    args = (*USER_ARGS.split(), "--lora-paths", f"{ADAPTER}={models}/adapter")
    spec = Spec(
        model=f"{models}/text",
        engine="sglang",
        served_model_name=MODEL,
        chat_template=TOOLS_TEMPLATE.read_text(),
        worker=Worker(gpus=0, args=args),
    )
    with real_engines(tmp_path_factory.mktemp("sglang"), spec, ENV) as pool:
        pool.add_sidecars_and_router()
        yield pool


class TestSglang(EngineChecks):
    block_tokens = 16
    refuses_adapters_on = (RESPONSES,)
    refuses_salts_on = (MESSAGES,) if VERSION.startswith("0.") else ()

    def test_an_extra_key_has_a_cache_of_its_own_that_the_router_predicts(self, pool):
        plain = asking(CHAT, sentence("extra key", 150))
        keyed = plain | {"extra_key": "k"}
        for body in (plain, keyed):
            assert max(pool.held(CHAT, body).values()) < self.block_tokens
            reply, worker = pool.post(pool.url + CHAT, body)
            assert cached_tokens(reply["usage"]) < self.block_tokens
            length = self.whole_blocks(prompt_tokens(reply["usage"]))
            pool.wait_until_held(worker, CHAT, body, length)
