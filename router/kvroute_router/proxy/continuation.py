"""Continuing a broken plain-text stream on another worker, from the text sent so far."""

from typing import Any

import msgspec

from kvroute_common.wire import MALFORMED
from kvroute_router.base import bodies
from kvroute_router.prompts.request import CHAT, COMPLETIONS
from kvroute_router.requests import replies, sse

# With any of these, the rest of the output depends on more than the text so far.
_UNSAFE_FIELDS = (
    *("tools", "functions", "structured_outputs", "structural_tag", "json_schema", "regex", "ebnf"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "use_beam_search"),
    *("echo", "suffix", "return_token_ids", "truncate_prompt_tokens", "kv_transfer_params"),
    *("prompt_token_ids", "input_ids", "prompt_embeds"),
)
_COMPLETIONS_DEFAULT_MAX_TOKENS = 16
# Events are parsed in batches of this size, and a stream that never breaks may need no parsing.
_UNREAD_BYTES = 16 * 1024
_MAX_TEXT_CHARS = 8 << 20


def can_continue(path: str, body: dict[str, Any]) -> bool:
    if (
        any(body.get(name) for name in _UNSAFE_FIELDS)
        or any(body.get(name) not in (None, 1) for name in ("n", "best_of"))
        or body.get("response_format") not in (None, {"type": "text"})
        or body.get("prompt_logprobs") is not None
    ):
        return False
    if path == COMPLETIONS:
        # Log probabilities carry offsets into the text.
        prompt = body.get("prompt")
        single = isinstance(prompt, str) or (
            isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], int)
        )
        return single and body.get("logprobs") is None
    messages = body.get("messages")
    if path != CHAT or not isinstance(messages, list) or not messages:
        return False
    if body.get("continue_final_message"):
        return isinstance(messages[-1], dict) and isinstance(messages[-1].get("content"), str)
    return body.get("add_generation_prompt", True) is True


class Transcript:
    """What a client has been sent of one stream, over all the workers that served it."""

    def __init__(self) -> None:
        self.text = ""
        self.finished = False
        # False once the stream has held anything but text, such as reasoning.
        self.is_plain = True
        self.resumed = False
        self._unread = bytearray()
        self._first_event: dict[str, Any] | None = None
        self._text_events = 0
        self._earlier_tokens = 0

    def record(self, events: bytes) -> None:
        self._unread += events
        if len(self._unread) > _UNREAD_BYTES:
            self.catch_up()

    def catch_up(self) -> None:
        """Brings `text`, `finished` and `is_plain` up to date."""
        events, self._unread = bytes(self._unread), bytearray()
        pieces = [self.text]
        for payload in sse.payloads(events) if self.is_plain else ():
            event = replies.read(payload)
            if self._first_event is None and event.choices:
                self._first_event = _decode_object(payload)
            for choice in event.choices or ():
                piece = choice.delta.pop("content", None) if choice.delta else choice.text
                if piece and isinstance(piece, str):
                    pieces.append(piece)
                    self._text_events += 1
                elif piece:
                    self.is_plain = False
                if choice.delta and choice.has_output:
                    self.is_plain = False
            if event.choices is None and not event.is_last:
                self.is_plain = False
            self.finished = self.finished or event.finishes_choice
        self.text = "".join(pieces)
        self.is_plain = self.is_plain and len(self.text) <= _MAX_TEXT_CHARS

    def remainder(
        self, path: str, body: dict[str, Any], text_ids: list[int] | None
    ) -> dict[str, Any] | None:
        """Changes to the request that ask for the rest, or None if its tokens are used up.

        `text_ids` are the tokens of `text`. They must be known if the prompt is token ids.
        """
        self.resumed = True
        # An event holds at least one token, and more when its engine fell behind.
        sent = self._earlier_tokens = max(self._text_events, len(text_ids or ()))
        if not self.text:
            return {}
        changes: dict[str, Any] = {}
        if path == COMPLETIONS:
            prompt = body["prompt"]
            changes["prompt"] = prompt + (self.text if isinstance(prompt, str) else text_ids)
            body = {"max_tokens": _COMPLETIONS_DEFAULT_MAX_TOKENS, **body}
        else:
            messages = list(body["messages"])
            begun = body.get("continue_final_message")
            last = messages.pop() if begun else {"role": "assistant", "content": ""}
            changes["messages"] = [*messages, {**last, "content": last["content"] + self.text}]
            changes.update(continue_final_message=True, add_generation_prompt=False)
        for name in ("max_tokens", "max_completion_tokens", "min_tokens"):
            if isinstance(body.get(name), int):
                changes[name] = max(0, body[name] - sent)
        if 0 in (changes.get("max_tokens"), changes.get("max_completion_tokens")):
            return None
        return changes

    def adapt(self, events: bytes) -> bytes:
        """A later worker's events, as the first worker would have sent them."""
        adapted = []
        for payload in sse.payloads(events):
            event = _decode_object(payload)
            if event is None or self._first_event is None or "choices" not in event:
                adapted.append(sse.event(payload.replace(b"\n", b" ")))
            elif self._adapt_event(event, self._first_event):
                adapted.append(sse.event(msgspec.json.encode(event)))
        return b"".join(adapted)

    def ending(self) -> bytes:
        """The end of a stream that broke when it had no text left to send."""
        done = sse.event(replies.DONE)
        if self.finished or self._first_event is None:
            return done
        is_chat = "text" not in self._first_event["choices"][0]
        empty: dict[str, Any] = {"delta": {}} if is_chat else {"text": ""}
        choice = {"index": 0, **empty, "finish_reason": "length"}
        event = {**self._first_event, "choices": [choice], "usage": bodies.REMOVE}
        return sse.event(bodies.edit(b"{}", event)) + done

    def _adapt_event(self, event: dict[str, Any], first: dict[str, Any]) -> bool:
        """Returns whether the event still says anything."""
        event.update({name: first[name] for name in ("id", "created") if name in first})
        usage: Any = event.get("usage")
        match usage:
            case {"prompt_tokens": int(prompt), "completion_tokens": int(output)}:
                prompt = max(0, prompt - self._earlier_tokens)
                usage.update(prompt_tokens=prompt, completion_tokens=output + self._earlier_tokens)
                match usage.get("prompt_tokens_details"):
                    case {"cached_tokens": int(cached)} as details:
                        details["cached_tokens"] = min(cached, prompt)
        match event["choices"]:
            case [{"delta": {"role": str()} as delta} as choice]:
                del delta["role"]
                return any(delta.values()) or bool(choice.get("finish_reason"))
        return True


def _decode_object(payload: bytes) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(payload, type=dict[str, Any])
    except MALFORMED:
        return None
