import errno
import os
import shutil
import time
from random import Random

import pytest
from click.testing import CliRunner

from iceflow.cli.commands.provisioning.keys import keys as keys_command
from iceflow.model.errors import ConfigError
from iceflow.net.packets.name import from_uri, generic
from iceflow.net.security.keys import DAY, Anchor, init_keys, issue_keys, load_keys

APP = from_uri("/org/app")
NOW = 1_800_000_000


@pytest.fixture
def root(tmp_path):
    init_keys(tmp_path / "root", APP, now=NOW)
    return tmp_path / "root"


@pytest.fixture
def issued(root, tmp_path):
    issue_keys(root, "a", tmp_path / "a", valid_for=DAY, now=NOW)
    return tmp_path / "a"


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(("node", "admin"), [("a", False), ("ops", True), ("a/b=c %20", False), ("узел", False)])
def test_issued_keys_load_as_they_were_issued(root, tmp_path, node, admin):
    made = issue_keys(root, node, tmp_path / "new" / "out", admin=admin, now=NOW)
    keys = load_keys(tmp_path / "new" / "out")
    assert (keys.app, keys.node, keys.admin, keys.certificate) == (APP, node, admin, made.certificate)


def test_secrets_are_private_under_any_umask_and_the_anchors_stays_in_its_directory(tmp_path):
    before = os.umask(0)
    try:
        init_keys(tmp_path / "root", APP)
        issue_keys(tmp_path / "root", "a", tmp_path / "a")
    finally:
        os.umask(before)
    modes = {f"{p.parent.name}/{p.name}": p.stat().st_mode & 0o777 for p in tmp_path.glob("*/*.key")}
    assert modes == {"root/anchor.key": 0o600, "a/node.key": 0o600}
    assert sorted(contents(tmp_path / "a")) == ["anchor.cert", "keys.json", "node.cert", "node.key"]
    assert (tmp_path / "root" / "anchor.key").read_bytes() not in contents(tmp_path / "a").values()


def test_nothing_is_overwritten(root, issued):
    before = contents(root), contents(issued)
    for directory in (root, issued):
        with pytest.raises(ConfigError, match="never overwritten"):
            init_keys(directory, APP)
        with pytest.raises(ConfigError, match="never overwritten"):
            issue_keys(root, "b", directory, now=NOW)
    assert (contents(root), contents(issued)) == before


def test_a_full_disk_leaves_nothing_in_the_way_of_a_second_try(tmp_path, monkeypatch):
    def fsync(_):
        if len(contents(tmp_path)) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(ConfigError, match="No space left"):
        init_keys(tmp_path, APP)
    assert contents(tmp_path) == {}


def test_the_wrong_directory_is_named_with_the_right_one(root, issued, tmp_path):
    with pytest.raises(ConfigError, match=r"holds the trust anchor.*iceflow keys issue"):
        load_keys(root)
    with pytest.raises(ConfigError, match=r"cannot issue.*iceflow keys init"):
        issue_keys(issued, "b", tmp_path / "b")
    with pytest.raises(ConfigError, match=r"holds no keys.json.*iceflow keys issue"):
        load_keys(tmp_path)
    for path in (tmp_path / "nowhere", issued / "node.key"):
        with pytest.raises(ConfigError, match="is not a directory"):
            load_keys(path)
    with pytest.raises(ConfigError, match="cannot write keys"):
        init_keys(issued / "node.key", APP)


@pytest.mark.parametrize("file", ["anchor.cert", "node.cert", "node.key"])
def test_a_missing_file_is_named(issued, file):
    (issued / file).unlink()
    with pytest.raises(ConfigError, match=rf"{file} is missing.*iceflow keys issue"):
        load_keys(issued)


@pytest.mark.parametrize("file", ["keys.json", "anchor.cert", "node.cert", "node.key"])
def test_a_damaged_file_is_named(issued, file):
    good = (issued / file).read_bytes()
    for bad in (b"", b"[]", b"\xff\xfe\x00", good[: len(good) // 2], good.swapcase()):
        (issued / file).write_bytes(bad)
        with pytest.raises(ConfigError, match=rf"{file} is damaged.*iceflow keys issue"):
            load_keys(issued)


@pytest.mark.parametrize(("file", "fault"), [("node.key", "not the secret"), ("anchor.cert", "not issued by")])
def test_files_of_two_directories_do_not_mix(issued, tmp_path, file, fault):
    Anchor.create(APP).issue("a").save(tmp_path / "other")
    shutil.copy(tmp_path / "other" / file, issued)
    with pytest.raises(ConfigError, match=fault):
        load_keys(issued)


def test_a_newer_format_asks_for_an_upgrade(issued):
    (issued / "keys.json").write_text('{"format": 2}')
    with pytest.raises(ConfigError, match=r"format 2.*upgrade"):
        load_keys(issued)


def test_check_allows_for_a_slow_clock_and_explains_a_lapse(issued):
    keys = load_keys(issued)
    keys.check(NOW - 1800)
    with pytest.raises(ConfigError, match=r"node 'a' in /org/app expired on 2027-01-16.*iceflow keys issue"):
        keys.check(NOW + 2 * DAY)
    with pytest.raises(ConfigError, match=r"not valid until.*clock says 2027-01-14"):
        keys.check(NOW - DAY)


def test_no_key_outlives_its_anchor():
    anchor = Anchor.create(APP, NOW, valid_for=DAY)
    keys = anchor.issue("a", valid_for=float("inf"), now=NOW)
    assert keys.own.not_after == NOW + DAY
    with pytest.raises(ConfigError, match=r"trust anchor.*expired.*iceflow keys init"):
        keys.check(NOW + 2 * DAY)
    with pytest.raises(ConfigError, match=r"trust anchor.*expired.*iceflow keys init"):
        anchor.issue("b", now=NOW + 2 * DAY)


@pytest.mark.parametrize(
    ("app", "fault"),
    [
        (b"", "empty"),
        (generic("x" * 199), "201 bytes.*at most 200"),
        (from_uri("/a/sha256digest=" + "0" * 64), "digest"),
    ],
)
def test_an_unusable_prefix_is_refused(app, fault):
    with pytest.raises(ConfigError, match=fault):
        Anchor.create(app)


@pytest.mark.parametrize(
    ("node", "fault"), [("", "empty"), ("é" * 51, "102 bytes.*at most 100"), ("\udcff", "Unicode")]
)
def test_an_unusable_node_name_is_refused(node, fault):
    with pytest.raises(ConfigError, match=fault):
        Anchor.create(APP).issue(node)


@pytest.mark.parametrize("valid_for", [0, -1, float("nan")])
def test_a_key_needs_a_lifetime(valid_for):
    with pytest.raises(ConfigError, match="lifetime above 0"):
        Anchor.create(APP).issue("a", valid_for=valid_for)


def test_keys_repeat_only_from_a_seed():
    def name(random):
        return Anchor.create(APP, NOW, random=random).issue("a", now=NOW).own.name

    assert name(Random(1)) == name(Random(1)) != name(Random(2))
    assert name(None) != name(None)


def test_the_commands_make_an_anchor_and_issue_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in (
        "init root --app /org/app",
        "issue root --node a --out a",
        "issue root --node b --out b --admin --days 2",
    ):
        assert CliRunner().invoke(keys_command, line, catch_exceptions=False).exit_code == 0
    loaded = [load_keys(tmp_path / node) for node in "ab"]
    found = [(keys.app, keys.node, keys.admin, round((keys.own.not_after - time.time()) / DAY)) for keys in loaded]
    assert found == [(APP, "a", False, 365), (APP, "b", True, 2)]
