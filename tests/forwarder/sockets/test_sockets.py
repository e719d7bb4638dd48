"""The forwarder on real sockets, inside the test's own loop."""

import asyncio
import contextlib
import socket
import tempfile
from pathlib import Path

import pytest
from ndn.app_support import nfd_mgmt

from iceflow.forwarder import serve
from iceflow.model.errors import ConfigError
from iceflow.net.packets.name import from_uri
from iceflow.net.packets.packet import make_interest
from tests.forwarder.clients import Client, until
from tests.support.forwarders import free_port

LARGE = bytes(range(250)) * 32


class Site:
    """Forwarders and clients that end with the test."""

    def __init__(self, directory):
        self.directory, self.tasks, self.clients = Path(directory), {}, []

    def uri(self, name):
        return f"unix://{self.directory / name}"

    async def start(self, name, *listen, routes=(), multicast=()):
        await self.run(name, [self.uri(name), *listen], routes, multicast)

    async def run(self, name, *arguments):
        ready = asyncio.Event()
        task = asyncio.create_task(serve(*arguments, ready=ready.set))
        await until(lambda: ready.is_set() or task.done())
        if task.done():
            task.result()
        self.tasks[name] = task

    async def stop(self, name):
        self.tasks[name].cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self.tasks.pop(name)

    def client(self, name):
        self.clients.append(Client(name if "://" in name else self.uri(name)))
        return self.clients[-1]

    async def faces(self, name):
        content = await self.client(name).fetch("/localhost/nfd/faces/list", can_be_prefix=True)
        return nfd_mgmt.FaceStatusMsg.parse(content).face_status


@pytest.fixture
async def site(caplog):
    with tempfile.TemporaryDirectory() as directory:
        site = Site(directory)
        yield site
        for client in site.clients:
            client.endpoint.close()
        for name in list(site.tasks):
            await site.stop(name)
    assert [record.getMessage() for record in caplog.get_records("call") if record.name == "asyncio"] == []


def loopback(protocol):
    return f"{protocol}://127.0.0.1:{free_port()}"


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
@pytest.mark.parametrize("style", ["both dial", "one dials", "no multicast"])
async def test_a_chain_carries_large_packets_between_any_two_hosts(site, protocol, style):
    uris = {name: loopback(protocol) for name in "abc"}
    dials = {"a": "b", "b": "", "c": "b"} if style == "one dials" else {"a": "b", "b": "ac", "c": "b"}
    for name in "cab":
        routes = [f"/app={uris[other]}" for other in dials[name]]
        await site.start(name, uris[name], routes=routes, multicast=[] if style == "no multicast" else ["/app"])
        await site.client(name).serve(f"/app/{name}", name.encode() + LARGE)
    for here in "abc":
        consumer = site.client(here)
        for there in "abc":
            assert await consumer.fetch(f"/app/{there}/{here}", lifetime=0.1) == there.encode() + LARGE


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
async def test_two_forwarders_that_dial_each_other_send_nothing_twice_or_back(site, protocol):
    a, b = loopback(protocol), loopback(protocol)
    await site.start("a", a, routes=[("/app", b)], multicast=["/app"])
    await site.start("b", b, routes=[("/app", a)], multicast=["/app"])
    producer, consumer = site.client("b"), site.client("a")
    await producer.serve("/app/b", LARGE)
    await consumer.serve("/app/a", b"")
    await consumer.fetch("/app/b/warm", lifetime=0.1), await producer.fetch("/app/a/warm", lifetime=0.1)
    for n in range(200):
        await consumer.fetch(f"/app/b/{n}")
    links = [face for face in await site.faces("a") if face.uri.startswith(protocol)]
    assert sum(face.n_in_interests for face in links) < 100
    assert 200 <= sum(face.n_out_interests for face in links) < 300
    assert sum(face.n_out_bytes for face in links) < 200 * 200


async def test_a_neighbour_gets_a_route_only_for_prefixes_opened_to_multicast(site):
    hub = loopback("tcp")
    await site.start("hub", hub, multicast=["/app", "/unasked"])
    await site.start("leaf", routes=[f"/app={hub}", f"/private={hub}"])
    await site.client("leaf").serve("/", b"leaf")
    consumer = site.client("hub")
    assert await consumer.fetch("/app/1", lifetime=0.1) == b"leaf"
    assert await consumer.ask("/private/1") == "no route"
    assert await consumer.ask("/unasked/1", lifetime=0.1) == "timeout"


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
async def test_routes_and_clients_come_back_after_a_restart(site, protocol):
    far = loopback(protocol)
    await site.start("near", routes=[f"/app/v=1={far}"])
    producer, consumer = site.client("far"), site.client("near")
    for life in range(2):
        await site.start("far", far)
        if not life:
            await producer.serve("/app", b"far")
        assert await consumer.fetch(f"/app/v=1/{life}", lifetime=0.1) == b"far"
        await site.stop("far")


