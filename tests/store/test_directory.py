import os
import subprocess
import sys

import pytest

from iceflow.model.errors import ConfigError, StoreError
from iceflow.store import StateDirectory
from iceflow.store.directory import is_in_use


def test_a_directory_is_made_and_can_be_used_again_once_closed(tmp_path):
    with StateDirectory(tmp_path / "a" / "b") as directory:
        (directory.path / "mine").write_text("kept")
        with pytest.raises(StoreError, match=f"in use by pid {os.getpid()}"):
            StateDirectory(directory.path)
    with StateDirectory(tmp_path / "a" / "b") as again:
        assert (again.path / "mine").read_text() == "kept"


def test_the_lock_names_its_holder_and_dies_with_it(tmp_path):
    code = (
        "import sys; from iceflow.store import StateDirectory; StateDirectory(sys.argv[1]); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(StoreError, match=f"{tmp_path} is in use by pid {other.pid};"):
            StateDirectory(tmp_path)
        other.kill()
    with StateDirectory(tmp_path) as directory:
        assert directory.path == tmp_path


def test_a_strangers_directory_is_refused_and_left_as_it_was(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(StoreError, match=r"not an IceFlow state directory.*thesis\.tex"):
        StateDirectory(tmp_path)
    assert os.listdir(tmp_path) == ["thesis.tex"]


@pytest.mark.parametrize(("text", "words"), [("3\n", "newer version"), ("", "damaged"), ("one", "damaged")])
def test_a_format_that_is_newer_or_unreadable_is_refused(tmp_path, text, words):
    StateDirectory(tmp_path).close()
    (tmp_path / "iceflow-format").write_text(text)
    with pytest.raises(StoreError, match=words):
        StateDirectory(tmp_path)


@pytest.mark.parametrize("path", ["file", "file/below"])
def test_a_file_in_place_of_the_directory_is_bad_usage(tmp_path, path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=f"{tmp_path}/file is a file, not a directory"):
        StateDirectory(tmp_path / path)


def test_a_directory_is_in_use_only_while_it_is_open(tmp_path):
    assert not is_in_use(tmp_path)
    with StateDirectory(tmp_path):
        assert is_in_use(tmp_path)
    assert not is_in_use(tmp_path)
