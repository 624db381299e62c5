"""The `builtin` tokenizer: a small byte-level BPE that needs no download."""

import json
from importlib.resources import files
from itertools import product
from string import ascii_lowercase

SPECIAL_TOKENS = ("<|pad|>", "<|turn|>", "<|end|>")

_ENGLISH = """
a about above across act add after again against age air all almost along already also always am
among an and animal another answer any appear are area around as ask assistant at away back be
because become been before begin behind being below best better between big block body book both
bring brown build but by cache call came can car care carry case cause change check child city
clear close code cold color come common could country course cover cut data day did different do
does dog done door down draw during each early earth easy eat end engine enough error even ever
every example explain eye face fact fall family far fast father feel few field file find fire
first fish follow food for form found four fox free friend from full function game gave get give
go good got great green ground group grow had half hand happen hard has have he head hear hello
help helpful her here high him his hold home hour house how idea if important in input into is it
its joke jumps just keep key kind know land language large last late later lazy lead learn leave
left less let letter life light like line list listen little live long look low made make man many
may me mean men message might mind minute model more morning most mother move much must my name
near need never new next night no not note nothing now number of off often old on once one only
open or order other our out output over own page paper part people picture place plan play please
point power prefix problem prompt put question quick rain read ready real reason red reply request
rest result right river road room route router run said same saw say school sea second see seem
sentence set she short should show side simple since sleep small so some something song soon sound
stand start state step still stop story study such summary sun sure system table take talk tell
test text than thank that the their them then there these they thing think this those thought
three through time to today together token too took tool top town tree true try turn two under
until up us use user value very voice wait walk want was watch water way we weather week well went
were what when where which while white who whole why will wind with without word work worker world
would write year yes yet you young your
"""
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]

# Each is one token, with its leading space or without.
WORDS = tuple(dict.fromkeys([*_ENGLISH.split(), *map("".join, product(_SYLLABLES, repeat=2))]))

_SPACE = "\u0120"


def _byte_symbols() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    return [chr(byte if byte in printable else next(spare)) for byte in range(0x100)]


def tokenizer_json() -> str:
    """Listed words are matched whole. Other text merges into pairs of letters."""
    merges = list(product(ascii_lowercase + _SPACE, ascii_lowercase))
    capitalized = _ENGLISH.title().split()
    words = [space + word for word in (*WORDS, *capitalized) for space in (_SPACE, "")]
    tokens = dict.fromkeys([*SPECIAL_TOKENS, *_byte_symbols(), *map("".join, merges), *words])
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [
                {"id": token_id, "content": token, "special": True, **flags}
                for token_id, token in enumerate(SPECIAL_TOKENS)
            ],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {
                "type": "BPE",
                "ignore_merges": True,
                "vocab": {token: token_id for token_id, token in enumerate(tokens)},
                "merges": merges,
            },
        }
    )


def chat_template() -> str:
    return files(__package__).joinpath("builtin.jinja").read_text()