async def test_a_local_producer_is_preferred_to_a_static_route(site):
    await site.start("far")
    await site.start("near", routes=[f"/app={site.uri('far')}"])
    await site.client("far").serve("/app", b"far")
    consumer = site.client("near")
    assert await consumer.fetch("/app/1") == b"far"
    await site.client("near").serve("/app", b"near")
    assert await consumer.fetch("/app/2") == b"near"


async def test_faces_are_created_and_destroyed_by_a_client_on_loopback_tcp(site):
    near, far = loopback("tcp"), loopback("udp").replace("udp", "udp4")
    await site.start("near", near)
    await site.start("far", far)
    await site.client("far").serve("/app", LARGE)
    operator = site.client(near)

    async def command(module, verb, **fields):
        return nfd_mgmt.parse_response(await operator.fetch(b"".join(nfd_mgmt.make_command_v2(module, verb, **fields))))

    created, again = await command("faces", "create", uri=far), await command("faces", "create", uri=far)
    assert (created["status_code"], again["status_code"], again["face_id"]) == (200, 409, created["face_id"])
    await command("rib", "register", name="/app", face_id=created["face_id"])
    assert await operator.fetch("/app/1") == LARGE
    await command("faces", "destroy", face_id=created["face_id"])
    assert await operator.ask("/app/2") == "no route"


async def test_udp_callers_are_bounded_and_garbage_opens_no_face(site):
    port = free_port()
    await site.start("a", f"udp://127.0.0.1:{port}")
    with contextlib.ExitStack() as stack:
        for n in range(301):
            caller = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            caller.setblocking(False)
            caller.connect(("127.0.0.1", port))
            caller.send(b"\x64\xff")
            if n == 0:
                assert len(await site.faces("a")) == 1
            caller.send(make_interest(from_uri("/a"), b"1234"))
            await asyncio.get_running_loop().sock_recv(caller, 999)
    status = await site.client("a").fetch("/localhost/nfd/status/general", can_be_prefix=True)
    assert nfd_mgmt.GeneralStatus.parse(status).n_out_nacks == 301
    query = from_uri("/localhost/nfd/faces/query") + b"\x08\x06\x96\x04\x69\x02\x01\x01"  # the first caller's face
    assert await site.client("a").fetch(query, can_be_prefix=True) == b""


async def test_a_socket_that_was_passed_in_outlives_the_forwarder(site):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(site.directory / "a"))
        listener.listen()
        producer, consumer = site.client("a"), site.client("a")
        for life in range(2):
            await site.run("a", [listener])
            if not life:
                await producer.serve("/app", b"x")
            assert await consumer.fetch(f"/app/{life}") == b"x"
            await site.stop("a")
        assert (site.directory / "a").is_socket()


async def test_a_live_socket_and_a_plain_file_are_left_alone(site):
    await site.start("live")
    (site.directory / "file").write_text("precious")
    for name, cause in (("live", "another process"), ("file", "not a socket"), ("no/dir", "create its directory")):
        with pytest.raises(ConfigError, match=cause):
            await site.start("first", site.uri(name))
    assert sorted(path.name for path in site.directory.iterdir()) == ["file", "live"]
    assert (site.directory / "file").read_text() == "precious"
    assert await site.client("live").ask("/a") == "no route"


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
async def test_a_port_in_use_is_named(site, protocol):
    await site.start("a", uri := loopback(protocol))
    with pytest.raises(ConfigError, match=uri.rpartition(":")[2] + ".*in use"):
        await site.start("b", uri)


@pytest.mark.parametrize("route", ["/app", "/app=host:6363", "app=tcp://127.0.0.1:1", "/app=http://127.0.0.1"])
async def test_a_bad_route_is_refused_before_anything_is_bound(site, route):
    with pytest.raises(ConfigError, match=r"write|slash"):
        await site.start("a", routes=[route])
    assert list(site.directory.iterdir()) == []
