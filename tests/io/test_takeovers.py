"""What sources, list connectors, users' actors and worker programs do when another node takes them over."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet
import pytest

import iceflow as ice
from iceflow.io import Lines, Parquet
from iceflow.io.files.writing import file_locks
from iceflow.model.errors import InputError
from iceflow.model.graph import InstanceId
from iceflow.model.resuming.input_digests import InputDigest
from iceflow.operators.connectors.sink import SinkActor
from iceflow.operators.connectors.source import SourceActor
from iceflow.runtime.actors.failure import StepError
from iceflow.runtime.callbacks.context import HostServices
from iceflow.runtime.turn.runner import TurnInput, TurnRunner
from iceflow.store.memory import MemoryStore
from iceflow.stream.protocol.names import RunNames
from iceflow.testing import ListSink, ListSource
from tests.io.harness import TAG, FakeContext, blocks_of, open_sink, open_source, read_all, read_some


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(file_locks, "_PATIENCE_SECONDS", 0)


def old_node():
    return FakeContext(Path("old"), has_backups=True)


def new_node(**facts):
    return FakeContext(Path("new"), generation=2, has_backups=True, taken_over=True, **facts)


def test_bounded_input_goes_on_in_an_equal_copy_and_waits_for_one_that_differs():
    Path("in").write_text("a\nb\n")
    with blocks_of(2):
        old = open_source(Lines("in"), old_node())
        assert read_some(old) == ["a"]
    position, digests = old.position(), {"in": InputDigest(old.input_digest())}
    old.close()
    Path("copy").write_text("a\nc\n")
    with pytest.raises(InputError, match="has changed"):
        open_source(Lines("copy"), new_node(input_digests=digests), position)
    assert not Path("new").exists()
    shutil.copy("in", "copy")
    assert read_all(Lines("copy"), new_node(input_digests=digests), position) == ["b"]


def test_parquet_input_goes_on_without_its_inventory():
    pyarrow.parquet.write_table(pa.table({"n": [1]}), "1.parquet")
    pyarrow.parquet.write_table(pa.table({"n": [2]}), "2.parquet")
    old = open_source(Parquet("*.parquet"), old_node())
    old.read()
    old.close()
    assert read_all(Parquet("*.parquet"), new_node(), old.position()) == [{"n": 2}]


def test_the_first_scan_is_committed_so_that_a_log_which_is_rotated_unread_is_found():
    Path("log").touch()
    old = open_source(log := Lines("log", follow=True), old_node())
    assert old.read() == [] and old.position_moved
    position = old.position()
    old.close()
    Path("log").write_text("a\n")
    Path("log").rename("log.1")
    Path("log").write_text("b\n")
    new = open_source(log, new_node(), position)
    assert new.read() == ["a", "b"]
    new.close()


def test_a_followed_file_that_is_missing_is_awaited_even_if_bad_records_are_skipped():
    Path("log").write_text("a\n")
    old = open_source(log := Lines("log", follow=True), old_node())
    assert old.read() == ["a"]
    position = old.position()
    old.close()
    os.mkdir("away")
    Path("log").rename("away/log")
    descriptors = os.listdir("/dev/fd")
    with pytest.raises(InputError, match=r"it is gone.*put it back, or force the takeover with --accept-loss"):
        open_source(log, new_node(on_error="skip"), position)
    assert os.listdir("/dev/fd") == descriptors
    forced = open_source(log, context := new_node(loss_accepted=True), position)
    assert forced.read() == [] and forced.position_moved and "it is gone" in context.problems["dropped"]
    Path("log").write_text("b\n")
    assert forced.read() == ["b"]
    forced.close()


def test_a_forced_takeover_reads_a_pipe_as_a_new_stream():
    os.mkfifo("pipe")
    writer, position = os.open("pipe", os.O_RDWR), None
    for context, line in (old_node(), "first"), (new_node(loss_accepted=True), "second"):
        source = open_source(Lines("pipe", follow=True), context, position)
        os.write(writer, f"{line}\n".encode())
        assert read_some(source) == [line]
        position = source.position()
        source.close()
    os.close(writer)
    assert "lost the spool" in context.problems["dropped"]


def test_only_connectors_that_cannot_go_on_exactly_give_a_reason():
    assert "standard input" in SourceActor(Lines("-").as_source()).why_no_takeover()
    assert SinkActor(Parquet("out").as_sink()).why_no_takeover()
    assert SourceActor(Lines("log", follow=True).as_source()).why_no_takeover() is None
    assert SinkActor(Lines("out", existing="append").as_sink()).why_no_takeover() is None


def test_a_list_sink_ignores_an_old_owner_even_if_that_opens_again():
    old = open_sink(sink := ListSink(), old_node())
    old.write(["a"], TAG)
    position = old.flush()
    old.write(["b"], TAG)
    new = open_sink(sink, new_node(), position)
    old.write(["c"], TAG)
    new.write(["b"], TAG)
    open_sink(sink, old_node(), position).write(["b"], TAG)
    assert sink.records == ["a", "b"]


def test_a_list_source_is_not_disturbed_by_an_old_owner():
    old = open_source(source := ListSource("abc", batch=1), old_node())
    old.read()
    new = open_source(source, new_node(), old.position())
    assert [new.read(), new.read(), old.read()] == [["b"], ["c"], ["b"]]
    new.acknowledge()
    old.acknowledge()
    assert source.acknowledged == 3


class Instance:
    """The only instance of a program's only actor, on the node of each generation in turn."""

    def __init__(self, program):
        self.program, self.store = program, MemoryStore()

    def start(self, generation=1, **facts):
        clock, worker = SimpleNamespace(now=float, wall=float), SimpleNamespace(wait_for=None, start_background=None)
        directory, instance = Path(f"node-{generation}"), InstanceId(next(iter(self.program.actors)), 1)
        host = HostServices(False, directory, generation=generation, taken_over=generation > 1, has_backups=True)
        host = host._replace(**facts)
        self.runner = TurnRunner(self.program, instance, RunNames("app", 1), self.store, clock, worker, host)
        self.turn(wake=False)
        return self

    def turn(self, *, wake=True):
        if (commit := self.runner.turn(TurnInput(wake=wake)).commit) is not None:
            self.store.commit(commit.writes)
            self.runner.after_commit()

    def finish(self):
        for _ in range(50):
            self.turn()
        assert self.runner.checkpoint.finished


