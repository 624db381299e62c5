import codecs
import json

import pytest

from kvroute_common.errors import UserError
from kvroute_router.base.prompt import PromptError
from kvroute_router.prompts import builtin, load_encoder
from support.prompt_cases import ASK, CHAT, TOOL, unpack

TEMPLATE = "é{% for m in messages %}\n{{ m.content }}\n{% endfor %}\n"


def rendered(encoder, **fields):
    (prompt,) = encoder.encode(CHAT, {"messages": [ASK], **fields}, "vllm")
    return encoder.decode(unpack(prompt.tokens))


SAVED_AS = {
    "clean": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_files_read_the_same_however_they_were_saved(model_folder, tmp_path, save):
    config = json.dumps({"chat_template": TEMPLATE}, indent=1)
    folder = model_folder(
        {"tokenizer.json": save(builtin.tokenizer_json()), "tokenizer_config.json": save(config)}
    )
    (tmp_path / "mine.jinja").write_bytes(save(TEMPLATE))
    assert rendered(load_encoder(folder)) == "éIs it raining?\n"
    assert rendered(load_encoder("builtin", tmp_path / "mine.jinja")) == "éIs it raining?\n"


def test_the_template_is_found_in_the_engines_order(model_folder, tmp_path):
    files = {"tokenizer_config.json": {"chat_template": "tokenizer"}}
    assert rendered(load_encoder(model_folder(files))) == "tokenizer"
    files["chat_template.json"] = {"chat_template": "processor"}
    assert rendered(load_encoder(model_folder(files))) == "processor"
    files["chat_template.jinja"] = "file"
    assert rendered(load_encoder(model_folder(files))) == "file"
    (tmp_path / "mine.jinja").write_text("flag")
    assert rendered(load_encoder(model_folder(files), tmp_path / "mine.jinja")) == "flag"


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "default", "additional_chat_templates/tool_use.jinja": "tool_use"},
        {
            "tokenizer_config.json": {
                "chat_template": [{"name": n, "template": n} for n in ("tool_use", "default")]
            }
        },
    ],
)
def test_tools_select_the_tool_use_template(model_folder, files):
    encoder = load_encoder(model_folder(files))
    assert (rendered(encoder), rendered(encoder, tools=[TOOL])) == ("default", "tool_use")


def test_special_tokens_reach_the_template_and_the_tokenizer(model_folder, encoder):
    config = {
        "chat_template": "{{ bos_token }}{{ eos_token }}",
        "bos_token": {"content": "<new>"},
        "added_tokens_decoder": {str(encoder.vocab_size): {"content": "<new>", "special": True}},
    }
    folder = model_folder(
        {"tokenizer_config.json": config, "special_tokens_map.json": {"eos_token": "<|end|>"}}
    )
    (prompt,) = load_encoder(folder).encode(CHAT, {"messages": [ASK]}, "vllm")
    assert unpack(prompt.tokens) == [encoder.vocab_size, builtin.SPECIAL_TOKENS.index("<|end|>")]


def test_truncation_saved_in_the_tokenizer_file_is_ignored(model_folder):
    cut = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    spec = json.loads(builtin.tokenizer_json()) | {"truncation": cut}
    encoder = load_encoder(model_folder({"tokenizer.json": spec}))
    assert len(unpack(encoder.encode_text(" a" * 9))) == 9


def test_a_model_with_no_template_still_tokenizes_text(model_folder, encoder):
    bare = load_encoder(model_folder({}))
    assert bare.encode_text("a") == encoder.encode_text("a")
    with pytest.raises(PromptError, match="no chat template"):
        rendered(bare)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer.json": None}, "has no tokenizer.json"),
        ({"tokenizer.json": ""}, "cannot load the tokenizer"),
        ({"tokenizer.json": '{"model": {"type": "BPE", "voc'}, "cannot load the tokenizer"),
        ({"tokenizer.json": b"\xff\x00"}, "not UTF-8"),
        ({"tokenizer_config.json": "{"}, "tokenizer_config.json is not valid JSON"),
        ({"tokenizer_config.json": []}, "must hold a JSON object"),
        ({"chat_template.jinja": "a\n{% for %}"}, "not valid Jinja: line 2"),
        ({"chat_template.jinja": "{{ 1 | no_such_filter }}"}, "no_such_filter"),
        ({"chat_template.jinja": f"{{{{ {'[' * 400}{']' * 400} }}}}"}, "nested too deeply"),
        ({"chat_template.jinja": "{% for a in b %}" * 30 + "{% endfor %}" * 30}, "too deeply"),
    ],
)
def test_a_broken_file_is_named(model_folder, files, cause):
    with pytest.raises(UserError, match=cause):
        load_encoder(model_folder(files))


def test_a_missing_folder_or_template_is_named(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        load_encoder(str(tmp_path / "absent"))
    with pytest.raises(UserError, match="No such file"):
        load_encoder("builtin", tmp_path / "absent.jinja")
    (tmp_path / "empty.jinja").write_text("\n")
    with pytest.raises(UserError, match="is empty"):
        load_encoder("builtin", tmp_path / "empty.jinja")


@pytest.mark.parametrize("revision", [None, "v2", "refs/pr/7"])
def test_a_hub_id_may_name_a_revision(model_folder, monkeypatch, revision):
    asked = []

    def download(name, revision, **_):
        asked.append((name, revision))
        return model_folder({})

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    load_encoder("org/model" + (f"@{revision}" if revision else ""))
    assert asked == [("org/model", revision)]
