"""Real forwarder cores and real endpoints, joined by simulated links on a virtual clock.

    net = Network(clock, Random(seed))
    a, b = net.forwarder(), net.forwarder("ndnd")
    link = net.link(a, b, routes=["/app"])
    endpoint = net.endpoint(a)              # connects when the clock runs; register with a real Registrar
    link.loss = 0.1; net.face(endpoint).cut(); b.restart(); endpoint.close(); net.heal()

Nothing is delivered inside the call that sends it. Without faults, a link loses nothing and keeps order.
"""

from collections import Counter
from functools import partial
from random import Random
from zlib import crc32

from iceflow.forwarder.core import Forwarder
from iceflow.forwarder.faces import Face
from iceflow.forwarder.pipelines import Limits
from iceflow.forwarder.strategy import BestRoute, Multicast
from iceflow.forwarder.tables.routes import STATIC, STATIC_COST, Route
from iceflow.net.packets.link import Frame, make_frame
from iceflow.net.packets.name import from_uri
from iceflow.net.packets.packet import DATA, MAX_PACKET_BYTES, Data, Interest
from iceflow.net.transport.endpoint import Endpoint

QUEUE_BYTES = 256_000


def as_name(prefix):
    return from_uri(prefix) if isinstance(prefix, str) else prefix


def parse(wire):
    """Return a frame's kind ("interest", "data" or "nack") and its parsed packet, for hooks."""
    frame = Frame(wire)
    if frame.packet[0] == DATA:
        return "data", Data(frame.packet)
    return "interest" if frame.nack is None else "nack", Interest(frame.packet)


class Link:
    """Carries frames both ways. Its faults are attributes that may change at any time.

    `loss` and `duplication` are probabilities. A frame takes `delay` plus up to `jitter` seconds, so jitter reorders.

    With a `bandwidth`, in bytes a second, each direction sends one frame at a time. A frame that would make more than
    `queue_bytes` wait is dropped, and counted in `overflowed`.

    `hook(frame, sender)` returns the frame to carry, or None to drop it; `sender` is a SimForwarder or an Endpoint.
    `tap(frame, sender)` only looks, before the hook. `bytes` counts what each sender put on the link.
    """

    def __init__(self, net, delay):
        self.delay = delay
        self.bandwidth, self.queue_bytes = None, QUEUE_BYTES
        self.bytes, self.overflowed = Counter(), 0
        self._busy_until = Counter()  # for each sender, when its last queued frame will have left
        self.hook = self.tap = None
        self.filters = []  # functions of a frame and its sender, each of which may say to drop it
        self._clock, self._random = net.clock, net.random
        self.heal()

    def set(self, **faults):
        for fault, value in faults.items():
            if fault not in ("loss", "duplication", "delay", "jitter", "hook", "bandwidth", "queue_bytes"):
                raise TypeError(f"a link has no fault {fault!r}")
            setattr(self, fault, value)
        return self

    def cut(self):
        """Lose everything, silently, until `heal`."""
        self.is_cut = True

    def heal(self):
        """End the cut, the filters, loss, duplication and jitter. The delay, the bandwidth and the hook stay."""
        self.is_cut, self.filters = False, []
        self.loss = self.duplication = self.jitter = 0.0

    def carry(self, sender, deliver, frame):
        assert len(frame) <= MAX_PACKET_BYTES, f"a frame of {len(frame)} bytes would close a real connection"
        self.bytes[sender] += len(frame)
        if self.tap is not None:
            self.tap(frame, sender)
        if self.hook is not None and (frame := self.hook(frame, sender)) is None:
            return
        if self.filters and any(drops(frame, sender) for drops in self.filters):
            return
        random = self._random.random
        if self.is_cut or (leaves_in := self._enqueue(sender, len(frame))) is None:
            return
        if self.loss and random() < self.loss:
            return
        arrive, delay = partial(deliver, frame), leaves_in + self.delay
        self._clock.call_later(delay + self.jitter * random() if self.jitter else delay, arrive)
        if self.duplication and random() < self.duplication:
            self._clock.call_later(delay + self.jitter * random(), arrive)

    def _enqueue(self, sender, size):
        """Return the seconds until a frame of this size has been sent, or None if the queue has no room for it."""
        if self.bandwidth is None:
            return 0.0
        now = self._clock.now()
        waiting_seconds = max(self._busy_until[sender] - now, 0)
        if waiting_seconds and waiting_seconds * self.bandwidth + size > self.queue_bytes:
            self.overflowed += 1
            return None
        self._busy_until[sender] = now + waiting_seconds + size / self.bandwidth
        return self._busy_until[sender] - now


