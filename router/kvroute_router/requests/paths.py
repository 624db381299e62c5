"""The engines' routes that the router passes on. Every other one stays closed."""

from enum import Enum, auto

from kvroute_router.prompts.request import AUDIO, CHAT, COMPLETIONS, MESSAGES, POOLING, RESPONSES


class Work(Enum):
    # Routed by its prompt. All the others go by load.
    GENERATE = auto()
    # Runs its texts through the model once.
    POOL = auto()
    # The body is a form with a recording in it.
    TRANSCRIBE = auto()
    # Needs only the engine's tokenizer, so it neither waits in the queue nor uses tokens up.
    COUNT = auto()


_BY_WORK = {
    Work.GENERATE: (CHAT, COMPLETIONS, RESPONSES, MESSAGES),
    Work.POOL: POOLING,
    Work.TRANSCRIBE: AUDIO,
    Work.COUNT: (
        f"{MESSAGES}/count_tokens",
        *("/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize"),
    ),
}
PATHS = {path: work for work, paths in _BY_WORK.items() for path in paths}
# Their replies may be a bare list, plain text or subtitles.
FREE_FORM_PATHS = frozenset((*AUDIO, "/v1/rerank", "/classify"))
