"""Models whose tokenizers are equal use one, and one cache of tokens, for as long as any lives."""

import json
import threading
from collections.abc import Hashable
from weakref import WeakValueDictionary

from kvroute_router.prompts.model_files import ModelFiles
from kvroute_router.prompts.token_cache import TokenCache
from kvroute_router.prompts.tokenizer import PackedTokenizer

# What a tokenizer takes from its configuration. The rest is about templates.
_SETTINGS = ("tokenizer_class", "add_prefix_space", "legacy", "added_tokens_decoder")

_tokenizers: WeakValueDictionary[Hashable, PackedTokenizer] = WeakValueDictionary()
_caches: WeakValueDictionary[Hashable, TokenCache] = WeakValueDictionary()
# Held while one is built, since pools start together.
_lock = threading.Lock()


def shared_tokenizer(files: ModelFiles, rebuild: bool) -> PackedTokenizer:
    settings = json.dumps([files.tokenizer_config.get(name) for name in _SETTINGS])
    key = (files.tokenizer_json, settings, rebuild)
    with _lock:
        return _tokenizers.get(key) or _tokenizers.setdefault(key, PackedTokenizer(files, rebuild))


def shared_cache(tokenizer: PackedTokenizer, marker: str | None) -> TokenCache:
    with _lock:
        return _caches.setdefault((tokenizer, marker), TokenCache(tokenizer, marker))
