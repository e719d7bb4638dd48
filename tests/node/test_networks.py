"""Daemons on several forwarders."""

import contextlib
from collections import Counter
from itertools import permutations
from pathlib import Path
from random import Random

import pytest
from ndn.app_support.nfd_mgmt import FaceStatusMsg

from tests.forwarder.clients import Client
from tests.node.fan_out import RECORD_BYTES, RECORDS
from tests.support.daemons import Deployment, unique_app
from tests.support.forwarders import ForwarderProcess, free_port

ACTORS = {"a": "text-to-lines,lines-to-words/1", "b": "word-count", "c": "lines-to-words/2,collect-results"}


@contextlib.contextmanager
def chain(apps, routing):
    """a -TCP- b -UDP- c. With "hints" nothing is routed but each node's prefix, and the sync prefix."""
    ports = {name: free_port() for name in "abc"}
    links = {"a": {"b": "tcp"}, "b": {"a": "tcp", "c": "udp"}, "c": {"b": "udp"}}
    flooded = [f"{app}/sync" if routing == "hints" else app for app in apps]
    with contextlib.ExitStack() as stack:
        uris = {}
        for name, neighbours in links.items():
            via = {other: f"{protocol}://127.0.0.1:{ports[other]}" for other, protocol in neighbours.items()}
            routes = [f"{prefix}={uri}" for prefix in flooded for uri in via.values()]
            if routing == "hints":
                far = [node for node in "abc" if node != name]
                routes += [f"{app}/node/{node}={via.get(node) or via['b']}" for app in apps for node in far]
            listen = [f"{protocol}://127.0.0.1:{ports[name]}" for protocol in neighbours.values()]
            uris[name] = stack.enter_context(ForwarderProcess(listen=listen, routes=routes, multicast=flooded)).uri
        yield uris


def count_words(tmp_path, uris, orders):
    """Run word count once for each start order, all at once as different applications."""
    with contextlib.ExitStack() as stack:
        runs = []
        for number, (prefix, order) in enumerate(orders.items()):
            directory, random = tmp_path / "".join(order), Random(number)
            params = {"input": directory / "in", "output": directory / "out"}
            app = stack.enter_context(Deployment(directory, None, "word-count", params, app=prefix))
            lines = [" ".join(f"w{random.randrange(5000)}" for _ in range(10)) for _ in range(20_000)]
            params["input"].write_text("\n".join(lines))
            runs.append((app, order, Counter(" ".join(lines).split())))
        nodes = []
        for turn in range(3):
            starting = [(app, order[turn]) for app, order, _ in runs]
            nodes += [
                app.node(name, "--actors", ACTORS[name], "--until-done", via=uris[name]) for app, name in starting
            ]
            for node in nodes:
                node.says("awaiting", "hosting")
        for node in nodes:
            node.exits(0)
        for app, _, expected in runs:
            assert sorted(app.params["output"].read_text().splitlines()) == sorted(
                f"{word}\t{count}" for word, count in expected.items()
            )


@pytest.mark.parametrize(("routing", "orders"), [("hints", list(permutations("abc"))), ("multicast", ["abc", "cba"])])
def test_three_daemons_on_three_chained_forwarders_count_words_exactly_in_any_start_order(tmp_path, routing, orders):
    apps = {unique_app(): order for order in orders}
    with chain(apps, routing) as uris:
        count_words(tmp_path, uris, apps)


async def bytes_across_the_link(directory, consumers):
    """Each consumer is a process of its own, with a key of its own, so only the forwarder can do the sharing."""
    prefix, link = unique_app(), f"tcp://127.0.0.1:{free_port()}"
    params = {"directory": directory, "consumers": consumers}
    with (
        ForwarderProcess(listen=[link], multicast=[prefix]) as near,
        ForwarderProcess(routes=[f"{prefix}={link}"], multicast=[prefix]) as far,
        Deployment(directory, far.uri, Path(__file__).with_name("fan_out.py"), params, app=prefix) as app,
    ):
        nodes = [app.node(f"c{n}", "--actors", f"tally-{n}", "--until-done") for n in range(consumers)]
        for node in (app.node("a", "--actors", "read", "--until-done", via=near.uri), *nodes):
            node.exits(0)
        assert {int((directory / f"tally-{n}").read_text()) for n in range(consumers)} == {RECORDS * RECORD_BYTES}
        with Client(far.uri) as client:
            faces = FaceStatusMsg.parse(await client.fetch("/localhost/nfd/faces/list", can_be_prefix=True))
    (face,) = [face for face in faces.face_status if face.uri.startswith("tcp")]
    return face.n_in_bytes + face.n_out_bytes


async def test_eight_consumers_behind_one_link_cost_it_little_more_than_one(tmp_path):
    one = await bytes_across_the_link(tmp_path / "one", 1)
    eight = await bytes_across_the_link(tmp_path / "eight", 8)
    print(f"{one:,} bytes for one consumer, {eight:,} for eight: {eight / one:.3f}")
    assert RECORDS * RECORD_BYTES < eight <= 1.15 * one
