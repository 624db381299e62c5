"""Profiles: reading them, fitting them, and measuring one from a mocker."""

import asyncio
import json
import random

import msgspec
import pytest
from click.testing import CliRunner

from kvroute_bench.calibrate_command import command
from kvroute_bench.calibration.fit import Decode, Fit, Prefill, fit
from kvroute_common.errors import UserError
from kvroute_mocker.core import DEFAULT_TIMING, Timing
from kvroute_mocker.profiles import PROFILES, load_profile
from support.mockers import mocker_starter

POINTS = [
    *(Prefill(0, 64 << power) for power in range(11)),
    *(Prefill(cached, new) for cached in (16_384, 32_768, 49_152) for new in (1024, 8192)),
    *(Decode(1, context) for context in (100, 16_384, 32_768, 49_152)),
    Decode(4, 400),
    Decode(16, 1600),
]


@pytest.mark.parametrize("name", PROFILES)
@pytest.mark.parametrize("seed", range(5))
def test_a_fit_survives_jitter_and_two_wild_timings(name, seed):
    true, chance = Fit(PROFILES[name], 3, 0.0002), random.Random(seed)
    measured = {point: true.total_ms(point) * chance.uniform(0.99, 1.01) for point in POINTS}
    for point in chance.sample(POINTS[:17], 2):
        measured[point] *= 3
    fitted = fit(measured, "")
    for point in (Prefill(0, 300), Prefill(0, 100_000), Prefill(90_000, 2000), Decode(2, 50_000)):
        assert fitted.engine_ms(point) == pytest.approx(true.engine_ms(point), rel=0.05)


def test_a_server_whose_time_ignores_the_prompt_gets_no_profile():
    with pytest.raises(UserError, match="took no longer"):
        fit(dict.fromkeys(POINTS, 5.0), "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_reads_however_it_was_saved_and_defaults_the_rest(tmp_path, encoding):
    path = tmp_path / "mine.json"
    path.write_text('{\r\n  "pass_ms": 9\r\n}\r\n', encoding)
    assert load_profile(str(path)) == msgspec.structs.replace(DEFAULT_TIMING, pass_ms=9, source="")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "neither a file nor a profile"),
        ("", "not a profile in JSON"),
        ('{"pas_ms": 1}', "unknown field `pas_ms`"),
        ('{"pass_ms": 0}', "pass_ms"),
        ('{"prefill_pair_ms": NaN}', "prefill_pair_ms"),
        (" " * 70_000, "over 65,536 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_profile_is_refused_with_its_cause(tmp_path, content, cause):
    path = tmp_path / "mine.json"
    if content is not None:
        path.write_text(content)
    with pytest.raises(UserError, match=cause):
        load_profile(str(path))


async def calibrated(path, seconds, **config):
    async with mocker_starter() as start:
        mocker = await start(speedup=1, **config)
        flags = ["--url", mocker.url, "--output", path, "--seconds", seconds]
        result = await asyncio.to_thread(CliRunner().invoke, command, flags, catch_exceptions=False)
    assert "TTFT of sizes kept out of the fit: median error" in result.stdout
    return load_profile(str(path))


async def test_calibrate_finds_the_limit_of_an_engine_that_does_not_state_it(tmp_path):
    timing = Timing(pass_ms=1, prefill_token_ms=0.1)
    config = {"engine": "trtllm", "max_model_len": 1000, "max_num_seqs": 2, "timing": timing}
    profile = await calibrated(tmp_path / "mine.json", 3, **config)
    assert profile.source.startswith("measured: mock")
    assert json.loads((tmp_path / "mine.json").read_text())["prefill_token_ms"] > 0


@pytest.mark.soak
async def test_calibrate_recovers_a_mockers_profile(tmp_path):
    timing = Timing(pass_ms=9, prefill_token_ms=0.04, prefill_pair_ms=6e-7)
    found = Fit(await calibrated(tmp_path / "mine.json", 100, timing=timing), 0, 0)
    for point in (Prefill(0, 300), Prefill(0, 100_000), Prefill(90_000, 2000), Decode(2, 50_000)):
        assert found.engine_ms(point) == pytest.approx(Fit(timing, 0, 0).engine_ms(point), rel=0.05)