class Trunk(Link):
    """A permanent link between two forwarders, with the same static routes both ways."""

    def __init__(self, net, a, b, routes, delay):
        super().__init__(net, delay)
        self.routes = {a: list(routes), b: list(routes)}
        self.faces = {}
        self._other = {a: b, b: a}

    def attach(self, host):
        face = self.faces[host] = host.core.add_face(Face("udp4://192.0.2.1:6363", local=False, permanent=True))
        face.transmit = partial(self.carry, host, partial(self._deliver, self._other[host]))
        for prefix in self.routes[host]:
            host.core.routes.add(Route(prefix, face, STATIC, STATIC_COST))

    def route(self, host, prefix):
        """Add a static route over this link at one end only."""
        self.routes[host].append(as_name(prefix))
        host.core.routes.add(Route(as_name(prefix), self.faces[host], STATIC, STATIC_COST))

    def _deliver(self, host, frame):
        if self.faces[host].up:
            host.core.receive(self.faces[host], frame)


class ClientFace(Link):
    """An endpoint's connection to its forwarder.

    As on a socket, what was sent before `close` arrives, and nothing crosses a reconnection. If `on_cpu` is set, it
    gets a function for each packet in either direction, and calls that function when the process has had time for it.
    """

    def __init__(self, net, host, delay):
        super().__init__(net, delay)
        self.host = host
        self.endpoint = self.on_cpu = None
        self.closed = False
        self._face = None  # the forwarder's end of the present connection

    def open(self, on_frame, on_up, drops):
        self._on_frame, self._on_up = on_frame, on_up
        self.host.clients.append(self)
        self._clock.call_soon(self.connect)

    def send(self, frame):
        if self._face is not None:
            self._handle(self._face, partial(self.carry, self.endpoint, self._to_forwarder, frame))

    def close(self):
        if not self.closed:
            self.closed = True
            self.host.clients.remove(self)
            face, self._face = self._face, None
            if face is not None:
                self._clock.call_later(self.delay, partial(self.host.core.remove_face, face))

    def disconnect(self, seconds=0.01):
        """Break the connection; the client dials again after `seconds`."""
        if self._face is not None:
            self.host.core.remove_face(self._face)
            self._clock.call_later(seconds, self.connect)

    def connect(self):
        if self.closed or self._face is not None or not self.host.running:
            return
        core = self.host.core
        face = self._face = core.add_face(Face("fd://0", local=True))
        face.transmit = partial(self.carry, self.host, partial(self._to_client, face))
        face.hang_up = partial(self._hung_up, face)
        self._to_forwarder = partial(self._arrive, core, face)
        self._on_up()

    def _hung_up(self, face):
        if self._face is face:
            self._face = None

    @staticmethod
    def _arrive(core, face, frame):
        if face.up:
            core.receive(face, frame)

    def _to_client(self, face, frame):
        self._handle(face, partial(self._on_frame, frame))

    def _handle(self, face, action):
        if self.on_cpu is not None:
            self.on_cpu(lambda: self._face is face and action())
        elif self._face is face:
            action()


class SimForwarder:
    """A forwarder's host. `core` is the running `Forwarder`, a new one after each restart."""

    def __init__(self, net, kind, multicast, limits):
        self._net, self._kind, self._limits = net, kind, limits
        self._multicast = [as_name(prefix) for prefix in multicast]
        self.trunks, self.clients = [], []
        self.running = False
        self.start()

    def multicast(self, prefix):
        """Like `--multicast`: it outlasts restarts."""
        self._multicast.append(as_name(prefix))
        self.core.choices.put(as_name(prefix), self.core.strategies["multicast"])

    def stop(self):
        self.running = False
        self.core.close()

    def start(self):
        if self.running:
            return
        self.running = True
        self.core = self._kind(self._net.clock, self._net.random, self._limits)
        for prefix in self._multicast:
            self.core.choices.put(prefix, self.core.strategies["multicast"])
        for trunk in self.trunks:
            trunk.attach(self)
        for client in self.clients:
            self._net.clock.call_later(self._net.random.uniform(0.001, 0.02), client.connect)

    def restart(self, down=0.0):
        """Lose every table and connection, and come back after `down` seconds."""
        self.stop()
        if down:
            self._net.clock.call_later(down, self.start)
        else:
            self.start()


