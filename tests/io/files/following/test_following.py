"""`follow=True`."""

import gzip
import itertools
import os
import random
import shutil

import pytest

from iceflow.codec.records import pack, unpack
from iceflow.io import Csv, Jsonl, Lines
from iceflow.io.files.following.rotation import QUIET_SECONDS
from iceflow.model.errors import ConfigError, InputError
from tests.io.harness import FakeContext, open_source


class Node:
    """Runs a source as the engine does: only a read that gave something, or asks for it, is committed."""

    def __init__(self, readable, context):
        self.readable, self.context = readable, context
        self.position = self.source = None

    def poll(self):
        self.source = self.source or open_source(self.readable, self.context, self.position)
        records = []
        while (batch := self.source.read()) or self.source.position_moved:
            records += batch
            self.position = unpack(pack(self.source.position()))
        return records

    def wait(self):
        records = self.poll()
        self.context.seconds += QUIET_SECONDS + 1
        return records + self.poll()

    def kill(self):
        if self.source is not None:
            self.source.close()
        self.source = None


@pytest.fixture
def follow(tmp_path, monkeypatch):
    monkeypatch.setattr("iceflow.io.files.following.follower._PAUSE_PER_SCAN", 0)
    nodes = []

    def start(path, kind=Lines, **context):
        nodes.append(Node(kind(path, follow=True), FakeContext(tmp_path / f"state{len(nodes)}", **context)))
        return nodes[-1]

    yield start
    for node in nodes:
        node.kill()


