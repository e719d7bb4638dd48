"""A file sink that another node takes over writes each record once, or waits and says why."""

import os
from pathlib import Path

import pyarrow.parquet
import pytest

from iceflow.io import Lines, Parquet
from iceflow.io.files.writing import file_locks
from iceflow.model.errors import ConfigError, InputError
from iceflow.runtime.actors.connectors import SinkInput, providing
from tests.io.harness import TAG, FakeContext, open_sink

OUT = Path("data/out")
MODES = pytest.mark.parametrize("existing", [None, "replace", "append"])


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(file_locks, "_PATIENCE_SECONDS", 0)
    OUT.parent.mkdir()


class Owner:
    """The sink on one node. Each generation has a directory of its own."""

    def __init__(self, writable, position=None, generation=1, *, endless=True, **facts):
        facts = {"has_backups": True, "taken_over": generation > 1} | facts
        self.context = FakeContext(Path(f"node-{generation}", "files"), generation=generation, **facts)
        self.context.resumed = position is not None
        self.input = SinkInput(endless=endless, run=7)
        with providing(self.input):
            self.sink = open_sink(writable, self.context, position)

    def write(self, *records):
        self.sink.write(list(records), TAG)
        return self.sink.flush()

    def finish(self, *records):
        self.input.ended = True
        self.write(*records)
        self.sink.close()
        for action in self.input.after_last_commit:
            action()


def die_before_a_commit(writable, **facts):
    """Commit "a", write "b", and return the committed position."""
    old = Owner(writable, **facts)
    position = old.write("a")
    old.write("b")
    old.sink.close()
    return position


def append(text):
    with OUT.open("a") as file:
        file.write(text)


def snapshot():
    return {path.name: path.read_bytes() for path in OUT.parent.iterdir()}, len(os.listdir("/dev/fd"))


@MODES
def test_what_the_old_owner_never_committed_is_written_once(existing):
    lines = Lines(OUT, existing=existing)
    Owner(lines, die_before_a_commit(lines), 2).finish("b", "c")
    assert OUT.read_text() == "a\nb\nc\n"


def test_what_others_have_appended_stays():
    append("before\n")
    position = die_before_a_commit(lines := Lines(OUT, existing="append"))
    append("theirs\n")
    Owner(lines, position, 2).finish("b")
    assert OUT.read_text() == "before\na\ntheirs\nb\n"


@pytest.mark.parametrize("has_written", [False, True])
def test_an_old_owner_need_not_have_committed_anything(has_written):
    append("before\n")
    lines = Lines(OUT, existing="append")
    if has_written:
        die_before_a_commit(lines)
    Owner(lines, None, 2).finish("a")
    assert OUT.read_text() == "before\na\n"


@MODES
@pytest.mark.parametrize("is_rotated", [False, True])
def test_it_waits_for_a_frozen_owner_and_undoes_what_that_writes_on_waking(existing, is_rotated):
    old = Owner(lines := Lines(OUT, existing=existing))
    position = old.write("a")
    old.write("b")
    if is_rotated:
        OUT.rename("data/out.1")
        OUT.touch()
    before = snapshot()
    with pytest.raises(ConfigError, match="still locked, probably by the node that wrote it before the takeover"):
        Owner(lines, position, 2)
    assert snapshot() == before
    old.write("c")
    old.sink.write(["d"], TAG)
    old.sink.close()
    Owner(lines, position, 2).finish("b", "c", "d")
    assert (Path("data/out.1").read_text() if is_rotated else "") + OUT.read_text() == "a\nb\nc\nd\n"


def test_an_old_owner_is_shut_out_where_there_are_no_locks(monkeypatch):
    monkeypatch.setattr(file_locks.fcntl, "flock", lambda *_: None)
    old = Owner(lines := Lines(OUT))
    new = Owner(lines, old.write("a"), 2)
    new.write("b")
    with pytest.raises(InputError, match="another node has taken over"):
        old.write("b")
    old.sink.close()
    new.finish("c")
    assert OUT.read_text() == "a\nb\nc\n"


