"""What a plan says about stopping the run, changing its graph, and snapshots. The names of the fields are stored."""

from typing import Annotated

import msgspec

from iceflow.cluster.flowgraph.document import GraphOutline, InstanceCount
from iceflow.codec.messages import Count

HOLD_SECONDS = 5.0  # the longest that a snapshot holds up the flow; after that it is given up


class StepAtRest(msgspec.Struct, frozen=True):
    """How far a step had got when the run was stopped, by the furthest of its instances."""

    epoch: Count  # of its input
    watermark: int  # likewise
    finished: bool
    key_type: str | None  # see `KeyTypes`
    holds_records: bool = False  # some wait in it for an epoch, a table or their turn
    first_epoch: Count = 0  # see `ActorSpec`


class Stop(msgspec.Struct, frozen=True):
    """The run is being stopped. Once it has `steps`, it has stopped, and no record is on its way anywhere."""

    version: Count  # of the plan that began it
    steps: dict[str, StepAtRest] | None = None


class KeptStep(msgspec.Struct, frozen=True):
    """A step that goes on from the edition before."""

    stored_name: str
    at_rest: StepAtRest
    outputs: dict[str, str]  # the stored name of each output whose clock goes on


class Edition(msgspec.Struct, frozen=True):
    """The graph that an upgrade has given the run. The graph that the run began with is edition 0, and has none."""

    number: Annotated[int, msgspec.Meta(ge=1, lt=2**20)]
    shape: bytes  # a digest of `Fingerprint.shape`
    outline: GraphOutline
    kept: dict[str, KeptStep]
    dropped: tuple[str, ...]  # as given with `--drop`


class SnapshotOrder(msgspec.Struct, frozen=True):
    """The latest snapshot that an admin has asked for. Nodes release no commit until it `is_pinned`."""

    version: Count  # of the plan that began it
    admin: str  # the only one who may read it
    is_pinned: bool = False


class Restored(msgspec.Struct, frozen=True):
    """The snapshot that the run began from."""

    id: str
    widths: dict[str, InstanceCount]  # how many instances of each actor it holds, with those that had been retired
