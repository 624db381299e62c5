"""Chat templates, run in a sandbox with the settings and helpers that Transformers gives them."""

import json
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from kvroute_common.errors import UserError
from kvroute_router.base.prompt import PromptError
from kvroute_router.prompts import template_traits

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_POSITIONS = frozenset(("first", "last", "index", "index0"))
_PLAIN_TYPES = (LoopContext, Namespace)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Short cuts for the commonest look-ups, whose checks are most of a render's cost."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_POSITIONS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) is str or type(obj) in _PLAIN_TYPES:
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, it neither escapes HTML nor sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    # The template's message may quote the request.
    raise PromptError("invalid_request", "the chat template refuses this request")


_PLAIN_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals["raise_exception"] = _refuse
_SANDBOX.globals["strftime_now"] = lambda format: datetime.now().strftime(format)


class ChatTemplate:
    def __init__(self, text: str, special_tokens: dict[str, str]) -> None:
        try:
            tree = _SANDBOX.parse(text)
            self._template = _SANDBOX.from_string(text)
        except TemplateSyntaxError as error:
            raise UserError(
                f"the chat template is not valid Jinja: line {error.lineno}: {error.message}"
            ) from error
        except (RecursionError, SyntaxError):
            # Jinja compiles it to Python, which has limits of its own.
            raise UserError("the chat template is nested too deeply") from None
        # Jinja would walk its chain of globals for every render, a third of a short chat's cost.
        self._template.globals = {}
        self._text = text
        self._constants = {**_SANDBOX.globals, **special_tokens}
        self.knows_developer_role = "'developer'" in text or '"developer"' in text
        self.knows_tool_references = "tool_reference" in text
        self.vllm_passes_parts = template_traits.vllm_passes_parts(tree)
        self.sglang_passes_parts = template_traits.sglang_passes_parts(text, tree)

    def render(self, variables: dict[str, Any]) -> str:
        context = self._template.new_context(self._constants | variables, shared=True)
        try:
            return "".join(self._template.root_render_func(context))
        except PromptError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = type(error).__name__
            raise PromptError("template", f"the chat template failed with {cause}") from error

    def try_render(self, roles: tuple[str, ...], **variables: Any) -> str:
        """A trial chat with these roles, or "" if the template will not render it."""
        messages = [{"role": role, "content": "text"} for role in roles]
        try:
            return self.render({"messages": messages, "add_generation_prompt": True, **variables})
        except PromptError:
            return ""

    @cached_property
    def shows_late_system(self) -> bool | None:
        """Whether it shows a system message in mid-chat, or None if it fails on one.

        Engines try this with plain Jinja, so it also fails if it needs a special token or a helper.
        """
        turns = (("system", "t"), ("user", "t"), ("system", "late-system-text"), ("user", "t"))
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            template = _PLAIN_SANDBOX.from_string(self._text)
            text = template.render(messages=messages, add_generation_prompt=False)
        except Exception:
            return None
        return "late-system-text" in text

    @cached_property
    def effort_without_thinking(self) -> str:
        """The effort "none", if the template tells it from the others, and otherwise "low"."""
        off = self.try_render(("user",), reasoning_effort="none", enable_thinking=False)
        others = [
            self.try_render(("user",), reasoning_effort=effort, enable_thinking=True)
            for effort in ("low", "medium", "high", "xhigh", "max")
        ]
        return "none" if off and off not in others else "low"