def test_an_old_owner_that_opens_after_the_end_leaves_the_result_alone():
    position = die_before_a_commit(lines := Lines(OUT))
    Owner(lines, position, 2).finish("b", "c")
    with pytest.raises(InputError, match="another node has taken over"):
        Owner(lines, position, 1)
    assert OUT.read_text() == "a\nb\nc\n"


def test_an_old_owner_without_backups_is_shut_out_too():
    lines = Lines(OUT)
    position = die_before_a_commit(lines, has_backups=False)
    rebuilt = Owner(lines, None, 2, has_backups=False, loss_accepted=True)
    rebuilt.write("c")
    rebuilt.sink.close()
    with pytest.raises(InputError, match="another node has taken over"):
        Owner(lines, position, has_backups=False)
    assert OUT.read_text() == "a\nb\nc\n"


def test_a_missing_file_is_a_rotation_only_once_the_user_says_so():
    position = die_before_a_commit(lines := Lines(OUT))
    OUT.rename("data/out.1")
    before = snapshot()
    with pytest.raises(InputError, match=r"missing after a takeover.*`touch .*data/out`.*--accept-loss"):
        Owner(lines, position, 2)
    assert snapshot() == before
    OUT.touch()
    Owner(lines, position, 2).finish("b")
    assert (Path("data/out.1").read_text(), OUT.read_text()) == ("a\n", "b\n")


@MODES
@pytest.mark.parametrize("found", [None, "another file\n"])
def test_other_storage_is_left_alone_until_the_loss_is_accepted(existing, found):
    position = die_before_a_commit(lines := Lines(OUT, existing=existing))
    OUT.parent.rename("elsewhere")
    OUT.parent.mkdir()
    if found:
        append(found)
    before = snapshot()
    with pytest.raises(InputError, match=r"(missing|not the file).*--accept-loss"):
        Owner(lines, position, 2)
    assert snapshot() == before
    forced = Owner(lines, position, 2, loss_accepted=True)
    position = forced.write()
    forced.sink.close()
    assert "may have lost or repeated" in forced.context.problems["dropped"]
    Owner(lines, position, 2, taken_over=False).finish("b")
    assert OUT.read_text() == f"{found or ''}b\n"


def test_attempts_that_fail_do_not_undo_a_write_twice():
    old = Owner(lines := Lines(OUT), endless=False)
    position = old.write("same", "x")
    old.write("same")
    old.sink.close()
    OUT.write_text("same\ny\nsame\n")
    for _ in range(3):
        with pytest.raises(InputError, match="altered"):
            Owner(lines, position, 2, endless=False)
    assert OUT.read_text() == "same\ny\n"


def test_without_the_old_journal_only_a_file_of_its_own_is_cut_back():
    Owner(own := Lines("own"), die_before_a_commit(own, has_backups=False), 2).finish("b")
    assert Path("own").read_text() == "a\nb\n"
    position = die_before_a_commit(shared := Lines(OUT, existing="append"), has_backups=False)
    with pytest.raises(InputError, match="`truncate -s 2 "):
        Owner(shared, position, 2)
    os.truncate(OUT, 2)
    Owner(shared, position, 2).finish("b")
    assert OUT.read_text() == "a\nb\n"


@pytest.mark.parametrize("had_backups", [False, True])
def test_a_restart_may_turn_backups_on_or_off_and_leaves_no_journal_behind(had_backups):
    position = die_before_a_commit(lines := Lines(OUT, existing="append"), has_backups=had_backups)
    assert len(os.listdir("data")) == 1 + had_backups
    Owner(lines, position, has_backups=not had_backups).finish("b")
    assert snapshot()[0] == {"out": b"a\nb\n"}


def test_parquet_gives_a_reason_and_when_forced_writes_the_later_rows():
    parquet = Parquet(OUT)
    assert "wait on its node's disk" in parquet.as_sink().why_no_takeover()
    old = Owner(parquet, endless=False)
    position = old.write({"n": 1})
    with pytest.raises(ConfigError, match="still locked"):
        Owner(parquet, position, 2, endless=False, loss_accepted=True)
    old.sink.close()
    new = Owner(parquet, position, 2, endless=False, loss_accepted=True)
    new.finish({"n": 2})
    assert pyarrow.parquet.read_table(OUT).to_pylist() == [{"n": 2}]
    assert "lacks the rows" in new.context.problems["dropped"]
