"""State is for its owner alone, and the user's own files keep their modes."""

import os
import stat
import subprocess
import sys

import pytest

from iceflow.model.errors import StoreError
from iceflow.store import StateDirectory


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_run_keeps_its_state_and_spool_private_and_its_output_as_usual(tmp_path):
    script = (
        "import iceflow as ice; flow = ice.Flow('p'); lines = flow.source(ice.io.Lines('-')); "
        "lines.sink(ice.io.Lines('out.txt')); lines.collect(state='state')"
    )
    subprocess.run([sys.executable, "-c", script], input=b"a\n", cwd=tmp_path, check=True, timeout=120)
    state = tmp_path / "state"
    assert {mode_of(path) for path in (state, *state.rglob("*")) if path.is_dir()} == {0o700}
    assert {mode_of(path) for path in state.iterdir() if path.is_file()} == {0o600}
    assert mode_of(tmp_path / "out.txt") == 0o666


def test_a_directory_that_exists_is_closed_unless_it_is_refused(tmp_path):
    empty, foreign = tmp_path / "empty", tmp_path / "foreign"
    empty.mkdir(), foreign.mkdir(), (foreign / "notes").touch()
    StateDirectory(empty).close()
    with pytest.raises(StoreError, match="not an IceFlow state directory"):
        StateDirectory(foreign)
    assert (mode_of(empty), mode_of(foreign)) == (0o700, 0o777)


def test_a_missing_parent_stays_open_for_the_users_files(tmp_path):
    tmp_path.chmod(0o755)
    StateDirectory(tmp_path / "results/state").close()
    assert (mode_of(tmp_path / "results"), mode_of(tmp_path / "results/state")) == (0o755, 0o700)


@pytest.mark.parametrize("mode", [0o1777, 0o755], ids=["sticky", "working directory"])
def test_a_shared_directory_keeps_its_mode_and_old_state_in_it_becomes_private(tmp_path, monkeypatch, mode):
    tmp_path.chmod(mode)
    if not mode & stat.S_ISVTX:
        monkeypatch.chdir(tmp_path)
    (tmp_path / "instances").mkdir()
    for name in ("iceflow-format", "node.db", "node.db-wal", "out.txt"):
        (tmp_path / name).write_text("1\n")
    with StateDirectory(tmp_path) as directory, directory.converting(private=["instances", "node.db", "node.db-wal"]):
        pass
    assert mode_of(tmp_path) == mode
    assert {path.name: mode_of(path) for path in tmp_path.iterdir() if mode_of(path) & 0o077} == {"out.txt": 0o666}
