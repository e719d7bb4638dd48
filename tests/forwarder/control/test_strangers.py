"""Only an application on this host can change the forwarder's routes, faces and strategies."""

import asyncio
import socket

import pytest
from ndn.app_support import nfd_mgmt

from iceflow.forwarder.control.neighbours import GREETING
from iceflow.forwarder.sockets import udp
from iceflow.net.packets.name import from_uri, generic, split
from iceflow.net.packets.packet import make_interest
from tests.forwarder.bench import Bench
from tests.forwarder.sockets.test_sockets import loopback, site  # noqa: F401

COMMANDS = [
    ("rib", "register", {"name": "/taken"}),
    ("rib", "unregister", {"name": "/app", "face_id": 256}),
    ("strategy-choice", "set", {"name": "/app", "strategy": "/localhost/nfd/strategy/multicast"}),
    ("faces", "destroy", {"face_id": 256}),
    ("faces", "create", {"uri": "tcp://127.0.0.1:9"}),
]


def commands(scope):
    names = (b"".join(nfd_mgmt.make_command_v2(module, verb, **fields)) for module, verb, fields in COMMANDS)
    return [scope + b"".join(split(name)[1:]) for name in names]


async def tables(site):  # noqa: F811
    client = site.clients[0]
    datasets = ("rib/list", "strategy-choice/list")
    found = [await client.fetch(f"/localhost/nfd/{name}", can_be_prefix=True) for name in datasets]
    faces = nfd_mgmt.FaceStatusMsg.parse(await client.fetch("/localhost/nfd/faces/list", can_be_prefix=True))
    return found, [face.face_id for face in faces.face_status]


async def send(peer, names):
    """Returns when all have been handled, which the answer to a greeting behind them shows."""
    loop, last = asyncio.get_running_loop(), GREETING + generic(b"the last")
    for number, name in enumerate([*names, last]):
        await loop.sock_sendall(peer, make_interest(name, number.to_bytes(4), 1000))
    received = b""
    async with asyncio.timeout(30):
        while last not in received:
            received += await loop.sock_recv(peer, 9000)


def connect(uri, source="127.0.0.1"):
    peer = socket.socket(type=socket.SOCK_DGRAM if uri.startswith("udp") else socket.SOCK_STREAM)
    peer.bind((source, 0))
    peer.connect(("127.0.0.1", int(uri.rpartition(":")[2])))
    peer.setblocking(False)
    return peer


@pytest.mark.parametrize("way", ["udp", "dialled", "browser"])
async def test_commands_from_a_face_that_is_not_local_change_nothing(site, way):  # noqa: F811
    loop, uri = asyncio.get_running_loop(), loopback("udp" if way == "udp" else "tcp")
    with socket.create_server(("127.0.0.1", 0)) as far:
        far.setblocking(False)
        await site.start("a", uri, routes=[f"/app=tcp://127.0.0.1:{far.getsockname()[1]}"])
        dialled, _ = await loop.sock_accept(far)
        site.client("a")
        with dialled, connect(uri) as caller:
            if way != "dialled":
                caller.send(b"POST / HTTP/1.1\r\n".ljust(2 + ord("O")))  # which has the form of one whole TLV element
            if way == "udp":
                await send(caller, [])
            before = await tables(site)
            names = commands(generic("localhost")) + commands(generic("localhop"))
            await send(dialled if way == "dialled" else caller, names)
            assert await tables(site) == before


async def test_an_application_on_loopback_tcp_registers_its_prefix(site):  # noqa: F811
    await site.start("a", uri := loopback("tcp"))
    await site.client(uri).serve("/app", b"here")
    assert await site.client("a").fetch("/app/1") == b"here"


@pytest.mark.parametrize(
    "scope", [generic("localhost"), generic("localhop"), b"\x08\xfd\x00\x09localhost", b"\xfd\x00\x08\x09localhost"]
)
def test_commands_are_not_passed_to_a_next_forwarder_that_would_trust_them(scope):
    bench = Bench()
    next_forwarder, stranger = bench.face("/", local=False), bench.face(local=False)
    for name in [*commands(scope), from_uri("/app/1")]:
        stranger.ask(name)
    assert next_forwarder.take() == ["interest /app/1"]


async def test_a_host_with_many_ports_closes_only_its_own_faces(site, monkeypatch):  # noqa: F811
    monkeypatch.setattr(udp, "_ACCEPTED_FACES", 3)
    await site.start("a", uri := loopback("udp"))
    for source in ["127.0.0.2", *["127.0.0.1"] * 6]:
        with connect(uri, source) as peer:
            await send(peer, [])
    hosts = [face.uri.split(":")[1] for face in await site.faces("a") if face.uri.startswith("udp")]
    assert hosts == ["//127.0.0.2", "//127.0.0.1", "//127.0.0.1"]
