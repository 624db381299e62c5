from kvroute_common.hashing import chain, pack_tokens
from kvroute_router.index.python import PythonIndex
from kvroute_router.workers.guessed_cache import GuessedCache


def test_conversations_that_fit_the_engine_are_remembered_turn_after_turn():
    guess = GuessedCache(index := PythonIndex(), 0.0)
    chats = [chain(pack_tokens([number] * 10), 1, 0) for number in range(9)]
    for turn in range(4):
        for hashes in chats:
            if turn:
                assert max(index.match(hashes)) == 10
            guess.add(hashes, 0.0)
            guess.age(100, 0.0)
