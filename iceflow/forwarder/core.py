"""A complete forwarder that does no I/O.

To connect something to it, add a `Face` whose `transmit` takes the outgoing frames, and pass the incoming frames to
`receive`. Sockets, the simulator and links within one process all connect in this way.
"""

from random import Random

from iceflow.forwarder.control.management import Management
from iceflow.forwarder.control.neighbours import GREETING, Neighbours
from iceflow.forwarder.faces import Face
from iceflow.forwarder.pipelines import Limits, Pipelines
from iceflow.net.clock import Clock
from iceflow.net.packets.packet import Data, Interest
from iceflow.net.transport.commands import MANAGEMENT


class Forwarder(Pipelines):
    """The forwarding pipelines, together with the services that answer for the forwarder itself."""

    def __init__(self, clock: Clock, random: Random, limits: Limits | None = None) -> None:
        super().__init__(clock, random, limits or Limits())
        self.neighbours = Neighbours(self)
        self.management = Management(self)

    def answer_itself(self, face: Face, interest: Interest, token: bytes | None) -> bool:
        if interest.name.startswith(GREETING):
            self.neighbours.on_greeting(face, interest, token)
        elif interest.name.startswith(MANAGEMENT):
            self.management.on_interest(face, interest, token)
        else:
            return False
        return True

    def on_unsolicited(self, face: Face, data: Data, now: float) -> None:
        if data.name.startswith(GREETING):  # a greeting is sent straight to a face, so it has no PIT entry
            self.neighbours.on_answer(face, data)
        else:
            super().on_unsolicited(face, data, now)
