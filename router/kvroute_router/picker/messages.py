"""The part of Envoy's ext_proc protocol that a picker uses.

The messages are declared here, with Envoy's field numbers, because the package that has them all
overwrites files of OpenTelemetry's. Protobuf skips the fields that are left out.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
DESTINATION = "x-gateway-destination-endpoint"
# The values of BodySendMode that a picker can work with.
NO_BODY, FULL_DUPLEX_STREAMED = 0, 4
# Envoy's buffer for one message is 64 KiB.
MAX_PIECE_BYTES = 62_000

_PACKAGE = "kvroute.ext_proc"
_OVERWRITE = 2
_Field = descriptor_pb2.FieldDescriptorProto
# Each field is "number type name". A type that ends in * repeats, and one that ends in ? belongs
# to the message's oneof, `kind`.
_MESSAGES = {
    "Header": "1 string key, 2 bytes value, 3 bytes raw_value",
    "HeaderMap": "1 Header* headers",
    "Headers": "1 HeaderMap headers, 3 bool end_of_stream",
    "Body": "1 bytes body, 2 bool end_of_stream",
    "Trailers": "",
    "Namespace": "1 string key, 2 Struct value",
    "Metadata": "1 Namespace* filter_metadata",
    "Modes": "1 int32 request_body_mode, 2 int32 response_body_mode",
    "Request": "2 Headers? request_headers, 3 Headers? response_headers, 4 Body? request_body, "
    "5 Body? response_body, 6 Trailers? request_trailers, 7 Trailers? response_trailers, "
    "8 Metadata metadata_context, 11 Modes protocol_config",
    "HeaderOption": "1 Header header, 3 int32 append_action",
    "HeaderMutation": "1 HeaderOption* set_headers, 2 string* remove_headers",
    "BodyMutation": "3 Body streamed_response",
    "Changes": "2 HeaderMutation header_mutation, 3 BodyMutation body_mutation",
    "Reply": "1 Changes response",
    "Status": "1 int32 code",
    "Immediate": "1 Status status, 2 HeaderMutation headers, 3 bytes body",
    "Response": "1 Reply? request_headers, 2 Reply? response_headers, 3 Reply? request_body, "
    "4 Reply? response_body, 5 Trailers? request_trailers, 6 Trailers? response_trailers, "
    "7 Immediate? immediate_response, 8 Struct dynamic_metadata",
    # These two are gRPC's own.
    "HealthQuery": "1 string service",
    "Health": "1 int32 status",
}

# Protobuf makes the classes at run time, so they have no static type.
Message = Any


def _declare() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(
        name="kvroute/ext_proc.proto",
        package=_PACKAGE,
        syntax="proto3",
        dependency=[struct_pb2.DESCRIPTOR.name],
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name, oneof_decl=[{"name": "kind"}] * ("?" in fields))
        for number, marked, field_name in map(str.split, filter(None, fields.split(","))):
            field, kind = message.field.add(name=field_name, number=int(number)), marked.strip("*?")
            field.label = _Field.LABEL_REPEATED if "*" in marked else _Field.LABEL_OPTIONAL
            if "?" in marked:
                field.oneof_index = 0
            if kind.islower():
                field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type = _Field.TYPE_MESSAGE
                field.type_name = f".{_PACKAGE if kind in _MESSAGES else 'google.protobuf'}.{kind}"
    pool: descriptor_pool.DescriptorPool = descriptor_pool.Default()
    pool.Add(file)
    return pool


_pool = _declare()


def _class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"{_PACKAGE}.{name}"))


Request, Response, HealthQuery, Health = map(
    _class, ("Request", "Response", "HealthQuery", "Health")
)


def has_usable_modes(first: Message) -> bool:
    """A gateway that does not state its modes is taken on trust."""
    modes = first.protocol_config
    is_streamed = modes.request_body_mode == FULL_DUPLEX_STREAMED
    is_usable = is_streamed and modes.response_body_mode in (NO_BODY, FULL_DUPLEX_STREAMED)
    return bool(first.HasField("request_headers") and (is_usable or not _states_modes(first)))


def shows_reply_body(first: Message) -> bool:
    return not _states_modes(first) or first.protocol_config.response_body_mode != NO_BODY


def _states_modes(first: Message) -> bool:
    return bool(first.HasField("protocol_config"))


def read_headers(headers: Message) -> dict[str, str]:
    """Envoy gives names in lower case. Of a name that repeats, the first value counts."""
    return {
        each.key: (each.raw_value or each.value).decode(errors="surrogateescape")
        for each in reversed(headers.headers.headers)
    }


def read_subset(request: Message) -> frozenset[str] | None:
    """The only addresses that the gateway allows, if it says."""
    for namespace in request.metadata_context.filter_metadata:
        if namespace.key == "envoy.lb.subset_hint" and f"{DESTINATION}-subset" in namespace.value:
            hint = namespace.value[f"{DESTINATION}-subset"]
            listed = hint if isinstance(hint, struct_pb2.ListValue) else str(hint).split(",")
            return frozenset(str(address).strip() for address in listed)
    return None


def _mutation(headers: Mapping[str, str], removed: Iterable[str] = ()) -> dict[str, object]:
    options = [
        {"header": {"key": name, "raw_value": value.encode()}, "append_action": _OVERWRITE}
        for name, value in headers.items()
    ]
    return {"set_headers": options, "remove_headers": set(removed) - set(headers)}


def choice(address: str, headers: Mapping[str, str], removed: Iterable[str]) -> Message:
    """Gateways differ in whether they read the header or the metadata."""
    changes = {"header_mutation": _mutation({**headers, DESTINATION: address}, removed)}
    response = Response(request_headers={"response": changes})
    response.dynamic_metadata.update({"envoy.lb": {DESTINATION: address}})
    return response


def reply_head(headers: Mapping[str, str]) -> Message:
    return Response(response_headers={"response": {"header_mutation": _mutation(headers)}})


def pieces(kind: str, body: bytes, is_last: bool) -> Iterator[Message]:
    """Hands back a part of the `request_body` or the `response_body`. Envoy keeps no copy."""
    for start in range(0, len(body) or 1, MAX_PIECE_BYTES):
        response, end = Response(), start + MAX_PIECE_BYTES
        piece = getattr(response, kind).response.body_mutation.streamed_response
        piece.body, piece.end_of_stream = body[start:end], is_last and end >= len(body)
        yield response


def trailers(kind: str) -> Message:
    return Response(**{kind: {}})


def immediate(status: int, headers: Mapping[str, str], json: bytes) -> Message:
    """The gateway sends this to the client, and asks no worker."""
    mutation = _mutation({"content-type": "application/json", **headers})
    answer = {"status": {"code": status}, "headers": mutation, "body": json}
    return Response(immediate_response=answer)
