"""Choosing the moment at which a daemon leaves a run that has ended."""

from collections.abc import Callable

from iceflow.net.clock import Alarm, Clock
from iceflow.node.node import Node

OBSERVER_SECONDS = 2.0  # how long a node stays after the end, for observers to fetch its last output
STOP_REPLY_SECONDS = 1.0  # how long it stays after `iceflow stop`, for that command to hear of its success
LINGER_SECONDS = 10.0  # the longest that a node stays after the end, for members that have not acknowledged it

_FAREWELL_SECONDS = 0.3  # once all have acknowledged, it stays this long for them to fetch its own acknowledgement
_FAREWELL_SECONDS_A_NODE = 0.05  # or this long for each member, since the coordinator must pass all of them on


class Leaving:
    """Calls `leave` once the other nodes have had their chance to hear of the ending."""

    def __init__(self, clock: Clock, leave: Callable[[], None]) -> None:
        self._alarm = Alarm(clock, leave)

    def review(self, node: Node, *, is_over: bool) -> None:
        """A node that was about to end with a stop stays after all, if it finds that the others are coming back."""
        if not is_over:
            self._alarm.cancel()
        elif not node.ending_known_to_all():
            self._alarm.within(LINGER_SECONDS)
        else:
            members = len(node.membership.nodes) if node.membership and not node.settings.enrolled else 0
            farewell = max(OBSERVER_SECONDS if node.observed else _FAREWELL_SECONDS, _FAREWELL_SECONDS_A_NODE * members)
            self._alarm.within(max(farewell, STOP_REPLY_SECONDS) if node.is_stopped else farewell)
