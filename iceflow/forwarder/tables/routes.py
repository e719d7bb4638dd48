"""The routing tables, which say on which faces the producers of a prefix can be reached.

The routing information base (RIB) holds the routes as they were registered. The forwarding information base (FIB) is
derived from it, and gives the next hops of a prefix, including those that it inherits from shorter prefixes.
"""

from collections.abc import Callable
from functools import partial

import msgspec

from iceflow.forwarder.faces import Face
from iceflow.net.clock import Clock, TimerHandle
from iceflow.net.packets.name import Name
from iceflow.net.packets.packet import Interest
from iceflow.net.packets.prefixes import PrefixTable
from iceflow.net.transport.commands import CAPTURE, CHILD_INHERIT

APPLICATION, NEIGHBOUR, STATIC = 0, 65, 255  # who made a route; NFD calls these origins app, client and static
STATIC_COST = 100  # higher than the cost of an application's own route, which is 0

_ROUTES = 16384  # when full, a new route is refused
_ROUTES_PER_FACE = 4096  # likewise
_REMEMBERED_HINTS = 256  # when full, the cache of look-ups by forwarding hint is cleared


class Route(msgspec.Struct, eq=False):
    """States that Interests under `prefix` may be sent to `face`.

    With the flag CHILD_INHERIT it also applies under longer prefixes that have routes of their own. The flag CAPTURE
    stops this prefix from inheriting the routes of shorter ones.
    """

    prefix: Name
    face: Face
    origin: int = APPLICATION
    cost: int = 0
    flags: int = CHILD_INHERIT
    expires: float | None = None
    timer: TimerHandle | None = None


class Routes:
    """The RIB. FIB entries are computed when they are first needed, and discarded whenever anything changes."""

    def __init__(self, clock: Clock, on_change: Callable[[], None]) -> None:
        self.rib: PrefixTable[list[Route]] = PrefixTable()
        self._clock = clock
        self._on_change = on_change
        self._of_face: dict[Face, dict[tuple[Name, int], Route]] = {}
        self._count = 0
        self._by_prefix: dict[Name, list[Face]] = {}
        self._by_hint: dict[Name, list[Face]] = {}

    def add(self, route: Route) -> bool:
        """Add a route, replacing any with the same prefix, face and origin. Return False if the table is full."""
        self.remove(route.prefix, route.face, route.origin)
        own = self._of_face.setdefault(route.face, {})
        if self._count >= _ROUTES or len(own) >= _ROUTES_PER_FACE:
            return False
        own[route.prefix, route.origin] = route
        self._count += 1
        self.rib.put(route.prefix, [*self.rib.entries.get(route.prefix, ()), route])
        if route.expires is not None:
            expire = partial(self.remove, route.prefix, route.face, route.origin)
            route.timer = self._clock.call_later(route.expires - self._clock.now(), expire)
        self.changed()
        return True

    def remove(self, prefix: Name, face: Face, origin: int) -> None:
        route = self._of_face.get(face, {}).pop((prefix, origin), None)
        if route is None:
            return
        if route.timer is not None:
            route.timer.cancel()
        self._count -= 1
        self.rib.entries[prefix].remove(route)
        if not self.rib.entries[prefix]:
            self.rib.remove(prefix)
        self.changed()

    def remove_face(self, face: Face) -> None:
        for route in self.of_face(face):
            self.remove(route.prefix, face, route.origin)
        self._of_face.pop(face, None)

    def of_face(self, face: Face) -> list[Route]:
        return list(self._of_face.get(face, {}).values())

    def changed(self) -> None:
        """Discard the computed next hops. This must also be called when a face's `up` or `peer` changes."""
        self._by_prefix.clear()
        self._by_hint.clear()
        self._on_change()

    def costs(self, prefix: Name) -> list[tuple[Face, int]]:
        """Return the FIB entry of a prefix in the RIB, cheapest first. Each face's longest prefix gives its cost."""
        found: dict[Face, int] = {}
        for routes in reversed(list(self.rib.along(prefix))):
            for route in sorted(routes, key=lambda route: route.cost):
                if route.prefix == prefix or route.flags & CHILD_INHERIT:
                    found.setdefault(route.face, route.cost)
            if any(route.flags & CAPTURE for route in routes):
                break
        return sorted(found.items(), key=lambda hop: hop[1])

    def next_hops(self, interest: Interest) -> list[Face]:
        """Return the faces that lead to the Interest's producer and are up, one for each peer, cheapest first.

        As in NFD, an Interest with forwarding hints is routed by the first hint that has a route, and not by its name.
        """
        if not interest.hints:
            return self._lookup(interest.name)
        for hint in interest.hints:
            hops = self._by_hint.get(hint)
            if hops is None:
                if len(self._by_hint) >= _REMEMBERED_HINTS:
                    self._by_hint.clear()
                hops = self._by_hint[hint] = self._lookup(hint)
            if hops:
                return hops
        return []

    def _lookup(self, name: Name) -> list[Face]:
        routes = self.rib.longest(name)
        if routes is None:
            return []
        prefix = routes[0].prefix
        hops = self._by_prefix.get(prefix)
        if hops is None:
            by_peer: dict[int | bytes, Face] = {}
            for face, _ in self.costs(prefix):
                if face.up:
                    by_peer.setdefault(face.peer, face)
            hops = self._by_prefix[prefix] = list(by_peer.values())
        return hops
