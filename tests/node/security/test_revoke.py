"""`iceflow revoke` and `iceflow keys issue --renew`, through real processes."""

import asyncio
import shutil

import pytest

from iceflow.model.errors import ConfigError
from iceflow.net.security.keys import load_keys
from iceflow.stream import Publisher, Subscriber
from tests.support.daemons import ICEFLOW, hosts, until


def test_a_revoked_node_is_drained_and_stops_and_its_key_is_of_no_more_use(app):
    a, b = app.node("a", "--actors", "read,write", "--until-done"), app.node("b", "--actors", "square")
    spare, admin = app.node("spare", "--spare", "--until-done"), app.keys("ops", admin=True)
    stolen = shutil.copytree(app.keys("b"), app.directory / "stolen")
    app.allow(100)
    app.writes(100)
    app.status(alive=["a", "b", "spare"])
    app.command("revoke", "b").exits(1).says("only an admin key")
    assert app.command("revoke", "b", keys=admin).exits(0).out == "node b is revoked\n"
    b.exits(1).says("has been revoked")
    report = app.status()
    assert (hosts(report)["square/1"], sorted(report["nodes"]), report["problems"]) == ("spare", ["a", "spare"], [])
    assert app.command("tap", "square", keys=stolen).exits(2).says("has been revoked").out == ""
    app.command("revoke", "spar", keys=admin).exits(0).says("no node of this run is called 'spar'")
    app.ends(200, a, spare)
    app.node("b", state="afresh").exits(2).says("has been revoked")


def test_a_publisher_and_a_subscriber_hear_of_a_revocation(app):
    app.node("a").says("founding")
    admin, options = app.keys("ops", admin=True), {"forwarder": app.forwarder}

    async def story():
        async with (
            Publisher(app.app, "news", keys=app.keys("writer"), retain=True, **options) as publisher,
            Subscriber(app.app, "news", keys=app.keys("reader"), **options) as subscriber,
        ):
            await publisher.send(["before"])
            assert (await anext(subscriber)).records == ["before"]
            await asyncio.to_thread(app.command("revoke", "reader", keys=admin).exits, 0)
            await publisher.send(["after"])
            with pytest.raises(ConfigError, match="has been revoked"):
                await anext(subscriber)

    asyncio.run(asyncio.wait_for(story(), 60))


def test_a_daemon_reports_that_its_key_nears_its_end_and_takes_up_a_renewed_one(app):
    app.anchor.save(app.directory / "anchor")
    keys = app.keys("a", now=app.anchor.own.not_before - 340 * 86_400)
    a, b = app.node("a", "--actors", "read,write", "--until-done"), app.node("b", "--actors", "square", "--until-done")
    app.allow(100)
    app.writes(100)
    assert [(p["kind"], p["node"]) for p in app.status(alive="ab")["problems"]] == [("key-expiring", "a")]
    issue, before = [*ICEFLOW, "keys", "issue", app.directory / "anchor", "--renew", "--out", keys], load_keys(keys)
    app.spawn("keys", [*issue, "--node", "b"]).exits(2).says("holds the key of node 'a'")
    app.spawn("keys", [*issue, "--node", "a"]).exits(0)
    assert load_keys(keys).own.public_key != before.own.public_key
    until(lambda: not app.status(alive="ab")["problems"])
    app.ends(200, a, b)


def test_a_dead_node_is_revoked_anyway_and_its_instances_go_on_when_it_has_a_new_key(app):
    a, b = app.node("a", "--actors", "read,write", "--until-done"), app.node("b", "--actors", "square")
    app.allow(100)
    app.writes(100)
    b.kill()
    app.command("revoke", "b", keys=app.keys("ops", admin=True)).exits(0).says("The flow waits for square/1")
    app.node("b", "--actors", "square").exits(1).says("has been revoked")
    app.anchor.issue("b").replace(app.keys("b"))
    app.ends(200, a, app.node("b", "--actors", "square", "--until-done"))
