"""Limits on requests and replies that users cannot set."""

MIB = 1 << 20

MAX_HEADERS = 100
MAX_HEADER_BYTES = 16 * 1024
MAX_JSON_DEPTH = 128
# Decoded, a value takes up to fifty times its bytes. Two million still hold a million token ids.
MAX_JSON_VALUES = 2_000_000
MAX_JSON_STRINGS = 500_000
MAX_JSON_CONTAINERS = 200_000
# About two million tokens. Rendering can take twelve bytes a character.
MAX_TOKENIZED_CHARS = 8_000_000
MAX_MESSAGES = 20_000
MAX_BATCH_PROMPTS = 2048
MAX_NAME_CHARS = 256
# An event with the prompt's log probabilities can take megabytes.
MAX_EVENT_BYTES = 32 * MIB
# A reply up to this size is held until it is whole, so that it can be retried if it breaks.
MAX_HELD_REPLY_BYTES = MIB
# Longer than load balancers keep an idle connection (Google's: 600 s), so that they close first.
CLIENT_KEEP_ALIVE_SECONDS = 620.0
