import gzip
import os
import select
import threading

import pytest

from iceflow.io import Csv, Jsonl, Lines
from iceflow.model.errors import ConfigError, InputError
from tests.io.harness import TAG, FakeContext, open_sink, write_all


@pytest.fixture
def file(tmp_path):
    return tmp_path / "out.txt"


def test_text_is_written_as_it_is_and_tuples_and_lists_as_rows(file):
    write_all(Lines(file), ["é a", "", ("word", 2), [1.5, None], 7])
    assert file.read_bytes().decode() == "é a\n\nword\t2\n1.5\tNone\n7\n"


def test_a_new_run_replaces_the_file_even_with_nothing(file):
    file.write_text("old\n")
    write_all(Lines(file), [])
    assert file.read_text() == ""


@pytest.mark.parametrize("kind", [Lines, Jsonl])
def test_a_restart_cuts_off_what_was_not_committed(file, kind):
    position = None
    for n in range(3):
        sink = open_sink(kind(file), position=position)
        sink.write([n], TAG)
        position = sink.flush()
        sink.write([99], TAG)
        sink.close()
    open_sink(kind(file), position=position).close()
    assert file.read_text() == "0\n1\n2\n"
    assert not sink.splits


@pytest.mark.parametrize(
    ("content", "message"), [("one\n", "has only 4 of the 8 bytes"), ("one\ntoo\nmore\n", "was altered")]
)
def test_a_file_that_is_not_as_it_was_left_is_refused_and_kept(file, content, message):
    position = write_all(Lines(file), ["one", "two"])
    file.write_text(content)
    with pytest.raises(InputError, match=f"out.txt {message}"):
        open_sink(Lines(file), position=position)
    assert file.read_text() == content


def test_a_deleted_file_is_refused(file):
    position = write_all(Lines(file), ["one"])
    file.unlink()
    with pytest.raises(InputError, match=r"out.txt is gone"):
        open_sink(Lines(file), position=position)


@pytest.mark.parametrize(("durable", "expected"), [(True, [4]), (False, [])])
def test_flush_syncs_the_file_of_a_durable_run(file, monkeypatch, durable, expected):
    sink, synced = open_sink(Lines(file), FakeContext(durable=durable)), []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_size))
    sink.write(["one"], TAG)
    sink.flush()
    sink.close()
    assert synced == expected


@pytest.mark.parametrize(("path", "expected"), [("-", "a\na\n"), ("/dev/stdout", "a\na\n"), ("/dev/null", "")])
def test_standard_output_and_devices_are_only_added_to(capfd, path, expected):
    os.write(1, b"before\n")
    Lines(path).as_sink().check()
    position = None
    for _ in range(2):
        sink = open_sink(Lines(path), FakeContext(durable=True), position)
        sink.write(["a"], TAG)
        position = sink.flush()
        sink.close()
    assert capfd.readouterr().out == "before\n" + expected


def test_a_pipe_gets_whole_lines_in_writes_that_cannot_be_torn(monkeypatch):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    lines, received, writes, write = [f"line {n}" for n in range(30_000)], [], [], os.write
    with os.fdopen(reader) as pipe:
        thread = threading.Thread(target=lambda: received.extend(pipe.read().splitlines()))
        thread.start()
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", lambda fd, data: writes.append(bytes(data)) or write(fd, data))
            write_all(Lines(f"/dev/fd/{writer}"), lines)
        write_all(Lines(f"/dev/fd/{writer}"), ["x" * 200_000])
        os.close(writer)
        thread.join()
    assert received == [*lines, "x" * 200_000]
    assert all(data.endswith(b"\n") and len(data) <= select.PIPE_BUF for data in writes)


def test_a_reader_that_went_away_is_a_broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with pytest.raises(BrokenPipeError):
        write_all(Lines(f"/dev/fd/{writer}"), ["a"])
    os.close(writer)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_names_the_file_and_the_cause():
    with pytest.raises(InputError, match="cannot write /dev/full: No space left"):
        write_all(Lines("/dev/full"), ["a"])


def test_text_that_the_encoding_lacks_names_the_options(file):
    with pytest.raises(InputError, match=r"u20ac.*out.txt.*encoding=.*errors="):
        write_all(Lines(file, encoding="ascii"), ["€"])


@pytest.mark.parametrize(("name", "message"), [("none/out", "there is no directory"), ("", "names a directory")])
def test_check_finds_what_cannot_be_written(tmp_path, name, message):
    with pytest.raises(ConfigError, match=message):
        Lines(tmp_path / name).as_sink().check()


def test_check_finds_a_directory_without_permission(file, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # modes do not bind root
    with pytest.raises(ConfigError, match="is not writable"):
        Lines(file).as_sink().check()


def test_check_creates_and_changes_nothing(file):
    Lines(file).as_sink().check()
    assert not file.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "unpack"), [("out", bytes), ("out.gz", gzip.decompress)])
def test_a_file_is_whole_at_each_commit_with_one_mark_and_one_header(tmp_path, name, unpack, encoding):
    file, position = tmp_path / name, None
    for n in range(3):
        sink = open_sink(Csv(file, encoding=encoding), position=position)
        sink.write([{"é": n}], TAG)
        position = sink.flush()
        assert unpack(file.read_bytes()) == "é\n0\n1\n2\n"[: 4 + 2 * n].encode(encoding)
        sink.write([{"é": os.urandom(50_000).hex()}], TAG)
        sink.close()
        os.truncate(file, file.stat().st_size - 9)  # as a kill leaves it


def test_gzip_output_with_no_records_is_still_gzip(tmp_path):
    write_all(Lines(tmp_path / "out.gz"), [])
    assert (tmp_path / "out.gz").read_bytes().startswith(b"\x1f\x8b")
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == b""


@pytest.mark.parametrize("writable", [Lines("a", follow=True), Csv("a", follow=True), Csv("a", skip=1)])
def test_options_for_reading_are_refused(writable):
    with pytest.raises(ConfigError, match="is for reading"):
        writable.as_sink()
