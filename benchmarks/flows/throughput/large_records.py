"""Incompressible records from a source in one process to an actor in another, which checks and times them."""

import time
import zlib
from random import Random
from typing import Any

import iceflow as ice

RECORD_BYTES = 10**6


def record(noise: bytes, number: int) -> bytes:
    return noise[number : number + RECORD_BYTES]


class Noise(ice.io.Source[bytes]):
    def __init__(self, records: int) -> None:
        self.records = records

    def open(self, context: ice.Context, position: Any) -> None:
        self.noise, self.sent = Random(1).randbytes(RECORD_BYTES + self.records), position or 0

    def read(self) -> list[bytes] | None:
        self.sent += 1
        return [record(self.noise, self.sent - 1)] if self.sent <= self.records else None

    def position(self) -> int:
        return self.sent


class Receiver(ice.Actor):
    """Sends the bytes that came after the first batch, the seconds that they took, and the checksum of all."""

    def on_start(self) -> None:
        self.first = self.last = 0.0
        self.size = self.checksum = 0

    def on_recv(self, port: str, records: list[bytes], tag: ice.Tag) -> None:
        self.size += sum(map(len, records)) if self.first else 0
        for content in records:
            self.checksum = zlib.crc32(content, self.checksum)
        self.last = time.perf_counter()
        self.first = self.first or self.last
        self.notify_at(tag)

    def on_notify(self, tag: ice.Tag) -> None:
        self.send_by("out", [(self.size, self.last - self.first, self.checksum)], tag)


def build(records: int, output: str) -> ice.Flow:
    flow = ice.Flow("large-records")
    flow.source(Noise(records), name="noise").apply(Receiver(), name="receiver").sink(ice.io.Lines(output))
    return flow
