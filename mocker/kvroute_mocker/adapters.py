"""The LoRA adapters that an engine has loaded, and the routes that change them."""

import itertools
from collections.abc import Callable, Iterable
from typing import Annotated, NamedTuple

import msgspec
from aiohttp import web

from kvroute_mocker.api.call import read_body
from kvroute_mocker.errors import ApiError, convert

MAX_ADAPTERS = 1000

_Text = Annotated[str, msgspec.Meta(min_length=1, max_length=512)]


class Adapter(NamedTuple):
    name: str
    path: str
    # Counts the engine's loads, from 1.
    number: int
    # Requests share cached blocks only if this is equal.
    cache_key: str


class _Unload(msgspec.Struct):
    lora_name: _Text


class _Load(_Unload):
    lora_path: _Text


class Adapters:
    """No weights are read, so any path loads. `cache_key` takes a name, a path and a number."""

    def __init__(
        self, model: str, names: Iterable[str], cache_key: Callable[[str, str, int], str]
    ) -> None:
        self.loaded: dict[str, Adapter] = {}
        self._model, self._cache_key, self._numbers = model, cache_key, itertools.count(1)
        for name in names:
            self._add(name, name)

    def routes(self, prefix: str) -> list[web.RouteDef]:
        return [
            web.post(f"{prefix}/load_lora_adapter", self._load),
            web.post(f"{prefix}/unload_lora_adapter", self._unload),
        ]

    def _add(self, name: str, path: str) -> None:
        number = next(self._numbers)
        self.loaded[name] = Adapter(name, path, number, self._cache_key(name, path, number))

    async def _load(self, http: web.Request) -> web.Response:
        asked = convert(await read_body(http), _Load)
        if asked.lora_name in self.loaded or asked.lora_name == self._model:
            raise ApiError(400, f"The name {asked.lora_name} is in use.")
        if len(self.loaded) >= MAX_ADAPTERS:
            raise ApiError(400, f"At most {MAX_ADAPTERS} adapters can be loaded.")
        self._add(asked.lora_name, asked.lora_path)
        return web.Response(text="Loaded.")

    async def _unload(self, http: web.Request) -> web.Response:
        """Its requests finish, and its blocks stay until they are evicted."""
        name = convert(await read_body(http), _Unload).lora_name
        if self.loaded.pop(name, None) is None:
            raise ApiError(404, f"No adapter is named {name}.")
        return web.Response(text="Unloaded.")
