"""`iceflow run` keeps copies on its workers."""

import json
import os
import shutil
import signal

import pytest

from iceflow.store.layout import node_directory
from tests.failover.fleet import FAILOVER_SECONDS, FLOW, Outputs, is_protected
from tests.support.daemons import hosts


def start(shell):
    options = ("--replicas", 2, "--workers", 3, "--failover", FAILOVER_SECONDS, "--state", "state")
    return shell.run(FLOW, *options, "--report", "report", params={"directory": shell.directory})


def protected(shell):
    report = shell.status("draws", "--state", "state")
    is_up = report and all(node["alive"] for node in report["nodes"].values())
    return is_up and is_protected(report, report["nodes"]) and report


@pytest.mark.parametrize("is_down", [False, True], ids=["while it runs", "before it resumes"])
def test_a_run_on_three_workers_outlives_the_state_of_one(shell, is_down):
    run, outputs = start(shell), Outputs(shell.directory)
    run.until(lambda: outputs.size)
    before = run.until(lambda: protected(shell))
    victim = hosts(before)["numbers/1" if is_down else "add/1"]
    directory = node_directory(shell.directory / "state", victim)
    if is_down:
        run.kill_all()
        shutil.rmtree(directory)
        run = start(shell)
    else:
        os.kill(pid := before["nodes"][victim]["pid"], signal.SIGSTOP)  # or it would be started again too soon
        shutil.rmtree(directory)
        os.kill(pid, signal.SIGKILL)
    outputs.end(run.until(lambda: (report := protected(shell)) and report["takeovers"] and report))
    run.finish()
    outputs.assert_exact()
    assert victim in [takeover["node"] for takeover in json.loads(shell.read("report"))["takeovers"]]
