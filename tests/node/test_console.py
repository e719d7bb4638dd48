"""`iceflow status`, `tap` and `scale`."""

import json
import re
import signal

import pytest

from iceflow.cli.main import cli, execute
from iceflow.net.packets.name import from_uri
from iceflow.net.security.keys import Anchor
from tests.support.daemons import ICEFLOW, Squares, hosts, squares, until
from tests.support.runs import total


def test_status_shows_counts_unplaced_instances_and_a_dead_node(app):
    a, b = app.node("a", "--actors", "read"), app.node("b", "--actors", "square")
    app.allow(1234)
    b.says("hosting")
    report = until(lambda: total(status := app.status(alive="ab"), "square", "records_out") == 1234 and status)
    assert (report["app"], report["founder"], report["done"], report["failures"]) == (app.app, "a", False, [])
    assert {name: (n["pid"], n["alive"]) for name, n in report["nodes"].items()} == {
        "a": (a.pid, True),
        "b": (b.pid, True),
    }
    assert hosts(report) == {"read/1": "a", "square/1": "b", "write/1": None}
    assert total(report, "square", "backlog_bytes") > 0

    b.kill()
    text, report = app.command("status"), app.status()
    assert (report["nodes"]["b"]["alive"], hosts(report)["square/1"]) == (False, "b")
    assert text.exits(0).out.startswith(f"{app.app}: running, coordinated by a\n")
    assert "\ndisconnected: node b: it does not answer" in text.out
    assert "\nstalled: step 'write': no node hosts write/1\n" in text.out
    for row in (r"b +no +-", r"read/1 +a +running +0 +1,234", r"square/1 +b +down", r"write/1 +- +unplaced"):
        assert re.search(f"^{row}", text.out, re.MULTILINE), text.out


def test_status_needs_a_key_of_the_application(app):
    app.node("a", "--actors", "read").says("hosting")
    Anchor.create(from_uri(app.app)).issue("stranger").save(app.directory / "foreign")
    refused = app.command("status", keys=app.directory / "foreign").exits(1)
    assert (refused.out, "that trusts these keys" in refused.log) == ("", True)


def test_the_state_of_a_run_is_enough_for_status_and_tap(tmp_path):
    with Squares(tmp_path, None) as app:
        state = ["--state", tmp_path / "run"]
        params = ["-p", f"directory={tmp_path}", "-p", "retain=1h"]
        run = app.spawn("run", [*ICEFLOW, "run", app.target, *params, "--workers", "2", *state])
        app.allow(50)
        app.writes(50)
        tap = app.spawn("tap", [*ICEFLOW, "tap", "squares", "square", *state])
        report = json.loads(app.spawn("status", [*ICEFLOW, "status", "squares", "--json", *state]).exits(0).out)
        assert [node["alive"] for node in report["nodes"].values()] == [True, True]
        assert total(report, "square", "records_in") == 50
        until(lambda: tap.out.split() == list(map(str, squares(50))), lambda: tap.log)
        app.ends(50, run, tap)


@pytest.mark.parametrize(("report", "words"), [({}, "has finished"), (None, "is not under way; `iceflow run`")])
def test_the_state_of_a_run_that_is_over_is_refused_at_once(tmp_path, capsys, report, words):
    record = {"format": 1, "ready": True, "nodes": ["worker-1"], "facts": {}, "report": report}
    (tmp_path / "run.json").write_text(json.dumps(record | {"forwarder": f"unix://{tmp_path}/gone"}))
    assert execute(cli, "iceflow", ["status", "squares", "--state", str(tmp_path)]) == 1
    assert f"the run in {tmp_path} {words}" in capsys.readouterr().err


def test_tap_starts_at_what_retain_has_kept_and_ends_with_the_actor(tmp_path, uri):
    with Squares(tmp_path, uri, retain="1h", instances=2) as app:
        node = app.node("a", "--actors", "read,square,write")
        app.allow(30_000)
        app.writes(30_000)
        tap, tagged = app.command("tap", "square"), app.command("tap", "square", "--tags")
        assert "did you mean 'square'?" in app.command("tap", "sqare").exits(2).log
        assert "is a sink, and has no output; tap what feeds it: 'square'" in app.command("tap", "write").exits(2).log
        app.ends(31_000, tap, tagged)
        assert sorted(map(int, tap.out.split())) == squares(31_000)
        assert {line.rpartition("\t")[0] for line in tagged.out.splitlines()} == {"1\tout\tepoch=0", "2\tout\tepoch=0"}
        node.terminate()


def test_without_retain_tap_starts_now_and_does_not_warn_of_what_went_before(app):
    app.node("a", "--actors", "read,square,write")
    app.allow(count := 100)
    app.writes(count)
    tap = app.command("tap", "square")
    while not tap.out and tap.running:
        app.allow(count := count + 1)
        app.writes(count)
    app.ends(count + 100, tap)
    got = list(map(int, tap.out.split()))
    assert len(got) <= count
    assert (got, tap.log) == (squares(count + 100, count + 100 - len(got)), "")


def test_a_tap_that_was_overtaken_goes_on_and_exits_with_1(tmp_path, uri):
    with Squares(tmp_path, uri, retain="10kB") as app:
        app.node("a", "--actors", "read,square,write")
        app.allow(10)
        tap = app.command("tap", "square")
        until(lambda: len(tap.out.split()) == 10)
        tap.popen.send_signal(signal.SIGSTOP)
        app.ends(60_000)
        tap.popen.send_signal(signal.SIGCONT)
        missed = re.search(r"([\d,]+) records of square were gone", tap.exits(1).log)[1]
        assert len(tap.out.split()) == 60_000 - int(missed.replace(",", ""))


def test_tap_ends_if_the_node_of_a_finished_actor_has_left(app):
    app.node("a", "--actors", "read")
    b = app.node("b", "--actors", "square,write")
    app.ends(10)
    until(lambda: app.status()["done"])
    b.kill()
    assert "what is left of its output went with node 'b'" in app.command("tap", "square").exits(0).log


def test_scale_needs_an_admin_key(app):
    a = app.node("a", "--actors", "read,square,write", "--until-done").says("hosting")
    admin = app.keys("ops", admin=True)
    plain, more = app.command("scale", "square", 3), app.command("scale", "square", 2, keys=admin)
    assert "only an admin key may do that" in plain.exits(1).log
    assert more.exits(0).out == "square has 2 instances\n"

    status = app.status(alive="a")
    assert status["nodes"]["a"]["drops"]["not allowed by the schema"] >= 1
    assert "the key of node 'viewer' (not an admin key) may not sign" in a.log
    assert list(hosts(status)) == ["read/1", "square/1", "square/2", "write/1"]
    app.ends(100, a)
