"""Daemons with keys keep their state through upgrades, stops, snapshots and restores."""

import pytest

from iceflow.net.security.keys import load_anchor
from tests.local.changing.kills import KILLS, Kills
from tests.local.meters import MetersInRun, MetersOnDaemons
from tests.node.security.recording import Recording
from tests.support.daemons import unique_app


@pytest.fixture
def meters(shell, uri):
    return MetersOnDaemons(shell, uri, unique_app())


def test_daemons_are_upgraded_one_at_a_time_and_then_all_after_a_stop(meters):
    meters.start()
    meters.advance()
    meters.params |= {"instances": 3, "buffer_seconds": 0.5, "weight": 10}
    meters.weights[meters.limit] = 10
    for node, under_way in (("b", 0), ("a", 1000)):  # `b` has the totals
        meters.let_in(under_way)
        meters.processes[node].kill_all()
        meters.start_node(node, "--upgrade")
        meters.advance()
    meters.until(lambda: (meters.counts() or {}).get("totals") == 3)
    meters.stop()
    meters.params |= {"extra": True, "totals": False}
    meters.weights[meters.limit], meters.extra_begins = None, meters.limit
    assert "--drop totals" in meters.check("state-b").finish(2).out
    meters.start("--upgrade", "--drop", "totals")
    meters.end()


def test_a_snapshot_goes_from_a_run_to_daemons_and_back_past_a_warm_cache(shell, uri, meters):
    """Each restore has another weight, so a packet of the future that was given up would show."""
    run = MetersInRun(shell, meters.app)
    run.start("--forwarder", uri)
    run.advance()
    run.command("snapshot", "of-run").finish()
    run.advance(5000)
    run.kill()
    meters.limit, meters.nodes, meters.params["weight"], meters.weights[25] = 25, "abc", 2, 2
    meters.let_in(0)
    meters.start("--restore", "of-run", "--upgrade")
    meters.advance(5000)
    meters.command("snapshot", "of-daemons").finish()
    meters.advance(5000)
    meters.kill()
    run.state, run.weights, run.params["weight"] = "state-2", meters.weights | {5025: 3}, 3
    run.start("--forwarder", uri, "--restore", "of-daemons", "--upgrade")
    run.end(5000)


def test_only_an_admin_gets_a_snapshot_and_the_link_shows_none_of_it(shell, uri, meters):
    run = MetersInRun(shell, meters.app)
    run.start("--forwarder", uri)
    run.advance()
    meters.anchor = load_anchor(shell.directory / "state" / "anchor")
    for verb in (["snapshot", meters.app, "snapshot"], ["stop", meters.app]):
        asking = shell.iceflow(*verb, "--keys", meters.keys("viewer"), "--forwarder", uri)
        assert "only an admin key" in asking.refusal(1)
    assert not (shell.directory / "snapshot").exists()
    with Recording(uri) as link:
        shell.iceflow(
            "snapshot", meters.app, "snapshot", "--keys", meters.keys("keeper", admin=True), "--forwarder", link.uri
        ).finish()
    stored = b"".join(file.read_bytes() for file in (shell.directory / "snapshot").iterdir())
    texts = ["buffer_seconds", "records_in", "position"]
    assert all(text.encode() in stored for text in texts) and link.data and not link.reveals(texts)


@pytest.mark.timeout(180 + 20 * KILLS)
def test_random_kills_of_daemons_in_a_stop_an_upgrade_a_snapshot_and_a_restore(meters):
    Kills(meters).carry_out()
