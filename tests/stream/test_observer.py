"""Observing a simulated flow from outside its graph."""

import pytest

from iceflow.cluster.flowgraph.document import Offer
from iceflow.model.graph import InstanceId
from iceflow.net.packets.name import digits
from iceflow.net.packets.packet import Data
from iceflow.net.security.trust import KeyedTrust
from iceflow.stream.consuming.observer import Observer
from iceflow.stream.protocol.manifest import Manifest
from tests.cluster.flows import daemons, doubling, finish
from tests.sim.world import Listed


class Watcher:
    def __init__(self, world, position=None, *, reading=True, **options):
        self.records, self.reading = [], reading
        self.endpoint = world.net.endpoint(world.net.forwarders[-1])
        trust = KeyedTrust(world.anchor.issue("watcher", now=world.clock.wall()), self.endpoint)
        self.observer = Observer(
            self.endpoint, trust, world.app, "double", lambda: world.clock.call_soon(self.read), position, **options
        )

    def read(self):
        if self.reading:
            self.records += [record for batch in self.observer.take() for record in batch.records]

    def crash(self):
        self.observer.close()
        self.endpoint.close()
        return self.observer.position


@pytest.mark.parametrize("kind", ["iceflow", "nfd", "ndnd"])
def test_within_retain_an_observer_gets_each_record_once_across_its_own_and_the_producers_crashes(kind):
    flow = doubling(Listed(range(400), pause=0.2), retain=True)
    world = daemons(flow=flow, keys=True, forwarders=[kind] * 3, check=False)
    world.net.links[1].set(loss=0.05, jitter=0.01)
    records, position = [], None
    for _ in range(4):
        watcher = Watcher(world, position)
        world.run_until(lambda watcher=watcher: len(watcher.records) > 30)
        position = watcher.crash()
        records += watcher.records
        world.restart("b", down=0.5)
    watcher = Watcher(world, position)
    world.run_until(lambda: watcher.observer.ended)
    assert sorted(records + watcher.records) == [2 * n for n in range(400)]
    assert watcher.observer.missed == 0


def test_an_observer_that_stalls_holds_nothing_back_and_then_counts_exactly_what_it_missed():
    flow = doubling(Listed(range(3000), pause=0.01), retain="10kB", buffer_bytes=4096)
    world = daemons(flow=flow, keys=True, check=False)
    watcher = Watcher(world, reading=False)
    assert finish(world) == [2 * n for n in range(3000)]
    watcher.reading = True
    watcher.read()
    world.run_until(lambda: watcher.observer.ended)
    assert watcher.observer.missed > 0
    assert len(set(watcher.records)) == len(watcher.records) == 3000 - watcher.observer.missed


def test_a_time_in_retain_keeps_output_that_long_and_no_longer():
    world = daemons(flow=doubling(retain=30), keys=True, check=False)
    finish(world)
    for wait, kept in ((15, 100), (20, 0)):
        world.run(wait)
        watcher = Watcher(world)
        world.run_until(lambda watcher=watcher: watcher.observer.ended)
        assert (len(watcher.records), watcher.observer.missed) == (kept, 100 - kept)


@pytest.mark.parametrize("kind", ["iceflow", "nfd", "ndnd"])
def test_drains_do_not_look_like_forgery_to_an_observer_that_starts_before_or_after_them(kind, caplog):
    flow = doubling(Listed(range(600), pause=0.2), retain=True)
    world = daemons(flow=flow, keys=True, forwarders=[kind], check=False)
    early = Watcher(world)
    for records, leaving, spare in ((100, "b", "c"), (200, "c", "d")):
        world.run_until(lambda records=records: len(early.records) > records)
        world.add(spare, Offer(spare=True))
        world.start(spare)
        world.run(2)
        assert world.carry_out("drain", leaving) is None
    late = Watcher(world)
    world.run_until(lambda: early.observer.ended and late.observer.ended)
    world.run(5)
    assert sorted(early.records) == sorted(late.records) == [2 * n for n in range(600)]
    assert late.endpoint.drops.counts["moved"] > 10
    assert "wrong signer" not in caplog.text


