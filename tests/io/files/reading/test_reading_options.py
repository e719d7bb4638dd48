"""What a file source tells the engine about itself, and the options that it resumes with."""

import os
from pathlib import Path

import pytest

from iceflow.io import Lines
from iceflow.model.errors import InputError
from tests.io.harness import blocks_of, open_source, read_all, read_some


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resumed(kind, data, before, after):
    """What is left after the first record, when the options change in between."""
    Path("in").write_bytes(data)
    with blocks_of(1):
        source = open_source(kind("in", **before))
        read_some(source)
        position = source.position()
        source.close()
        return read_all(kind("in", **after), position=position)


@pytest.mark.parametrize(("after", "line"), [({"encoding": "cp1252"}, "café"), ({"errors": "ignore"}, "caf")])
def test_a_run_resumes_with_the_correction_that_its_error_advises(after, line):
    assert resumed(Lines, b"plain\ncaf\xe9\n", {}, after) == [line]


@pytest.mark.parametrize(
    ("first", "before", "after"),
    [("é", {}, {"encoding": "cp1252"}), ("e", {}, {"encoding": "utf-16"}), ("e", {"errors": "ignore"}, {})],
)
def test_a_run_does_not_resume_with_options_that_could_have_read_it_otherwise(first, before, after):
    with pytest.raises(InputError, match=f"began to read in with {next(iter(before | after))}=.*put that back"):
        resumed(Lines, f"{first}\nmore\n".encode(), before, after)


def test_the_input_digest_depends_on_contents_and_not_on_where_they_are(monkeypatch, tmp_path):
    digests = []
    for host, (name, text) in enumerate([("a", "1"), ("b", "1"), ("a", "2"), ("a", "")]):
        (tmp_path / str(host)).mkdir()
        monkeypatch.chdir(tmp_path / str(host))
        Path(name).write_text(text)
        digests.append(Lines("*").as_source().input_digest())
    assert digests[0] == digests[1] and len(set(digests)) == 3
    assert open_source(Lines("*")).input_digest() == digests[3]
    assert Lines("*", follow=True).as_source().input_digest() is None


def test_only_a_stream_is_a_pipe():
    os.mkfifo("fifo")
    with Path("file").open("w") as file:
        paths = ["fifo", "file", f"/dev/fd/{file.fileno()}", "missing", "*"]
        assert [path for path in paths if Lines(path).as_source().is_pipe()] == ["fifo"]


def test_each_file_of_a_bounded_glob_is_a_split():
    for name in "abc":
        Path(name).write_text("1\n2\n")
    with blocks_of(100):
        source = open_source(Lines("*"))
        source.read()
        assert source.split_report() == ([("a", 2)], ["a", "b"], ())
        source.read()
        assert source.split_report() == ([("b", 2)], ["b", "c"], ())
        source.close()
    assert open_source(Lines("a")).split_report() is None
