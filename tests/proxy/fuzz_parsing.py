"""Coverage-guided fuzzing of the proxy's parsing. Needs `pip install atheris`.

PYTHONPATH=tests python tests/proxy/fuzz_parsing.py -max_total_time=120
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris

with atheris.instrument_imports(include=["kvroute_router.proxy"]):
    from support import parsing

CAPTURES = Path(__file__).parents[1] / "data/vllm-set-a/sse"
SEEDS = [
    b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nab\r\n0\r\nx: y\r\n\r\n",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 500 X\r\ncontent-length: 2\r\n\r\nab",
    b'{"a":[{"b":"\\\\\\"["},1.5e3,null]}',
    b'{"a":' + b"[" * 127 + b"]" * 127 + b"}",
    *(path.read_bytes()[-700:] for path in CAPTURES.iterdir()),
]


def check(data):
    points, content = data[:3], data[3:]
    pieces = parsing.cut(content, points)
    parsing.check_event_splitting(pieces)
    parsing.check_event_reading(content)
    parsing.check_body_decoding(content)
    parsing.read_reply(pieces)


if __name__ == "__main__":
    with TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS):
            Path(corpus, str(number)).write_bytes(b"\x05\x20\x41" + seed)
        atheris.Setup([*sys.argv, corpus], check)
        atheris.Fuzz()
