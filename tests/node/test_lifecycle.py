"""Daemons on one forwarder: starting, stopping, failing and coming back."""

import os
import re
import shutil
import signal
from itertools import permutations

import pytest

from iceflow.net.transport.address import find_forwarder
from tests.support.daemons import Squares, hosts, until
from tests.support.runs import total


def pair(app, *options):
    return app.node("a", "--actors", "read,write", *options), app.node("b", "--actors", "square", *options)


def test_each_report_holds_every_nodes_final_counts_and_a_finished_node_leaves_again_when_restarted(app):
    a, b = pair(app, "--until-done")
    app.ends(1000, a, b)
    for report in (a.report, b.report):
        assert (report["app"], report["done"]) == (app.app, True)
        assert {name: (n["pid"], n["alive"]) for name, n in report["nodes"].items()} == {
            "a": (a.pid, True),
            "b": (b.pid, True),
        }
        assert hosts(report) == {"read/1": "a", "square/1": "b", "write/1": "a"}
        assert total(report, "read", "records_out") == total(report, "write", "records_in") == 1000
        assert total(report, "square", "bytes_fetched") > 1000 < total(report, "square", "bytes_served")

    again = app.node("a", "--actors", "read,write", "--until-done").exits(0)
    assert "the flow is done" in again.log
    app.writes(1000)


def test_without_until_done_a_finished_node_stays(app):
    node = app.node("a", "--insecure")
    app.allow(10, end=True)
    node.says("the flow is done")
    app.node("late", "--insecure", "--spare", "--until-done").exits(0)
    assert node.running
    assert node.terminate().report["done"]
    app.writes(10)


def test_a_node_stopped_by_sigterm_sigint_or_kill_resumes_exactly(app):
    a, b = pair(app, "--until-done")
    app.allow(100)
    app.writes(100)
    assert "Traceback" not in b.terminate().log
    assert (b.report["done"], total(b.report, "read", "records_out")) == (False, 100)
    app.allow(200)
    a.says("square/1 on node 'b'")
    a.popen.send_signal(signal.SIGINT)
    assert "Traceback" not in a.exits(130).log

    a, b = pair(app, "--until-done")
    app.writes(200)
    app.allow(100_000)
    until(lambda: len(app.written) > 200)
    a.kill()
    app.ends(150_000, app.node("a", "--actors", "read,write", "--until-done"), b)


def test_a_waiting_node_says_whom_it_awaits(app):
    b = app.node("b", "--actors", "square")
    b.says("awaiting a run to join; it is founded by the node that hosts read/1")
    app.node("a", "--actors", "read").says("awaiting a node to be granted write/1")
    b.says("granted write/1 by the coordinator, node 'a'")
    b.says("read/1 on node 'a' for input")


def test_a_node_waits_for_its_forwarder_and_creates_no_run_meanwhile(app):
    node = app.node("a", via="unix:///nonexistent/other.sock").says("awaiting the forwarder")
    assert "founding" not in node.terminate().log


def test_a_failure_in_one_node_ends_all_and_starting_them_again_tries_again(app):
    a, b = pair(app)
    app.allow(100)
    app.writes(100)
    (app.directory / "fail").touch()
    app.allow(200)
    for node in (a, b):
        assert "actor 'square' (instance 1, on node 'b') failed: ValueError: told to fail" in node.exits(1).log
    (app.directory / "fail").unlink()
    app.ends(300, *pair(app, "--until-done"))


def test_a_daemon_exits_though_a_callback_and_a_thread_of_its_actor_hang(app):
    (app.directory / "hang").touch()
    app.allow(10)
    node = app.node("a", "--actors", "read,square,write")
    until((app.directory / "hanging").exists)
    assert "a callback is still running" in node.terminate().log
    (app.directory / "hang").unlink()
    app.ends(10, app.node("a", "--until-done"))


def test_a_node_that_returns_with_an_empty_store_is_refused_and_the_run_waits_for_the_real_one(app):
    a, b = pair(app, "--until-done")
    app.allow(100)
    app.writes(100)
    b.kill()
    empty = app.node("b", "--actors", "square", state="empty").exits(1)
    assert "already has a node 'b'" in empty.log
    assert "hosting" not in empty.log

    shutil.move(app.directory / "state-b" / "instances", app.directory / "lost")
    assert "the store of square/1 is empty" in app.node("b").exits(1).log
    shutil.rmtree(app.directory / "state-b" / "instances")
    shutil.move(app.directory / "lost", app.directory / "state-b" / "instances")
    app.ends(200, a, app.node("b", "--until-done"))


