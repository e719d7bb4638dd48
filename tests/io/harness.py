"""Driving sources and sinks as the engine does."""

import copy
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from iceflow.model.tags import Tag

TAG = Tag()


@dataclass
class FakeContext:
    directory: Path | None = None
    durable: bool = False
    instance: int = 1
    instances: int = 1
    counters: Counter = field(default_factory=Counter)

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


def drain(source):
    records = []
    try:
        while (batch := source.read()) is not None:
            records += batch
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
    """Each start commits one read, and makes another that is lost."""
    records, position = [], None
    while True:
        source = open_source(readable, context, position)
        batch = source.read()
        position = source.position()
        source.acknowledge()
        source.read()
        source.close()
        if batch is None:
            return records
        records += batch


def write_all(writable, records):
    sink = open_sink(writable)
    try:
        sink.write(records, TAG)
        return sink.flush()
    finally:
        sink.close()
