"""Two nodes have the same view of an actor's outside data exactly if one can go on where the other stopped."""

import os
from pathlib import Path

import pytest

from iceflow.io import Items, Lines, views
from iceflow.io.views import host_id, view_of
from iceflow.operators.connectors.sink import SinkActor
from iceflow.operators.connectors.source import SourceActor
from iceflow.runtime.actors.actor import Actor
from iceflow.store import disk
from tests.io.harness import read_all


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(views, "_MACHINE_IDS", (tmp_path / "machine-id",))
    be_host("a")


def be_host(name):
    Path("machine-id").write_text(name * 32)


def reading(path, **options):
    return view_of(SourceActor(Lines(path, **options).as_source()))


def following(path):
    return reading(path, follow=True)


def writing(path):
    return view_of(SinkActor(Lines(path).as_sink()))


def test_an_actor_without_files_has_no_view_and_its_generator_is_left_alone():
    items = Items(n for n in range(3))
    assert [view_of(Actor()), writing("-"), view_of(SourceActor(items))] == ["", "", ""]
    assert read_all(items) == [0, 1, 2]


def test_bounded_input_is_known_by_its_content():
    for name, text in {"in": "a\n", "copy": "a\n", "other": "b\n"}.items():
        Path(name).write_text(text)
    view = reading("in")
    be_host("b")
    assert view == reading("copy") != reading("other")


def test_missing_input_gives_a_view_that_no_other_host_has():
    view = reading("missing")
    be_host("b")
    assert view not in ("", reading("missing"))


@pytest.mark.parametrize("view", [following, writing])
def test_other_files_are_known_by_host_and_directory_whether_or_not_they_exist(view):
    first = view("logs/app")
    os.mkdir("logs")
    Path("logs/app").write_text("a\n")
    os.symlink("logs", "link")
    assert first == view("logs/app") == view("link/app") != view("app")
    be_host("b")
    assert view("logs/app") != first


@pytest.mark.parametrize("view", [following, writing])
def test_a_network_file_system_is_the_same_wherever_it_is_mounted(view, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_MOUNT_TABLE", table := tmp_path / "mountinfo")
    device = tmp_path.stat().st_dev

    def mounted(export, point, path):
        point = str(tmp_path.resolve() / point).replace(" ", r"\040")
        table.write_text(f"30 1 {os.major(device)}:{os.minor(device)} / {point} rw - nfs4 {export} rw\n")
        return view(path)

    first = mounted("files:/srv", "mnt", "mnt/logs/app")
    be_host("b")
    assert first == mounted("files:/srv/logs", "all logs", "all logs/app")
    assert first not in (mounted("other:/srv", "mnt", "mnt/logs/app"), mounted("files:/srv", "mnt", "mnt/app"))


def test_the_host_id_hides_the_machine_id_and_does_without_one():
    first = host_id()
    assert first == host_id() and first not in "a" * 32
    Path("machine-id").unlink()
    assert host_id() not in ("", first)
