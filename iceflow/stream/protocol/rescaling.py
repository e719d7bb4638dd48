"""A rescale, which changes the number of an actor's instances, and the markers that announce its stages in streams.

`iceflow.runtime.rescale.machine` explains when each marker is sent.
"""

from enum import IntEnum
from functools import lru_cache
from typing import Annotated, NamedTuple, TypeAlias

import msgspec

from iceflow.codec.keys.groups import group_owners
from iceflow.codec.messages import Count
from iceflow.model.graph import InstanceId
from iceflow.model.limits import MAX_INSTANCES

_Instances: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=MAX_INSTANCES)]


@lru_cache
def _moves(old: int, new: int) -> list[tuple[int, int]]:
    """Return the pairs of instance numbers, giver and taker, between which some key group moves."""
    owners = set(zip(group_owners(old), group_owners(new), strict=True))
    return sorted((before + 1, after + 1) for before, after in owners if before != after)


class Rescale(NamedTuple):
    """A change from `old` to `new` instances of one actor."""

    version: Count  # of the plan that began it
    actor: str
    old: _Instances
    new: _Instances

    @property
    def width(self) -> int:
        """How many instances take part."""
        return max(self.old, self.new)

    def givers(self, number: int) -> list[InstanceId]:
        """Return the instances that give key groups to the instance with this number."""
        return [InstanceId(self.actor, giver) for giver, taker in _moves(self.old, self.new) if taker == number]

    def takers(self, number: int) -> list[InstanceId]:
        """Return the instances that take key groups from the instance with this number."""
        return [InstanceId(self.actor, taker) for giver, taker in _moves(self.old, self.new) if giver == number]


class RescaleStage(IntEnum):
    """The stage that the sender of a marker has reached. The numbers are stored and sent."""

    SWITCHED = 1  # sent to the rescaled actor: the records that follow are routed by its new number of instances
    GAVE = 2  # sent by the rescaled actor: the key groups that leave this instance have left
    TOOK = 3  # sent by it too: the arriving key groups are here, and this instance's frontier and watermark cover them


class RescaleMarker(NamedTuple):
    """Travels in a manifest without objects, so it keeps its place among the stream's records."""

    stage: RescaleStage
    rescale: Rescale