@pytest.mark.parametrize(("signer", "reason"), [("a", "wrong signer"), ("b", "moved")])
def test_after_a_drain_an_observer_still_accepts_only_what_the_new_host_signs(signer, reason):
    world = daemons(flow=doubling(Listed(range(100), pause=0.5), instances=1, retain=True), keys=True, check=False)
    world.add("spare", Offer(spare=True))
    world.start("spare")
    world.run_until(lambda: world.results["out"])
    assert world.carry_out("drain", "b") is None
    name = world.names.manifests(InstanceId("double", 1), None) + digits(1)
    the_end = world.hosts[signer].trust.sign(name, Manifest([], None, b"").encode())
    world.net.forwarders[-1].core.cache.add(Data(the_end), world.clock.now())
    watcher = Watcher(world)
    world.run_until(lambda: watcher.observer.ended)
    assert sorted(watcher.records) == [2 * n for n in range(100)]
    assert watcher.endpoint.drops.counts[reason] == 1


class Released(Listed):
    """Gives its records only once the test has let it."""

    released = False

    def read(self):
        return super().read() if self.released else []


@pytest.fixture
def idle(monkeypatch):
    monkeypatch.setattr(Released, "released", False)
    world = daemons(flow=doubling(Released(range(100)), instances=1), keys=True, check=False)
    world.add("spare", Offer(spare=True))
    world.start("spare")
    return world


@pytest.mark.parametrize("event", ["restart", "drain"])
def test_without_retain_an_instance_that_restarts_or_moves_remembers_that_it_is_observed(idle, event):
    watcher = Watcher(idle)
    idle.run(20)
    position = watcher.crash()  # so that it cannot be the first to find the instance
    if event == "restart":
        idle.restart("b")
    else:
        assert idle.carry_out("drain", "b") is None
    Released.released = True
    idle.run_until(idle.ended)
    watcher = Watcher(idle, position)
    idle.run_until(lambda: watcher.observer.ended)
    assert (len(watcher.records), watcher.observer.missed) == (100, 0)


def test_an_instance_whose_observers_had_left_keeps_nothing_after_a_restart(idle):
    watcher = Watcher(idle)
    idle.run(5)
    watcher.crash()
    idle.run(12)
    idle.restart("b")
    Released.released = True
    idle.run_until(idle.ended)
    watcher = Watcher(idle)
    idle.run_until(lambda: watcher.observer.ended)
    assert (watcher.records, watcher.observer.missed) == ([], 100)


def test_from_now_it_misses_nothing_that_was_sent_while_it_was_down_without_saying_so(idle):
    watcher = Watcher(idle, since="now")
    idle.run(3)
    position = watcher.crash()
    idle.run(12)
    Released.released = True
    idle.run_until(idle.ended)
    watcher = Watcher(idle, position, since="now")
    idle.run_until(lambda: watcher.observer.ended)
    assert [gap.records for gap in watcher.observer.take_gaps()] == [100]


@pytest.mark.parametrize("retain", [None, True])
def test_from_now_it_gets_an_unbroken_rest_of_a_busy_stream(retain):
    world = daemons(flow=doubling(Listed(range(400), pause=0.2), instances=1, retain=retain), keys=True, check=False)
    world.run(6)
    watcher = Watcher(world, since="now")
    world.run_until(lambda: watcher.observer.ended)
    assert 0 < len(watcher.records) < 400
    assert watcher.records == [2 * n for n in range(400 - len(watcher.records), 400)]
    assert watcher.observer.take_gaps() == []


def test_a_position_in_a_run_that_has_been_replaced_is_a_gap(idle):
    watcher = Watcher(idle)
    idle.run(3)
    run, streams = watcher.crash()
    watcher = Watcher(idle, (run - 1, streams))
    idle.run(3)
    assert [gap.cause for gap in watcher.observer.take_gaps()] == ["afresh"]
