"""The one row of an instance's store that every commit rewrites."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import msgpack

from iceflow.engine.problems import Losses
from iceflow.engine.shape import Shape
from iceflow.model.errors import ConfigError
from iceflow.model.graph import ActorSpec, InstanceId, differences
from iceflow.model.input_digests import InputDigest, InputDigests
from iceflow.model.messages import dump, load
from iceflow.model.tags import Time
from iceflow.model.times import BEFORE_ALL
from iceflow.store import Batch, Store

_KEY = b"m"
_OPTIONS_KEY = b"O"


class Position(NamedTuple):
    """The last window that was consumed of one stream, or the last entry of a progress log."""

    number: int = 0
    chain: bytes = b""
    frontier: int | None = 0
    watermark: int = BEFORE_ALL


@dataclass
class Record:
    windows: dict[InstanceId, Position] = field(default_factory=dict)
    progress: dict[InstanceId, Position] = field(default_factory=dict)  # in each loop member's log
    held: Time | None = None
    entering: int = 0  # the earliest epoch that may still come, or the last one that could
    frontier: int | None = 0  # the earliest that it may still send
    finished: bool = False
    records_in: int = 0
    records_out: int = 0
    counters: dict[str, int] = field(default_factory=dict)
    losses: Losses | None = None  # None before the first commit, and in what release 0.1.0 stored
    inputs: InputDigests = field(default_factory=dict)
    writer: Any = None
    loop: Any = None
    watermarks: Any = None
    shape: Shape = field(default_factory=Shape)
    state_kinds: tuple[str | None, str | None] = (None, None)  # see `State.unkeyed` and `State.keyed`
    stray_state: str | None = None  # see `KeyWatch.stray`
    fixed: str | None = None  # why these rule out a hand-over

    def position(self, producer: InstanceId) -> Position:
        return self.windows.get(producer) or Position()

    def progress_of(self, member: InstanceId) -> Position:
        return self.progress.get(member) or Position()

    def snapshot(self) -> Self:
        """A copy for the event loop's thread."""
        return replace(self, windows=dict(self.windows), progress=dict(self.progress), counters=dict(self.counters))

    def save(self, batch: Batch) -> None:
        logs = {"windows": [*self.windows.items()], "progress": [*self.progress.items()]}
        batch.put(_KEY, dump(vars(self) | logs | {"shape": self.shape.saved}))

    @classmethod
    def load(cls, store: Store) -> Self | None:
        row = store.get(_KEY)
        if row is None:
            return None
        fields = msgpack.unpackb(row, use_list=False)
        for logs in ("windows", "progress"):
            fields[logs] = {InstanceId(*producer): Position(*at) for producer, at in fields[logs]}
        fields["inputs"] = {files: InputDigest(*read) for files, read in fields.get("inputs", {}).items()}
        return cls(**fields | {"shape": Shape.load(fields["shape"])})


def keep_options(store: Store, spec: ActorSpec) -> None:
    """Store the options of a step of a worker program, or refuse other ones. Its node's facts do not have them."""
    options = {f"`{option}` of step {spec.name!r}": value for option, value in spec.stored_options.items()}
    if (row := store.get(_OPTIONS_KEY)) is None:
        if options:
            batch = Batch()
            batch.put(_OPTIONS_KEY, dump(options))
            store.commit(batch)
    elif found := differences(options, load(row), "in the stored state"):
        raise ConfigError(f"the action under way has other options: {found}. Run it as it was, or use a new directory")
