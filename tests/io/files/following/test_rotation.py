"""Followed files that are replaced, packed, lost, linked or left unfinished."""

import bz2
import gzip
import itertools
import lzma
import os
import random
from pathlib import Path

import pytest
import zstandard

from iceflow.io import Csv
from iceflow.io.files.following.rotation import STALLED_SECONDS
from iceflow.io.files.following.tail import generation_of
from iceflow.model.errors import InputError
from tests.io.files.following.test_following import add, copy_truncate, follow, log, rename  # noqa: F401 (fixtures)
from tests.io.harness import open_source

# ruff: noqa: F811 (the fixtures again)

PACKERS = {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstandard}
LONG = [f"line {n}" for n in range(400)]  # more than the samples that a file is known by


def text(lines):
    return "".join(f"{line}\n" for line in lines)


def pack(path, suffix="gz"):
    status = os.stat(path)
    add(f"{path}.{suffix}", PACKERS[suffix].compress(Path(path).read_bytes()))
    os.utime(f"{path}.{suffix}", ns=(status.st_atime_ns, status.st_mtime_ns))
    os.unlink(path)


def replace(path, content):
    add(new := path.with_name(".new"), content)
    new.replace(path)


def patiently(node):
    records = node.poll()
    node.context.seconds += STALLED_SECONDS + 1
    return records + node.poll()


def started(follow, log, lines, pattern="app.log", *, down=False, **context):
    add(log, text(lines))
    node = follow(log.parent / pattern, **context)
    assert node.poll() == lines
    if down:
        node.kill()
    return node


@pytest.mark.parametrize("down", [False, True])
@pytest.mark.parametrize("lines", [["one"], LONG], ids=["short", "long"])
@pytest.mark.parametrize("backup", [False, True])
def test_a_longer_copy_that_takes_a_logs_name_gives_only_its_new_lines(log, follow, lines, backup, down):
    node = started(follow, log, lines, "*.log", down=down)
    for count in (1, 2):
        if backup:
            log.rename(f"{log}~")
        replace(log, text(lines + ["new"] * count))
        assert node.wait() == ["new"]


def test_a_longer_copy_that_is_seen_while_it_is_written_over_a_log_gives_only_its_new_lines(log, follow):
    node, data = started(follow, log, LONG), text([*LONG, "new"])
    for size in (0, 2000):
        log.write_text(data[:size])
        assert node.poll() == []
    log.write_text(data)
    assert node.wait() == ["new"]


@pytest.mark.parametrize("edit", [replace, Path.write_text])
def test_a_log_whose_read_lines_are_edited_fails_the_flow(log, follow, edit):
    node = started(follow, log, LONG)
    edit(log, text([*LONG[:300], "inserted", *LONG[300:]]))
    with pytest.raises(InputError, match=r"app.log: lines that had been read were changed"):
        node.wait()


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("pattern", ["app.log", "app.log*"])
def test_rotations_that_are_packed_while_down_are_read_in_order(log, follow, pattern, suffix):
    node = started(follow, log, LONG, pattern, down=True)
    for number, line in ((2, "unread\n"), (1, "missed\n")):
        add(log, line)
        os.utime(log, (10 - number, 10 - number))
        rename(log, number)
        pack(f"{log}.{number}", suffix)
    add(log, "new\n")
    assert node.wait() == ["unread", "missed", "new"]
    node.kill()
    assert node.wait() == []


@pytest.mark.parametrize("rotate", [rename, copy_truncate])
@pytest.mark.parametrize("delay", [0, 1])
@pytest.mark.parametrize("pattern", ["app.log", "app.log*"])
def test_random_rotations_with_packing_and_kills_give_every_line_once(tmp_path, follow, rotate, delay, pattern):
    for seed in range(6):
        rng, log = random.Random(seed), tmp_path / str(seed) / "app.log"
        log.parent.mkdir()
        node, clock = started(follow, log, ["first"], pattern), itertools.count(10**9)
        lines, got, rotations = [], [], 0
        for step in range(30):
            lines += (new := [f"{step} {n}" for n in range(rng.choice([0, 1, 1, 300]))])
            add(log, text(new))
            action = rng.choice(["poll", "poll", "wait", "kill", "rotate", "rotate"])
            if action != "rotate":
                got += getattr(node, action)() or []
                continue
            for number in range(rotations, 0, -1):
                suffix = ".gz" * (number > delay)
                os.rename(f"{log}.{number}{suffix}", f"{log}.{number + 1}{suffix}")
            rotate(log)
            os.utime(f"{log}.1", (time := next(clock), time))
            if (rotations := rotations + 1) > delay:
                got += node.poll() if rng.random() < 0.3 else []
                pack(f"{log}.{1 + delay}")
        got += node.wait() + node.wait()
        node.kill()
        assert sorted(got) == sorted(lines), seed


