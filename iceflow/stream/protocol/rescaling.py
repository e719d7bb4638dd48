"""A change in the number of an actor's instances, and the marks that it leaves in streams."""

from enum import IntEnum
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, TypeAlias

import msgspec

from iceflow.codec.keys.groups import group_owners
from iceflow.codec.messages import Count, fits
from iceflow.model.errors import Malformed
from iceflow.model.graph import InstanceId
from iceflow.model.options import MAX_INSTANCES

_Instances: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=MAX_INSTANCES)]


@lru_cache
def _moves(old: int, new: int) -> list[tuple[int, int]]:
    shares = set(zip(group_owners(old), group_owners(new), strict=True))
    return sorted((before + 1, after + 1) for before, after in shares if before != after)


class Rescale(NamedTuple):
    version: Count  # of the plan that began it
    actor: str
    old: _Instances
    new: _Instances

    @property
    def width(self) -> int:
        """How many instances take part."""
        return max(self.old, self.new)

    def givers(self, number: int) -> list[InstanceId]:
        """The instances whose key groups go to this one."""
        return [InstanceId(self.actor, giver) for giver, taker in _moves(self.old, self.new) if taker == number]

    def takers(self, number: int) -> list[InstanceId]:
        return [InstanceId(self.actor, taker) for giver, taker in _moves(self.old, self.new) if giver == number]

    @classmethod
    def read(cls, row: Any) -> "Rescale":
        if not fits(row, (int, str, int, int)) or not all(1 <= count <= MAX_INSTANCES for count in row[2:]):
            raise Malformed("a change of another form")
        return cls(*row)


class RescaleStage(IntEnum):
    """What a producer says of itself in a mark. The numbers are stored and sent."""

    SWITCHED = 1  # to the actor that changes: what follows is routed to the new instances
    GAVE = 2  # from it: the key groups that leave this instance have left, and nothing of theirs follows
    TOOK = 3  # from it: the groups that come to this instance are here, and its promises count them in


class RescaleMarker(NamedTuple):
    stage: RescaleStage
    rescale: Rescale

    @classmethod
    def read(cls, row: Any) -> "RescaleMarker":
        if not fits(row, (int, list)) or row[0] not in tuple(RescaleStage):
            raise Malformed("a mark of another form")
        return cls(RescaleStage(row[0]), Rescale.read(row[1]))
