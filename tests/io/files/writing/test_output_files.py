"""What file sinks do about files that exist, that others write, and that are rotated."""

import bz2
import gzip
import lzma
import os
import shutil
from pathlib import Path

import pytest
import zstandard

import iceflow as ice
from iceflow.io import Csv, Jsonl, Lines
from iceflow.io.host_flags import checking_only
from iceflow.model.errors import InputError
from iceflow.runtime.actors.connectors import SinkInput, providing
from iceflow.testing import ListSink, ListSource, Simulation
from tests.io.harness import TAG, FakeContext, open_sink, write_all

PACKINGS = {"": None, ".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstandard}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text_of(path, encoding="utf-8"):
    library = PACKINGS.get(Path(path).suffix)
    with open(path, "rb") if library is None else library.open(path, "rb") as file:
        return file.read().decode(encoding)


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def simulation(source, sink, fn=lambda record: record):
    flow = ice.Flow("write")
    flow.source(source).map(fn, name="step", instances=2).sink(sink)
    return Simulation(flow)


def run(records, sink):
    flow = ice.Flow("write")
    flow.source(ice.io.Items(records)).sink(sink)
    with Simulation(flow) as running:
        running.finish()


class Life:
    """A sink that can be killed between a write and its commit, which a simulation never does."""

    def __init__(self, writable, *, endless=True):
        self.writable, self.endless, self.position = writable, endless, None
        self.start()

    def start(self):
        context = FakeContext(Path("instance"))
        context.resumed = self.position is not None
        with providing(SinkInput(endless=self.endless)):
            self.sink = open_sink(self.writable, context, self.position)

    def commit(self, *records):
        self.sink.write(list(records), TAG)
        self.position = self.sink.flush()

    def die_after_writing(self, *records):
        self.sink.write(list(records), TAG)
        self.sink.flush()
        self.sink.close()

    def finish(self, *records):
        self.start()
        self.commit(*records)
        self.sink.close()


@pytest.mark.parametrize("existing", [None, "replace"])
def test_a_file_is_kept_until_there_is_a_record_for_it(existing):
    Path("out").write_text("old\n")
    source = ListSource([0, 1, 2], batch=1, pause=5) if existing is None else ListSource([0], endless=True)
    flow = ice.Flow("late")
    flow.source(source).filter(bool).map(lambda n: (n,)).sink(Csv("out", columns=["n"], existing=existing))
    with Simulation(flow) as run:
        run.advance(1)
        run.restart()
        run.advance(1)
        assert text_of("out") == "old\n"
        if source.endless:
            source.append(1)
            source.append(2)
            source.end()
        run.finish()
    assert sorted(text_of("out").split()) == ["1", "2", "n"]


def test_a_run_that_fails_before_its_first_record_keeps_the_file():
    Path("out").write_text("old\n")
    with pytest.raises(ice.FlowError, match="ZeroDivision"):
        simulation(ListSource([0]), Lines("out"), lambda n: 1 / n).finish()
    with pytest.raises(ice.FlowError, match="JSON has no bytes"):
        run([b"x"], Jsonl("out"))
    assert text_of("out") == "old\n"


class Wrapper(ice.io.Sink):
    def __init__(self, path):
        self.inner = Lines(path).as_sink()

    def check(self):
        self.inner.check()

    def open(self, context, position):
        self.inner.open(context, position)

    def write(self, records, tag):
        self.inner.write(records, tag)

    def flush(self):
        return self.inner.flush()

    def close(self):
        self.inner.close()


@pytest.mark.parametrize(
    ("sink", "expected"),
    [
        (Lines("out"), ""),
        (Wrapper("out"), ""),
        (Csv("out", columns=["a"]), "a\n"),
        (Lines("out", existing="append"), "old\n"),
    ],
)
def test_a_run_that_ends_well_without_records_replaces_the_file(sink, expected):
    Path("out").write_text("old\n")
    run([], sink)
    assert text_of("out") == expected


@pytest.mark.parametrize("sink", [Lines("out"), Jsonl("out"), Csv("out"), Wrapper("out")])
def test_a_new_endless_run_is_refused_a_file_that_is_not_empty(sink):
    Path("out").write_text("old\n")
    flow = ice.Flow("mixed")
    flow.source(ice.io.Items([1])).merge(flow.source(ListSource(endless=True))).map(str, instances=2).sink(sink)
    with pytest.raises(ice.ConfigError, match=r'out is not empty.*existing="append".*existing="replace"'):
        Simulation(flow)
    with checking_only():  # as for a sink that is about to move to this host
        for actor in flow.compile().actors.values():
            actor.check()
    assert text_of("out") == "old\n"


def test_a_sink_that_no_endless_source_reaches_replaces_its_file():
    Path("out").write_text("old\n")
    flow = ice.Flow("apart")
    flow.source(ListSource(endless=True)).sink(ListSink())
    flow.source(ice.io.Items(["new"])).sink(Lines("out"))
    with Simulation(flow) as run:
        run.advance(2)
    assert text_of("out") == "new\n"


@pytest.mark.parametrize(
    ("before", "existing", "after"),
    [("", None, "a\nb\n"), ("old\n", "replace", "a\nb\n"), ("old\n", "append", "old\na\nb\n")],
)
def test_an_endless_run_settles_the_file_once_and_not_at_each_restart(before, existing, after):
    Path("out").write_text(before)
    source = ListSource(["a"], endless=True)
    with simulation(source, Lines("out", existing=existing)) as run:
        run.advance(2)
        run.restart()
        source.append("b")
        run.advance(5)
    assert text_of("out") == after


def test_existing_is_checked():
    with pytest.raises(ice.ConfigError, match='"replace" or "append"'):
        Lines("out", existing="keep")
    with pytest.raises(ice.ConfigError, match="is for writing"):
        Csv("in", existing="append").as_source()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", PACKINGS)
def test_appending_through_kills_gives_one_mark_one_header_and_each_row_once(suffix, encoding):
    path = f"out{suffix}"
    run([{"a": 1, "é": 2}], Csv(path, encoding=encoding, existing="append"))
    life = Life(Csv(path, encoding=encoding, existing="append"))
    life.die_after_writing({"é": "lost", "a": "before the first commit"})
    life.start()
    life.commit({"é": 4, "a": 3})
    life.die_after_writing({"a": "lost"})
    os.truncate(path, os.path.getsize(path) - 3)
    life.finish({"a": 5})
    assert text_of(path, encoding) == "a,é\n1,2\n3,4\n5,\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [("a\n1", "a\n1\n2\n"), ("a\r\n1\r\n", "a\r\n1\r\n2\n"), ("\ufeff", "\ufeffa\n2\n"), ("\ufeffa", "\ufeffa\n2\n")],
)
@pytest.mark.parametrize("path", ["out", "out.gz"])
def test_appended_rows_begin_on_a_line_of_their_own(path, before, after):
    Path(path).write_bytes(before.encode() if path == "out" else gzip.compress(before.encode()))
    run([{"a": 2}], Csv(path, existing="append"))
    assert text_of(path) == after


