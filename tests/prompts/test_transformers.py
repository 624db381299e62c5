"""Real models' templates and tokenizers against Transformers itself."""

import json

import pytest

from kvroute_router.base.prompt import PromptError
from kvroute_router.prompts import load_encoder
from kvroute_router.prompts.chat import apply_template
from kvroute_router.prompts.template import ChatTemplate
from support import transformers_reference as reference
from support.prompt_cases import ASK, CALL, COMPLETIONS, SMOL, SYSTEM, TOOL, said, unpack

# The first run installs Transformers.
pytestmark = pytest.mark.timeout(900)

_FUNCTION = CALL["function"] | {"arguments": json.loads(CALL["function"]["arguments"])}
CHATS = [
    {"messages": [ASK]},
    {"messages": [SYSTEM, ASK, said("assistant", " Yes.\n"), said("user", "世界 <b>&'\"")]},
    {"messages": [SYSTEM, ASK], "tools": [TOOL]},
    {
        "messages": [
            ASK,
            said("assistant", "", tool_calls=[CALL | {"function": _FUNCTION}]),
            said("tool", '{"rain": true}', tool_call_id=CALL["id"]),
        ],
        "tools": [TOOL],
    },
    {"messages": [ASK, said("assistant", "Yes.", reasoning_content="Clouds."), ASK]},
    {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": False, "thinking": True}},
    {"messages": [ASK, ASK], "add_generation_prompt": False},
    {
        "messages": [ASK, said("assistant", "It is ")],
        "add_generation_prompt": False,
        "continue_final_message": True,
    },
]
TEMPLATES = [name for names in reference.FAMILIES.values() for name in names]
# Byte-level BPE whose class overrides its file, and WordPiece with start and end tokens.
HUB_TOKENIZERS = [SMOL, "google-bert/bert-base-uncased"]
# The class of a SentencePiece tokenizer overrides its file too, as its settings say.
LLAMA_SETTINGS = {"llama": {}, "legacy": {"legacy": True}, "no-space": {"add_prefix_space": False}}
TEXTS = [
    "a   12\n\n3",
    " lead",
    "<|im_start|>x [SEP] y",
    "世界 🙂 e\u0301\x04\t\r\n",
    "I'LL 1234567",
]
COMPLETION_CASES = [(text, None) for text in TEXTS] + [("a b c d e f", 4)]


def template_job(name, chat):
    arguments = {
        "conversation": chat["messages"],
        "chat_template": reference.template_path(name).read_text(),
        "tokenize": False,
        "tools": chat.get("tools"),
        "add_generation_prompt": chat.get("add_generation_prompt", True),
        "continue_final_message": chat.get("continue_final_message", False),
        **chat.get("chat_template_kwargs", {}),
    }
    return SMOL, "apply_chat_template", arguments


def save_llama_tokenizer(folder, settings):
    special = ["<unk>", "<s>", "[SEP]"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "▁▁"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    model = {"type": "BPE", "byte_fallback": True, "merges": [["▁", "a"], ["▁", "▁"]]}
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": token, "special": True, **flags} for i, token in enumerate(special)
        ],
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": model | {"vocab": {token: i for i, token in enumerate(tokens)}},
    }
    config = {"tokenizer_class": "LlamaTokenizer", "eos_token": "[SEP]", **settings}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return str(folder)


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    sources = {model: model for model in HUB_TOKENIZERS}
    for name, settings in LLAMA_SETTINGS.items():
        sources[name] = save_llama_tokenizer(tmp_path_factory.mktemp(name), settings)
    return {name: load_encoder(source) for name, source in sources.items()}


@pytest.fixture(scope="module")
def expected(encoders):
    jobs = {name: [template_job(name, chat) for chat in CHATS] for name in TEMPLATES}
    for name, encoder in encoders.items():
        model = encoder.files.source
        jobs[name] = [
            (model, "encode", {"text": text, "truncation": bool(limit), "max_length": limit})
            for text, limit in COMPLETION_CASES
        ]
    answers = iter(reference.run([job for group in jobs.values() for job in group]))
    return {name: [next(answers) for _ in group] for name, group in jobs.items()}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_models_template_renders_as_in_transformers(encoders, expected, name):
    text = reference.template_path(name).read_text()
    template = ChatTemplate(text, encoders[SMOL].files.special_tokens)

    def render(chat):
        arguments = chat.get("chat_template_kwargs", {})
        try:
            return apply_template(
                template, chat, chat["messages"], chat.get("tools"), arguments
            ).text
        except PromptError:
            return None

    assert [render(chat) for chat in CHATS] == expected[name]
    assert sum(text is not None for text in expected[name]) >= len(CHATS) // 2


@pytest.mark.parametrize("model", [*HUB_TOKENIZERS, *LLAMA_SETTINGS])
def test_text_is_tokenized_as_in_transformers(encoders, expected, model):
    bodies = [{"prompt": text, "truncate_prompt_tokens": limit} for text, limit in COMPLETION_CASES]
    ours = [unpack(encoders[model].encode(COMPLETIONS, b, "vllm")[0].tokens) for b in bodies]
    assert ours == expected[model]
