"""The router's own errors, as each API's clients read them."""

import json

import pytest
from openai.types.responses import ResponseCreatedEvent, ResponseErrorEvent, ResponseFailedEvent

from kvroute_router.base.errors import ApiError
from kvroute_router.requests import sse
from kvroute_router.requests.apis import StreamState, api_of

MESSAGES, RESPONSES = api_of("/v1/messages"), api_of("/v1/responses")
BUSY = ApiError(429, "queue_timeout", "Busy.", {"retry-after": "7"})


def events(data):
    return [json.loads(payload) for payload in sse.payloads(data)]


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (400, "invalid_request_error"),
        (401, "authentication_error"),
        (404, "not_found_error"),
        (413, "request_too_large"),
        (429, "rate_limit_error"),
        (502, "api_error"),
        (503, "overloaded_error"),
    ],
)
def test_an_error_on_messages_has_one_of_anthropics_types(status, kind):
    body = json.loads(MESSAGES.error_body(ApiError(status, "code", "Why.")))
    assert body == {"type": "error", "error": {"type": kind, "message": "Why.", "code": "code"}}


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "Why.", "type": "BadRequestError"}},
        {"type": "error", "error": {"message": "Why.", "type": "BadRequestError"}},
        {"object": "error", "message": "Why."},
        {"error": "Why."},
        {"detail": "Why."},
    ],
)
def test_an_engines_error_on_messages_is_reshaped_and_keeps_its_message(body):
    reshaped = MESSAGES.engine_error_body(400, json.dumps(body).encode())
    error = json.loads(reshaped)["error"]
    assert (error["type"], error["message"]) == ("invalid_request_error", "Why.")
    assert MESSAGES.engine_error_body(400, reshaped) is reshaped


def test_a_refusal_in_a_messages_stream_is_one_that_clients_try_again():
    (event,) = events(MESSAGES.error_events(BUSY, StreamState()))
    assert event["error"]["type"] == "overloaded_error"


def test_a_responses_stream_that_never_began_is_opened_and_failed():
    created, error, failed = events(RESPONSES.error_events(BUSY, StreamState(model="m")))
    created = ResponseCreatedEvent.model_validate(created)
    error = ResponseErrorEvent.model_validate(error)
    failed = ResponseFailedEvent.model_validate(failed)
    assert [event.sequence_number for event in (created, error, failed)] == [0, 1, 2]
    assert failed.response.id == created.response.id
    assert failed.response.error.code == "rate_limit_exceeded"
    assert failed.response.error.message == "Busy. Please try again in 7s."


@pytest.mark.parametrize(("status", "code"), [(502, "server_error"), (400, "invalid_prompt")])
def test_a_responses_stream_that_breaks_fails_under_its_own_id(status, code):
    data = RESPONSES.error_events(ApiError(status, "code", "Why."), StreamState(5, "resp_1"))
    error, failed = events(data)
    assert (error["sequence_number"], failed["sequence_number"]) == (5, 6)
    assert failed["response"]["id"] == "resp_1"
    assert failed["response"]["error"] == {"code": code, "message": "Why."}
