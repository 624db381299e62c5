"""`--picker-port` on a whole router."""

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvroute.local_pool import local_pool
from kvroute_common.errors import UserError
from kvroute_router.config import RouterConfig
from kvroute_router.picker.messages import SERVICE


def router(**settings):
    return local_pool(RouterConfig(port=0, admin_port=0, tokenizer="builtin", **settings), [])


@pytest.mark.parametrize("min_workers", [0, 1])
async def test_health_follows_readiness(min_workers):
    async with router(picker_port=0, picker_tls=False, min_workers=min_workers) as running:
        if not min_workers:
            await running.wait_until_ready()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{running.picker_port}") as channel:
            for service in ("liveness", "readiness", SERVICE):
                answer = await HealthStub(channel).Check(HealthCheckRequest(service=service))
                is_serving = answer.status == HealthCheckResponse.SERVING
                assert is_serving == (service == "liveness" or not min_workers)


async def test_a_port_that_is_taken_is_named():
    async with router(picker_port=0) as first:
        with pytest.RaisesGroup(
            pytest.RaisesExc(UserError, match="--picker-port"), flatten_subgroups=True
        ):
            async with router(picker_port=first.picker_port):
                pass
