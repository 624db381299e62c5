"""When the effects of passes and commands become visible."""

import math

import pytest

from kvroute_mocker.core import Handoff, Removed
from support.scheduling import Recorder, request


def with_full_cache(**config):
    rig = Recorder(blocks=8, **config)
    rig.run(request(31, chain=9))
    rig.log.clear()
    return rig


def fail(*arguments):
    raise OSError("the socket is gone")


def test_ranks_step_together_at_the_pace_of_the_slowest():
    alone = Recorder(blocks=2000)
    alone.run(request(4000))
    rig = Recorder(blocks=2000, dp_size=2)
    rig.run(request(8, rank=0), request(4000, rank=1))
    assert rig.times("output") == rig.times("pass") == alone.times("output") * 2


def test_an_idle_rank_waits_for_the_pass_of_the_others():
    rig = Recorder(blocks=2000, dp_size=2)
    rig.submit(request(4000, rank=0))
    rig.enter_pass()
    boundary = rig.engine.wake_at
    rig.run(late := request(8, rank=1))
    assert rig.output_times(late)[1] == pytest.approx(boundary + rig.values("pass")[-1].seconds)


def test_evictions_go_out_at_the_start_and_stores_at_the_completion():
    rig = with_full_cache()
    started = rig.now
    rig.run(request(12))
    assert rig.times("removed") == [started]
    assert rig.times("stored") == rig.times("output") == [rig.now]
    assert rig.kinds().index("stored") < rig.kinds().index("output")


def test_each_rank_has_its_own_cache_and_tags_its_events():
    rig = Recorder(dp_size=2)
    rig.run(request(9, rank=0))
    rig.run(elsewhere := request(9, rank=1))
    assert elsewhere.cached_tokens == 0
    tags = [(rank, event.rank) for kind, _, rank, event in rig.log if kind == "stored"]
    assert tags == [(0, 0), (1, 1)]


def test_an_event_with_the_wrong_rank_is_dropped_with_a_warning(caplog):
    rig = Recorder(dp_size=2)
    rig.engine.ranks[0].cache.events += [Removed(1, [5]), Removed(0, [6])]
    rig.run(request(4))
    assert rig.values("removed") == [Removed(0, [6])]
    assert "rank 0 dropped 1 KV events of another rank" in caplog.text


def test_when_idle_a_commands_effects_go_out_before_it_returns():
    rig = with_full_cache()
    destination = rig.submit(request(12, handoff=Handoff.RECEIVE))
    assert rig.kinds() == ["removed", "reserved", "load"]
    rig.engine.cancel(destination, rig.now)
    rig.engine.reset_cache(rig.now)
    assert rig.kinds()[3:] == ["load", "cleared"]


def test_in_mid_pass_a_submit_is_accepted_but_hidden_until_the_pass_ends():
    rig = with_full_cache()
    rig.submit(request(8, 9))
    rig.enter_pass()
    shown, boundary = rig.engine.loads[0], rig.engine.wake_at
    destination = rig.submit(request(12, chain=2, handoff=Handoff.RECEIVE))
    assert destination in rig.engine.ranks[0].receiving
    assert (rig.log, rig.engine.loads[0]) == ([], shown)
    rig.step()
    assert rig.times("removed")[0] == rig.times("load")[0] == boundary


def test_the_completions_own_events_come_before_the_deferred_ones():
    rig = with_full_cache()
    rig.submit(request(8))
    rig.enter_pass()
    rig.submit(request(12, chain=2, handoff=Handoff.RECEIVE, source_is_ready=False))
    rig.step()
    assert rig.kinds() == ["stored", "output", "pass", "removed", "reserved", "load"]


def test_the_completions_load_wins_over_that_of_a_command():
    rig = Recorder()
    rig.submit(request(8))
    rig.enter_pass()
    # Just after this submit, one request is running and one is waiting.
    rig.submit(request(8, chain=2))
    rig.step()
    assert [(load.running_requests, load.waiting_requests) for load in rig.values("load")] == [
        (0, 1)
    ]


