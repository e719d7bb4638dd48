"""How embedded forwarders recognise each other across a `--route` link.

The one that dials sends `/localhop/iceflow/link/v=1/<its id>/<routed prefix>...` with HopLimit 1, and the other
answers with its own id. Other forwarders ignore or Nack this, and the link works as a plain one.

Two forwarders that dial each other have two connections. Knowing that both lead to one peer, neither returns a
packet over the second that came over the first. If only one dials, the other routes back those of its prefixes
that its own operator has opened to neighbours.
"""

from typing import TYPE_CHECKING

from iceflow.forwarder.faces import Face
from iceflow.forwarder.tables.routes import NEIGHBOUR, STATIC, STATIC_COST, Route
from iceflow.model.errors import Malformed
from iceflow.net.packets.name import Name, generic, split, value_of, version
from iceflow.net.packets.packet import Data, Interest, make_data, make_interest

if TYPE_CHECKING:
    from iceflow.forwarder.core import Forwarder

GREETING = generic("localhop") + generic("iceflow") + generic("link") + version(1)

_ID_BYTES = 8
_ONE_HOP = b"\x22\x01\x01"
_NAME_BYTES = 4096  # further prefixes are not mentioned


class Neighbours:
    def __init__(self, forwarder: "Forwarder") -> None:
        self._forwarder = forwarder
        self._id = forwarder.random.randbytes(_ID_BYTES)
        self.open_prefixes: list[Name] = []  # the only ones for which a neighbour gets a route by asking

    def greet(self, face: Face) -> None:
        name = GREETING + generic(self._id)
        for route in self._forwarder.routes.of_face(face):
            if route.origin == STATIC and len(name) + len(route.prefix) < _NAME_BYTES:
                name += generic(route.prefix)
        face.send_interest(make_interest(name, self._forwarder.random.randbytes(4), 1000, trailer=_ONE_HOP))

    def on_greeting(self, face: Face, interest: Interest, token: bytes | None) -> None:
        peer, *prefixes = [value_of(part) for part in split(interest.name[len(GREETING) :])] or [b""]
        self._identify(face, peer)
        face.local = False  # it may be on this host, but it speaks for others
        routes = self._forwarder.routes
        known = {route.prefix for route in routes.of_face(face)}
        for prefix in self.open_prefixes:
            if prefix not in known and any(prefix.startswith(p) or p.startswith(prefix) for p in prefixes):
                routes.add(Route(prefix, face, NEIGHBOUR, STATIC_COST + 1))
        face.send_data(make_data(interest.name, self._id), token, self._forwarder.clock.now())

    def on_answer(self, face: Face, data: Data) -> None:
        if data.name.startswith(GREETING + generic(self._id)):
            self._identify(face, data.content)

    def _identify(self, face: Face, peer: bytes) -> None:
        if len(peer) != _ID_BYTES:
            raise Malformed("a greeting without a forwarder's id")
        if face.peer != peer:
            face.peer = peer
            self._forwarder.routes.changed()
