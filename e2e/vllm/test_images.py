"""A conversation with images on a real vLLM, whose hits the router must predict past them."""

import base64
import random
import struct
from pathlib import Path

import pytest

from harness.engine_checks import cached_tokens, prompt_tokens, sentence
from harness.real_pool import MODEL, TOOLS, VLLM_ARGS, VLLM_ENV, real_engines, tiny_models
from kvroute_operator.spec import Spec, Worker
from support.prompt_cases import CHAT, MESSAGES, RESPONSES, said, texts

pytestmark = pytest.mark.timeout(3600)

BLOCK_TOKENS, SIDE_PIXELS = 32, 16
ENV = VLLM_ENV | {"PYTHONPATH": f"{Path(__file__).with_name('shim')}:{TOOLS}/vllm/vision"}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    args = (*VLLM_ARGS.split(), "--max-model-len", "4096")
    spec = Spec(
        model=f"{tiny_models('vllm')}/vision",
        served_model_name=MODEL,
        chat_template=TEMPLATE,
        worker=Worker(gpus=0, args=args),
    )
    with real_engines(tmp_path_factory.mktemp("images"), spec, ENV, "a") as pool:
        pool.add_sidecars_and_router()
        yield pool


def picture(path, seed):
    """A bitmap of noise."""
    pixels = random.Random(seed).randbytes(3 * SIDE_PIXELS**2)
    header = struct.pack("<2sI4xIIHHHH", b"BM", 26 + len(pixels), 26, 12, *[SIDE_PIXELS] * 2, 1, 24)
    data = base64.b64encode(header + pixels).decode()
    url = f"data:image/bmp;base64,{data}"
    return {
        # The same name for every image must not make them one.
        CHAT: {"type": "image_url", "image_url": {"url": url}, "uuid": "logo"},
        RESPONSES: {"type": "input_image", "image_url": url, "detail": "auto"},
        MESSAGES: {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/bmp", "data": data},
        },
    }[path]


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_hits_are_predicted_exactly_past_images(pool, path):
    field, limit = (
        ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
    )
    kind = "input_text" if path == RESPONSES else "text"
    # The conversations have the same words, and differ only in their images.
    for conversation in range(3):
        history, before = [], 0
        for turn in range(3):
            image = picture(path, f"{path}/{conversation}/{turn}")
            history.append(said("user", [image, *texts(sentence(turn, 60), kind=kind)]))
            body = {"model": MODEL, field: history, limit: 1}
            predicted = pool.held(path, body)["a"]
            usage = pool.post(pool.url + path, body)[0]["usage"]
            assert predicted == cached_tokens(usage) == before
            assert pool.admin(f"/route?path={path}", body)["prompt_tokens"] == prompt_tokens(usage)
            before = prompt_tokens(usage) // BLOCK_TOKENS * BLOCK_TOKENS
            pool.wait_until_held("a", path, body, before)
            history.append(said("assistant", "Yes."))
    assert pool.admin("/status")["matched_by"]["router"] == 1
