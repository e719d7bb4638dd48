"""Flushes run beside later turns, unless the actor must know that each turn is safe before it takes the next."""

import pytest

import iceflow as ice
from iceflow.model.errors import StoreError
from iceflow.model.graph import InstanceId
from iceflow.runtime.turn.checkpoint import Checkpoint
from tests.sim.flows.actors import Confirm
from tests.sim.flows.sources import Forgetful, Replayable
from tests.sim.process import Flusher, OpenStore
from tests.sim.world import Collect, World

READ, PASS = InstanceId("read", 1), InstanceId("pass", 1)
RECORDS = list(range(60))
FLUSH_SECONDS = 0.05


class Pass(ice.Actor):
    def on_recv(self, port, records, tag):
        self.send_by("out", records, tag)


class SlowDisk:
    """`read` -> `pass` -> `out`, one record to a turn. Each flush of the instance `slow` takes `FLUSH_SECONDS`."""

    def __init__(self, source, actor, slow, monkeypatch):
        monkeypatch.setattr("iceflow.runtime.input_gate._TURN_RECORDS", 1)
        self.sink, flow = Collect(), ice.Flow("slow")
        records = flow.source(source(RECORDS, batch=1), name="read")
        records.apply(actor, name="pass", instances=1).sink(self.sink, name="out")
        self.world = world = World(flow, nodes=2, commit_seconds=FLUSH_SECONDS, flush_seconds=FLUSH_SECONDS)
        self.flushes = self.most_unflushed = 0
        self._slow = slow
        world.commit_duration = world.flush_duration = self._flush_duration

    def seconds(self):
        self.world.run_until(lambda: len(self.sink.rows) == len(RECORDS))
        return self.world.clock.now()

    def _flush_duration(self, instance):
        if instance != self._slow:
            return 0.0
        self.flushes += 1
        self.most_unflushed = max(self.most_unflushed, self.world.watch.histories[instance].unflushed)
        return FLUSH_SECONDS


@pytest.mark.parametrize("slow", [READ, PASS], ids=str)
def test_one_flush_covers_the_turns_that_were_taken_during_the_last_one(slow, monkeypatch):
    run = SlowDisk(Replayable, Pass(), slow, monkeypatch)
    assert run.seconds() < len(RECORDS) * FLUSH_SECONDS / 3 and run.flushes < len(RECORDS) / 3
    assert 4 < run.most_unflushed <= 9
    assert [record for _, record in run.world.finish()["out"]] == RECORDS


@pytest.mark.parametrize(("source", "actor", "slow"), [(Forgetful, Pass, READ), (Replayable, Confirm, PASS)])
def test_a_source_with_acknowledge_and_an_actor_with_after_commit_wait_for_each_flush(source, actor, slow, monkeypatch):
    run = SlowDisk(source, actor(), slow, monkeypatch)
    assert run.seconds() > len(RECORDS) * FLUSH_SECONDS and run.most_unflushed == 1
    assert [record for _, record in run.world.finish()["out"]] == RECORDS


def test_a_flush_that_fails_beside_later_turns_fails_the_node_and_releases_nothing(monkeypatch):
    def fail_after_the_first_output(store):
        if run.sink.rows and store.disk is run.world.disks[READ]:
            failed_on.append(Flusher.running)
            raise StoreError("the disk is broken")
        flush(store)

    failed_on, flush = [], OpenStore.flush
    run = SlowDisk(Replayable, Pass(), READ, monkeypatch)
    monkeypatch.setattr(OpenStore, "flush", fail_after_the_first_output)  # before any instance opens its store
    with pytest.raises(StoreError, match="the disk is broken"):
        run.world.finish()
    assert any(failed_on) and len(run.sink.rows) <= Checkpoint.load(run.world.disks[READ]).records_out < len(RECORDS)
