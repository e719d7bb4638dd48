"""One forwarder core, with faces that keep what they are sent."""

from itertools import count
from random import Random

from ndn.app_support import nfd_mgmt

from iceflow.forwarder.core import Forwarder
from iceflow.forwarder.faces import Face
from iceflow.forwarder.pipelines import Limits
from iceflow.net.packets.link import Frame, make_frame
from iceflow.net.packets.name import to_uri
from iceflow.net.packets.packet import make_data, make_interest
from iceflow.net.packets.tlv import elements
from iceflow.testing import VirtualClock
from tests.sim.network import as_name, parse


class Bench:
    def __init__(self, kind=Forwarder, **limits):
        self.clock = VirtualClock()
        self.core = kind(self.clock, Random(1), Limits(**limits))
        self.nonces = count(1)
        self.operator = self.face()

    def face(self, *prefixes, local=True, **route):
        probe = Probe(self, local)
        for prefix in prefixes:
            assert self.command("rib/register", name=prefix, face_id=probe.face.id, **route)["status_code"] == 200
        return probe

    def command(self, verb, **fields):
        return self.operator.command(verb, **fields)

    def multicast(self, prefix):
        self.command("strategy-choice/set", name=prefix, strategy="/localhost/nfd/strategy/multicast")


class Probe:
    def __init__(self, bench, local):
        self.bench, self.frames = bench, []
        self.face = bench.core.add_face(Face("fd://0" if local else "udp4://192.0.2.1:6363", local=local))
        self.face.transmit = self.frames.append

    def send(self, wire):
        self.bench.core.receive(self.face, wire)
        return wire

    def ask(self, name, lifetime_ms=1000, *, token=None, hint=None, hop_limit=None, **flags):
        trailer = b"" if hop_limit is None else bytes([34, 1, hop_limit])
        nonce = next(self.bench.nonces).to_bytes(4)
        wire = make_interest(as_name(name), nonce, lifetime_ms, hint=as_name(hint), trailer=trailer, **flags)
        return self.send(make_frame(wire, token=token))

    def put(self, name, content=b"", **options):
        return self.send(make_data(as_name(name), content, **options))

    def nack(self, reason):
        """Refuse the last Interest that came."""
        self.send(make_frame(self.frames.pop(), nack=reason))

    def take(self):
        """What has come since the last call, such as ["interest /a", "nack 150 /b"]."""
        found = []
        for wire in self.frames:
            kind, packet = parse(wire)
            found.append(f"{kind}{f' {Frame(wire).nack}' if kind == 'nack' else ''} {to_uri(packet.name)}")
        self.frames.clear()
        return found

    def command(self, verb, **fields):
        self.ask(b"".join(nfd_mgmt.make_command_v2(*verb.split("/"), **fields)))
        response = nfd_mgmt.ControlResponse.parse(elements(parse(self.frames.pop())[1].content)[0][1])
        body = response.body
        found = {field.name: getattr(body, field.name) for field in body._encoded_fields} if body else {}
        return {"status_code": response.status_code, **found}
