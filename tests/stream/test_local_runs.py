"""How one local run finds another."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from iceflow.model.errors import ConfigError
from iceflow.net.packets.name import from_uri
from iceflow.net.security.keys import Anchor
from iceflow.stream.pubsub.local_runs import SCRATCH_PREFIX, LocalRun, announce, find_run

APP = from_uri("/first")
ASKER = LocalRun(Path("/nonexistent"), "unix:///nonexistent/own", embedded=True)


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def start(app=APP, forwarder="unix:///nonexistent/a"):
        run = LocalRun(Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX)), forwarder, embedded=False)
        return run, stack.enter_context(announce(run, Anchor.create(app).issue("observer")))

    with contextlib.ExitStack() as stack:
        yield start


def test_a_run_is_found_by_its_prefix_while_it_lives_and_never_by_itself(start):
    start(from_uri("/other"))
    run, card = start()
    found, keys = find_run(APP, ASKER, None)
    assert (found, keys.app, run.live) == (run, APP, True)
    assert find_run(APP, run, None) is None
    card.close()
    assert (find_run(APP, ASKER, None), run.live) == (None, False)


@pytest.mark.parametrize("fault", ["open to others", "another user's", "a link"])
def test_a_directory_that_is_not_private_to_this_user_is_not_believed(start, tmp_path, monkeypatch, fault):
    run, _ = start()
    if fault == "open to others":
        run.scratch.chmod(0o750)
    elif fault == "another user's":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        run.scratch.symlink_to(run.scratch.rename(tmp_path / "elsewhere"))
    assert find_run(APP, ASKER, None) is None


def test_several_runs_of_one_prefix_are_told_apart_only_by_the_forwarder(start):
    start()
    start()
    run, _ = start(forwarder="unix:///nonexistent/b")
    assert find_run(APP, ASKER, run.forwarder)[0] == run
    for forwarder in (None, "unix:///nonexistent/a", "unix:///nonexistent/c"):
        with pytest.raises(ConfigError, match=r"runs of /first are under way.*`keys=`"):
            find_run(APP, ASKER, forwarder)
