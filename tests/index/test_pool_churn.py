"""The index as a router uses it: a fresh holder for every worker, tier and snapshot."""

from kvroute_common import wire
from kvroute_common.wire import Tier
from support.pool import Pool, tokens


def test_replaced_workers_leave_no_blocks_holders_or_series_behind():
    pool, sizes = Pool(workers=0), []
    fleet, system = pool.fleet, tokens(160)

    def retire(name):
        pool.sidecars.pop(name).send(wire.Goodbye(name))
        pool.advance(0.3)
        while fleet.sweep():
            pass

    for number in range(100):
        worker = pool.add(f"w{number}")
        prompt = system + tokens(1600, seed=number + 1)
        worker.store(prompt)
        worker.store(prompt, tier=Tier.HOST)
        worker.change(removed=worker.hashes(prompt)[:50])
        worker.epoch += 1
        worker.beat()
        pool.answer_snapshots()
        assert pool.described(worker.name)["cached_blocks"] == 60
        if number:
            retire(f"w{number - 1}")
            assert len(fleet.index) == 110
        series = sum(len(family.samples) for family in fleet.metrics.registry.collect())
        sizes.append((len(fleet.index.match(b"")), fleet.loads.values.shape, series))
    retire("w99")
    assert len(fleet.index) == 0
    assert sizes[-1] == sizes[10]
