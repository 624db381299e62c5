"""One real vLLM worker as two nodes on loopback, started with the operator's arguments."""

import json
import random
import urllib.request

import pytest

from harness.real_pool import CPU_ENV, MODEL, TOOLS, VLLM_ARGS, VLLM_ENV, real_engines, tiny_models
from kvroute_operator.engines import Addresses, launcher
from kvroute_operator.spec import Spec, Worker
from kvroute_router.prompts.builtin import WORDS
from support.processes import free_port
from support.prompt_cases import TOOLS_TEMPLATE

pytestmark = pytest.mark.timeout(3600)

HOSTS = "127.0.0.1", "127.0.0.2"


def start_node(pool, at, rank):
    def filled(text):
        """As the kubelet does."""
        return text.replace("$(POD_IP)", HOSTS[rank]).replace("$(NODE_RANK)", str(rank))

    launch = launcher(pool.spec, "both", at, follows=rank > 0).launch()
    for file, text in launch.files.items():
        (pool.processes.folder / file).write_text(text)
    argv = ["setsid", TOOLS / "vllm/bin/vllm", *launch.command[1:], *map(filled, launch.args)]
    env = CPU_ENV | VLLM_ENV | {name: filled(text) for name, text in launch.env.items()}
    return pool.processes.spawn(f"node-{rank}", argv, env)


@pytest.fixture
def pool(tmp_path):
    args = tuple(f"{VLLM_ARGS} --max-model-len 1024".split())
    spec = Spec(
        model=str(tiny_models("vllm") / "text"),
        served_model_name=MODEL,
        chat_template=TOOLS_TEMPLATE.read_text(),
        worker=Worker(gpus=0, nodes=2, data_parallel=2, args=args, store_responses=True),
    )
    events, replay = (f"tcp://127.0.0.1:{free_port(2)}" for _ in range(2))
    at = Addresses(HOSTS[0], free_port(), events, replay, str(tmp_path), HOSTS, free_port())
    with real_engines(tmp_path, spec, VLLM_ENV, names="") as pool:
        pool.engines["wide"], pool.addresses["wide"] = start_node(pool, at, 0), at
        follower = start_node(pool, at, 1)
        try:
            pool.add_sidecars_and_router()
            yield pool
        finally:
            pool.engines["follower"] = follower


def send_to_rank(pool, rank, body):
    headers = {"Content-Type": "application/json", "x-data-parallel-rank": str(rank)}
    url = f"{pool.engine_url('wide')}/v1/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    urllib.request.urlopen(request, timeout=600).close()


def test_it_serves_and_every_ranks_cache_is_followed(pool):
    for rank in range(2):
        prompt = " ".join(random.Random(rank).choices(WORDS[:400], k=150))
        body = {"model": MODEL, "prompt": prompt, "max_tokens": 2}

        def holders(body=body):
            found = pool.admin("/route?path=/v1/completions", body)["candidates"]
            return {
                each["dp_rank"]: each["cached_tokens"] for each in found if each["cached_tokens"]
            }

        send_to_rank(pool, rank, body)
        pool.wait_for(holders, f"the events of rank {rank}", 30)
        predicted = holders()
        answer, _ = pool.post(f"{pool.url}/v1/completions", body)
        assert predicted == {rank: answer["usage"]["prompt_tokens_details"]["cached_tokens"]}
