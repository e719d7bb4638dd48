"""The options of a `World` that make work take time, and the manual's example."""

import re
from pathlib import Path
from random import Random

import pytest

import iceflow as ice
from iceflow.model.graph import InstanceId
from iceflow.runtime.turn.checkpoint import Checkpoint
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


def test_slow_commits_of_different_instances_end_in_another_order_than_they_began():
    world = World(copying(Listed(range(400), batch=4), instances=2), nodes=1, commit_seconds=0.01)
    began, stored, draw = [], [], world.commit_duration
    world.commit_duration = lambda instance: began.append(instance) or draw(instance)
    world.on_commit = lambda host, instance: instance and stored.append(instance)
    assert len(world.finish()["write"]) == 400
    world.run(10)
    assert began != stored and sorted(began) == sorted(stored)


def test_a_crash_inside_a_commit_keeps_it_or_loses_it_and_nobody_has_seen_it():
    kept = set()
    for seed in range(8):
        source = Listed(endless=True)
        world = World(copying(source), seed, nodes=APART, commit_seconds=0.001)
        world.run(1)
        world.commit_duration = lambda instance: 2.0
        source.append(1, 2, 3)
        world.run(1)
        world.crash("a")
        assert (source.acknowledged, world.results["write"]) == (0, [])
        kept.add(Checkpoint.load(world.disks[READ]).records_out)
        del world.commit_duration
        world.start("a")
        source.end()
        assert [record for _, record in world.finish()["write"]] == [1, 2, 3]
    assert kept == {0, 3}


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