def test_files_that_are_packed_while_the_source_is_behind_are_read_once(log, follow, monkeypatch):
    node = started(follow, log, ["first"])
    monkeypatch.setattr("iceflow.io.files.following.follower.BLOCK_BYTES", 2)
    monkeypatch.setattr("iceflow.io.files.following.tail.BLOCK_BYTES", 100)
    add(log, text(LONG))
    rename(log, 2)
    add(log, "unopened\n")
    got = node.source.read()
    rename(log, 1)
    for number in (2, 1):
        pack(f"{log}.{number}")
    for _ in range(5):
        got += node.wait()
    assert got == [*LONG, "unopened"]


def test_a_new_file_that_gets_the_inode_of_a_packed_one_is_not_taken_for_it(log, follow):
    node = started(follow, log, ["one"], down=True)
    with log.open() as file:
        if generation_of(file.fileno()) is None:
            pytest.skip("this file system does not tell the generations of an inode apart")
    add(log, "no end")
    log.rename(f"{log}.1")
    pack(f"{log}.1")
    add(log, "one\n")
    assert node.wait() == ["no end", "one"]


def test_a_file_that_is_still_being_packed_is_not_read(log, follow):
    node = started(follow, log, LONG, "app.log*")
    rename(log)
    packed = gzip.compress(text(LONG).encode())
    for part in (packed[:1], packed[1:500], packed[500:]):
        add(f"{log}.1.gz", part)
        assert node.poll() == []
    assert node.wait() == []
    os.unlink(f"{log}.1")
    assert node.wait() == []


def test_a_new_packed_file_is_read_whatever_its_name(log, follow):
    node = started(follow, log, ["one"], "app.log*")
    add(f"{log}.restored.gz", gzip.compress(b"other\n"))
    assert node.wait() == ["other"]


def lose(log, how):
    if how == "truncated":
        os.truncate(log, 0)
    else:
        log.rename(log.parent.parent / "elsewhere")
    add(log, "new\n")


@pytest.mark.parametrize("how", ["truncated", "gone"])
def test_a_log_that_is_lost_while_down_fails_the_flow_unless_skipping_is_asked_for(log, follow, how):
    node = started(follow, log, ["one"], "*.log", down=True)
    lose(log, how)
    with pytest.raises(InputError, match=f'app.log: it .* {how}.*followed line 1 may be lost.*on_error="skip"'):
        node.poll()
    node.kill()
    node.context.on_error = "skip"
    assert (node.poll(), len(node.context.bad)) == (["new"], 1)


@pytest.mark.parametrize("why", ["half a line", "not looked at"])
def test_a_truncation_that_may_have_cut_off_lines_fails_the_flow(log, follow, why):
    node = started(follow, log, ["one"])
    if why == "half a line":
        add(log, "tw")
        node.poll()
    else:
        node.context.seconds += 60
    lose(log, "truncated")
    with pytest.raises(InputError, match="was truncated"):
        node.poll()


def test_a_truncation_that_was_watched_does_not_fail_a_later_restart(log, follow):
    node = started(follow, log, ["one"])
    os.truncate(log, 0)
    assert node.poll() == []
    node.kill()
    add(log, "two\n")
    assert node.poll() == ["two"]


def test_finished_files_may_be_cleared_away_while_down(log, follow):
    node = started(follow, log, ["one"], "*.log", down=True)
    log.unlink()
    add(log.with_name("other.log"), "two\n")
    assert node.poll() == ["two"]


@pytest.mark.parametrize("target", ["app.log.1", "../elsewhere"])
def test_a_writer_that_stays_with_the_rotated_file_is_still_read(log, follow, target):
    node = started(follow, log, ["one"])
    log.rename(log.parent / target)
    add(log, "two\n")
    assert node.wait() + patiently(node) == ["two"]
    add(log.parent / target, "late\n")
    assert node.poll() == ["late"]


@pytest.mark.parametrize("rest", ["\n", "lf\n"])
def test_a_last_line_that_was_passed_on_and_then_grows_is_a_bad_record(log, follow, rest):
    node = started(follow, log, ["one"], on_error="skip")
    add(log, "ha")
    rename(log)
    assert node.wait() == []
    assert patiently(node) == ["ha"]
    add(f"{log}.1", f"{rest}next\n")
    assert (node.poll(), len(node.context.bad)) == (["next"], rest != "\n")


