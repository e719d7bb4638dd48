"""The positions that connectors stored in format 1. Each is written here in the form that release 0.1.0 gave it."""

import os
from pathlib import Path

import mmh3
import pytest
from iceflow.apps.edges import Edges
from iceflow.apps.word_count import Collect

import iceflow as ice
from iceflow.codec.records import pack
from iceflow.io import Csv, Items, Lines
from iceflow.io.files.following.tail import sample
from iceflow.migration.format_1.positions import convert_position
from iceflow.model.errors import InputError
from iceflow.state.actor_state import State
from iceflow.store import MemoryStore
from iceflow.store.batch import WriteBatch
from tests.io.harness import TAG, open_sink, open_source, read_all, read_some


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(role, old, source=None, sink=None):
    flow = ice.Flow("old")
    flow.source(source or Items([]), name="source").sink(sink or Lines("unused"), name="sink")
    store, writes = MemoryStore(), WriteBatch()
    state = State(store)
    state.as_dict(role)["position"] = old
    state.save(writes)
    store.commit(writes)
    convert_position(store, flow.compile(), role, Path(), writes := WriteBatch())
    store.commit(writes)
    return State(store).as_dict(role)["position"]


def line(offset, lines):
    return offset, lines, False, False, "utf-8", 0


def written(data):
    return 1, len(data), mmh3.mmh3_x64_128(data).digest(), bool(data)


def followed(name, offset, lines):
    with open(name, "rb") as file:
        status, digest = os.fstat(file.fileno()), sample(file.fileno(), offset)
    file_id = (status.st_dev, status.st_ino)
    tail = (name.encode(), name.encode(), file_id, offset, digest, b"", 0, None, line(offset, lines), None)
    return [(name.partition(".")[0].encode(), ([tail], []))]


def finish(sink, position, *records):
    opened = open_sink(sink, position=position)
    opened.write(list(records), TAG)
    opened.flush()
    opened.close()


@pytest.mark.parametrize("make", [list, iter])
def test_items_resume_after_a_bare_count(make):
    """`Items` reads that itself, since a user's source may have stored it anywhere within its own position."""
    position = converted("source", 2, Items(make([1, 2, 3])))
    assert read_all(Items(make([1, 2, 3])), position=position) == [3]


@pytest.mark.parametrize(
    ("kind", "format_state", "rest"),
    [
        (Lines, None, ["3,4"]),
        (Csv, (",", False, 2, ("a", "b"), ("a", "b"), True), [{"a": "3", "b": "4"}]),
        (Edges, (",", True), [("3", "4")]),
    ],
)
def test_a_file_resumes_at_its_line(kind, format_state, rest):
    Path("in").write_text("a,b\n1,2\n3,4\n")
    source = open_source(kind("in"))
    old = (1, source.position()[1], 0, format_state, *line(8, 2))
    source.close()
    assert read_all(kind("in"), position=converted("source", old, kind("in"))) == rest


@pytest.mark.parametrize("name", ["app.log", "current"])
def test_a_followed_file_resumes_after_a_rotation_also_through_a_link(name):
    Path("app.log").write_text("one\ntwo\n")
    Path("current").symlink_to("app.log")
    position = converted("source", (1, followed(name, 4, 1)), Lines(name, follow=True))
    Path("app.log").rename("app.log.1")
    Path("app.log").write_text("three\n")
    source = open_source(Lines(name, follow=True), position=position)
    assert read_some(source) == ["two", "three"]
    source.close()


def test_a_file_that_was_rotated_before_the_first_record_is_still_read():
    Path("app.log").write_text("one\n")
    Path("following-v1").write_bytes(pack(followed("app.log", 0, 0)))
    Path("app.log").rename("app.log.1")
    log = Lines("app.log", follow=True)
    source = open_source(log, position=converted("source", None, log))
    assert source.read() == ["one"]
    source.close()


@pytest.mark.parametrize(
    ("sink", "old", "record", "text"),
    [
        (Lines("out"), written(b"n\n"), "two", "n\ntwo\n"),
        (Lines("out"), written(b""), "two", "two\n"),
        (Csv("out"), (written(b"n\n"), ("n",)), {"n": 2}, "n\n2\n"),
        (Collect("out"), (written(b"n\n"), []), ("two", 2), "n\ntwo\t2\n"),
    ],
)
def test_a_sink_cuts_off_what_was_not_committed(sink, old, record, text):
    Path("out").write_text("n\nuncommitted")
    finish(sink, converted("sink", old, sink=sink), record)
    assert Path("out").read_text() == text


@pytest.mark.parametrize(("text", "fault"), [("eno\n", "was altered"), ("on", "has only 2 of"), (None, "is gone")])
def test_a_sink_whose_file_has_changed_is_not_converted(text, fault):
    if text is not None:
        Path("out").write_text(text)
    with pytest.raises(InputError, match=f"out {fault}.*put it back"):
        converted("sink", written(b"one\n"), sink=Lines("out"))


def test_an_endless_run_goes_on_in_a_new_file_after_a_rotation():
    finish(Lines("out"), converted("sink", written(b"one\n"), Lines("log", follow=True), Lines("out")), "two")
    assert Path("out").read_text() == "two\n"
