"""Formatting ahead: a producer turns its records into a sink's bytes, and the sink only writes those.

That spreads the formatting over the producer's instances, and saves encoding and decoding the records. It is decided
for each object, so the sink must take plain records too. Those come whenever anyone else reads the object, and whenever
formatting might fail, so that the sink's own `on_error` applies.
"""

from collections.abc import Callable
from operator import methodcaller
from typing import TypeAlias, TypeVar

from iceflow.codec.batch import Encoder, RecordBatch
from iceflow.codec.records import pack
from iceflow.model.graph import Edge
from iceflow.runtime.actors.actor import Actor, BatchActor
from iceflow.runtime.actors.connectors import Sink

T = TypeVar("T")

# Returns the bytes that the sink would write for some records, or None to leave them to the sink. It keeps no state,
# and must not use the tag of a `MixedBatch`, whose records have several.
Formatter: TypeAlias = Callable[[RecordBatch], bytes | None]


class FormattedSink(Sink[T]):
    """A sink that may be given the results of its `formatter` in place of records."""

    def formatter(self) -> Formatter | None:
        """It is asked of a sink that has not been opened."""
        raise NotImplementedError

    def write_formatted(self, data: bytes) -> None:
        raise NotImplementedError


class FormattedInputActor(BatchActor):
    """An actor that drives such a sink."""

    def formatter(self) -> Formatter | None:
        raise NotImplementedError

    def on_formatted(self, data: bytes) -> None:
        raise NotImplementedError


encode_privately: Encoder = methodcaller("encode_privately")


def encoder_for(edge: Edge, target: Actor) -> Encoder:
    """Return the encoder for objects that only this edge reads. A formatted one is a msgpack bin, and not an array."""
    needs_records = edge.timed or edge.split_news or edge.max_age is not None
    if needs_records or not isinstance(target, FormattedInputActor) or (formatter := target.formatter()) is None:
        return encode_privately

    def encode(batch: RecordBatch) -> bytes:
        data = formatter(batch)
        return batch.encode_privately() if data is None else pack(data)

    return encode