@pytest.mark.parametrize(
    ("path", "content", "options", "message"),
    [
        ("out", b"b,a\n1,2\n", {"columns": ["a", "b"]}, "its header is"),
        ("out", b"a;b\n1;2\n", {}, "no column 'a'"),
        ("out", "a,b\n".encode("utf-16"), {}, "another encoding"),
        ("out", b"a,b\n", {"encoding": "utf-16"}, "no byte-order mark"),
        ("out", gzip.compress(b"a,b\n"), {}, "packed with gzip"),
        ("out.gz", b"a,b\n", {}, "cannot be read"),
        *[(f"out{s}", m.compress(b"a,b\n" * 99)[:-3], {}, "cannot be read") for s, m in PACKINGS.items() if m],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_the_records_would_not_fit_is_not_added_to(path, content, options, message):
    Path(path).write_bytes(content)
    with pytest.raises(ice.IceFlowError, match=message):
        run([{"a": 3, "b": 4}], Csv(path, existing="append", **options))
    assert Path(path).read_bytes() == content


@pytest.mark.parametrize("existing", [None, "append"])
def test_a_resume_keeps_what_another_run_has_appended(existing):
    life = Life(Lines("out", existing=existing))
    life.commit("one")
    life.die_after_writing("two")
    run(["other"], Lines("out", existing="append"))
    life.finish("two")
    assert text_of("out") == "one\nother\ntwo\n"


def test_a_resume_with_nothing_written_keeps_what_another_run_has_put_there():
    life = Life(Lines("out"))
    life.commit()
    life.sink.close()
    run(["other"], Lines("out"))
    with pytest.raises(ice.ConfigError, match="is not empty"):
        life.start()
    assert text_of("out") == "other\n"


def test_a_file_has_one_writer_under_any_name(monkeypatch):
    monkeypatch.setattr("iceflow.io.files.writing.file_locks._PATIENCE_SECONDS", 0)
    first = open_sink(Lines("out"))
    os.symlink("out", "link")
    for begin in (Lines("link", existing="append").as_sink().check, lambda: open_sink(Lines("link"))):
        with pytest.raises(ice.ConfigError, match=r"another run is writing .*link"):
            begin()
    first.close()
    run(["second"], Lines("link"))
    assert text_of("out") == "second\n"


def rename():
    os.rename("out", "out.1")


def rename_and_create():
    os.rename("out", "out.1")
    Path("out").touch()


def copy_and_truncate():
    shutil.copy("out", "out.1")
    os.truncate("out", 0)


def copy_and_delete():
    shutil.copy("out", "out.1")
    os.remove("out")


ROTATIONS = [rename, rename_and_create, copy_and_truncate, copy_and_delete]


@pytest.mark.parametrize("rotate", ROTATIONS)
def test_a_running_sink_begins_a_rotated_file_anew_even_if_it_is_killed_just_then(rotate):
    life = Life(Csv("out", encoding="utf-8-sig"))
    life.commit({"n": 1})
    rotate()
    life.die_after_writing({"n": 2})
    assert text_of("out") == "\ufeffn\n2\n"
    life.finish({"n": 2})
    assert (text_of("out.1"), text_of("out")) == ("\ufeffn\n1\n", "\ufeffn\n2\n")


@pytest.mark.parametrize("endless", [True, False])
@pytest.mark.parametrize("rotate", ROTATIONS)
def test_what_was_not_committed_is_taken_out_of_a_file_that_was_rotated_while_the_sink_was_down(rotate, endless):
    Path("out.2").write_text("n\n1\n2\n")  # an older file that happens to be the same
    os.utime("out.2", (0, 0))
    life = Life(Csv("out"), endless=endless)
    life.commit({"n": 1})
    life.die_after_writing({"n": 2})
    rotate()
    life.finish({"n": 2})
    assert [text_of(name) for name in ("out.2", "out.1", "out")] == ["n\n1\n2\n", "n\n1\n", "n\n2\n"]


@pytest.mark.parametrize("remove", [os.remove, lambda path: os.truncate(path, 0)], ids=["deleted", "emptied"])
def test_only_an_endless_run_resumes_when_its_output_so_far_is_gone(remove):
    endless, bounded = Life(Lines("endless")), Life(Lines("bounded"), endless=False)
    for life in (endless, bounded):
        life.commit("one")
        life.sink.close()
        remove(life.writable.path)
    endless.finish("two")
    assert text_of("endless") == "two\n"
    with pytest.raises(InputError, match="cannot resume"):
        bounded.start()


def test_a_restart_reads_little_of_a_large_file_unless_it_was_edited(monkeypatch):
    life, read, pread = Life(Lines("out")), [], os.pread
    life.commit(*["x" * 99] * 30_000)
    life.die_after_writing("y")
    monkeypatch.setattr(os, "pread", lambda fd, size, offset: read.append(size) or pread(fd, size, offset))
    life.finish("y")
    life.finish("z")
    assert sum(read) < 1_200_000 and os.path.getsize("out") == 3_000_004
    with open("out", "r+b") as file:
        file.seek(1_000_000)
        file.write(b"!")
    os.utime("out", (1, 1))
    with pytest.raises(InputError, match="was altered"):
        life.start()


@pytest.mark.parametrize("flags", [os.O_APPEND, 0], ids=[">>", ">"])
def test_a_descriptor_of_a_file_gets_each_line_once_and_keeps_those_of_others(flags):
    fd = os.open("out", os.O_WRONLY | os.O_CREAT | flags)
    os.write(fd, b"before\n")
    life = Life(Lines(f"/dev/fd/{fd}"))
    life.commit("same")
    life.die_after_writing("same")
    os.write(fd, b"a warning\n")
    life.start()
    life.die_after_writing("same")
    life.finish("same")
    os.close(fd)
    assert text_of("out") == "before\nsame\na warning\nsame\n"


def test_two_sinks_on_one_descriptor_each_take_back_their_own_lines():
    fd = os.open("out", os.O_WRONLY | os.O_CREAT)
    twin = os.dup(fd)
    first, second = Life(Lines(f"/dev/fd/{fd}")), Life(Lines(f"/dev/fd/{twin}"))
    first.die_after_writing("first sink")
    second.die_after_writing("second")
    first.finish("first sink")
    second.finish("second")
    os.close(fd)
    os.close(twin)
    assert text_of("out") == "first sink\nsecond\n"


def test_a_resume_may_go_to_another_file_but_not_to_the_same_one_emptied():
    fd = os.open("first", os.O_WRONLY | os.O_CREAT)
    life = Life(Lines(f"/dev/fd/{fd}"), endless=False)
    life.commit("one")
    life.die_after_writing("two")
    with open("second", "w") as second:
        os.dup2(second.fileno(), fd)
    life.finish("two")
    assert (text_of("first"), text_of("second")) == ("one\n", "two\n")
    os.ftruncate(fd, 0)
    with pytest.raises(ice.ConfigError, match="resume with `>>`"):
        life.start()
    os.close(fd)


@pytest.mark.parametrize("suffix", [".bz2", ".xz", ".zst"])
def test_packed_output_without_records_is_valid(suffix):
    write_all(Lines(f"out{suffix}"), [])
    assert os.path.getsize(f"out{suffix}") > 0 and text_of(f"out{suffix}") == ""
