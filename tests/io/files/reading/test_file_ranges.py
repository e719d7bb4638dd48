"""Files that several instances share."""

import csv
import gzip
import io
import os
import random

import pytest

from iceflow.io import Csv, Jsonl, Lines
from iceflow.model.errors import InputError
from tests.io.harness import (
    FakeContext,
    blocks_of,
    drain,
    open_source,
    read_all,
    read_with_a_crash_after_every_commit,
)


def shared(readable, instances, read=read_all):
    """What each instance gives, and all that they reject."""
    contexts = [FakeContext(instance=n + 1, instances=instances, on_error="skip") for n in range(instances)]
    return [read(readable, context) for context in contexts], [bad for context in contexts for bad in context.bad]


def joined(parts):
    return [record for part in parts for record in part]


def text_of(rng, alphabet, most):
    return "".join(rng.choices(alphabet, k=rng.randrange(most)))


def test_a_quoted_line_break_is_one_record_wherever_the_file_is_split_or_resumed(tmp_path):
    data = b'id,note\r\n1,"x\r\n2,y\r\n""3"",z"\r\n4,w\r\n'
    (tmp_path / "in.csv").write_bytes(data)
    with blocks_of(1):
        for instances in (1, 2, 3, len(data), 2 * len(data)):
            parts, bad = shared(Csv(tmp_path / "in.csv"), instances, read_with_a_crash_after_every_commit)
            assert (joined(parts), bad) == ([{"id": "1", "note": 'x\r\n2,y\r\n"3",z'}, {"id": "4", "note": "w"}], [])


@pytest.mark.parametrize("seed", range(3))
def test_shares_of_a_glob_are_its_lines_in_order(tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(40):
        texts = [text_of(rng, "ab\r\né", 25) for _ in range(3)]
        for n, text in enumerate(texts):
            data = text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))
            (tmp_path / f"{n}.txt").write_bytes(gzip.compress(data) if rng.random() < 0.2 else data)
        with blocks_of(rng.randint(1, 12)):
            parts, _ = shared(Lines(tmp_path / "*.txt"), rng.randint(1, 9), read_with_a_crash_after_every_commit)
        assert joined(parts) == joined(text.splitlines() for text in texts), texts


@pytest.mark.parametrize("seed", range(3))
def test_shares_of_a_table_are_the_rows_that_the_csv_module_wrote(tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(40):
        rows = [[f"r{n}", text_of(rng, 'a,;"\né', 8)] for n in range(rng.randrange(8))]
        text = io.StringIO()
        csv.writer(text, delimiter=rng.choice(",;\t"), lineterminator="\n").writerows([["k", "v\nw"], *rows])
        end = rng.choice(["\n", "\r\n", "\r"])
        saved = (rng.choice(["", "Title\n\n"]) + text.getvalue()).replace("\n", end)
        (tmp_path / "in.csv").write_bytes(saved.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
        with blocks_of(rng.randint(1, 30)):
            parts, bad = shared(Csv(tmp_path / "in.csv"), rng.randint(1, 9), read_with_a_crash_after_every_commit)
        assert (joined(parts), bad) == ([{"k": k, f"v{end}w": v.replace("\n", end)} for k, v in rows], []), saved


@pytest.mark.parametrize("seed", range(3))
def test_a_broken_table_gives_the_same_rows_and_messages_however_it_is_read(tmp_path, seed):
    rng, table = random.Random(seed), Csv(tmp_path / "in.csv")
    for _ in range(60):
        data = b"k,v\n" + text_of(rng, ["a,b\n", ",\n", "a", ",", '"', '"', "\n", "\r\n", " ", "\xff"], 30).encode(
            "latin-1"
        )
        (tmp_path / "in.csv").write_bytes(data)
        (expected,), rejected = shared(table, 1)
        with blocks_of(rng.randint(1, 20)):
            parts, bad = shared(table, rng.randint(1, 6), read_with_a_crash_after_every_commit)
        assert (joined(parts), bad) == (expected, rejected), data


def test_shares_are_even_and_messages_give_the_line_in_the_whole_file(tmp_path):
    (tmp_path / "in").write_text("".join("oops\n" if n == 900 else f"{1000 + n}\n" for n in range(1, 1001)))
    parts, bad = shared(Jsonl(tmp_path / "in"), 4)
    assert list(map(len, parts)) == [250, 250, 250, 249]
    assert [error.split(": ")[0] for _, error in bad] == [f"{tmp_path}/in:900"]


def test_what_cannot_be_split_is_read_by_one_instance(tmp_path):
    (tmp_path / "in.gz").write_bytes(gzip.compress(b"a\nb\n"))
    assert sorted(shared(Lines(tmp_path / "in.gz"), 3)[0]) == [[], [], ["a", "b"]]
    reader, writer = os.pipe()
    os.write(writer, b"a\nb\n")
    assert read_all(Lines(f"/dev/fd/{reader}"), FakeContext(instance=2, instances=2)) == []
    os.close(writer)
    assert shared(Lines(f"/dev/fd/{reader}"), 2)[0] == [["a", "b"], []]
    os.close(reader)
    os.mkfifo(tmp_path / "fifo")
    for readable in (Lines(tmp_path / "fifo"), Lines(tmp_path / "log", follow=True)):
        assert read_all(readable, FakeContext(instance=2, instances=2)) == []


def test_a_file_that_grows_while_it_is_shared_is_an_error(tmp_path):
    (tmp_path / "in").write_text("a\nb\n")
    source = open_source(Lines(tmp_path / "in"), FakeContext(instances=2))
    (tmp_path / "in").write_text("a\nb\nc\nd\n")
    with pytest.raises(InputError, match=r"grew while 2 instances shared it.*follow=True"):
        drain(source)
