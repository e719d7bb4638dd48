"""The back end that needs no root."""

import contextlib
import socket

from iceflow.testbed.backends.base import Backend, NetworkPlan
from iceflow.testbed.links.emulator import ANYWHERE, EmulatorPort

_BUFFER_BYTES = 4 << 20  # asked of the kernel, which may grant less


class LocalBackend(Backend):
    """Runs every host's processes directly on this machine. Each end of a face is a UDP socket on loopback."""

    name = "local"

    @staticmethod
    def obstacle(plan: NetworkPlan) -> str | None:
        return "it cannot run NLSR" if plan.nlsr else None

    def lay_out(self, cleanup: contextlib.ExitStack) -> list[EmulatorPort]:
        self._uris: dict[tuple[str, str], str] = {}
        ports: list[EmulatorPort] = []
        for face in self.plan.topology.faces:
            for host, far_end in ((face.a, len(ports) + 1), (face.b, len(ports))):
                relay = cleanup.enter_context(socket.socket(type=socket.SOCK_DGRAM))
                with contextlib.suppress(OSError):
                    relay.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
                relay.bind(("127.0.0.1", 0))
                path = face.path_from(host)
                self._uris[host, path[-1]] = f"udp4://127.0.0.1:{relay.getsockname()[1]}"
                ports.append(EmulatorPort(relay.fileno(), True, {ANYWHERE: (far_end, path)}))
        return ports

    def face_uri(self, host: str, neighbour: str) -> str:
        return self._uris[host, neighbour]
