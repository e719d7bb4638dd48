"""`keyed_gather` within its memory budget and far beyond it, under loss, reordering and crashes."""

import json
from collections import defaultdict
from random import Random

import pytest

import iceflow as ice
from iceflow.cluster.flowgraph.document import Offer
from iceflow.operators.basic import group_by_key
from iceflow.state.actor_state import State
from tests.sim.world import Collect, Listed, World, draw_setting, run_through_faults
from tests.support.runs import ROOT

KEYS = {
    "even": lambda random: random.randrange(150),
    "skewed": lambda random: "hot" if random.random() < 0.7 else f"k{random.randrange(60)}",
    "one": lambda random: None,
    "mixed": lambda random: random.choice([1, 1.0, True, "a", ("a",), (), (1, (2, b"x")), (1.0, (2, b"x")), 2**70]),
}


def pairs_of(kind, count, seed=0):
    random = Random(seed)
    return [(KEYS[kind](random), number) for number in range(count)]


def grouped(tagged_pairs):
    groups = defaultdict(list)
    for tag, (key, value) in tagged_pairs:
        groups[tag, key].append(value)
    return {place: sorted(values) for place, values in groups.items()}


def received(rows, tag_of=lambda tag: tag.epoch):
    groups = {(tag_of(tag), key): sorted(values) for tag, (key, values) in rows}
    assert len(groups) == len(rows), "a key came twice for one tag"
    return groups


def gathering(pairs, memory_bytes, *, instances=1, epoch=None, sink=None, **sink_options):
    flow = ice.Flow("groups")
    source = flow.source(Listed(pairs, batch=25), epoch=epoch)
    groups = source.keyed_gather(memory_bytes, name="gather", instances=instances)
    groups.sink(sink or Collect(), name="out", **sink_options)
    return flow


def stormy(flow, seed):
    world = World(flow, seed, **draw_setting(Random(seed)))
    rows = run_through_faults(world)["out"]
    for instance, disk in world.disks.items():
        if instance.actor == "gather":
            assert not [key for prefix in (b"d", b"s") for key, _ in disk.scan(prefix)], "state was left behind"
    return rows


def spilled_bytes(world):
    return (
        world.host_of("gather/1").node.instances[world.instances("gather")[0]].checkpoint.counters.get("spilled_bytes")
    )


@pytest.mark.parametrize("memory_bytes", [1, 4_000, 200_000, 2**26])
@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KEYS)))
def test_each_key_gets_all_its_values_once_whatever_the_budget(seed, kind, memory_bytes):
    pairs = pairs_of(kind, 400, seed)
    rows = stormy(gathering(pairs, memory_bytes, instances=1 + seed % 3), seed + memory_bytes)
    assert received(rows) == grouped((0, pair) for pair in pairs)


def test_no_input_gives_no_groups():
    assert stormy(gathering([], 1000, instances=8), 0) == []


