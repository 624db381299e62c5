"""The picker's port: ext_proc and health over gRPC."""

import datetime
from collections.abc import Callable

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kvroute_common.errors import UserError
from kvroute_common.hosts import host_port
from kvroute_router.picker import messages
from kvroute_router.picker.messages import Message
from kvroute_router.picker.pick import Picker, Stream

__all__ = ["Picker", "PickerServer"]

_SERVING, _NOT_SERVING = 1, 2
_OPTIONS = {
    "grpc.so_reuseport": 0,
    # A gateway whose node has died closes nothing, and its requests would keep their leases.
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    # Gateways ping as often as they like.
    "grpc.http2.max_ping_strikes": 0,
}


class PickerServer:
    def __init__(self, picker: Picker, max_requests: int, is_ready: Callable[[], bool]) -> None:
        self._is_ready = is_ready
        process = grpc.stream_stream_rpc_method_handler(
            picker.process, messages.Request.FromString, messages.Response.SerializeToString
        )
        check = grpc.unary_unary_rpc_method_handler(
            self._check, messages.HealthQuery.FromString, messages.Health.SerializeToString
        )
        largest = {"grpc.max_receive_message_length": picker.budget.max_body_bytes + 2**20}
        self._server = grpc.aio.server(
            handlers=[
                grpc.method_handlers_generic_handler(messages.SERVICE, {"Process": process}),
                grpc.method_handlers_generic_handler("grpc.health.v1.Health", {"Check": check}),
            ],
            options=list((_OPTIONS | largest).items()),
            maximum_concurrent_rpcs=max_requests,
        )

    async def start(self, host: str, port: int, has_tls: bool) -> int:
        """Returns the port, which the kernel picks if given 0."""
        address = host_port(host, port)
        try:
            if has_tls:
                credentials = grpc.ssl_server_credentials([_self_signed()])
                port = self._server.add_secure_port(address, credentials)
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise UserError(f"cannot listen on {address}, for --picker-port") from None
        await self._server.start()
        return port

    async def close(self, drain_seconds: float) -> None:
        """Tells gateways to go elsewhere, and gives open requests that long to finish."""
        await self._server.stop(drain_seconds)

    async def _check(self, query: Message, call: "Stream[Message, Message]") -> Message:
        if query.service not in ("", "liveness", "readiness", messages.SERVICE):
            await call.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        is_well = query.service == "liveness" or self._is_ready()
        return messages.Health(status=_SERVING if is_well else _NOT_SERVING)


def _self_signed() -> tuple[bytes, bytes]:
    """A key and its certificate. Gateways expect TLS of a picker, and do not verify it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "kvroute-picker")])
    valid = now - datetime.timedelta(days=1), now + datetime.timedelta(days=3650)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), *valid
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private, builder.sign(key, hashes.SHA256()).public_bytes(pem)
