"""What an envelope holds. Envelopes are never stored: after any break, both ends send their state again."""

from typing import Annotated, NamedTuple, TypeAlias

import msgspec

from iceflow.codec.messages import Count, NodeMessage
from iceflow.model.graph import InstanceId
from iceflow.stream.protocol.manifest import Span
from iceflow.stream.protocol.names import LogKind

_Amount: TypeAlias = Annotated[float, msgspec.Meta(ge=0)]
_Moment: TypeAlias = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class StreamId(NamedTuple):
    """One of a producer's logs, as one instance reads it."""

    producer: InstanceId
    reader: InstanceId
    log: LogKind


# The next three structs are sent as arrays. A decoder ignores further items, so a later format can add some.


class LogEntry(msgspec.Struct, array_like=True):
    """A committed manifest or progress update."""

    stream: StreamId
    number: Count
    last: Count  # the number of the log's newest entry
    content: bytes
    payloads: list[bytes] = []  # of the objects that are not inline in the manifest, in order; either all or none


class Grant(msgspec.Struct, array_like=True):
    """A reader's acknowledgement, and its credit: how much may be under way beyond the entry that it acknowledges.

    Each grant replaces the one before it, so credit can change while the acknowledged entry stays the same.
    """

    stream: StreamId
    attempt: Count  # a new value asks for all that follows `acknowledged` to be sent again
    acknowledged: Count  # the last entry that the reader has committed
    chain: bytes  # that entry's hash
    size_bytes: Count  # the producer sends no more than this. With 0, the reader fetches entries by name, if at all
    records: _Amount = 0.0  # the producer pauses at this many. It is 0 until the reader has measured its speed
    seconds: _Amount = 0.0  # the time that the reader needs for those records
    max_age: _Amount = 0.0  # if not 0, the reader drops entries that are older, so their objects need not be sent
    # After a source that drops: the entries whose results later steps have yet to commit. Entry 0 stands for the start.
    in_progress: list[Span] = []
    slow_steps: Count = 0  # how many slow steps, from the reader on, those entries have passed so far
    has_left: bool = False  # the reader has stopped early, so all entries count as acknowledged, also later ones


class ClockStamp(msgspec.Struct, array_like=True):
    """The sender's clocks as an envelope leaves, in seconds, and what it knows of the receiver's. See `clocks.py`."""

    process: _Moment  # the Unix time at which the sender joined the run, which tells its processes apart
    now: _Moment  # its monotonic clock
    wall: _Moment  # its Unix time
    heard_process: _Moment | None = None  # the receiver's `process`, if the sender has had a stamp from it
    heard_now: _Moment = 0.0  # the least that the monotonic clock of that process can read at this moment


class Envelope(NodeMessage, omit_defaults=True):
    entries: list[LogEntry] = msgspec.field(default_factory=list, name="window")
    grants: list[Grant] = msgspec.field(default_factory=list, name="report")
    clock: ClockStamp | None = None
    note: bytes | None = None  # see `Exchange.post_note`
