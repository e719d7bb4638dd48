"""The back end that needs no root: every host is this machine, and each end of a face is a UDP socket on loopback."""

import contextlib
import socket

from iceflow.testbed.backends.base import Backend, Plan
from iceflow.testbed.links.emulator import ANYWHERE, Port

_BUFFER_BYTES = 4 << 20  # asked of the kernel, which may grant less


class Local(Backend):
    name = "local"

    @staticmethod
    def obstacle(plan: Plan) -> str | None:
        return "it cannot run NLSR" if plan.nlsr else None

    def lay_out(self, cleanup: contextlib.ExitStack) -> list[Port]:
        self._uris: dict[tuple[str, str], str] = {}
        ports: list[Port] = []
        for face in self.plan.topology.faces:
            for host, far_end in ((face.a, len(ports) + 1), (face.b, len(ports))):
                relay = cleanup.enter_context(socket.socket(type=socket.SOCK_DGRAM))
                with contextlib.suppress(OSError):
                    relay.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
                relay.bind(("127.0.0.1", 0))
                way = face.way_from(host)
                self._uris[host, way[-1]] = f"udp4://127.0.0.1:{relay.getsockname()[1]}"
                ports.append(Port(relay.fileno(), True, {ANYWHERE: (far_end, way)}))
        return ports

    def face_uri(self, host: str, neighbour: str) -> str:
        return self._uris[host, neighbour]
