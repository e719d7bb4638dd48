"""The jobs for named streams. Plain Python sends the same messages over a socket, and neither side uses keys."""

import asyncio
import multiprocessing
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

import msgpack

import iceflow as ice
from benchmarks.corners.data import Data, Pair
from benchmarks.corners.jobs import Checksum, Job
from benchmarks.harness import own_forwarder


def singly(data: Data) -> Iterator[list[Pair]]:
    return ([pair] for pair in data.pairs())


def in_blocks(data: Data) -> Iterator[list[Pair]]:
    return map(data.block, range(data.blocks))


@contextmanager
def beside(function: Callable[[], None]) -> Iterator[BaseProcess]:
    """Run the function in a process of its own, and wait for it at the end."""
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    try:
        yield process
    except BaseException:
        process.terminate()
        raise
    finally:
        process.join()


def over_socket(batches: Iterable[list[Pair]]) -> Iterator[Pair]:
    near, far = socket.socketpair()

    def send() -> None:
        pack = msgpack.Packer().pack
        for batch in batches:
            far.sendall(pack(batch))

    with near, beside(send):
        far.close()
        for batch in msgpack.Unpacker(near.makefile("rb", buffering=0), use_list=False):
            yield from batch


async def publish(batches: Iterable[list[Pair]], **options: Any) -> None:
    from iceflow.stream import Publisher

    async with Publisher("/corner", "pairs", insecure=True, **options) as stream:
        for batch in batches:
            await stream.send(batch)
        await stream.end()
        if not options.get("subscribers"):
            await asyncio.Future()  # it serves what it has retained until it is terminated


def to_subscriber(data: Data, batches: Iterable[list[Pair]]) -> None:
    from iceflow.stream import Subscriber

    async def subscribe(uri: str) -> int:
        total = 0
        async with Subscriber("/corner", "pairs", name="reader", insecure=True, forwarder=uri) as stream:
            async for batch in stream:
                total += sum(map(hash, batch.records))
        return total

    with own_forwarder() as path:
        uri = f"unix://{path}"
        with beside(lambda: asyncio.run(publish(batches, forwarder=uri, subscribers=["reader"]))):
            data.output.write_text(f"{asyncio.run(subscribe(uri))}\n")


def to_flow(data: Data) -> None:
    with own_forwarder() as path:
        uri, flow = f"unix://{path}", ice.Flow("reader")
        flow.source(ice.io.Ndn("/corner/pairs", insecure=True, forwarder=uri, endless=False)).sink(
            Checksum(data.output)
        )
        with beside(lambda: asyncio.run(publish(in_blocks(data), forwarder=uri, retain=True))) as publisher:
            flow.run(workers=2)
            publisher.terminate()


JOBS = [
    Job(
        "Publisher: single records",
        lambda d: over_socket(singly(d)),
        size=10_000,
        script=lambda d: to_subscriber(d, singly(d)),
    ),
    Job("Publisher: batches", lambda d: over_socket(in_blocks(d)), script=lambda d: to_subscriber(d, in_blocks(d))),
    Job("Ndn", lambda d: over_socket(in_blocks(d)), script=to_flow),
]
