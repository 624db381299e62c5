"""Finds and reads a model's tokenizer and chat templates: builtin, in a folder or on the hub."""

import codecs
import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kvroute_common.errors import UserError
from kvroute_router.prompts import builtin

BOM = "\ufeff"
MAX_FILE_BYTES = 256 * 2**20

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./:@+-]+)?")
_HUB_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "params.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
# Engines have code of their own for this model's Harmony format, and no flag turns it off.
HARMONY_MODEL = "gpt_oss"
# vLLM renders these models' chats with Python code, whatever template they ship.
_CODE_RENDERED = ("deepseek_v32", "deepseek_v4", "kimi_k3", "inkling")
# And these too, where the model has Mistral's own params.json.
_MISTRAL = ("mistral", "ministral", "mixtral")


class HubUnreachableError(UserError):
    """Trying again later may work."""


class NoLocalTokenizerError(UserError):
    """The model exists, but only an engine can run its tokenizer."""


@dataclass(frozen=True)
class ModelFiles:
    source: str
    tokenizer_json: str
    # By name: "default", and sometimes "tool_use".
    templates: dict[str, str]
    tokenizer_config: dict[str, Any] = field(default_factory=dict)
    model_type: str = ""
    vllm_ignores_template: bool = False

    @property
    def special_tokens(self) -> dict[str, str]:
        """The variables, such as `bos_token`, that Transformers gives every template."""
        extra = self.tokenizer_config.get("extra_special_tokens")
        named = self.tokenizer_config | (extra if isinstance(extra, dict) else {})
        tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in named.items()
            if name.endswith("_token")
        }
        return {name: token for name, token in tokens.items() if isinstance(token, str)}


def read_text(path: Path) -> str:
    """Keeps a UTF-8 byte order mark, because an engine would put it in the prompt."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_utf16 else "utf-8").replace("\r\n", "\n")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text") from error


def read_template(path: Path) -> str:
    text = read_text(path)
    if not text.removeprefix(BOM).strip():
        raise UserError(f"the chat template {path} is empty")
    return text


def _read_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path).removeprefix(BOM))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object")
    return value


def _model_templates(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """Template files win over the processor's template, which wins over the tokenizer's."""
    stored = _read_object(folder / "chat_template.json").get("chat_template")
    stored = stored or tokenizer_config.get("chat_template") or {}
    if isinstance(stored, list):
        stored = {e.get("name"): e.get("template") for e in stored if isinstance(e, dict)}
    elif not isinstance(stored, dict):
        stored = {"default": stored}
    paths = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    in_files = {name: read_text(path) for name, path in paths.items() if path.exists()}
    return in_files or {name: stored[name] for name in paths if isinstance(stored.get(name), str)}


def _download(model_id: str) -> Path:
    # Imported here: it takes longer than all the rest of a router's start.
    from huggingface_hub import errors, snapshot_download, utils

    utils.disable_progress_bars()  # type: ignore[attr-defined]
    name, _, revision = model_id.partition("@")
    try:
        return Path(
            snapshot_download(
                name, revision=revision or None, allow_patterns=_HUB_FILES, etag_timeout=10
            )
        )
    except errors.RevisionNotFoundError as error:
        raise UserError(f"the hub's {name!r} has no revision {revision!r}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"the tokenizer {model_id!r} is neither a folder nor a model that the hub will serve; "
            "check the name, and set HF_TOKEN if the model is private or gated"
        ) from error
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise HubUnreachableError(
            f"the tokenizer {model_id!r} is not a folder, and downloading it from the hub failed "
            f"({type(error).__name__})"
        ) from error


def is_hub_id(source: str) -> bool:
    return source != "builtin" and bool(_HUB_ID.fullmatch(source)) and not Path(source).exists()


def _read_model(source: str) -> ModelFiles:
    if source == "builtin":
        return ModelFiles(source, builtin.tokenizer_json(), {"default": builtin.chat_template()})
    folder = _download(source) if is_hub_id(source) else Path(source).expanduser()
    tokenizer_file = folder / "tokenizer.json"
    if folder.is_file():
        folder, tokenizer_file = folder.parent, folder
    if not source or not folder.is_dir():
        raise UserError(f"the tokenizer folder {source!r} does not exist")
    config = _read_object(folder / "special_tokens_map.json")
    config |= _read_object(folder / "tokenizer_config.json")
    model_type = str(_read_object(folder / "config.json").get("model_type", ""))
    if not tokenizer_file.exists():
        is_model = config or model_type or (folder / "params.json").exists()
        raise (NoLocalTokenizerError if is_model else UserError)(f"{source} has no tokenizer.json")
    in_mistral_format = model_type.startswith(_MISTRAL) and (folder / "params.json").exists()
    return ModelFiles(
        source,
        read_text(tokenizer_file).removeprefix(BOM),
        _model_templates(folder, config),
        config,
        model_type,
        vllm_ignores_template=in_mistral_format or model_type.startswith(_CODE_RENDERED),
    )


def read_model_files(source: str, chat_template: Path | None) -> ModelFiles:
    if chat_template is None:
        return _read_model(source)
    templates = {"default": read_template(chat_template)}
    return replace(_read_model(source), templates=templates, vllm_ignores_template=False)
