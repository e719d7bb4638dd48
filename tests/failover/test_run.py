"""`iceflow run` keeps copies on its workers."""

import json
import os
import shutil
import signal

from iceflow.store.layout import node_directory
from tests.failover.fleet import FAILOVER_SECONDS, FLOW, Outputs, is_protected
from tests.support.daemons import hosts


def test_a_run_on_three_workers_outlives_the_state_of_one(shell):
    def protected():
        report = shell.status("draws", "--state", "state")
        is_up = report and all(node["alive"] for node in report["nodes"].values())
        return is_up and is_protected(report, report["nodes"]) and report

    options = ("--replicas", 2, "--workers", 3, "--failover", FAILOVER_SECONDS, "--state", "state")
    run = shell.run(FLOW, *options, "--report", "report", params={"directory": shell.directory})
    outputs = Outputs(shell.directory)
    run.until(lambda: outputs.size)
    before = run.until(protected)
    victim = hosts(before)["add/1"]
    os.kill(pid := before["nodes"][victim]["pid"], signal.SIGSTOP)  # or it would be started again too soon
    shutil.rmtree(node_directory(shell.directory / "state", victim))
    os.kill(pid, signal.SIGKILL)
    outputs.end(run.until(lambda: (report := protected()) and report["takeovers"] and report))
    run.finish()
    outputs.assert_exact()
    assert victim in [takeover["node"] for takeover in json.loads(shell.read("report"))["takeovers"]]
