"""Standard input, pipes and other input that can be read only once."""

import errno
import gzip
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import pytest

from iceflow.io import Lines
from iceflow.io.host_flags import checking_only
from iceflow.model.errors import ConfigError, InputError
from tests.io.harness import (
    FakeContext,
    drain,
    open_source,
    read_all,
    read_some,
    read_with_a_crash_after_every_commit,
)

MANY = [f"{n} {'x' * 100}" for n in range(60_000)]
DATA = "\n".join(MANY).encode()


class Pipe:
    def __init__(self):
        self.reader, writer = os.pipe()
        self.writer = os.fdopen(writer, "wb")
        self.lines = Lines(f"/dev/fd/{self.reader}")

    def send(self, data):
        self.writer.write(data)
        self.writer.flush()

    def pour(self, data):
        def run():
            with suppress(BrokenPipeError), self.writer:
                self.writer.write(data)

        threading.Thread(target=run, daemon=True).start()


@pytest.fixture
def pipe():
    pipe = Pipe()
    yield pipe
    os.close(pipe.reader)
    pipe.writer.close()


@pytest.fixture
def context(tmp_path):
    return FakeContext(tmp_path / "state")


def spooled_bytes(context):
    return sum(file.stat().st_size for file in context.directory.rglob("[0-9]*"))


@pytest.mark.parametrize("spools", [True, False])
def test_a_line_is_passed_on_as_soon_as_it_ends(pipe, context, spools):
    source = open_source(pipe.lines, context if spools else FakeContext())
    assert source.read() == source.read() == []
    pipe.send(b"one\ntw")
    assert source.read() == ["one"]
    pipe.send(b"o\r")
    assert source.read() == ["two"]
    pipe.pour(b"\nthree")
    assert drain(source) == ["three"]
    assert not source.endless


def test_what_was_read_and_not_committed_comes_again(pipe, context):
    source = open_source(pipe.lines, context)
    pipe.send(b"lost before the first commit\n")
    source.read()
    source.close()
    source = open_source(pipe.lines, context)
    pipe.send(b"half a ")
    assert source.read() == ["lost before the first commit"]
    position = source.position()
    source.acknowledge()
    pipe.send(b"line\n")
    assert source.read() == ["half a line"]
    source.close()
    pipe.pour(b"end")
    assert read_all(pipe.lines, context, position) == ["half a line", "end"]


@pytest.mark.parametrize("how", ["splice", "no splice", "splice refused", "durable", "gzip", "utf-16"])
def test_a_stream_survives_a_crash_after_every_commit(pipe, context, how, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EINVAL, "Invalid argument")

    if how == "no splice":
        monkeypatch.delattr(os, "splice", raising=False)
    if how == "splice refused":
        monkeypatch.setattr(os, "splice", refuse, raising=False)
    context.durable = how == "durable"
    pipe.pour(gzip.compress(DATA, 1) if how == "gzip" else DATA.decode().encode(how if how == "utf-16" else "ascii"))
    assert read_with_a_crash_after_every_commit(pipe.lines, context) == MANY


def test_the_spool_is_trimmed_as_records_are_committed(pipe, context):
    pipe.pour(DATA)
    source, largest = open_source(pipe.lines, context), 0
    while source.read() is not None:
        source.position()
        source.acknowledge()
        largest = max(largest, spooled_bytes(context))
    source.close()
    assert 0 < largest < 3 * 2**20 < len(DATA)
    assert spooled_bytes(context) == 0


def test_a_durable_spool_is_on_disk_before_its_position_is_given(pipe, context, monkeypatch):
    context.durable, synced = True, []
    source = open_source(pipe.lines, context)
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_size))
    pipe.send(b"a\nb")
    source.read()
    source.position()
    source.close()
    assert synced == [3]


def test_a_lost_spool_is_an_error(pipe, context, tmp_path):
    source = open_source(pipe.lines, context)
    pipe.send(b"a\n")
    source.read()
    position = source.position()
    source.close()
    with pytest.raises(InputError, match="is missing"):
        open_source(pipe.lines, FakeContext(tmp_path / "other"), position)


def interrupted_after(pipe, context, data, follow=False):
    """The position and the lines of a run that stops when it has taken `data`, whose last line has no end."""
    threading.Thread(target=pipe.send, args=[data], daemon=True).start()
    source, lines = open_source(Lines(pipe.lines.path, follow=follow), context), []
    while len(lines) < data.count(b"\n"):
        lines += source.read()
        position = source.position()
        source.acknowledge()
    source.close()
    return position, lines


def resumed_on(data, context, position, follow=False):
    other = Pipe()
    other.pour(data)
    try:
        return read_all(Lines(other.lines.path, follow=follow), context, position)
    finally:
        os.close(other.reader)


@pytest.mark.parametrize("size", [150, 3_000_000])
def test_input_that_is_piped_in_again_is_counted_once(pipe, context, size):
    position, lines = interrupted_after(pipe, context, DATA[:size])
    assert lines + resumed_on(DATA, context, position) == MANY


