"""Carrying records out of a local run, and into a later one. `collect` and `cache` are built on this."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from iceflow.codec.batch import ColumnBatch, RecordBatch
from iceflow.codec.copying import Sharing
from iceflow.codec.records import pack, unpack
from iceflow.model.errors import InputError
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag
from iceflow.operators.basic import Operator
from iceflow.operators.connectors.source import SourceActor
from iceflow.operators.connectors.take import Take
from iceflow.runtime.actors.actor import Actor, Context
from iceflow.runtime.actors.connectors import Sink, Source
from iceflow.store import disk


@stored_as("Spool")
class ResultSpool(Sink[Any]):
    """A sink that writes each instance's batches, with their tags, to a file of its own, exactly once."""

    splits = False  # it cannot be rescaled, since its reader must know how many files there are

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def open(self, context: Context, position: Any) -> None:
        disk.make_directories(self._directory, durable=context.durable)
        self._durable = context.durable
        self._file = open(self._directory / str(context.instance), "ab", opener=disk.private)  # noqa: SIM115
        if self._file.tell() < (position or 0):
            raise InputError(f"{self._file.name} has lost records that were committed; start afresh")
        self._file.truncate(position or 0)
        self._file.seek(position or 0)

    def write(self, records: list[Any], tag: Tag) -> None:
        self._append(RecordBatch(records, tag))

    def write_arrow(self, table: Any, tag: Tag) -> None:
        self._append(ColumnBatch(table, tag))

    def _append(self, batch: RecordBatch) -> None:
        for part in (pack((batch.tag.epoch, batch.tag.dimensions)), batch.encode()):
            self._file.write(len(part).to_bytes(8))
            self._file.write(part)

    def flush(self) -> int:
        self._file.flush()
        if self._durable:
            os.fsync(self._file.fileno())
        return self._file.tell()

    def close(self) -> None:
        self._file.close()


def spooled(directory: Path, instance: int) -> Iterator[RecordBatch]:
    """Yield the batches that one instance of a `ResultSpool` has written."""
    with (directory / str(instance)).open("rb") as file:
        while size := file.read(8):
            epoch, dimensions = unpack(file.read(int.from_bytes(size)))
            yield RecordBatch.decode(file.read(int.from_bytes(file.read(8))), Tag(epoch, (), dimensions))


class Replay(Operator):
    """Replays a cached TSet: each instance sends `batches(its number)`, which that instance had produced before."""

    inputs = ()
    sends_as = Sharing.SHARED  # a worker program keeps the records, and sends them again

    def __init__(
        self, batches: Callable[[int], Iterable[RecordBatch]], upstream: Mapping[str, Actor], *, in_order: bool = True
    ) -> None:
        """`upstream` has the actors that computed the TSet. The records keep the epochs of the sources among them."""
        self._batches = batches
        self.sources = sources_among(upstream)
        self.in_order = in_order  # each instance has whole splits, in the order in which they were read

    def describe(self) -> str:
        return "cached"

    def on_start(self) -> None:
        if not self.context.resumed:
            for batch in self._batches(self.context.instance):
                self.send_batch("out", batch)


def sources_among(actors: Mapping[str, Actor]) -> dict[str, SourceActor]:
    """Return the sources among these actors, and those for which a `Replay` among them stands.

    A `Take` counts as a bounded source.
    """
    sources: dict[str, SourceActor] = {}
    for name, actor in actors.items():
        if isinstance(actor, SourceActor):
            sources[name] = actor
        elif isinstance(actor, Replay):
            sources.update(actor.sources)
        elif isinstance(actor, Take):
            sources[name] = SourceActor(Source())
    return sources