def test_two_runs_that_meet_both_stop_and_name_the_nodes(app):
    app.node("a", "--actors", "read").says("hosting read/1").terminate()
    b = app.node("b", "--actors", "read").says("founding a run")
    a = app.node("a", "--actors", "read")
    for node in (a, b):
        message = node.exits(1).log.partition("two runs of this application have met")[2]
        assert re.search(r"the one that '(.)' coordinates, .* under '(.)'", message).groups() in permutations("ab")


def test_a_node_with_another_graph_or_other_parameters_is_refused_and_told_what_differs(app):
    a = app.node("a", "--actors", "read,write", "--until-done").says("hosting")
    other = app.directory / "other.py"
    with open(app.target) as source:
        other.write_text(source.read().replace('name="write"', 'name="store"'))
    graph = app.node("c", "--actors", "square", target=other)
    params = app.node("b", "--actors", "square", params={"instances": 2})
    assert "actor store is sink" in graph.exits(2).log
    assert "parameter instances is 2 here and 1 at node 'a'" in params.exits(2).log

    app.ends(10, a, app.node("b", "--actors", "square", "--until-done"))
    assert set(a.report["nodes"]) == {"a", "b"}
    assert "2 here and 1 in the stored state" in app.node("b", params={"instances": 2}).exits(2).log


def test_bad_usage_is_refused_before_anything_runs(app):
    refusals = {
        "either --actors or --spare": app.node("a", "--actors", "read", "--spare"),
        "did you mean 'square'": app.node("a", "--actors", "sqare"),
        "issued to node 'a', not to 'b'": app.node("b", keys=app.keys("a")),
    }
    for message, node in refusals.items():
        assert message in node.exits(2).log


@pytest.mark.parametrize("place", ["NDN_CLIENT_TRANSPORT", "client.conf"])
def test_a_daemon_finds_its_forwarder_as_other_ndn_clients_do(app, monkeypatch, place):
    (app.directory / ".ndn").mkdir()
    monkeypatch.setenv("HOME", str(app.directory))
    if place == "client.conf":
        monkeypatch.delenv("NDN_CLIENT_TRANSPORT", raising=False)
    else:
        monkeypatch.setenv("NDN_CLIENT_TRANSPORT", app.forwarder)
    in_file = app.forwarder if place == "client.conf" else "unix:///nonexistent/nfd.sock"
    (app.directory / ".ndn" / "client.conf").write_text(f"; a comment\ntransport={in_file}\n")
    assert find_forwarder() == app.forwarder  # or else the daemon below would go to the host's own forwarder

    a = app.node("a", "--actors", "read,square,write", "--until-done", env=dict(os.environ))
    app.ends(10, a)


def test_two_applications_share_a_forwarder_undisturbed(app, uri):
    with Squares(app.directory / "second", uri, app=f"{app.app}-2") as second:
        nodes = pair(app, "--until-done"), pair(second, "--until-done")
        app.allow(30_000)
        second.ends(20_000, *nodes[1])
        app.ends(50_000, *nodes[0])
    assert not [node.log for node in (*nodes[0], *nodes[1]) if "dropped" in node.log]


def test_a_node_answers_while_a_slow_check_decides_whether_it_could_take_an_instance(app):
    a, b = pair(app, "--until-done")
    spare = app.node("spare", "--spare", "--until-done")
    app.allow(100)
    app.writes(100)
    app.status(alive=["a", "b", "spare"])
    (app.directory / "slow-check").touch()
    drain = app.command("drain", "b", keys=app.keys("ops", admin=True))
    until((app.directory / "checking").exists)
    app.status(alive=["a", "b", "spare"])
    (app.directory / "slow-check").unlink()
    until(lambda: not drain.running)  # it is refused if the check has outlasted the coordinator's patience
    app.ends(200, a, spare, b)


def test_a_node_can_be_stopped_during_a_slow_check_at_its_first_start(app):
    (app.directory / "slow-check").touch()
    b = app.node("b", "--actors", "square")
    until((app.directory / "checking").exists)
    b.terminate()
