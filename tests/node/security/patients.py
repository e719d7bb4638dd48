"""A flow that puts a different text in each place from which one could leak. The file `gate` releases its records."""

from hashlib import sha256
from pathlib import Path

import iceflow as ice
from tests.node.squares import Gated

RECORD = "a-patients-record"
LOOPED = "a-record-in-a-loop"
STATE = "a-patients-history"
SKIPPED = "why-a-record-was-skipped"
FAILURE = "why-the-run-failed"
REFUSAL = "why-it-cannot-be-scaled"
KEYS = 50


class Check(ice.Actor):
    """Fails on a record once `directory` holds the file `fail`. Its state has no key, so it cannot be rescaled."""

    def __init__(self, directory):
        self.directory = directory

    def on_recv(self, port, records, tag):
        self.state.as_dict(REFUSAL)["last"] = records[-1]
        if (self.directory / "fail").exists():
            raise ValueError(f"{FAILURE}: {records[0]}")


def record_of(number):
    """The digest makes batches too large to ride inside a manifest, and it shows only once they are decompressed."""
    return f"{RECORD} {sha256(str(number).encode()).hexdigest()}"


def visit(history, record):
    return [*history, STATE], [(record, len(history) + 1)]


def reject_first(pair):
    if pair[1] == record_of(0):
        raise ValueError(f"{SKIPPED}: {pair[1]}")
    return pair


def circle(loop, rows):
    once = rows.map(lambda text: text + ".", name="go-round")
    return once.filter(lambda text: not text.endswith("..."), name="come-round"), once


def build(directory: Path, ward: str, password: str) -> ice.Flow:
    flow = ice.Flow("patients")
    numbers = flow.source(Gated(directory / "gate"), name="read")
    pairs = numbers.map(lambda n: (n % KEYS, record_of(n)), name="describe")
    visits = pairs.stateful(visit, [], name="visit", retain=True)
    visits.map(lambda row: row[1]).sink(ice.io.Lines(directory / "out"), name="write")
    pairs.map(reject_first, name="sift", on_error="skip").apply(Check(directory), name="check", instances={"max": 2})
    starts = numbers.flat_map(lambda n: [LOOPED] if n % 1000 == 0 else [], name="start")
    starts.iterate(circle).sink(ice.io.Lines(directory / "rounds"), name="write-rounds")
    return flow
