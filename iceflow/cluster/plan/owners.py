"""What a plan says about one instance: its owner, its backups, and how it came there. The fields' names are stored."""

from typing import Literal

import msgspec

from iceflow.codec.messages import Count
from iceflow.model.graph import InstanceId
from iceflow.runtime.turn.checkpoint import Position
from iceflow.stream.protocol.manifest import StreamProgress


class Backup(msgspec.Struct, frozen=True, array_like=True):
    """A store that keeps a copy of an instance's commits."""

    node: str
    store_id: str
    since: Count  # the version of the plan that added it
    is_current: bool = False  # it has all that was released, so it may be promoted. Only the last backup may lack this
    is_leaving: bool = False  # its node is being drained


class Rebuild(msgspec.Struct, frozen=True):
    """Where an instance that had lost its only store went on from, as its neighbours told."""

    number: Count  # its logs and objects count on from here, and its consumers skip to this entry
    positions: dict[InstanceId, Position]  # in its producers' logs
    consumers: dict[InstanceId, StreamProgress]  # how far each had been told that it was
    epoch: Count  # the latest of those, like the next
    watermark: int
    is_finished: bool
    counts: dict[str, Count]  # see `RescaleState`, for the next too
    settled: Count
    records_in: Count
    records_out: Count


class Owner(msgspec.Struct, frozen=True, omit_defaults=True):
    """The node and store that an instance is granted to. Each change of those begins a new generation."""

    node: str
    store_id: str  # see `NodeIdentity.store_id`
    generation: Count = 1
    backups: tuple[Backup, ...] = ()  # none has a commit that the one before it lacks
    heir: str = ""  # the store that the instance is moving to, which first becomes a backup
    handover: Count = 0  # if not 0, the owner has to stop and give the heir its files. It is that plan's version
    former_store: str = ""  # that of the owner before
    # How this generation began, unless it was in good order. An admin has accepted a loss for a "forced" one.
    origin: Literal["", "takeover", "forced"] = ""
    rebuild: Rebuild | None = None

    @property
    def stores(self) -> dict[str, str]:
        """The nodes that have a copy or are being given one, by their stores."""
        return {self.store_id: self.node} | {backup.store_id: backup.node for backup in self.backups}

    @property
    def is_moving(self) -> bool:
        """Whether one of its copies has yet to leave a node."""
        return bool(self.heir) or any(backup.is_leaving for backup in self.backups)

    def backup_on(self, store_id: str) -> Backup | None:
        return next((backup for backup in self.backups if backup.store_id == store_id), None)


class Takeover(msgspec.Struct, frozen=True):
    """Instances have gone from a lost node to others."""

    node: str
    at: float  # Unix time
    is_automatic: bool
    instances: dict[str, str]  # the new node of each
    losses: dict[str, str] = {}  # by instance, what an admin has accepted to lose
