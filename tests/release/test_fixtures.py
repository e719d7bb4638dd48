"""What any release has stored, this one resumes. See `make_fixtures.py`; the keys are for tests only.

These runs were killed at rest, with an epoch and a window open. `tests/migration` has runs with work under way.
"""

import json
import os
import re
import runpy
import tarfile

import pytest

from iceflow.cluster.upgrading.starting import stored_plan
from iceflow.local.stored_nodes import peek_identity
from tests.release.make_fixtures import FIXTURES, OFFERS
from tests.support.forwarders import ForwarderProcess


def archives(kind):
    found = sorted(FIXTURES.glob(f"*-{kind}.tar.xz"))
    assert found
    return pytest.mark.parametrize("archive", found, ids=lambda archive: archive.name)


def files_in(archive):
    with tarfile.open(archive) as tar:
        return [(entry, tar.extractfile(entry).read()) for entry in tar]


def extract(archive, directory):
    for entry, content in files_in(archive):
        (file := directory / entry.name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        file.chmod(entry.mode)


def unpack(archive, shell):
    """Return the lines that an unbroken run writes."""
    extract(archive, shell.directory)
    job = runpy.run_path(shell.directory / "job.py")
    job["write_input"](shell.directory)
    expected = job["expected"]()
    assert 0 < len(shell.read("results.tsv").splitlines()) < len(expected)
    return expected


def check_outcome(shell, before, expected):
    results = shell.read("results.tsv")
    assert sorted(results.splitlines()) == expected
    assert results.startswith(before)
    assert len(json.loads(shell.read("report.json"))["actors"]["totals"]["instances"]) == 3  # only the state says so


@archives("run")
def test_a_stored_run_resumes_to_the_exact_result(shell, archive):
    expected, before = unpack(archive, shell), shell.read("results.tsv")
    shell.run("job.py", "--workers", 2, "--state", "state", "--report", "report.json").finish()
    check_outcome(shell, before, expected)


@archives("daemons")
def test_stored_daemons_resume_with_a_stored_key_and_one_that_the_stored_anchor_issues(shell, archive):
    expected, before = unpack(archive, shell), shell.read("results.tsv")
    shell.iceflow("keys", "issue", "anchor", "--node", "b", "--out", "renewed").finish()
    with ForwarderProcess() as forwarder:
        common = ["node", "job.py", "--forwarder", forwarder.uri, "--until-done"]
        a = ["--name", "a", "--keys", "keys-a", "--state", "state-a", *OFFERS["a"], "--report", "report.json"]
        b = ["--name", "b", "--keys", "renewed", "--state", "state-b", *OFFERS["b"]]
        for node in [shell.iceflow(*common, *a), shell.iceflow(*common, *b)]:
            node.finish()
    check_outcome(shell, before, expected)


@archives("run")
def test_a_stored_run_is_resumed_and_stopped_and_then_takes_another_graph(shell, archive):
    expected, before = unpack(archive, shell), shell.read("results.tsv")
    job, hold = shell.read("job.py"), "threading.Event().wait()"
    assert "resume it once as it is" in shell.iceflow("check", "job.py", "--state", "state").finish(2).err
    shell.write("job.py", job.replace(hold, "open('held', 'w').close(); open('gate').read()"))
    os.mkfifo(gate := shell.directory / "gate")
    run = shell.run("job.py", "--workers", 2, "--state", "state", env={"HOLD": "1"})
    run.until((shell.directory / "held").exists)
    stop = shell.iceflow("stop", "fixture", "--state", "state")
    run.until(lambda: all(stored_plan(peek_identity(node)).stop for node in shell.directory.glob("state/nodes/*")))
    gate.write_text("")
    stop.finish()
    assert "has been stopped" in run.finish().err
    shell.write("job.py", job.replace("rows.map(parse)", "rows.filter(bool).map(parse)"))
    shell.run("job.py", "--workers", 2, "--state", "state", "--report", "report.json", "--upgrade").finish()
    check_outcome(shell, before, expected)


@archives("*")
def test_a_fixture_names_no_place_on_the_machine_that_made_it(archive):
    for entry, content in files_in(archive):
        assert not re.search(rb"/(tmp|home|root|work|opt|usr|var|Users)/", content), entry.name
