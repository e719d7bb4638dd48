"""Carrying records out of a local run, and into a later one. `collect` and `cache` are built on this."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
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
from iceflow.runtime.actors.connectors import Source
from iceflow.runtime.output.formatting import FormattedSink, Formatter
from iceflow.store import disk

_TURN_BYTES, _BATCH_BYTES = 24 * 2**20, 4096  # in memory; each batch counts for some beside its records


@stored_as("Spool")
class ResultSpool(FormattedSink[Any]):
    """A sink that writes each instance's batches, with their tags, to a file of its own, exactly once."""

    splits = False  # it cannot be rescaled, since its reader must know how many files there are

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def why_no_takeover(self) -> str:
        return "it keeps the records for `collect` or `cache` in a file that its old owner could still write to"

    def open(self, context: Context, position: Any) -> None:
        disk.make_directories(self._directory, durable=context.durable)
        self._durable = context.durable
        self._file = open(self._directory / str(context.instance), "ab", opener=disk.private)  # noqa: SIM115
        if self._file.tell() < (position or 0):
            raise InputError(f"{self._file.name} has lost records that were committed; start afresh")
        self._file.truncate(position or 0)
        self._file.seek(position or 0)

    def write(self, records: list[Any], tag: Tag) -> None:
        self._file.write(_framed(RecordBatch(records, tag)))

    def write_arrow(self, table: Any, tag: Tag) -> None:
        self._file.write(_framed(ColumnBatch(table, tag)))

    def formatter(self) -> Formatter:
        """Rows of one tag are encoded only once, by their producer."""
        return lambda batch: _framed(batch) if type(batch) is RecordBatch else None

    def write_formatted(self, data: bytes) -> None:
        self._file.write(data)

    def flush(self) -> int:
        self._file.flush()
        if self._durable:
            os.fsync(self._file.fileno())
        return self._file.tell()

    def close(self) -> None:
        self._file.close()


def _framed(batch: RecordBatch) -> bytes:
    tag, records = pack((batch.tag.epoch, batch.tag.dimensions)), batch.encode()
    return b"".join([len(tag).to_bytes(8), tag, len(records).to_bytes(8), records])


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


class SpoolReplay(Replay):
    """Replays a spool, which may be larger than memory, a turn at a time.

    A run with a state directory sends it all in one commit. It may be resumed by a later process, whose spool has the
    records in another order.
    """

    sends_as = Sharing.OWNED

    def on_start(self) -> None:
        self._saved = self.state.as_dict("replay")
        if self.context.durable:
            super().on_start()
        elif (sent := self._saved.get("batches", 0)) is not None:
            self._rest = islice(self._batches(self.context.instance), sent, None)
            self.context.hold(self.context.first_tag())
            self.context.wake_after(0)

    def on_wake(self) -> None:
        size, sent = 0.0, self._saved.get("batches", 0)
        for batch in self._rest:
            size, sent = size + _BATCH_BYTES + len(batch) * batch.memory_of_record(), sent + 1
            self.send_batch("out", batch)
            if size >= _TURN_BYTES:
                self._saved["batches"] = sent
                self.context.wake_after(0)
                return
        self._saved["batches"] = None
        self.context.hold(None)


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
