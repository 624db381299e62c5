"""Each router, with its defaults, in front of the same workers."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from benchmarks.peers import SCRIPTS
from benchmarks.rig.load import MODEL, Client
from benchmarks.rig.processes import Rig, find_program
from benchmarks.rig.workers import BLOCK_SIZE, Engine

POOL = "bench"
VLLM_ROUTER = "vllm-router kv_aware"
TUNED_DYNAMO = "tuned Dynamo"


class Router(NamedTuple):
    pid: int
    client: Client
    admin_url: str = ""
    # Clients of the pool's other routers.
    replicas: Sequence[Client] = ()


Start = Callable[[Rig, Sequence[Engine]], Awaitable[Router]]


async def _serving(rig: Rig, pid: int, port: int, admin_url: str = "") -> Router:
    client = Client(rig.http, f"http://127.0.0.1:{port}")
    await rig.until(client.serves, "the router's first answer")
    return Router(pid, client, admin_url)


async def start_sidecar(rig: Rig, nats: str, name: str, engine: Engine) -> int:
    port = rig.free_port()
    pid = rig.spawn_module(
        name,
        "kvroute",
        *("sidecar", "--nats", nats, "--pool", POOL, "--worker-id", name, "--port", port),
        *("--engine", "vllm", "--engine-url", engine.url, "--events", engine.events),
        *(("--replay", engine.replay) if engine.replay else ()),
    )
    await rig.until_up(f"http://127.0.0.1:{port}/healthz")
    return pid


async def start_router(
    rig: Rig, nats: str, min_workers: int, probe_port: int = 0, flags: Sequence[object] = ()
) -> Router:
    """Returns once it is ready. With a `probe_port` it runs under probe.py."""
    port, admin_port = rig.free_port(), rig.free_port()
    admin_url = f"http://127.0.0.1:{admin_port}"
    module, *probe = ("benchmarks.rig.probe", str(probe_port)) if probe_port else ("kvroute",)
    pid = rig.spawn_module(
        f"router-{port}",
        module,
        *(*probe, "router", "--nats", nats, "--pool", POOL, "--tokenizer", rig.peers.model),
        *("--port", port, "--admin-port", admin_port, "--min-workers", min_workers, *flags),
    )
    await rig.until_up(f"{admin_url}/readyz")
    return Router(pid, Client(rig.http, f"http://127.0.0.1:{port}"), admin_url)


async def listed_workers(rig: Rig, router: Router) -> list[dict[str, Any]]:
    return list(msgspec.json.decode(await rig.get(f"{router.admin_url}/workers"))["workers"])


async def kvroute(
    rig: Rig, engines: Sequence[Engine], replicas: int = 1, flags: Sequence[object] = ()
) -> Router:
    nats = rig.nats()
    for number, engine in enumerate(engines):
        await start_sidecar(rig, nats, f"sidecar-{number}", engine)
    router, *others = [
        await start_router(rig, nats, len(engines), flags=flags) for _ in range(replicas)
    ]
    await rig.until(router.client.serves, "the router's first answer")
    return router._replace(replicas=[other.client for other in others])


async def vllm_router(rig: Rig, engines: Sequence[Engine]) -> Router:
    port, sources = rig.free_port(), []
    for engine in engines:
        sources += ["--kv-event-source", f"{engine.url}={engine.events}"]
        sources += ["--kv-event-replay-source", f"{engine.url}={engine.replay}"]
    pid = rig.spawn(
        "router",
        rig.peers.vllm_router,
        *("--host", "127.0.0.1", "--port", port, "--worker-startup-check-interval", 1),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", rig.free_port()),
        *("--policy", "kv_aware", "--kv-event-model", MODEL, *sources),
        *("--worker-urls", *(engine.url for engine in engines)),
    )
    return await _serving(rig, pid, port)


async def tuned_dynamo(rig: Rig, engines: Sequence[Engine]) -> Router:
    """Dynamo's choices behind a small proxy of ours: compare its routing, not its CPU."""
    port = rig.free_port()
    pid = rig.spawn(
        "router",
        *(rig.peers.dynamo_python, SCRIPTS / "dynamo_proxy.py", port, rig.peers.model),
        *(",".join(engine) for engine in engines),
        DYN_ROUTER_PREFILL_LOAD_SCALE=16,
    )
    return await _serving(rig, pid, port)


async def dynamo_frontend(rig: Rig, workers: int) -> Router:
    """Dynamo's real frontend. It speaks only to Dynamo's workers, so it gets its own mockers."""
    python, nats = rig.peers.dynamo_python, rig.nats()
    etcd, etcd_peer = (f"http://127.0.0.1:{rig.free_port()}" for _ in range(2))
    rig.spawn(
        "etcd",
        *(find_program("etcd", "etcd-server"), "--data-dir", "etcd"),
        *("--listen-client-urls", etcd, "--advertise-client-urls", etcd),
        *("--listen-peer-urls", etcd_peer, "--initial-advertise-peer-urls", etcd_peer),
        *("--initial-cluster", f"default={etcd_peer}"),
    )
    await rig.until_up(f"{etcd}/health")

    def spawn(name: str, *arguments: object) -> int:
        hosts = ("TCP_RPC", "SYSTEM", "TCP_RESPONSE_STREAM", "EVENT_PLANE")
        return rig.spawn(
            name,
            *(python, "-m", f"dynamo.{name}", *arguments),
            *("--discovery-backend", "etcd", "--event-plane", "nats"),
            ETCD_ENDPOINTS=etcd,
            NATS_SERVER=nats,
            DYN_TCP_RPC_PORT=rig.free_port(),
            DYN_TCP_RESPONSE_STREAM_PORT=rig.free_port(),
            **{f"DYN_{host}_HOST": "127.0.0.1" for host in hosts},
        )

    spawn(
        "mocker",
        *("--model-path", rig.peers.model, "--model-name", MODEL, "--block-size", BLOCK_SIZE),
        *("--num-gpu-blocks-override", 32_768, "--speedup-ratio", 0, "--num-workers", workers),
    )
    port = rig.free_port()
    pid = spawn(
        "frontend",
        *("--http-host", "127.0.0.1", "--http-port", port, "--router-mode", "kv"),
        *("--router-min-initial-workers", workers),
    )
    return await _serving(rig, pid, port)
