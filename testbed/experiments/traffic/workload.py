"""The records that experiments send, and the receipts that show when each arrived. All hosts share one clock."""

import itertools
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

WorkloadRecord = tuple[int, float, bytes]  # its number, when it was due, and its payload


class Workload(NamedTuple):
    """Incompressible records of `size` bytes: a `burst` as fast as they are taken, or else `steps` at set rates."""

    size: int
    burst: int = 0
    steps: Sequence[Sequence[float]] = ()  # records a second, and for how many seconds

    @property
    def total(self) -> int:
        return self.burst or sum(1 for _ in self._schedule())

    def records(self, gate: Path) -> Iterator[WorkloadRecord]:
        """Yield the records, each when it is due.

        Record 0 is empty, and its receipt shows that the consumer is connected. The others follow once the file `gate`
        exists. That file holds the starting time.
        """
        yield 0, 0.0, b""
        while not gate.exists():
            time.sleep(0.002)
        start = float(gate.read_text())
        for number, offset in enumerate(self._schedule(), 1):
            payload = self.payload(number)
            if (early := start + offset - time.monotonic()) > 0:
                time.sleep(early)
            yield number, start + offset, payload

    def payload(self, number: int) -> bytes:
        return Random(number).randbytes(self.size if number else 0)

    def _schedule(self) -> Iterator[float]:
        yield from itertools.repeat(0.0, self.burst)
        began = 0.0
        for rate, seconds in self.steps:
            yield from (began + n / rate for n in range(round(rate * seconds)))
            began += seconds


class Receipt(NamedTuple):
    """What a consumer notes about a record that it has received."""

    number: int
    due: float
    arrived: float
    checksum: int
    worker: int

    @classmethod
    def read(cls, line: str) -> "Receipt":
        number, due, arrived, checksum, worker = line.split()
        return cls(int(number), float(due), float(arrived), int(checksum), int(worker))


def receipt(record: WorkloadRecord, worker: int = 0) -> str:
    """Return the line that `Receipt.read` parses. `worker` is the id of a process that the record passed through."""
    number, due, payload = record
    return f"{number} {due:.6f} {time.monotonic():.6f} {zlib.crc32(payload)} {worker}"