def test_a_mid_pass_cancel_is_hidden_unless_it_empties_the_rank():
    rig = Recorder(dp_size=2)
    first, second = request(8, 50), request(8, 50, chain=2)
    rig.submit(first, second, request(8, 50, rank=1))
    rig.step()
    rig.enter_pass()
    assert rig.engine.cancel(first, rig.now)
    assert (rig.log, rig.engine.loads[0].running_requests) == ([], 2)
    assert rig.engine.cancel(second, rig.now)
    [load] = rig.values("load")
    assert (load.running_requests, load.used_blocks) == (0, 0)
    assert rig.engine.loads[1].running_requests == 1


@pytest.mark.parametrize("output_tokens", [1, 2])
def test_cancelling_a_request_in_its_last_pass_suppresses_its_output(output_tokens):
    rig = Recorder()
    doomed = rig.submit(request(9, output_tokens), other := request(9, output_tokens, chain=2))
    for _ in range(output_tokens - 1):
        rig.step()
    rig.enter_pass()
    assert rig.engine.cancel(doomed, rig.now)
    rig.run()
    assert rig.values("output") == [(other, output_tokens)]
    assert not rig.engine.cancel(doomed, rig.now)


def test_a_reset_after_a_mid_pass_cancel_follows_the_stores_of_that_pass():
    rig = Recorder()
    doomed = rig.submit(request(9))
    rig.enter_pass()
    rig.engine.cancel(doomed, rig.now)
    assert rig.engine.reset_cache(rig.now)
    rig.run()
    assert [kind for kind in rig.kinds() if kind in ("stored", "cleared")] == ["stored", "cleared"]


@pytest.mark.parametrize("undeliverable", [request(8, 50), request(8, handoff=Handoff.SEND)])
def test_a_request_whose_output_cannot_be_delivered_is_cancelled(undeliverable):
    rig = Recorder()
    deliver = rig.output
    rig.output = lambda found, now: fail() if found is undeliverable else deliver(found, now)
    rig.run(undeliverable, other := request(8, 9, chain=2))
    assert (undeliverable.generated, other.generated) == (1, 9)
    assert rig.engine.loads[0].used_blocks == 0
    assert not rig.values("expired")


@pytest.mark.parametrize("callback", ["kv_events", "load", "pass_done", "stage"])
def test_a_failing_sink_warns_and_the_engine_carries_on(callback, caplog):
    rig = Recorder()
    setattr(rig, callback, fail)
    rig.run(one := request(8, 9, handoff=Handoff.RECEIVE))
    assert one.finished
    assert "the socket is gone" in caplog.text


def test_an_interrupt_in_a_callback_does_not_leave_the_pass_open():
    def interrupt(*arguments):
        raise KeyboardInterrupt

    rig = Recorder()
    rig.pass_done = interrupt
    with pytest.raises(KeyboardInterrupt):
        rig.run(request(8))
    rig.log.clear()
    rig.engine.reset_cache(rig.now)
    assert "cleared" in rig.kinds()


def test_closing_ends_the_pass_and_frees_everything():
    rig = Recorder(max_num_seqs=2)
    rig.submit(request(8, handoff=Handoff.SEND), *(request(8, 9, chain=n) for n in (2, 3, 4)))
    rig.step()
    rig.enter_pass()
    rig.engine.close(rig.now)
    assert rig.times("pass") == rig.times("stored") == [rig.now]
    assert not rig.values("output")
    assert rig.engine.wake_at == math.inf
    assert rig.engine.ranks[0].requests == []
    assert rig.engine.loads[0].used_blocks == 0


def test_a_callback_may_submit_and_cancel():
    rig = Recorder()
    trigger, victim, successor = request(8), request(8, 9, chain=2), request(8, chain=3)
    deliver = rig.output

    def output(found, now):
        deliver(found, now)
        if found is trigger:
            rig.engine.cancel(victim, now)
            rig.engine.submit(successor, now)

    rig.output = output
    rig.run(trigger, victim)
    assert rig.values("output") == [(trigger, 1), (successor, 1)]