def test_a_last_line_without_an_end_is_a_problem_until_its_end_or_a_successor_comes(log, follow):
    add(log.with_name("app-2026-01-01.log"), "one\ntwo")
    node = follow(log.parent / "*.log")
    assert patiently(node) == ["one"]
    assert "app-2026-01-01.log:2 is held back until its line end" in node.context.problems["stalled"]
    add(log.with_name("app-2026-01-02.log"), "three\n")
    assert sorted(node.wait() + node.poll()) == ["three", "two"]
    assert not node.context.problems


@pytest.mark.parametrize("top", ["id,name\n", "Title\nid,name\n"])
def test_a_stray_quote_is_a_bad_record_also_while_the_file_keeps_growing(log, follow, top):
    add(log, top + '0,x\n1,"ann\n')
    node, rows = follow(log, Csv, on_error="skip"), []
    for number in range(2, 20):
        add(log, f"{number},bob\n")
        rows += node.wait()
    assert [int(row["id"]) for row in rows] == [0, *range(2, 20)]
    assert [record for record, _ in node.context.bad] == ['1,"ann']


def test_a_writer_may_pause_within_a_quoted_text(log, follow):
    add(log, 'id,text,by\n1,"Dear Ann,\nthank you\n')
    node = follow(log, Csv)
    assert patiently(node) + patiently(node) == []
    assert "app.log:2 is held back until its closing quote" in node.context.problems["stalled"]
    add(log, '",Bo\n')
    assert node.poll() == [{"id": "1", "text": "Dear Ann,\nthank you\n", "by": "Bo"}]


@pytest.mark.parametrize("link", ["file", "directory"])
def test_a_log_behind_a_link_is_followed_through_rotation_and_read_once(log, follow, tmp_path, link):
    (tmp_path / "links").mkdir()
    for name in ("a", "b"):
        (tmp_path / "links" / name).symlink_to(log if link == "file" else log.parent)
    nodes = [
        follow(tmp_path / ("links/*" if link == "file" else "links/*/*.log"), instance=n, instances=2) for n in (1, 2)
    ]
    assert [line for node in nodes for line in node.poll()] == []
    add(log, "one\n")
    assert [line for node in nodes for line in node.poll()] == ["one"]
    for node in nodes:
        node.kill()
    add(log, "two\n")
    copy_truncate(log)
    add(log, "three\n")
    assert [line for node in nodes for line in node.wait()] == ["two", "three"]


def test_a_rotation_that_would_hand_a_file_to_another_instance_fails_the_flow(log, follow):
    add(log, "one\n")
    nodes = [follow(log.parent / "*", instance=n, instances=2) for n in (1, 2)]
    (owner,) = [node for node in nodes if node.poll()]
    with pytest.raises(InputError, match="another instance would read again"):
        for number in range(20):
            log = log.rename(log.with_name(f"app-{number}.log"))
            owner.poll()


def test_a_link_that_was_pointed_at_two_more_days_while_down_misses_neither(log, follow):
    for day in range(1, 5):
        add(log.with_name(f"app-2026-01-0{day}.log"), f"{day}\n")
        log.unlink(missing_ok=True)
        log.symlink_to(f"app-2026-01-0{day}.log")
        if day == 2:
            node = follow(log)
            assert node.poll() == ["2"]
            node.kill()
    assert node.wait() == ["3", "4"]


@pytest.mark.parametrize(
    ("names", "still_open"),
    [
        ("app.log app.log.1 app.log.2.gz app.3.log app-2026-01-01.log app.log-20260102", "app.log"),
        ("app-2026-01-01.log app-2026-01-02.log db-2026-01-01.log", "app-2026-01-02.log db-2026-01-01.log"),
        ("2026-01-01/a.log 2026-01-02/a.log", "2026-01-02/a.log"),
        ("s1.log s2.log sensor.a.log sensor.b.log", "s1.log s2.log sensor.a.log sensor.b.log"),
    ],
)
def test_a_file_stays_an_open_split_until_it_is_read_and_has_a_successor(log, follow, names, still_open):
    for name in names.split():
        (log.parent / name).parent.mkdir(exist_ok=True)
        add(log.parent / name, "line\n")
    node = follow(log.parent / "**")
    node.poll()
    report = node.source.split_report()
    assert report.open == report.silent == {str(log.parent / name) for name in still_open.split()}


def test_a_split_keeps_its_name_through_rotation_and_restart(log, follow):
    node = started(follow, log, ["one"], "app.log*", down=True)
    add(log, "two\n")
    rename(log)
    add(log, "three\n")
    source = node.source = open_source(node.readable, node.context, node.position)
    assert source.read() == ["two", "three"]
    assert source.split_report() == ([(str(log), 1), (str(log), 1)], {str(log)}, set())
