"""`iceflow scale`, `iceflow drain` and automatic scaling, through real processes under load."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.node.tallies import KEYS
from tests.support.daemons import Deployment, hosts, unique_app, until
from tests.support.forwarders import ForwarderProcess, free_port
from tests.support.runs import total

FLOW = Path(__file__).with_name("tallies.py")
NUMBERS = 30_000  # over a minute's work for four slow instances


class Files:
    """Lines are padded, so that the source is in the middle of its file when it moves."""

    def __init__(self, directory):
        self.input, self._output, self._slow = (directory / name for name in ("in", "out", "slow"))
        self.input.write_text("".join(f"{number:100}\n" for number in range(NUMBERS)))
        self._slow.touch()

    @property
    def rows(self):
        text = self._output.read_text() if self._output.exists() else ""
        return [tuple(map(int, line.split("\t"))) for line in text.split("\n")[:-1]]

    def grow(self):
        before = len(self.rows)
        until(lambda: len(self.rows) > before + KEYS)

    def hurry(self):
        assert len(self.rows) < NUMBERS, "it was not under load"
        self._slow.unlink()


def assert_exact(rows):
    """A stable sort keeps each key's rows in the order in which they came."""
    expected = [(number, number // KEYS + 1) for key in range(KEYS) for number in range(key, NUMBERS, KEYS)]
    assert sorted(rows, key=lambda row: row[0] % KEYS) == expected


def tapped(tap):
    return [tuple(json.loads(line)[1]) for line in tap.out.splitlines()]


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def test_a_run_goes_from_1_to_4_to_2_instances_and_survives_a_kill_and_a_resume(shell, files, uri):
    app, state = unique_app(), ("--state", "state")

    def start():
        options = ("--workers", 2, "--app", app, "--forwarder", uri, "--report", "report.json", *state)
        return shell.run(FLOW, *options, params={"directory": shell.directory})

    run = start()
    run.until(lambda: files.rows)
    assert shell.iceflow("scale", app, "tally", 4, *state).finish().out == "tally has 4 instances\n"
    report = until(lambda: (got := shell.status(app, *state)) and all(n["pid"] for n in got["nodes"].values()) and got)
    assert len({node for instance, node in hosts(report).items() if instance.startswith("tally")}) == 2
    os.kill(report["nodes"][hosts(report)["tally/4"]]["pid"], signal.SIGKILL)
    files.grow()
    until(lambda: shell.iceflow("scale", app, "tally", 2, *state).popen.wait() == 0)  # refused while the node is down
    files.grow()
    run.kill_all()

    run = start()
    files.grow()
    files.hurry()
    run.finish()
    assert_exact(files.rows)
    tally = json.loads(shell.read("report.json"))["actors"]["tally"]
    assert [[row["instance"] for row in tally[which]] for which in ("instances", "retired")] == [[1, 2], [3, 4]]
    assert all(row["records_in"] for row in tally["instances"] + tally["retired"])


def test_daemons_scale_out_to_a_spare_and_in_again_while_status_and_tap_follow(tmp_path, files, uri):
    with Deployment(tmp_path, uri, FLOW, {"directory": tmp_path}) as app:
        lists = {"a": ("--actors", "read,write"), "b": ("--actors", "tally"), "spare": ("--spare",)}
        nodes = [app.node(name, *options, "--until-done") for name, options in lists.items()]
        files.grow()
        app.status(alive=lists)
        tap, admin = app.command("tap", "tally"), app.keys("ops", admin=True)
        until(lambda: tap.out)
        app.command("scale", "tally", 4, keys=admin).exits(0)
        files.grow()
        report = app.status(alive=lists)
        assert [row["node"] for row in report["actors"]["tally"]["instances"]] == ["b", "spare", "spare", "b"]
        app.command("scale", "tally", 2, keys=admin).exits(0)
        files.grow()
        files.hurry()
        for process in (*nodes, tap):
            process.exits(0)
        assert_exact(files.rows)
        assert sorted(tapped(tap)) == sorted(files.rows)
        assert hosts(nodes[0].report) == {"read/1": "a", "tally/1": "b", "tally/2": "spare", "write/1": "a"}


@contextlib.contextmanager
def old_and_new(app):
    """Two forwarders' URIs, and how to switch the old one off. A forwarder under test stands for both."""
    if uri := os.environ.get("ICEFLOW_TEST_FORWARDER"):
        yield uri, uri, lambda: None
        return
    ends = [f"tcp://127.0.0.1:{free_port()}" for _ in range(2)]

    def forwarder(own, other, nodes):
        routes = [f"{app}/{prefix}={other}" for prefix in ("sync", *(f"node/{node}" for node in nodes))]
        return ForwarderProcess(listen=[own], routes=routes, multicast=[f"{app}/sync"])

    with forwarder(*ends, ["new", "other"]) as old, forwarder(*reversed(ends), ["old"]) as new:
        yield old.uri, new.uri, old.stop


def test_the_coordinators_node_is_drained_to_another_forwarder_and_both_are_switched_off(tmp_path, files):
    prefix = unique_app()
    with (
        old_and_new(prefix) as (near, far, switch_off),
        Deployment(tmp_path, far, FLOW, {"directory": tmp_path}, app=prefix) as app,
    ):
        old = app.node("old", "--actors", "read,tally,write", via=near)
        others = [app.node(name, "--spare", "--until-done") for name in ("new", "other")]
        files.grow()
        assert app.status(alive=["old", "new", "other"])["founder"] == "old"
        tap, admin = app.command("tap", "tally"), app.keys("ops", admin=True)
        until(lambda: tap.out)
        assert "node old is drained" in app.command("drain", "old", keys=admin).exits(0).out
        old.says("can be switched off").terminate()
        switch_off()

        files.grow()
        report = app.status(alive=["new", "other"])
        assert report["founder"] == "new" and set(hosts(report).values()) == {"new", "other"}
        assert (report["nodes"]["old"]["drained"], report["nodes"]["old"]["alive"]) == (True, False)
        app.command("scale", "tally", 2, keys=admin).exits(0)
        files.hurry()
        for process in (*others, tap):
            process.exits(0)
        assert_exact(files.rows)
        assert sorted(tapped(tap)) == sorted(files.rows)
        assert total(others[0].report, "write", "records_in") == NUMBERS


def test_refusals_name_what_cannot_change_and_why_and_change_nothing(tmp_path, files, uri):
    with Deployment(tmp_path, uri, FLOW, {"directory": tmp_path, "unscalable": "true"}) as app:
        admin = app.keys("ops", admin=True)

        def refused(reasons):
            commands = {request: app.command(*request.split(), keys=admin) for request in reasons}
            for request, command in commands.items():
                assert reasons[request] in command.exits(1).log

        a = app.node("a", "--actors", "read,hoard,circle", "--until-done")
        b = app.node("b", "--actors", "tally,write", "--until-done")
        files.grow()
        before = hosts(app.status(alive="ab"))
        plain = [app.command("scale", "tally", 2), app.command("drain", "b")]
        refused(
            {
                "scale read 2": "actor 'read' cannot be rescaled: it is a source",
                "scale circle 2": "actor 'circle' cannot be rescaled: it is in a loop",
                "scale hoard 2": "actor 'hoard' cannot be rescaled: it keeps its state 'seen' under no key",
                "scale hoard 4": "actor 'hoard' may have 1 to 3 instances, not 4",
                "drain b": "no other node that is up offers to host tally/1; start one with --spare",
            }
        )
        assert all("only an admin key may do that" in command.exits(1).log for command in plain)

        spare = app.node("spare", "--spare", "--until-done")
        app.status(alive=["spare"])
        files.input.rename(tmp_path / "away")
        refused({"drain a": f"node 'spare' could not run read/1: there is no file {files.input}"})
        (tmp_path / "away").rename(files.input)

        b.kill()
        refused({"scale tally 2": "node 'b' is down, and it hosts tally/1"})
        b = app.node("b", "--actors", "tally,write", "--until-done")
        files.hurry()
        for node in (a, b, spare):
            node.exits(0)
        assert_exact(files.rows)
        assert hosts(a.report) == before


def test_a_node_that_reads_standard_input_cannot_be_drained(shell):
    state = ("--state", "state")
    run = shell.run("word-count", "--workers", 2, *state, params={"input": "-"}, stdin=subprocess.PIPE)
    node = run.until(lambda: (report := shell.status("word-count", *state)) and hosts(report)["text-to-lines/1"])
    refusal = shell.iceflow("drain", "word-count", node, *state).refusal(1)
    assert f"text-to-lines/1 cannot leave node {node!r}: it reads its node's standard input" in refusal
    run.popen.communicate(b"still here\n")
    assert sorted(run.finish().out.splitlines()) == ["here\t1", "still\t1"]


def test_an_actor_that_waits_gets_more_instances_by_itself(tmp_path, files, uri):
    with Deployment(tmp_path, uri, FLOW, {"directory": tmp_path, "most": 3}) as app:
        node = app.node("a", "--actors", "read,tally,write", "--until-done").says("tally now has")
        assert "scaling tally from 1 to" in node.log and "its input has been full" in node.log
        files.grow()
        files.hurry()
        node.exits(0)
        assert_exact(files.rows)
        assert all(row["records_in"] for row in node.report["actors"]["tally"]["instances"])
