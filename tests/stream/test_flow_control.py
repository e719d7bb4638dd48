"""Backlogs, acknowledgements and receive windows, between simulated nodes."""

from collections import Counter
from operator import add
from random import Random

import pytest

import iceflow as ice
from tests.sim.network import parse
from tests.sim.world import Collect, Listed, World, simulate

BUFFER = 20_000


def blobs(count, size=500):
    return [(n, Random(n).randbytes(size)) for n in range(count)]


def stored_bytes(world):
    return sum(len(value) for disk in world.disks.values() for _, value in disk.scan(b""))


@pytest.mark.parametrize("prefetch", [True, False])
def test_a_fast_source_is_held_to_the_pace_of_a_slow_sink_and_loses_nothing(prefetch):
    source, sink, flow = Listed(blobs(1500)), Collect(pause=0.005), ice.Flow("slow")
    options = {"buffer_bytes": BUFFER, "prefetch": prefetch}
    flow.source(source, name="read").map(tuple, name="pass", **options).sink(sink, name="write", **options)
    world = World(flow, nodes={"a": ["read"], "b": ["pass"], "c": ["write"]})
    leads, stored = [], []
    while not world.ended():
        world.run(0.2)
        leads.append(source.acknowledged - len(sink.rows))
        stored.append(stored_bytes(world))
    assert 0 < max(leads) * 500 < 4 * BUFFER and max(stored) < 8 * BUFFER
    assert world.clock.now() < 1.2 * 1500 * 0.005  # in virtual time: the sink hardly ever waits
    assert [record for _, record in world.finish()["write"]] == source.records


def test_the_acknowledgement_of_a_fast_reader_deletes_nothing_that_a_slow_one_needs():
    source, fast, slow, flow = Listed(blobs(200)), Collect(), Collect(pause=0.01), ice.Flow("two")
    records = flow.source(source, name="read")
    records.sink(fast, name="fast")
    records.sink(slow, name="slow", buffer_bytes=200_000)
    world = World(flow, nodes={"a": ["read"], "b": ["fast"], "c": ["slow"]}, cache_bytes=0)
    world.run_until(lambda: slow.rows)
    world.crash("c")
    world.run(5)
    assert fast.records == source.records and len(slow.rows) < 200
    world.restart("a")
    world.start("c")
    world.finish()
    assert slow.records == source.records


@pytest.mark.parametrize("seed", range(3))
def test_a_join_fed_directly_and_through_a_reduce_finishes_with_more_data_than_the_buffers(seed):
    pairs, small = [(n % 7, Random(n).getrandbits(60)) for n in range(3000)], {"buffer_bytes": 2000}

    def build():
        flow = ice.Flow("diamond")
        records = flow.source(Listed(pairs, batch=100), **small)
        records.join(records.keyed_reduce(add, **small), instances=2, **small).sink(Collect(), name="out")
        return flow

    sums = {key: sum(v for k, v in pairs if k == key) for key in range(7)}
    got = Counter(record for _, record in simulate(build, seed, faults=bool(seed))["out"])
    assert got == Counter((key, (value, sums[key])) for key, value in pairs)


def test_a_partition_link_passes_over_a_consumer_that_is_down():
    sink, flow = Collect(), ice.Flow("around")
    flow.source(Listed(blobs(400)), name="read").sink(sink, name="write", instances=2, buffer_bytes=BUFFER)
    world = World(flow, nodes={"a": ["read", "write/1"], "b": ["write/2"]})
    world.run_until(lambda: sink.files.get(2))
    world.crash("b")
    world.run(5)
    assert len(sink.files[1]) > 340
    world.start("b")
    assert sorted(record for _, record in world.finish()["write"]) == blobs(400)


def test_a_record_larger_than_every_buffer_arrives_whole():
    flow, records = ice.Flow("large"), blobs(2, size=1_200_000)
    flow.source(Listed(records), name="read").sink(Collect(), name="write", buffer_bytes=1000)
    world = World(flow, nodes={"a": ["read"], "b": ["write"]})
    assert [record for _, record in world.finish()["write"]] == records


def test_what_is_broadcast_to_four_nodes_crosses_their_shared_link_once():
    sink, flow = Collect(), ice.Flow("once")
    flow.source(Listed(blobs(20, size=30_000)), name="read").broadcast().sink(sink, name="write", instances=4)
    world = World(flow, nodes={"a": ["read"]}, forwarders=2)
    for number in range(1, 5):
        world.add(f"c{number}", world.offer([f"write/{number}"]), forwarder=1)
        world.start(f"c{number}")
    world.finish()
    assert [[record for _, record in rows] for rows in sink.files.values()] == [blobs(20, size=30_000)] * 4
    near = world.net.forwarders[0]
    assert near.trunks[0].bytes[near] < 1.3 * 20 * 30_000


@pytest.mark.parametrize("loop", [False, True])
def test_an_idle_flow_commits_nothing_and_sends_little(loop):
    source, sink, flow = Listed([1, 2, 3], endless=True), Collect(), ice.Flow("idle")
    records = flow.source(source, epoch=lambda record: 0)
    records = records.iterate(lambda _, tset: tset.map(abs, instances=2), 2) if loop else records.map(abs, instances=2)
    records.sink(sink)
    world = World(flow, nodes=2)
    world.run(5)
    commits, sent = world.commits, Counter()
    for host in world.hosts.values():
        world.net.face(host.endpoint).hook = lambda frame, _: sent.update({parse(frame)[0]: len(frame)}) or frame
    world.run(30)
    assert sorted(sink.records) == [1, 2, 3] and world.commits == commits
    assert list(sent) == ["interest"] and sent["interest"] / 30 < 5000  # bytes a second, on both faces together
    source.records.append(4)
    world.run(0.05)
    assert 4 in sink.records


def test_a_source_goes_on_soon_after_its_reader_has_taken_the_backlog_of_a_cut():
    source, sink, flow = Listed(range(1200), batch=1, pause=0.01), Collect(), ice.Flow("cut")
    flow.source(source, name="read").sink(sink, name="write")
    world = World(flow, nodes={"a": ["read"], "b": ["write"]}, forwarders=2, delay=0.02)
    world.run_until(lambda: len(sink.rows) > 200)
    link = world.net.forwarders[0].trunks[0]
    link.cut()
    world.run(5)
    link.heal()
    backlog = source.acknowledged
    world.run_until(lambda: len(sink.rows) >= backlog)
    world.run(1)
    assert len(sink.rows) > backlog + 40
    assert [record for _, record in world.finish()["write"]] == source.records
