"""One request to an inference route, checked."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from kvroute_mocker.errors import ApiError, Json, convert, invalid

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"

MAX_CHOICES = 128
_PROMPT_FIELDS = {
    CHAT: "messages",
    COMPLETIONS: "prompt",
    EMBEDDINGS: "input",
    RESPONSES: "input",
    MESSAGES: "messages",
}

Positive = Annotated[int, msgspec.Meta(ge=1)]
Text = Annotated[str, msgspec.Meta(min_length=1)]


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Options(msgspec.Struct):
    """The fields that change what a mocker does. Sampling parameters do not."""

    model: str | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHOICES)] | None = 1
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    max_output_tokens: Positive | None = None
    ignore_eos: bool | None = False
    stop: Text | list[Text] | None = None
    stop_sequences: list[Text] | None = None
    cache_salt: str | None = None
    return_token_ids: bool | None = False
    tools: list[Json] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    previous_response_id: str | None = None
    store: bool | None = True
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: Annotated[int, msgspec.Meta(ge=1, le=8192)] | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens or self.max_output_tokens

    @property
    def stop_strings(self) -> list[str]:
        stop = self.stop or self.stop_sequences or []
        return [stop] if isinstance(stop, str) else stop


class _Schema(msgspec.Struct):
    properties: Json = {}
    required: list[str] = []


class Tool(msgspec.Struct):
    name: str
    parameters: _Schema | None = None
    input_schema: _Schema | None = None

    @property
    def schema(self) -> Json:
        return msgspec.structs.asdict(self.parameters or self.input_schema or _Schema())


@dataclass
class Call:
    http: web.Request
    path: str
    body: Json
    options: Options
    # The tool that `tool_choice` demands.
    tool: Tool | None
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    created: int = field(default_factory=lambda: int(time.time()))


async def read_body(http: web.Request) -> Json:
    try:
        body = msgspec.json.decode(await http.read())
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid(f"JSON decode error: {error}", "body") from error
    if not isinstance(body, dict):
        raise invalid("the body must be a JSON object", "body")
    return body


def parse_call(http: web.Request, path: str, body: Json) -> Call:
    if body.get(_PROMPT_FIELDS[path]) is None:
        raise invalid("Field required", f"body.{_PROMPT_FIELDS[path]}")
    options = convert(body, Options)
    if options.stream_options and not options.stream:
        message = "Stream options can only be defined when `stream=True`."
        raise ApiError(400, f"{message} (parameter=stream_options)", "stream_options")
    return Call(http, path, body, options, _demanded_tool(options))


def _demanded_tool(options: Options) -> Tool | None:
    choice: Any = options.tool_choice
    if isinstance(choice, dict):
        # Chat nests the name, while the Responses and Messages APIs do not.
        named = choice.get("function", choice)
        name = named.get("name") if isinstance(named, dict) else None
        if name is None and choice.get("type") != "any":
            return None
    elif choice == "required":
        name = None
    else:
        return None
    for entry in options.tools or ():
        tool = convert(entry.get("function", entry), Tool)
        if name in (None, tool.name):
            return tool
    raise ApiError(400, "`tool_choice` does not match any of the given `tools`.", "tool_choice")
