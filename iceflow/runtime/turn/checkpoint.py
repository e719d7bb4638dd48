"""The checkpoint: the row of an instance's store that says how far the instance has got. Every commit rewrites it."""

from typing import Self

import msgspec

from iceflow.codec.messages import decode_row, encode
from iceflow.model.graph import InstanceId
from iceflow.model.resuming.input_digests import InputDigests
from iceflow.model.tags import LogicalTime
from iceflow.model.times import BEFORE_ALL
from iceflow.runtime.actors.problems import Losses
from iceflow.runtime.key_types import KeyType
from iceflow.runtime.progress.loops import SavedLoop
from iceflow.runtime.progress.watermarks import SavedWatermarks
from iceflow.runtime.rescale.state import RescaleState
from iceflow.store import Store
from iceflow.store.batch import WriteBatch
from iceflow.stream.producing.writer import SavedWriter

_KEY = b"c"


class Position(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """How far an instance has read one log: a producer's manifests, or the progress updates of a loop's member."""

    number: int = 0  # of the last entry that was consumed
    chain: bytes = b""  # that entry's hash, which the next entry must repeat; a rebuilt instance does not know it
    frontier: int | None = 0  # the earliest epoch that may still come; None when the stream has ended
    watermark: int = BEFORE_ALL
    records: int = 0  # in all the manifests so far


_START = Position()


class Checkpoint(msgspec.Struct):
    """The names of the fields are stored, so renaming one needs a migration."""

    # Input
    positions: dict[InstanceId, Position] = {}  # in each producer's manifests
    progress_positions: dict[InstanceId, Position] = {}  # in each loop member's progress updates
    input_epoch: int = 0  # the earliest that may still arrive; once the input has ended, the last one that could
    input_has_ended: bool = False  # and the actor has had all of it, though it may have left work for later
    input_digests: InputDigests = {}

    # Output
    held: LogicalTime | None = None  # see `Context.hold`
    frontier: int | None = 0  # the earliest epoch that it may still send; None when it has finished
    stopped_early: bool = False  # it finished without reading its input to the end; see `runtime.demand`
    writer: SavedWriter | None = None  # None until the first commit

    # Progress
    loop: SavedLoop | None = None
    watermarks: SavedWatermarks = SavedWatermarks()

    # Figures for the run's report
    records_in: int = 0
    records_out: int = 0
    counters: dict[str, int | float] = {}
    losses: Losses = {}

    # Upgrades
    edition: int = 0  # of the graph that the names in this checkpoint belong to; see `RunNames.edition`
    key_types: dict[str, KeyType] = {}  # by each step that it sends to

    # Rescaling. Each name is that of the first state that the actor has kept in that way.
    rescaling: RescaleState = msgspec.field(default_factory=RescaleState)
    first_unkeyed_name: str | None = None  # under no record key
    first_keyed_name: str | None = None  # under a record key
    first_stray_name: str | None = None  # under a key that none of its records had
    why_fixed: str | None = None  # why its use of state rules out a rescale

    # Takeovers
    needs_files: bool = False  # its code has asked for `Context.directory`

    @property
    def finished(self) -> bool:
        return self.frontier is None

    def position(self, producer: InstanceId) -> Position:
        return self.positions.get(producer, _START)

    def progress_position(self, member: InstanceId) -> Position:
        return self.progress_positions.get(member, _START)

    def has_ended(self, producer: InstanceId) -> bool:
        """Whether this producer's stream has been read to its end."""
        return self.position(producer).frontier is None

    def snapshot(self) -> Self:
        """Return a copy that the event loop's thread can read while the next turn changes this one."""
        return msgspec.structs.replace(
            self,
            positions=self.positions.copy(),
            progress_positions=self.progress_positions.copy(),
            counters=self.counters.copy(),
        )

    def save(self, writes: WriteBatch) -> None:
        writes.put(_KEY, encode(self))

    @classmethod
    def load(cls, store: Store) -> Self | None:
        row = store.get(_KEY)
        return None if row is None else decode_row(row, cls)
