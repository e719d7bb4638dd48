"""The wire format is what the manual says."""

import sys
from pathlib import Path

from tests.support.daemons import Squares, squares, until


def test_a_consumer_written_from_the_manual_reads_and_verifies_a_running_flow(tmp_path, uri):
    with Squares(tmp_path, uri, retain="1h", instances=2) as app:
        app.node("a", "--actors", "read,square/1")
        app.node("b", "--actors", "square/2,write")
        app.allow(30_000)  # compressed objects of several segments
        command = [sys.executable, Path(__file__).with_name("consumer.py"), app.app, "square"]
        env = app.env | {"NDN_CLIENT_TRANSPORT": uri, "HOME": str(tmp_path)}
        consumer = app.spawn("consumer", [*command, app.keys("a") / "anchor.cert"], env)
        until(lambda: consumer.out.count("\n") == 30_000 or not consumer.running)
        app.ends(30_003, consumer)  # a small one, inside a window that was awaited
        assert sorted(map(int, consumer.out.split())) == squares(30_003)