class Keeper(ice.Actor):
    inputs = ()

    def __init__(self, uses):
        self.uses = uses

    def on_start(self):
        self.context.hold(self.context.first_tag())
        self.context.wake_after(0)
        self.context.count("starts after a takeover", self.context.taken_over)

    def on_wake(self):
        getattr(self.context, self.uses)
        self.context.count("wake-ups after a takeover", self.context.taken_over)


def keeper(uses):
    flow = ice.Flow("app")
    flow.actor(Keeper(uses), name="keeper")
    (instance := Instance(flow.compile()).start()).turn()
    return instance


def test_an_actor_that_has_used_its_directory_goes_on_only_if_the_loss_is_accepted():
    instance = keeper("directory").start()
    with pytest.raises(StepError, match=r"kept files of its own.*--accept-loss"):
        instance.start(2)
    instance.start(2, loss_accepted=True)


def test_an_actor_with_scratch_files_goes_on_and_is_told_so_in_its_first_turn():
    (instance := keeper("scratch_directory").start(2)).turn()
    assert instance.runner.checkpoint.counters == {"starts after a takeover": 1, "wake-ups after a takeover": 0}


class OneByOne(ice.io.Source):
    """Gives two records on the first node, and two more on the next."""

    poll_seconds = 1e-9

    def open(self, context, position):
        self.context, self.given = context, position or 0

    def read(self):
        if self.given == 2 and self.context.generation == 1:
            return []
        self.given += 1
        return [{"n": self.given}] if self.given <= 4 else None

    def position(self):
        return self.given


def worker_writing(writable):
    """Return a worker whose action has committed two records, and waits for more."""

    @ice.program
    def main(flow):
        flow.source(OneByOne()).sink(writable)

    instance = Instance(main.compile(1)).start()
    for _ in range(4):
        instance.turn()
    return instance


def test_a_worker_waits_in_its_first_turn_for_the_sink_of_its_action():
    instance = worker_writing(ice.io.Jsonl("out", existing="append"))
    frozen = instance.runner
    with pytest.raises(StepError, match="still locked"):
        instance.start(2)
    frozen.stop()
    instance.start(2).finish()
    assert [record["n"] for record in read_all(ice.io.Jsonl("out"))] == [1, 2, 3, 4]


def test_a_worker_waits_for_an_admin_if_its_action_cannot_go_on_exactly():
    instance = worker_writing(Parquet("out"))
    instance.runner.stop()
    with pytest.raises(StepError, match=r"wait on its node's disk.*--accept-loss"):
        instance.start(2)
    instance.start(2, loss_accepted=True).finish()
    assert read_all(Parquet("out")) == [{"n": 3}, {"n": 4}]
