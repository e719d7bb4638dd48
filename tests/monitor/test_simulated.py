"""The diagnosis of real nodes, on the simulator's clock and links. Each case must hold second after second."""

import asyncio
from random import Random

import pytest

import iceflow as ice
from iceflow.monitor.analysis.history import History
from iceflow.monitor.http.prometheus import metrics_of
from iceflow.monitor.page.document import page_of
from iceflow.monitor.terminal.frame import frame_of
from tests.sim.world import World


class Tap(ice.io.Source):
    """Endless pairs, `batch` at a time. It pauses between reads, or takes `seconds` inside each."""

    endless = True

    def __init__(self, batch=20, pause=0.0, seconds=0.0, size=40, hot=0.0):
        self.batch, self.poll_seconds, self.seconds, self.size, self.hot = batch, pause, seconds, size, hot

    def open(self, context, position):
        self.random, self.rested = Random(1), False

    async def read(self):
        await asyncio.sleep(self.seconds)
        self.rested = not self.rested
        if self.poll_seconds and self.rested:
            return []
        draw = self.random
        keys = (0 if draw.random() < self.hot else draw.randrange(1000) for _ in range(self.batch))
        return [(key, draw.randbytes(self.size)) for key in keys]


class Work(ice.Actor):
    def __init__(self, seconds=0.0):
        self.seconds = seconds

    async def on_recv(self, port, records, tag):
        await asyncio.sleep(self.seconds * len(records))
        self.send_by("out", records, tag)


def wired(source, *edges, instances=1, link=None, **actors):
    flow = ice.Flow("seen")
    flow.source(source, name="read", buffer_bytes=2**16)
    for name, actor in actors.items():
        flow.actor(actor, name=name, instances=instances if name == "work" else 1, buffer_bytes=2**16)
    for edge in edges:
        source, target = edge.split(">")
        flow.connect(source, target.rstrip("!"), link=link if target == "work" else None, feedback=edge.endswith("!"))
    return flow


def chain(source, work=0.0, last=0.0, **options):
    return wired(source, "read>work", "work>last", work=Work(work), last=Work(last), **options)


def world_of(flow, nodes, **options):
    return World(flow, nodes=nodes, check=False, **options)


def diagnoses(world, after=4.0, seconds=3, at="a"):
    """What the node `at` would show, and what `status` would say, each second."""
    world.run(after)
    node, history, found, earlier = world.hosts[at].node, History(), [], None
    for _ in range(seconds + 1):
        reports = []
        node.survey(lambda _, reports=reports: reports.append(node.report()))
        world.run_until(reports.__len__)
        shown = history.add(reports[0], 0).diagnosis
        if earlier is not None:
            brief = History()
            brief.add(earlier, 0)
            found += [shown, brief.add(reports[0], 0).diagnosis]
        earlier = reports[0]
        world.run(1.0)
    return found


def verdicts(found):
    return {(diagnosis.cause, diagnosis.actor, diagnosis.instance) for diagnosis in found}


APART = {"a": ["read"], "b": ["work"], "c": ["last"]}


@pytest.mark.parametrize("slow", ["work", "last"])
def test_a_slow_actor_is_named_and_not_those_that_it_blocks(slow):
    found = diagnoses(world_of(chain(Tap(), **{slow: 0.004}), APART), after=10)
    assert verdicts(found) == {("waiting", slow, 1)}


def test_a_slow_actor_behind_a_long_link_is_still_the_cause():
    assert verdicts(diagnoses(world_of(chain(Tap(), work=0.01), APART, forwarders=3, delay=0.02))) == {
        ("waiting", "work", 1)
    }


def test_a_slow_link_is_named_with_its_edge_nodes_and_round_trip():
    world = world_of(chain(Tap(size=1000)), APART, forwarders=3)
    world.net.forwarders[2].trunks[0].set(delay=0.1)
    for diagnosis in diagnoses(world):
        assert (diagnosis.cause, diagnosis.edge, diagnosis.nodes) == ("network", ("work", "last"), ("b", "c"))
        assert "round trip 20" in diagnosis.sentence


def test_a_lossy_link_is_named_with_its_retries():
    world = world_of(chain(Tap(size=1000)), {"a": ["read"], "b": ["work", "last"]}, forwarders=2, delay=0.02)
    world.run(1)
    world.net.forwarders[0].trunks[0].set(loss=0.05)
    found = diagnoses(world, after=1)
    assert {(diagnosis.cause, diagnosis.edge) for diagnosis in found} == {("network", ("read", "work"))}
    assert any("retries/s" in diagnosis.sentence for diagnosis in found)