@pytest.mark.parametrize("how", ["the rest", "shorter", "edited", "empty"])
def test_a_pipe_with_other_input_is_refused_and_the_right_one_still_resumes(pipe, context, how):
    position, lines = interrupted_after(pipe, context, DATA[:3_000_000])
    data = {"the rest": DATA[3_000_000:], "shorter": DATA[:9000], "edited": DATA.replace(b"\n777 ", b"\n778 ")}
    with pytest.raises(InputError, match=r"another pipe.*send the same input again"):
        resumed_on(data.get(how, b""), context, position)
    assert lines + resumed_on(DATA, context, position) == MANY


def test_input_that_was_read_to_its_end_may_be_repeated_or_left_out_but_not_extended(pipe, context):
    pipe.pour(b"a\n")
    assert read_all(pipe.lines, context) == ["a"]
    assert resumed_on(b"a\n", context, None) == resumed_on(b"", context, None) == ["a"]
    with pytest.raises(InputError, match="another pipe"):
        resumed_on(b"a\nb\n", context, None)


def test_a_live_feed_carries_on_unless_it_seems_to_start_again(pipe, context):
    position, _ = interrupted_after(pipe, context, b"line 1\n", follow=True)
    with pytest.raises(InputError, match="counted twice"):
        resumed_on(b"line 1\nline 2\n", context, position, follow=True)
    assert resumed_on(b"line 2\nline 3\n", context, position, follow=True) == ["line 2", "line 3"]


def test_a_named_pipe_that_a_new_command_opens_is_another_pipe(tmp_path, context):
    os.mkfifo(fifo := tmp_path / "fifo")
    position, lines = None, []
    for data in (b"a\n", b"a\nb\n"):
        checked = Lines(fifo).as_source()
        checked.check()
        with fifo.open("wb", buffering=0) as writer:
            source = open_source(checked, context, position)
            writer.write(data)
            lines += read_some(source)
            position = source.position()
            source.close()
    assert lines == ["a", "b"]


def test_sockets_and_devices_are_streams_too(context):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"a\nb")
        theirs.shutdown(socket.SHUT_WR)
        assert read_all(Lines(f"/dev/fd/{ours.fileno()}"), context) == ["a", "b"]
    assert read_all(Lines(os.devnull)) == []


def test_a_named_pipe_waits_for_its_writer_and_outlives_a_reader(tmp_path, context):
    os.mkfifo(fifo := tmp_path / "fifo")
    checked = Lines(fifo).as_source()
    checked.check()
    source = open_source(checked, context)
    assert source.read() == []
    with fifo.open("wb", buffering=0) as writer:
        writer.write(b"a\n")
        assert read_some(source) == ["a"]
        position = source.position()
        source.close()
        writer.write(b"while the node is down\n")
    assert read_all(checked, context, position) == ["while the node is down"]
    assert read_all(Lines(fifo), context, position) == ["while the node is down"]  # needs no writer once it has ended


def test_only_looking_at_a_named_pipe_does_not_wake_its_writer(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    source = Lines(fifo).as_source()
    with checking_only():
        source.check()
    with pytest.raises(OSError, match="No such device"):
        os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)


def test_a_descriptor_that_is_not_open_is_refused():
    with pytest.raises(ConfigError, match="cannot read /dev/fd/987"):
        Lines("/dev/fd/987").as_source().check()


COPY_THROUGH_KILLS = """
import ast, os, pathlib, random, signal, sys, time
from iceflow.io import Lines
from tests.io.harness import TAG, FakeContext, open_sink, open_source

home = pathlib.Path(sys.argv[1])
sys.stdin = None

def node(started):
    saved = ast.literal_eval((home / "commit").read_text()) if (home / "commit").exists() else (None, None)
    source = open_source(Lines("-"), FakeContext(home / "state"), saved[0])
    sink = open_sink(Lines(home / "out"), None, saved[1])
    os.close(started)
    while (lines := source.read()) is not None:
        sink.write(lines, TAG)
        (home / "next").write_text(repr((source.position(), sink.flush())))
        (home / "next").replace(home / "commit")
        source.acknowledge()

rng, kills = random.Random(1), 0
while True:
    waiting, started = os.pipe()
    if not (pid := os.fork()):
        node(started)
        os._exit(0)
    os.close(started)
    os.read(waiting, 1)
    os.close(waiting)
    if kills < 40:
        time.sleep(rng.random() * 0.002)
        os.kill(pid, signal.SIGKILL)
    if (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) != -signal.SIGKILL:
        print(kills)
        sys.exit(code)
    kills += 1
"""


@pytest.mark.skipif(not hasattr(os, "splice"), reason="without splice, a kill can lose the block being moved")
@pytest.mark.parametrize("stdin", ["pipe", "file"])
def test_standard_input_loses_nothing_to_kill_9(tmp_path, stdin, pytestconfig):
    (tmp_path / "in").write_bytes(b"taken by the shell\n" + DATA)
    with (tmp_path / "in").open("rb", buffering=0) as file:
        file.readline()
        done = subprocess.run(
            [sys.executable, "-c", COPY_THROUGH_KILLS, tmp_path],
            cwd=pytestconfig.rootpath,
            stdout=subprocess.PIPE,
            check=True,
            **({"input": DATA} if stdin == "pipe" else {"stdin": file}),
        )
    assert int(done.stdout) > 0
    assert (tmp_path / "out").read_text().splitlines() == MANY
