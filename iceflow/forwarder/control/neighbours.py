"""How two embedded forwarders recognise each other across a `--route` link.

The forwarder that dials sends a greeting, `/localhop/iceflow/link/v=1/<its id>/<routed prefix>...` with HopLimit 1, and
the other answers with its own id. Other kinds of forwarder ignore or Nack the greeting, and the link still works.

The greeting has two uses. Two forwarders that dial each other have two connections, and the ids show that both lead to
the same peer, so a packet that came over one is not sent back over the other. If only one forwarder dials, the other
adds routes back to it, but only for prefixes that its own operator has opened to neighbours.
"""

from iceflow.forwarder.faces import Face
from iceflow.forwarder.pipelines import Pipelines
from iceflow.forwarder.tables.routes import NEIGHBOUR, STATIC, STATIC_COST, Route
from iceflow.model.errors import Malformed
from iceflow.net.packets.name import Name, generic, split, value_of, version
from iceflow.net.packets.packet import Data, Interest, make_data, make_interest

GREETING = generic("localhop") + generic("iceflow") + generic("link") + version(1)

_ID_BYTES = 8
_ONE_HOP = b"\x22\x01\x01"  # the encoded element HopLimit = 1
_NAME_BYTES = 4096  # a greeting leaves out the prefixes that would make its name longer


class Neighbours:
    """Sends and answers the greetings of one forwarder."""

    def __init__(self, forwarder: Pipelines) -> None:
        self._forwarder = forwarder
        self._id = forwarder.random.randbytes(_ID_BYTES)
        self.open_prefixes: list[Name] = []  # the only prefixes for which a greeting can create a route

    def greet(self, face: Face) -> None:
        name = GREETING + generic(self._id)
        for route in self._forwarder.routes.of_face(face):
            if route.origin == STATIC and len(name) + len(route.prefix) < _NAME_BYTES:
                name += generic(route.prefix)
        face.send_interest(make_interest(name, self._forwarder.random.randbytes(4), 1000, trailer=_ONE_HOP))

    def on_greeting(self, face: Face, interest: Interest, token: bytes | None) -> None:
        peer, *prefixes = [value_of(part) for part in split(interest.name[len(GREETING) :])] or [b""]
        self._identify(face, peer)
        face.local = False  # the peer may be on this host, but it forwards packets from other hosts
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