def test_a_dead_node_is_named_by_each_of_the_others_until_it_is_back():
    world = world_of(chain(Tap(pause=0.1)), APART)
    world.run(1)
    world.crash("b")
    for at in "ac":
        assert {(d.cause, d.nodes, d.actor) for d in diagnoses(world, 0, 1, at)} == {("down", ("b",), "work")}
    world.start("b")
    assert verdicts(diagnoses(world, seconds=2)) == {("none", None, None)}


@pytest.mark.parametrize("delay", [0.001, 0.15])
def test_a_light_load_keeps_up_however_long_the_links(delay):
    world = world_of(chain(Tap(pause=0.1), work=0.002), APART, forwarders=3, delay=delay)
    assert verdicts(diagnoses(world, after=8)) == {("none", None, None)}


def test_an_actor_that_is_a_tenth_too_slow_is_named_and_one_with_a_tenth_to_spare_is_not():
    for seconds, verdict in [(0.0061, ("waiting", "work", 1)), (0.0045, ("none", None, None))]:
        assert verdicts(diagnoses(world_of(chain(Tap(pause=0.1), work=seconds), APART), after=10)) == {verdict}


def test_a_slow_source_sets_the_pace():
    found = diagnoses(world_of(chain(Tap(seconds=0.1), work=0.002), APART))
    assert verdicts(found) == {("waiting", "read", 1)} and "the rest keeps up" in found[0].sentence


def test_one_hot_instance_is_named():
    world = world_of(chain(Tap(hot=0.7), work=0.004, instances=4, link="keyed_partition"), APART)
    found = diagnoses(world)
    rows = world.hosts["b"].node.report()["actors"]["work"]["instances"]
    assert verdicts(found) == {("waiting", "work", max(rows, key=lambda row: row["records_in"])["instance"])}
    assert "skewed" in found[-2].sentence


def test_instances_that_are_all_too_slow_are_named_as_one():
    assert verdicts(diagnoses(world_of(chain(Tap(), work=0.01, instances=3), APART))) == {("waiting", "work", None)}


def test_in_a_diamond_the_slow_side_is_named_and_not_the_starved_one():
    edges = ["read>quick", "read>slow", "quick>last", "slow>last"]
    flow = wired(Tap(), *edges, quick=Work(), slow=Work(0.004), last=Work())
    world = world_of(flow, {"a": ["read", "slow"], "b": ["quick", "last"]}, forwarders=2, delay=0.02)
    assert verdicts(diagnoses(world)) == {("waiting", "slow", 1)}


@pytest.mark.parametrize(("body", "delay", "cause"), [(0.03, 0.001, "waiting"), (0.001, 0.05, "network")])
def test_a_loop_is_limited_by_its_slowest_member_or_by_the_way_between(body, delay, cause):
    flow = wired(ice.io.Items([(1, 1)]), "read>head", "head>body", "body>head!", head=Work(body / 2), body=Work(body))
    found = diagnoses(world_of(flow, {"a": ["read", "head"], "b": ["body"]}, forwarders=2, delay=delay), after=2)
    assert {diagnosis.cause for diagnosis in found} == {cause}
    assert all(d.actor == "body" if cause == "waiting" else set(d.nodes) == {"a", "b"} for d in found)


def test_the_views_follow_rescaling_and_a_drained_node_is_no_fault():
    flow = chain(Tap(pause=0.1), work=0.012, link="keyed_partition")
    world, history, activities = world_of(flow, APART, delay=0.01), History(), set()
    node = world.hosts["a"].node
    assert verdicts(diagnoses(world)) == {("waiting", "work", 1)}
    for request in [("scale", "work", 4), ("scale", "work", 3), ("drain", "b")]:
        outcome = world.request(*request)
        while not outcome:
            node.survey(lambda _: None)
            world.run(0.05)
            snapshot = history.add(node.report(), world.clock.now())
            assert page_of(snapshot) and metrics_of(snapshot) and frame_of(snapshot, 80)
            activities.add(snapshot.activity)
        assert outcome == [None]
    world.run(1)
    world.crash("b")
    assert verdicts(diagnoses(world, after=8)) == {("none", None, None)}
    assert "rescaling work from 1 to 4" in activities
