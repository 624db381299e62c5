"""A program that builds a mocker's timing as the last release did gets that release's times."""

import math

import pytest

from kvroute_common.errors import UserError
from kvroute_mocker.core import Timing
from kvroute_mocker.profiles import load_profile
from support.scheduling import Recorder, request

FIELDS = {
    "prefill_base_ms": 10,
    "prefill_token_ms": 1,
    "prefill_token_squared_ms": 0.01,
    "decode_base_ms": 5,
    "decode_context_token_ms": 0,
}


@pytest.mark.parametrize("timing", [Timing(**FIELDS), Timing(*FIELDS.values())])
def test_the_released_fields_give_the_released_times(timing):
    recorder = Recorder(timing=timing)
    recorder.engine.submit(request(20, 3), 0)
    recorder.engine.advance(math.inf)
    times = [now for kind, now, *_ in recorder.log if kind == "output"]
    assert times == pytest.approx([0.034, 0.044])


def test_those_left_out_have_the_released_defaults():
    timing = Timing(decode_base_ms=1)
    assert (timing.prefill_base_ms, timing.prefill_token_squared_ms) == (16.5, 4.21e-7)


def test_a_profile_cannot_mix_the_two_formulas(tmp_path):
    (path := tmp_path / "profile.json").write_text('{"pass_ms": 9, "decode_base_ms": 5}')
    with pytest.raises(UserError, match="give pass_ms"):
        load_profile(str(path))
