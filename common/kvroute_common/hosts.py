"""Addresses of either family."""

from collections.abc import Collection


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def one_family(hosts: Collection[str]) -> list[str]:
    """A dual-stack pod is listed twice."""
    return sorted([host for host in hosts if ":" not in host] or hosts)
