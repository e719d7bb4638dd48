import os
from pathlib import Path

import pytest

import iceflow as ice


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/deep").mkdir(parents=True)
    Path("in/a.txt").write_text("a\n")
    Path("soft").symlink_to("in/a.txt")
    Path("hard").hardlink_to("in/a.txt")
    Path("alias").symlink_to("in")
    Path("dangling").symlink_to("in/new.txt")


def compiled(source, *sinks):
    flow = ice.Flow("copy")
    lines = flow.source(ice.io.Lines(source), name="read")
    for number, sink in enumerate(sinks, 1):
        lines.sink(ice.io.Jsonl(sink), name=f"write{number}")
    return flow.compile()


@pytest.mark.parametrize("sink", ["in/a.txt", "in/deep/../a.txt", "soft", "hard", "alias/a.txt"])
@pytest.mark.parametrize("source", ["in/a.txt", "soft", "in/*.txt", "**/a.txt"])
def test_an_input_is_not_written_over_under_any_name(source, sink):
    with pytest.raises(ice.GraphError, match=r"sink 'write1' would write over .* which source 'read' reads"):
        compiled(source, sink)


@pytest.mark.parametrize(
    ("source", "sink"),
    [
        ("in/*.txt", "in/new.txt"),
        ("in/*.txt", "alias/new.txt"),
        ("in/*.txt", "dangling"),
        ("*", "new"),
        ("**/*.txt", "new.txt"),
        ("in/**", "in/deep/new"),
        ("{}/i?/*.txt", "in/new.txt"),
    ],
)
def test_an_output_that_a_glob_would_read_once_it_exists_is_refused(source, sink):
    with pytest.raises(ice.GraphError, match="as part of"):
        compiled(source.format(os.getcwd()), sink)


@pytest.mark.parametrize("sinks", [("new", "./new"), ("soft", "hard"), ("dangling", "alias/new.txt")])
def test_two_sinks_cannot_write_one_file(sinks):
    with pytest.raises(ice.GraphError, match="sink 'write1' and sink 'write2' would both write"):
        compiled("other", *sinks)


def test_a_descriptor_stands_for_the_file_behind_it():
    with open("in/a.txt", "r+") as file:
        descriptor = f"/dev/fd/{file.fileno()}"
        for paths in [(descriptor, "soft"), ("soft", descriptor), ("other", descriptor, "soft")]:
            with pytest.raises(ice.GraphError, match="the same file as"):
                compiled(*paths)


@pytest.mark.parametrize(
    "paths",
    [
        ("in/a.txt", "in/b.txt", "in/c.txt"),
        ("in/*.txt", "in/new.json", "in/deep/new.txt", "new.txt", "in/.hidden.txt"),
        ("/dev/null", "/dev/null", "/dev/null"),
        ("in/a.txt", "-", "-"),
    ],
)
def test_other_files_devices_and_standard_output_may_be_written(paths):
    assert len(compiled(*paths).actors) == len(paths)