@pytest.mark.parametrize("seed", range(4))
def test_epochs_wait_their_turn_behind_a_slow_consumer(seed):
    pairs = pairs_of("even", 600, seed)
    flow = gathering(
        pairs, 10_000 * (1 + seed), epoch=lambda pair: pair[1] // 70, sink=Collect(pause=0.001), buffer_bytes=300
    )
    assert received(stormy(flow, seed)) == grouped((pair[1] // 70, pair) for pair in pairs)


@pytest.mark.parametrize("seed", range(6))
def test_rounds_of_overlapping_epochs_are_kept_apart(seed):
    def body(loop, pairs):
        groups = pairs.keyed_gather(3000, name="gather", instances=1 + seed % 2)
        again = groups.flat_map(lambda group: [((group[0] + n) % 17, (r + 1, n)) for r, n in group[1]])
        return again, groups

    flow = ice.Flow("rounds")
    start = [(n % 17, (0, n)) for n in range(240)]
    source = flow.source(Listed(start, batch=20, pause=0.01 * seed), epoch=lambda pair: pair[1][1] // 60)
    source.iterate(body, rounds=3).sink(Collect(), name="out")

    rows = [((tag.epoch, group[1][0][0]), group) for tag, group in stormy(flow, seed)]
    expected = (((n // 60, r), (n * (r + 1) % 17, (r, n))) for n in range(240) for r in range(3))
    assert received(rows, lambda tag: tag) == grouped(expected)


def test_tags_that_differ_in_a_dimension_are_kept_apart():
    class ByParity(ice.Actor):
        def on_recv(self, port, records, tag):
            for parity in (0, 1):
                self.send_by("out", [pair for pair in records if pair[1] % 2 == parity], tag.with_(side=("p", parity)))

    pairs, flow = pairs_of("even", 300), ice.Flow("sides", dimensions={"side": ()})
    flow.source(Listed(pairs, batch=30)).apply(ByParity()).keyed_gather(5000, name="gather").sink(Collect(), name="out")
    assert received(stormy(flow, 1), lambda tag: tag["side"][1]) == grouped((pair[1] % 2, pair) for pair in pairs)


@pytest.mark.parametrize("memory_bytes", [4_000, 100_000])
@pytest.mark.parametrize("side", ["before", "after"])
def test_a_crash_at_every_other_commit_changes_nothing(side, memory_bytes):
    pairs, commits = pairs_of("even", 150), []
    world = World(gathering(pairs, memory_bytes), nodes={"a": ["gather"], "b": Offer()})

    def on_commit(host, instance):
        if instance is None or instance.actor != "gather":
            return None
        commits.append(instance)
        if len(commits) % 2:
            return None
        world.clock.call_later(0.001, lambda: world.start(host.name))
        return side

    world.on_commit = on_commit
    assert received(world.finish(limit=1000)["out"]) == grouped((0, pair) for pair in pairs)
    assert len(commits) > 4


def test_nothing_is_spilled_within_the_budget():
    world = World(gathering(pairs_of("even", 400), 2**20))
    world.finish()
    assert spilled_bytes(world) is None


def test_beyond_the_budget_little_is_in_memory_and_little_is_sent_at_a_time():
    random, budget = Random(0), 100_000
    pairs = [(number % 250, random.randbytes(1000)) for number in range(1000)]
    world, in_memory = World(gathering(pairs, budget, sink=Collect(pause=0.002), buffer_bytes=20_000)), []

    def on_commit(host, instance):
        if instance is not None and instance.actor == "gather":
            in_memory.append(sum(map(len, State(host.disks[instance]).as_list("chunks", tag=ice.Tag()))))

    world.on_commit = on_commit
    assert received(world.finish()["out"]) == grouped((0, pair) for pair in pairs)
    assert spilled_bytes(world) > 9 * budget
    assert 0 < max(in_memory) <= budget
    sent = [stream for (producer, _), stream in world.watch.streams.items() if producer.actor == "gather"]
    assert max(window.cost_bytes for stream in sent for window in stream.manifests) < budget / 2


@pytest.mark.parametrize("memory_bytes", [0, -1, "plenty"])
def test_a_budget_that_is_no_number_of_bytes_is_refused(memory_bytes):
    with pytest.raises(ice.GraphError, match="memory_bytes"):
        gathering([], memory_bytes)


def test_a_real_run_finishes_on_ten_times_its_budget(shell):
    params = {"megabytes": 4, "memory_bytes": 400_000, "value_bytes": 1000, "output": "totals"}
    shell.run(ROOT / "benchmarks/flows/groups.py", "--workers", 2, "--report", "report", params=params).finish()
    assert shell.read("totals").split() == ["400", "4000", str(sum(range(4000))), "0"]
    (gather,) = json.loads(shell.read("report"))["actors"]["gather"]["instances"]
    assert gather["counters"]["spilled_bytes"] > 9 * 400_000


@pytest.mark.parametrize(("seed", "kind"), [(0, "even"), (1, "mixed")])
def test_large_batches_that_go_straight_to_disk_keep_each_group_whole_and_in_order(seed, kind, monkeypatch):
    monkeypatch.setattr("iceflow.operators.grouping._PAIRS_WORTH_PARTITIONING", 6)
    pairs = pairs_of(kind, 400, seed)
    flow = ice.Flow("groups")
    source = flow.source(Listed(pairs, batch=10, pause=0.05))
    source.keyed_gather(8_000, name="gather", instances=2).sink(Collect(), name="out")
    assert dict(group for _, group in stormy(flow, seed)) == group_by_key(pairs)
