"""`iceflow forwarder` as a process, with python-ndn's own clients and with clients that misbehave."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from uuid import uuid4

import pytest
from ndn import app as v1
from ndn import appv2, security
from ndn.transport.stream_face import TcpFace, UnixFace

from iceflow.net.packets.name import digits, from_uri, generic
from iceflow.net.packets.packet import make_interest
from iceflow.net.transport.address import parse_uri
from tests.forwarder.clients import Client
from tests.support.forwarders import ForwarderProcess, forwarder_uri


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_ends_it_quietly_and_its_socket_goes(number, code):
    with ForwarderProcess() as forwarder, socket.socket(socket.AF_UNIX) as client:
        client.connect(str(forwarder.path))
        forwarder.process.send_signal(number)
        assert forwarder.process.wait(30) == code
        assert not forwarder.path.exists()
        assert forwarder.log == f"forwarding on {forwarder.uri}\n"


async def test_after_a_kill_it_replaces_the_stale_socket_and_clients_return():
    with ForwarderProcess() as forwarder, Client(forwarder.uri) as producer, Client(forwarder.uri) as consumer:
        await producer.serve("/a", b"x")
        forwarder.kill()
        assert forwarder.path.is_socket()
        forwarder.start()
        assert await consumer.fetch("/a/1") == b"x"


@pytest.mark.parametrize("version", ["appv2", "app"])
async def test_a_plain_python_ndn_client_registers_serves_and_fetches(version):
    prefix = f"/{uuid4().hex}"
    with forwarder_uri() as uri, Client(uri) as ours:
        address = parse_uri(uri)
        face = UnixFace(address.host) if address.protocol == "unix" else TcpFace(address.host, address.port)
        await ours.serve(f"{prefix}/ours", b"from iceflow")
        await asyncio.sleep(0.1)  # NFD answers before the route is in its FIB, and python-ndn does not retry
        app = appv2.NDNApp(face) if version == "appv2" else v1.NDNApp(face, security.KeychainDigest())
        seen = []

        def answer(name, parameters, reply, context):
            reply(app.make_data(name, b"from python-ndn", security.DigestSha256Signer()))

        async def exchange():
            try:
                if version == "appv2":
                    app.attach_handler(f"{prefix}/theirs", answer)
                    seen.append(await app.register(f"{prefix}/theirs"))
                    content = (await app.express(f"{prefix}/ours/1", appv2.pass_all))[1]
                else:
                    seen.append(
                        await app.register(f"{prefix}/theirs", lambda n, *_: app.put_data(n, b"from python-ndn"))
                    )
                    content = (await app.express_interest(f"{prefix}/ours/1"))[2]
                seen.extend([bytes(content), await ours.fetch(f"{prefix}/theirs/1")])
            finally:
                app.shutdown()

        await app.main_loop(exchange())
        assert seen == [True, b"from iceflow", b"from python-ndn"]


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
async def test_clients_that_flood_and_never_read_neither_grow_it_nor_stall_the_others():
    loop = asyncio.get_running_loop()
    with ForwarderProcess() as forwarder, contextlib.ExitStack() as stack:
        producer, consumer, sink = (stack.enter_context(Client(forwarder.uri)) for _ in range(3))
        await producer.serve("/good", bytes(8000))
        await sink.serve("/hole", b"")
        sink.endpoint.serve(from_uri("/hole"), lambda request: None)
        for n in range(0, 4000, 100):  # fills the cache
            await asyncio.gather(*(consumer.fetch(from_uri("/good") + digits(n + k)) for k in range(100)))

        async def flood(name_of, count):
            sock = stack.enter_context(socket.socket(socket.AF_UNIX))
            sock.connect(str(forwarder.path))
            sock.setblocking(False)
            for first in range(0, count, 500):
                names = map(name_of, range(first, first + 500))
                await loop.sock_sendall(sock, b"".join(make_interest(name, b"1234", 10**9) for name in names))
                await asyncio.sleep(0)

        cached, hole = from_uri("/good/3999"), from_uri("/hole")
        floods = asyncio.gather(
            flood(lambda n: cached, 40_000),  # 320 MB of answers
            flood(lambda n: hole + digits(n), 40_000),
            flood(lambda n: hole + digits(n) + generic(bytes(8000)), 15_000),
        )
        answers = []
        while not floods.done():
            answers.append(await consumer.ask(f"/good/during/{len(answers)}", lifetime=30))
        await floods
        answers.append(await consumer.ask("/good/after", lifetime=30))
        assert len(answers) > 10 and not any(isinstance(answer, str) for answer in answers)
        assert "queue full" in forwarder.log and "too many pending" in forwarder.log
        assert forwarder.peak_megabytes() < 100


def test_pynfdc_which_signs_its_requests_reads_the_datasets(tmp_path):
    with ForwarderProcess(multicast=["ndn:/flooded"]) as forwarder:
        env = os.environ | {"NDN_CLIENT_TRANSPORT": forwarder.uri, "HOME": str(tmp_path)}

        def pynfdc(*words):
            return subprocess.check_output([sys.executable, "-m", "ndn.bin.nfdc", *words], env=env, text=True)

        assert "iceflow" in pynfdc("Get-Status")
        assert "/flooded" in pynfdc("Get-Strategy")
        assert "Local URI\t" + forwarder.uri in pynfdc("Get-Face", forwarder.uri)
