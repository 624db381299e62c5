"""Reads the file of `--models`. A wrong entry costs only itself."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, replace
from typing import Annotated, Any, TypeVar

import click
import msgspec
import yaml

from kvroute_common.errors import UserError
from kvroute_common.subjects import check_name
from kvroute_router.config import RouterConfig
from kvroute_router.models.settings import Catalog, PoolSettings, Share
from kvroute_router.options import pool_options, router_options
from kvroute_router.routing.settings import RoutingSettings

T = TypeVar("T")

MAX_ENTRIES = 1000
_Entries = Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MAX_ENTRIES)]
_ROUTING = {field.name for field in fields(RoutingSettings)}
_POOL = {field.name for field in fields(PoolSettings)}
# These describe one model, so the router's own flags are no default for its pools.
_NOT_INHERITED = {"models", "adapters", "adapters_file", "discover_dns", "discover_prefill_dns"}


class _File(msgspec.Struct, forbid_unknown_fields=True):
    pools: _Entries | None
    routes: _Entries | None = None


class _Route(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    backends: Annotated[list[Share], msgspec.Meta(min_length=1, max_length=16)]


@click.command()
@pool_options
@router_options
def _flags(**_: Any) -> None:
    """Never run: the file's keys are checked by the very options that check the flags."""


_OPTIONS = {
    option.opts[0].removeprefix("--"): option
    for option in _flags.params
    if option.name in _POOL | _ROUTING
}


def read_catalog(content: bytes, config: RouterConfig) -> Catalog:
    """Raises ValueError if the file as a whole makes no sense."""
    try:
        document = _parse(content)
        if isinstance(document, dict):
            document = {key: value or None for key, value in document.items()}
        file = msgspec.convert(document, _File)
    except (yaml.YAMLError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(" ".join(str(error).split())) from None
    pools, bad_pools = _each(file.pools or (), "pool", lambda entry: _pool(entry, config))
    known = pools.keys() | bad_pools.keys()
    routes, bad_routes = _each(file.routes or (), "name", lambda entry: _route(entry, known))
    return Catalog(pools, routes, bad_pools, bad_routes)


def _parse(content: bytes) -> Any:
    """Every value stays text, as a flag's is: a pool may be called `no` or `1.10`."""
    if content.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        # JSON may be indented with tabs, and YAML may not.
        content = content.replace(b"\t", b" ")
    return yaml.load(content, yaml.BaseLoader)


def problems(catalog: Catalog) -> Iterator[str]:
    for kind, bad in (("pool", catalog.bad_pools), ("route", catalog.bad_routes)):
        yield from (f"the {kind} {name!r} is wrong: {cause}" for name, cause in bad.items())


def _each(
    entries: Iterable[dict[str, Any]], key: str, read: Callable[[dict[str, Any]], T]
) -> tuple[dict[str, T], dict[str, str]]:
    good: dict[str, T] = {}
    bad: dict[str, str] = {}
    for number, entry in enumerate(entries, 1):
        name = entry.get(key)
        try:
            if not isinstance(name, str):
                name = f"number {number}"
                raise UserError(f"it needs a `{key}`")
            if good.pop(name, None) or name in bad:
                raise UserError("it is listed twice")
            good[name] = read(entry)
        except (UserError, msgspec.ValidationError) as error:
            bad[str(name)] = str(error)
    return good, bad


def _pool(entry: dict[str, Any], config: RouterConfig) -> PoolSettings:
    chosen = {name: getattr(config, name) for name in _POOL - _NOT_INHERITED}
    # A pool with no worker must not keep the router from serving the others.
    chosen["min_workers"] = 0
    for key, given in entry.items():
        option = _OPTIONS.get(key.replace("_", "-"))
        if option is None:
            raise UserError(f"there is no key {key[:80]!r}; choose from {', '.join(_OPTIONS)}")
        if isinstance(option.type, click.Path) and config.models_file and isinstance(given, str):
            given = str(config.models_file.parent / given)
        try:
            chosen[str(option.name)] = _convert(option, given)
        except (click.BadParameter, msgspec.ValidationError) as error:
            raise UserError(f"{key}: {error}") from None
    routing = replace(config.routing, **{name: chosen.pop(name) for name in _ROUTING & set(chosen)})
    return PoolSettings(**{**chosen, "routing": routing})


def _convert(option: click.Parameter, given: object) -> Any:
    if option.multiple and isinstance(given, str):
        given = [given]
    context = click.Context(_flags)
    value = option.type_cast_value(
        context, msgspec.convert(given, list[str] if option.multiple else str)
    )
    return option.callback(context, option, value) if option.callback else value


def _route(entry: dict[str, Any], pools: Iterable[str]) -> tuple[Share, ...]:
    route = msgspec.convert(entry, _Route, strict=False)
    check_name("its name", route.name)
    weights = [share.weight for share in route.backends]
    if None in weights and set(weights) != {None}:
        raise UserError("give every backend a weight, or none")
    if set(weights) == {0}:
        raise UserError("every weight is 0")
    if unknown := {share.pool for share in route.backends}.difference(pools):
        raise UserError(f"there is no pool {min(unknown)!r}")
    return tuple(route.backends)