@pytest.fixture
def log(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs/app.log"


def add(file, text):
    with open(file, "ab") as opened:
        opened.write(text if isinstance(text, bytes) else text.encode())


def rename(log, number=1):
    log.rename(f"{log}.{number}")
    log.touch()


def copy_truncate(log, number=1):
    shutil.copy(log, f"{log}.{number}")
    os.truncate(log, 0)


def test_a_file_that_is_not_there_yet_is_awaited_and_a_line_comes_only_when_whole(log, follow, caplog):
    node = follow(log, Jsonl)
    node.readable.as_source().check()
    assert node.poll() == []
    assert f"waiting for {log}" in caplog.text
    add(log, b'1\n"caf\xc3')
    assert node.wait() == [1]
    add(log, b'\xa9"\n')
    assert node.poll() == ["café"]
    assert node.source.endless


def test_a_directory_is_refused(log):
    with pytest.raises(ConfigError, match="is a directory"):
        Lines(log.parent, follow=True).as_source().check()


@pytest.mark.parametrize("down", [False, True])
@pytest.mark.parametrize("pattern", ["app.log", "app.log*"])
def test_a_log_that_is_renamed_and_recreated_between_polls_gives_every_line_once_and_whole(log, follow, pattern, down):
    node = follow(log.parent / pattern)
    add(log, "1\n2 is ha")
    assert node.poll() == ["1"]
    if down:
        node.kill()
    add(log, "lf\n3 is ha")
    rename(log)
    add(log, "4\n")
    assert node.poll() == ["2 is half", "4"]
    add(f"{log}.1", "lf too\n")
    assert node.wait() == ["3 is half too"]


def test_a_deleted_log_is_finished_with_its_last_line_and_then_forgotten(log, follow):
    node = follow(log)
    add(log, "1\n")
    node.poll()
    add(log, "2\nno end")
    log.unlink()
    assert node.poll() == ["2"]
    assert node.wait() == ["no end"]
    [(_, tails, ignored)] = node.source.position()[-1]
    assert not tails and not ignored


@pytest.mark.parametrize("down", [False, True])
@pytest.mark.parametrize("existed", [False, True])
@pytest.mark.parametrize("rotate", [rename, copy_truncate])
def test_an_awaited_log_that_is_created_and_rotated_between_polls_is_not_missed(log, follow, rotate, existed, down):
    node = follow(log)
    add(f"{log}.1", "before the run\n")
    if existed:
        add(log, "0\n")
        assert node.poll() == ["0"]
        log.unlink()
    assert node.wait() + node.wait() == []
    if down and not existed:
        node.kill()
    add(f"{log}.3.gz", gzip.compress(b"before the run\n"))
    os.unlink(f"{log}.1")
    add(f"{log}.pid", "no log\n")
    for number, text in [(2, "1\n"), (1, "2\n")]:
        add(log, text)
        rotate(log, number)
    add(log, "3\n")
    assert node.poll() == ["1", "2", "3"]
    if down:
        node.kill()
    add(log, "4\n")
    assert node.wait() + node.wait() == ["4"]


def test_an_awaited_log_is_read_even_if_rotation_leaves_none_in_its_place(log, follow):
    node = follow(log)
    node.poll()
    add(f"{log}.1.gz", gzip.compress(b"1\n"))
    assert node.wait() + node.wait() == ["1"]
    add(log, "2\n")
    assert node.wait() == ["2"]


def test_a_copy_of_an_awaited_log_is_not_read_as_well(log, follow):
    node = follow(log)
    node.poll()
    add(log, "1\n")
    shutil.copy(log, f"{log}.1")
    assert node.wait() + node.wait() == ["1"]


def test_an_empty_log_that_is_filled_and_rotated_before_any_commit_is_not_missed(log, follow):
    log.touch()
    node = follow(log)
    node.poll()
    node.kill()
    add(log, "1\n")
    rename(log)
    assert node.poll() == ["1"]


@pytest.mark.parametrize("new", ["x\n", "x\ny\n", "x\ny\nlonger\n"])
def test_a_truncated_log_is_read_from_its_start_however_far_it_has_grown_again(log, follow, new):
    node = follow(log)
    add(log, "1\n2\n")
    node.poll()
    log.write_text(new)
    assert node.poll() == new.split()


def test_the_hole_that_a_writer_leaves_after_a_truncation_is_passed_over(log, follow):
    node = follow(log)
    with log.open("wb", buffering=0) as writer:
        writer.write(b"first\n")
        node.poll()
        copy_truncate(log)
        writer.write(b"second\n")
    assert node.poll() == ["second"]


@pytest.mark.parametrize("late", [[], ["after the copy"]])
def test_a_copy_that_the_glob_matches_is_not_read_again(log, follow, late):
    node = follow(f"{log}*")
    add(log, "line\n" * 300)
    node.poll()
    shutil.copy(log, f"{log}.1")
    add(log, "".join(f"{line}\n" for line in late))
    assert node.poll() == late
    log.write_text("new\n")
    assert node.wait() == ["new"]


def test_a_rotated_file_that_is_compressed_is_not_read_again(log, follow):
    add(f"{log}.2.gz", gzip.compress(b"0\n"))
    add(log, "1\n")
    node = follow(f"{log}*")
    assert sorted(node.poll()) == ["0", "1"]
    rename(log)
    add(f"{log}.1.gz", gzip.compress(b"1\n"))
    os.unlink(f"{log}.1")
    add(log, "2\n")
    assert node.wait() == ["2"]


def test_the_rotated_files_of_others_and_of_earlier_days_are_left_alone(log, follow):
    ours, theirs = log.parent / "app.1.log", log.parent / "app.2.log"
    for file in (ours, theirs, f"{ours}.7"):
        add(file, f"{os.path.basename(file)}\n")
    node = follow(ours)
    assert node.poll() == ["app.1.log"]
    add(f"{ours}.7", "late\n")
    theirs.write_text("theirs\n")
    rename(ours)
    rename(theirs)
    assert node.wait() == []


@pytest.mark.parametrize("rotate", [rename, copy_truncate])
@pytest.mark.parametrize("pattern", ["app.log", "*.log", "app.log*"])
def test_random_writes_rotations_and_kills_give_every_line_once_and_in_order(tmp_path, follow, rotate, pattern):
    for seed in range(25):
        rng, log = random.Random(seed), tmp_path / str(seed) / "app.log"
        log.parent.mkdir()
        node, clock = follow(log.parent / pattern), itertools.count(10**9)
        lines = [f"line {n}" for n in range(60)]
        left, rotations = "".join(f"{line}\n" for line in lines), 0
        add(log, left[:7])
        left, got = left[7:], node.poll()
        while left:
            count = rng.randint(1, 30)
            action = rng.choice(["write", "poll", "poll", "wait", "kill", "rotate"])
            if action == "rotate" and rotate is rename:
                count = left.find("\n", count) + 1 or len(left)
            add(log, left[:count])
            left = left[count:]
            if action == "rotate":
                for number in range(rotations, 0, -1):
                    os.rename(f"{log}.{number}", f"{log}.{number + 1}")
                rotate(log)
                os.utime(f"{log}.1", (time := next(clock), time))
                rotations += 1
            elif action != "write":
                got += getattr(node, action)() or []
        got += node.wait()
        node.kill()
        assert got == lines, seed


def test_a_csv_header_is_read_again_in_each_new_file(log, follow):
    node = follow(log, Csv)
    add(log, "a,")
    assert node.poll() == []
    add(log, 'b\n1,"x\n')
    assert node.poll() == []
    add(log, 'y"\n2,"z\n')
    assert node.poll() == [{"a": "1", "b": "x\ny"}]
    node.kill()
    add(log, '"\n')
    rename(log)
    add(log, "b;c\n3;4\n5\n")
    with pytest.raises(InputError, match=r"app.log:3: the row has 1 field"):
        node.poll()
    node.kill()
    node.context.on_error = "skip"
    assert node.poll() == [{"a": "2", "b": "z\n"}, {"b": "3", "c": "4"}]


@pytest.mark.parametrize("top", ["", "a,b\n", "Title\na,b\n"])
def test_a_truncated_csv_file_may_go_on_without_a_header(log, follow, top):
    node = follow(log, Csv)
    add(log, "a,b\n1,2\n")
    node.poll()
    copy_truncate(log)
    node.poll()
    add(log, f"{top}3,4\n")
    assert node.poll() == [{"a": "3", "b": "4"}]


def test_the_rows_of_a_single_column_are_not_kept_waiting(log, follow):
    node = follow(log, Csv)
    add(log, "name\nAda\n")
    assert node.poll() == [{"name": "Ada"}]


def test_utf16_is_followed_across_a_restart(log, follow):
    node, data = follow(log), "é\r\nü\r\n".encode("utf-16")
    add(log, data[:9])
    assert node.poll() == ["é"]
    node.kill()
    add(log, data[9:])
    assert node.poll() == ["ü"]


def test_instances_share_the_files_of_a_glob_and_keep_rotated_ones(log, follow):
    nodes = [follow(log.parent / "*", instance=n + 1, instances=3) for n in range(3)]
    for n in range(30):
        add(log.parent / f"s{n}.log", f"{n}\n")
    parts = [node.poll() for node in nodes]
    assert all(parts) and sorted(map(int, itertools.chain(*parts))) == list(range(30))
    for n in range(30):
        (log.parent / f"s{n}.log").rename(log.parent / (f"s{n}.log.1" if n % 2 else f"s{n}-2026-01-31.log"))
        add(log.parent / f"s{n}.log", f"{n}\n")
    assert [sorted(node.wait()) for node in nodes] == list(map(sorted, parts))


def test_more_files_are_followed_than_are_kept_open(log, follow, monkeypatch):
    monkeypatch.setattr("iceflow.io.files.following.follower.MOST_OPEN_FILES", 3)
    node, before = follow(log.parent / "*"), len(os.listdir("/dev/fd"))
    for text, expected in (("a\nb", "a"), ("c\n", "bc")):
        for n in range(20):
            add(log.parent / str(n), text)
        assert node.poll() == [expected] * 20
        assert len(os.listdir("/dev/fd")) <= before + 3
