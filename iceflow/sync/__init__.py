"""PSync full sync, usable on its own, and what it takes to connect a member to a forwarder.

Only the names in `__all__` are public, with the members that docs/api.md lists. The modules are internal.
"""

from iceflow.net.clock import LoopClock
from iceflow.net.packets.name import from_uri, to_uri
from iceflow.net.security.signing import Insecure
from iceflow.net.transport.endpoint import Endpoint
from iceflow.net.transport.face import SocketFace
from iceflow.net.transport.registrar import Registrar
from iceflow.sync.full import FullSync

__all__ = ["Endpoint", "FullSync", "Insecure", "LoopClock", "Registrar", "SocketFace", "from_uri", "to_uri"]
