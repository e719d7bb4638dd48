"""Where `--report` writes."""

import json
import os
import subprocess
import sys

import pytest


@pytest.fixture
def iceflow(tmp_path):
    (tmp_path / "book.txt").write_text("a a\n")

    def run(command, *options):
        arguments = [sys.executable, "-m", "iceflow", command, "word-count", "-p", "input=book.txt", *options]
        return subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=30)

    return run


def test_a_daemon_does_not_write_its_report_over_its_input(iceflow, tmp_path):
    node = ["--name", "a", "--state", "state", "--insecure", "--forwarder", f"unix://{tmp_path}/none"]
    done = iceflow("node", *node, "--report", "book.txt")
    assert done.returncode == 2
    assert "--report would write over book.txt" in done.stderr
    assert (tmp_path / "book.txt").read_text() == "a a\n"


def test_a_dash_prints_the_report_after_the_results(iceflow, tmp_path):
    row, report = iceflow("run", "--report", "-").stdout.split("\n", 1)
    assert (row, json.loads(report)["done"]) == ("a\t2", True)
    assert os.listdir(tmp_path) == ["book.txt"]


def test_a_source_is_fixed_because_it_is_one_and_not_for_its_state(iceflow):
    _, report = iceflow("run", "--report", "-").stdout.split("\n", 1)
    (source,) = json.loads(report)["actors"]["text-to-lines"]["instances"]
    assert source["fixed"] == "it is a source, whose input is split once and for all"
