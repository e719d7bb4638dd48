"""Links and permissions among the files of a glob."""

import errno
import glob
import os
from pathlib import Path

import pytest

from iceflow.io import Lines
from iceflow.io.files.paths import find_inputs
from iceflow.model.errors import ConfigError, InputError
from tests.io.harness import drain, open_source, read_all


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("in/a.txt", "in/x/b.txt", "in/x/y/c.txt", "in/x/.d.txt", "in/.z/e.txt", "in/[1]/f.csv"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(Path(name).stem)


@pytest.mark.parametrize(
    "pattern",
    ["in/*", "./in/*/*", "**", "in/**/*.txt", "*/**/y/?.*", "in/x/.*", "in/.*/*", "i[mn]/[[]1]/*", "*/x/../a*"],
)
def test_a_glob_matches_what_the_glob_module_does(pattern):
    assert find_inputs(pattern) == sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))


def test_a_file_is_read_once_whatever_leads_to_it():
    os.symlink("x/b.txt", "in/0-latest.txt")
    os.link("in/a.txt", "in/x/hard.txt")
    os.symlink("..", "in/x/y/up")
    os.symlink("x", "in/z")
    assert read_all(Lines("in/**/*.txt")) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("link", "target", "pattern", "cause"),
    [
        ("in/b.txt", "unmounted/b.txt", "in/*.txt", "link to unmounted/b.txt"),
        ("in/b.txt", "unmounted/b.txt", "in/b.txt", "link to unmounted/b.txt"),
        ("in/w", "unmounted", "in/*/*.txt", "link to unmounted"),
        ("in/b.txt", "b.txt", "in/*.txt", "levels of symbolic links"),
    ],
)
def test_a_link_that_leads_nowhere_is_missing_input(link, target, pattern, cause):
    os.symlink(target, link)
    with pytest.raises(ConfigError, match=f"cannot read {link}.*{cause}"):
        Lines(pattern).as_source().check()


@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.parametrize(("call", "pattern"), [("scandir", "in/**"), ("scandir", "*/*/*"), ("lstat", "in/*/b.txt")])
def test_a_directory_that_cannot_be_read_is_not_left_out(monkeypatch, call, pattern, follow):
    real = getattr(os, call)

    def refuse(path, **options):  # as permissions would, if the tests were not run by root
        if str(path).startswith("in/x/" if call == "lstat" else "in/x"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real(path, **options)

    monkeypatch.setattr(os, call, refuse)
    with pytest.raises(InputError, match=r"cannot read in/x.*Permission denied"):
        open_source(Lines(pattern, follow=follow)).read()


def test_a_file_that_is_rotated_before_its_turn_fails_a_bounded_run():
    source = open_source(Lines("in/**/*.txt"))
    os.rename("in/x/b.txt", "in/x/b.txt.1")
    Path("in/x/b.txt").write_text("new")
    with pytest.raises(InputError, match=r"in/x/b.txt was replaced"):
        drain(source)
