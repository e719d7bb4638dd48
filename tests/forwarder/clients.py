"""Applications on real sockets."""

import asyncio
from random import Random

from iceflow.net.clock import LoopClock
from iceflow.net.packets.name import from_uri
from iceflow.net.packets.packet import make_data
from iceflow.net.transport.connections import SocketFace
from iceflow.net.transport.endpoint import Endpoint
from iceflow.net.transport.registrar import Registrar


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


class Client:
    def __init__(self, uri):
        self.endpoint = Endpoint(SocketFace(uri), LoopClock(), Random())
        self.registrar = Registrar(self.endpoint)
        self.asked = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.endpoint.close()

    async def serve(self, prefix, content, **options):
        def answer(request):
            self.asked.append(request.name)
            request.reply(make_data(request.name, content))

        done = asyncio.Event()
        self.endpoint.serve(from_uri(prefix), answer)
        self.registrar.register(from_uri(prefix), done.set, **options)
        await asyncio.wait_for(done.wait(), 30)

    async def ask(self, name, **options):
        """The Data, or why there was none."""
        await until(lambda: self.endpoint.connected)
        answer = asyncio.Queue()
        self.endpoint.express(
            from_uri(name) if isinstance(name, str) else name, answer.put_nowait, answer.put_nowait, **options
        )
        return await answer.get()

    async def fetch(self, name, **options):
        """The content, after as many tries as it takes."""
        async with asyncio.timeout(30):
            while isinstance(answer := await self.ask(name, **options), str):
                await asyncio.sleep(0.01)
        return answer.content
