"""The options of a `World` that make work take time, and the manual's example."""

import re
from functools import partial
from pathlib import Path
from random import Random

import pytest

import iceflow as ice
from iceflow.model.graph import InstanceId
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.store import MemoryStore
from iceflow.store.batch import WriteBatch
from tests.sim.flows.sources import Replayable
from tests.sim.process import OpenStore
from tests.sim.seeds import run_seed
from tests.sim.world import Collect, CpuCost, Listed, World, draw_costs

READ = InstanceId("read", 1)
APART = {"a": ["read"], "b": ["write"]}
BLOBS = [Random(n).randbytes(50_000) for n in range(20)]


def copying(source, instances=1):
    flow = ice.Flow("copy")
    flow.source(source, name="read", instances=instances).sink(Collect(), name="write", instances=instances)
    return flow


def seconds_to_copy(records, instances=1, **options):
    world = World(copying(Listed(records, batch=50), instances), **{"nodes": APART} | options)
    world.run_until(lambda: len(world.results["write"]) == len(records))
    seconds = world.clock.now()
    assert sorted(record for _, record in world.finish()["write"]) == sorted(records)
    return seconds, world


def test_bandwidth_sets_the_time_that_a_transfer_takes():
    assert seconds_to_copy(BLOBS, forwarders=2)[0] < 0.5
    assert 2 < seconds_to_copy(BLOBS, forwarders=2, bandwidth=500_000)[0] < 3


def test_a_short_queue_drops_packets_and_they_are_fetched_again():
    _, world = seconds_to_copy(BLOBS, forwarders=2, bandwidth=500_000, queue_bytes=20_000)
    assert world.net.forwarders[0].trunks[0].overflowed > 0


@pytest.mark.parametrize("cost", [CpuCost(packet=0.01), CpuCost(turn=0.3), CpuCost(record=0.1)], ids=str)
def test_each_cpu_cost_slows_a_flow(cost):
    assert seconds_to_copy(BLOBS)[0] < 0.5 and seconds_to_copy(BLOBS, cpu=cost)[0] > 1


def test_instances_share_the_cores_of_their_machine():
    """Each of the 1000 records costs a millisecond at the source, and another at the sink."""
    one, four = (seconds_to_copy(range(1000), 4, nodes=1, cpu=CpuCost(record=0.001, cores=n))[0] for n in (1, 4))
    assert 1.5 < one < 2.5 and one / 5 < four < one / 2


@pytest.mark.parametrize("option", ["commit_seconds", "flush_seconds"])
def test_slow_commits_of_different_instances_become_durable_in_another_order_than_they_were_written(option):
    world = World(copying(Replayable(range(400), batch=4), instances=2), nodes=1, **{option: 0.01})
    written, durable, note_write = [], [], world.written

    def note_both(host, instance, generation, disk, batch):
        written.append(str(instance))
        on_durable = note_write(host, instance, generation, disk, batch)
        return lambda: durable.append(str(instance)) or on_durable()

    world.written = note_both
    assert len(world.finish()["write"]) == 400
    world.run(10)
    assert written != durable and sorted(written) == sorted(durable)


@pytest.mark.parametrize(("ending", "outcomes"), [(World.crash, {3}), (World.cut_power, {0, 3})])
def test_a_kill_inside_a_flush_keeps_the_commit_and_a_power_cut_may_lose_it_and_nobody_has_seen_it(ending, outcomes):
    kept = set()
    for seed in range(8):
        source = Listed(endless=True)
        world = World(copying(source), seed, nodes=APART, commit_seconds=0.001)
        world.run(1)
        world.commit_duration = lambda instance: 2.0
        source.append(1, 2, 3)
        world.run(1)
        ending(world, "a")
        assert (source.acknowledged, world.results["write"]) == (0, [])
        kept.add(Checkpoint.load(world.disks[READ]).records_out)
        del world.commit_duration
        world.start("a")
        source.end()
        assert [record for _, record in world.finish()["write"]] == [1, 2, 3]
    assert kept == outcomes


def test_a_power_cut_loses_any_number_of_the_last_writes():
    kept = set()
    for seed in range(24):
        source = Replayable(range(3), batch=1, endless=True)
        world = World(copying(source), seed, nodes=APART, flush_seconds=1.0)
        world.flush_duration = lambda instance: 1e6
        world.run_until(lambda source=source: source.acknowledged == 3)
        world.cut_power("a")
        kept.add((Checkpoint.load(world.hosts["a"].disks[READ]) or Checkpoint()).records_out)
    assert kept == {0, 1, 2, 3}


def test_a_simulated_store_shows_its_process_what_is_not_yet_durable():
    random, reference, disk = Random(0), MemoryStore(), MemoryStore()
    store, keys = OpenStore(disk, lambda store, batch: store.add(batch, lambda: None), None), [b"a", b"aa", b"ab", b"b"]
    for number in range(200):
        batch = WriteBatch()
        for key in random.choices(keys, k=2):
            random.choice([batch.delete, batch.delete_prefix, *[partial(batch.put, value=b"%d" % number)] * 3])(key)
        store.write(batch)
        reference.commit(batch)
        store.make_durable(store.writes - random.randrange(8))
        for key in keys:
            assert (store.get(key), list(store.scan(key))) == (reference.get(key), list(reference.scan(key)))


@pytest.mark.parametrize("option", ["bandwidth", "cpu", "commit_seconds"])
def test_seeds_draw_each_option_and_can_be_replayed_with_it(option):
    seed = next(seed for seed in range(100) if option in draw_costs(Random(f"costs {seed}")))
    first = run_seed(seed)
    assert option in first.story[1] and run_seed(seed) == first


def test_the_example_in_the_manual_prints_what_the_page_shows(capsys):
    page = (Path(__file__).parents[2] / "docs/simulation.md").read_text()
    ((example, shown),) = re.findall(r"```python\n(.*?)```\s*```text\n(.*?)```", page, re.S)
    exec(example, {})
    assert capsys.readouterr().out == shown
