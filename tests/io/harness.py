"""Driving sources and sinks as the engine does."""

import copy
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

from iceflow.codec.records import pack, unpack
from iceflow.io.files.decoding import blocks
from iceflow.io.files.following import follower
from iceflow.io.files.reading import source as file_source
from iceflow.io.files.reading import spool  # noqa: F401 (it must not be first imported while `blocks_of` is in force)
from iceflow.model.tags import Tag

TAG = Tag()


@dataclass
class FakeContext:
    directory: Path | None = None
    durable: bool = False
    instance: int = 1
    instances: int = 1
    on_error: str = "fail"
    seconds: float = 0.0
    counters: Counter = field(default_factory=Counter)
    bad: list = field(default_factory=list)  # each rejected record, with its message
    problems: dict = field(default_factory=dict)
    name: str = "step"
    generation: int = 1
    has_backups: bool = False
    taken_over: bool = False
    loss_accepted: bool = False
    input_digests: dict = field(default_factory=dict)

    @property
    def scratch_directory(self):
        return self.directory

    def report_problem(self, kind, message):
        self.problems[kind] = message

    def clear_problem(self, kind):
        self.problems.pop(kind, None)

    def now(self):
        return self.seconds

    def reject(self, record, error):
        if self.on_error == "fail":
            raise error
        self.count("skipped")
        self.bad.append((record, str(error)))

    def count(self, counter, amount=1):
        self.counters[counter] += amount


def open_source(readable, context=None, position=None):
    source = copy.deepcopy(readable.as_source())
    source.open(context or FakeContext(), position)
    return source


def open_sink(writable, context=None, position=None):
    sink = copy.deepcopy(writable.as_sink())
    sink.open(context or FakeContext(), position)
    return sink


def rows_in(batch):
    return batch if isinstance(batch, list) else batch.to_pylist()


def drain(source):
    records = []
    try:
        while (batch := source.read()) is not None:
            records += rows_in(batch)
    finally:
        source.close()
    return records


def read_all(readable, context=None, position=None):
    return drain(open_source(readable, context, position))


def read_some(source):
    while (batch := source.read()) == []:
        pass
    return batch


def read_with_a_crash_after_every_commit(readable, context):
    """Each start commits one read that gets further, and makes another that is lost."""
    records, position = [], None
    while True:
        source = open_source(readable, context, position)
        before = source.position()
        while (batch := source.read()) == [] and source.position() == before:
            pass
        position = unpack(pack(source.position()))
        source.acknowledge()
        committed = len(context.bad)
        source.read()
        del context.bad[committed:]
        source.close()
        if batch is None:
            return records
        records += rows_in(batch)


def write_all(writable, records, context=None):
    sink = open_sink(writable, context)
    try:
        sink.write(records, TAG)
        return sink.flush()
    finally:
        sink.close()


@contextmanager
def blocks_of(size):
    """Have files read in blocks of that many bytes, and a `read` end after one block that completes a line."""
    with (
        patch.object(blocks, "BLOCK_BYTES", size),
        patch.object(file_source, "BLOCK_BYTES", 2),
        patch.object(follower, "BLOCK_BYTES", 2),
    ):
        yield