class Network:
    """Makes forwarders, the links between them, and endpoints."""

    def __init__(self, clock, random):
        self.clock, self.random = clock, random
        self.forwarders, self.links = [], []  # `links` has the client faces too
        self._faces = {}

    def forwarder(self, kind="iceflow", *, multicast=(), cache_bytes=None):
        """`kind` is "iceflow", or "nfd" or "ndnd" for a forwarder with the limitations of those two."""
        limits = None if cache_bytes is None else Limits(cache_bytes=cache_bytes)
        self.forwarders.append(SimForwarder(self, KINDS[kind], multicast, limits))
        return self.forwarders[-1]

    def link(self, a, b, routes=(), *, delay=0.001, **faults):
        trunk = Trunk(self, a, b, [as_name(prefix) for prefix in routes], delay).set(**faults)
        for host in (a, b):
            host.trunks.append(trunk)
            trunk.attach(host)
            if not host.running:
                host.core.remove_face(trunk.faces[host])
        self.links.append(trunk)
        return trunk

    def endpoint(self, forwarder, *, clock=None, delay=0.0001, **faults):
        """`close()` on it is a crash. `clock` may be a view of the network's clock that belongs to one process."""
        face = ClientFace(self, forwarder, delay).set(**faults)
        face.endpoint = Endpoint(face, clock or self.clock, Random(self.random.getrandbits(64)))
        self._faces[face.endpoint] = face
        self.links.append(face)
        return face.endpoint

    def face(self, endpoint):
        """The link between an endpoint and its forwarder."""
        return self._faces[endpoint]

    def heal(self):
        for link in self.links:
            link.heal()
        for forwarder in self.forwarders:
            forwarder.start()


class NfdBestRoute(BestRoute):
    def try_another(self, entry, now):
        return False


class NfdLike(Forwarder):
    """Passes a Nack down without trying other next hops, and routes a pending name by its first Interest's hint."""

    strategy_types = (NfdBestRoute, Multicast)

    def __init__(self, *args):
        super().__init__(*args)
        self._first = {}

    def next_hops(self, entry, record):
        if len(self._first) > 2 * len(self.pit) + 1000:
            self._first = {entry: self._first[entry] for entry in self.pit if entry in self._first}
        record.interest.hints = self._first.setdefault(entry, record.interest.hints)
        return super().next_hops(entry, record)


class NdndBestRoute(BestRoute):
    first_hold = longest_hold = 0.4


class NdndMulticast(Multicast):
    first_hold = longest_hold = 0.5

    def on_interest(self, entry, record, now):
        if all(now >= out.sent + out.hold for out in entry.outs.values()):  # held back for all next hops alike
            super().on_interest(entry, record, now)

    def on_new_routes(self, entry, now):
        pass


class NdndLike(Forwarder):
    """No Nacks, long suppression, PitTokens, unsolicited Data cached, and no Interest to a face that has asked."""

    strategy_types = (NdndBestRoute, NdndMulticast)

    def add_face(self, face):
        face.send_nack = lambda interest, token, reason: None
        face.send_interest = partial(self._send_with_token, face)
        return super().add_face(face)

    @staticmethod
    def _token(interest):
        return bytes((interest.can_be_prefix, interest.must_be_fresh)) + crc32(interest.name).to_bytes(4)

    def _send_with_token(self, face, wire):
        Face.send_interest(face, make_frame(wire, token=self._token(Interest(wire))))

    def matching(self, face, data, token):
        entries = super().matching(face, data, token)
        if token is not None and len(token) == 6:
            return [entry for entry in entries if self._token(entry) == token]
        return entries if face.local else [entry for entry in entries if entry.name == data.name]

    def next_hops(self, entry, record):
        return [face for face in super().next_hops(entry, record) if face not in entry.ins]

    def refuse(self, entry, face, reason):
        pass

    def on_nack(self, face, interest, reason):
        self.on_interest(face, interest, None)

    def on_unsolicited(self, face, data, now):
        self.cache.add(data, now)

    def on_record_expired(self, entry, face):
        pass


KINDS = {"iceflow": Forwarder, "nfd": NfdLike, "ndnd": NdndLike}
