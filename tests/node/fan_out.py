"""One source of incompressible records, and consumer actors that each write how many bytes they got."""

from pathlib import Path
from random import Random

import iceflow as ice

RECORDS, RECORD_BYTES = 8000, 1000


class Tally(ice.io.Sink):
    def __init__(self, path):
        self.path = path

    def open(self, context, position):
        self.bytes = position or 0

    def write(self, records, tag):
        self.bytes += sum(map(len, records))

    def flush(self):
        self.path.write_text(str(self.bytes))
        return self.bytes


def build(directory: Path, consumers: int) -> ice.Flow:
    flow, random = ice.Flow("fan-out"), Random(1)
    records = flow.source(ice.io.Items([random.randbytes(RECORD_BYTES) for _ in range(RECORDS)]), name="read")
    for n in range(consumers):
        records.sink(Tally(directory / f"tally-{n}"), name=f"tally-{n}")
    return flow
