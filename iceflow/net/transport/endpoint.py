"""One process's own table of pending Interests and served prefixes, over one face."""

import heapq
from collections import deque
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Literal, Protocol, TypeAlias

from iceflow.model.errors import Malformed
from iceflow.net.clock import Alarm, Clock
from iceflow.net.drops import DropCounter
from iceflow.net.packets.link import CONGESTION, NO_ROUTE, Frame, make_frame
from iceflow.net.packets.name import Name, generic, keyword
from iceflow.net.packets.packet import DATA, INTEREST, MAX_PACKET_BYTES, Data, Interest, make_data, make_interest
from iceflow.net.transport.commands import CommandKey

Failure: TypeAlias = Literal["timeout", "no route", "congestion", "nack", "reconnected"]

_AGAIN = keyword("again")
_AGAIN_BYTES = len(_AGAIN) + len(generic(bytes(8)))
_PARKED_INTERESTS = 512  # full: the oldest is forgotten, and its sender retries


class ClientFace(Protocol):
    """A connection to a forwarder. It may lose packets, and never blocks."""

    def open(self, on_frame: Callable[[bytes], None], on_up: Callable[[], None], drops: DropCounter) -> None:
        """Start connecting. `on_up` is called after each connection, the first included.

        What the face itself loses is counted in `drops`.
        """

    def send(self, frame: bytes) -> None: ...

    def close(self) -> None: ...


class Request:
    """An Interest that awaits an answer. It may be kept and answered later, until `expires`."""

    __slots__ = ("_send", "can_be_prefix", "expires", "must_be_fresh", "name", "parameters")

    def __init__(self, name: Name, expires: float, send: Callable[[bytes], None]) -> None:
        self.name = name
        self.expires = expires
        self.can_be_prefix = self.must_be_fresh = False
        self.parameters: bytes | None = None
        self._send = send

    def reply(self, data: bytes) -> None:
        self._send(data)


Handler: TypeAlias = Callable[[Request], None]


class Pending:
    """An Interest that was sent. One of its two callbacks runs once, unless it is cancelled first."""

    __slots__ = ("_on_data", "_on_fail", "_table", "name", "nonce", "wrapped")

    def __init__(
        self,
        table: "dict[Name, list[Pending]]",
        name: Name,
        on_data: Callable[[Data], None],
        on_fail: Callable[[Failure], None],
    ) -> None:
        self.name = name
        self.nonce = b""
        self.wrapped = False
        self._table: dict[Name, list[Pending]] | None = table
        self._on_data = on_data
        self._on_fail = on_fail
        table.setdefault(name, []).append(self)

    @property
    def waiting(self) -> bool:
        return self._table is not None

    def cancel(self) -> None:
        if self._table is not None:
            others = self._table[self.name]
            others.remove(self)
            if not others:
                del self._table[self.name]
            self._table = None
            del self._on_data, self._on_fail  # the deadline queue may keep this object for a while

    def _satisfy(self, data: Data) -> None:
        if self._table is not None:
            callback = self._on_data
            self.cancel()
            callback(data)

    def _fail(self, why: Failure) -> None:
        if self._table is not None:
            callback = self._on_fail
            self.cancel()
            callback(why)


class Endpoint:
    """Sends Interests and serves prefixes. Callbacks never run inside the call that set them up.

    A forwarder never returns an Interest to the face that it came from, so Interests for a prefix that is served
    `locally` are answered from this table.

    A cache that holds a forged packet would repeat it for ever. `express(..., bypass_caches=True)` therefore asks
    for `<name>/32=again/<random>`, which the serving endpoint answers with the real packet wrapped inside.
    """

    def __init__(self, face: ClientFace, clock: Clock, random: Random) -> None:
        self.clock = clock
        self.random = random
        self.drops = DropCounter()
        self.connected = False  # the face has been up at least once
        self.command_key: CommandKey | None = None  # the issued key, if any, for signing commands to the forwarder
        # Is given the name of each Data packet that nothing awaits.
        self.on_unsolicited: Callable[[Name], None] = partial(self.drops.count, "unsolicited", routine=True)
        self._face = face
        self._exact: dict[Name, list[Pending]] = {}
        self._prefixed: dict[Name, list[Pending]] = {}
        self._deadlines: list[tuple[float, int, Pending]] = []
        self._sent = 0
        self._expiry = Alarm(clock, self._expire)
        self._handlers: dict[Name, tuple[Handler, bool]] = {}
        self._prefix_sizes: list[int] = []
        self._parked: deque[Request] = deque(maxlen=_PARKED_INTERESTS)
        self._local: list[Callable[[], None]] = []
        self._on_up: list[Callable[[], None]] = []
        self._closed = False
        face.open(self._on_frame, self._up, self.drops)

    @property
    def has_forwarder(self) -> bool:
        """Whether the face is up now. A face without a socket, as in a simulation, never goes down."""
        return self.connected and getattr(self._face, "up", True)

    @property
    def closed(self) -> bool:
        return self._closed

    def close(self) -> None:
        """No callback runs after this, not even for an Interest that is expressed later."""
        self._closed = True
        self._expiry.cancel()
        self._handlers.clear()
        for pending in self._all_pending():
            pending.cancel()
        self._face.close()

    def on_up(self, callback: Callable[[], None]) -> None:
        """Call back after every connection from now on. A new connection has no routes."""
        self._on_up.append(callback)

    def serve(self, prefix: Name, handler: Handler, *, locally: bool = True) -> None:
        """Give `handler` the Interests whose longest served prefix this is, and any that arrived just before.

        This does not register the prefix with the forwarder. A handler may raise `Malformed` to drop an Interest.
        """
        self._handlers[prefix] = (handler, locally)
        self._prefix_sizes = sorted({len(p) for p in self._handlers}, reverse=True)
        now = self.clock.now()
        for request in [r for r in self._parked if r.name.startswith(prefix)]:
            self._parked.remove(request)
            if request.expires > now:
                self._soon(partial(self._handle, handler, request))

    def reserve(self, prefix: Name) -> None:
        """Keep this process's own Interests under `prefix` here, until a longer prefix is served that takes them.

        NDNd sends no Interest to a face that has asked for the same name, for as long as anyone keeps asking.
        """
        self.serve(prefix, self._park)

    def unserve(self, prefix: Name) -> None:
        self._handlers.pop(prefix, None)

    def express(
        self,
        name: Name,
        on_data: Callable[[Data], None],
        on_fail: Callable[[Failure], None],
        *,
        lifetime: float = 1.0,
        timeout: float | None = None,
        can_be_prefix: bool = False,
        must_be_fresh: bool = False,
        hint: Name | None = None,
        trailer: bytes = b"",
        bypass_caches: bool = False,
    ) -> Pending:
        """Send one Interest with a new nonce. It fails after `timeout`, which defaults to its `lifetime`.

        `on_data` may raise `Malformed` to have the packet counted.
        """
        now = self.clock.now()
        served = None if trailer else self._handler_for(name)
        local = served is not None and served[1]
        wrapped = bypass_caches and not local
        asked = name + _AGAIN + generic(self.random.randbytes(8)) if wrapped else name
        pending = Pending(self._prefixed if can_be_prefix else self._exact, asked, on_data, on_fail)
        pending.wrapped = wrapped
        if self._closed:
            pending.cancel()
            return pending
        wait = lifetime if timeout is None else timeout
        self._sent += 1
        heapq.heappush(self._deadlines, (now + wait, self._sent, pending))
        if self._deadlines[0][2] is pending:
            self._expiry.within(wait)
        if served is not None and local:
            request = Request(name, now + lifetime, self._reply_locally)
            request.can_be_prefix, request.must_be_fresh = can_be_prefix, must_be_fresh
            self._soon(partial(self._handle, served[0], request))
        else:
            pending.nonce = self.random.randbytes(4)
            self._face.send(
                make_interest(
                    asked,
                    pending.nonce,
                    int(lifetime * 1000),
                    can_be_prefix=can_be_prefix,
                    must_be_fresh=must_be_fresh,
                    hint=hint,
                    trailer=trailer,
                )
            )
        return pending

    def put(self, data: bytes, token: bytes | None = None) -> None:
        """Send Data to the forwarder, which passes it on only if some Interest there awaits it."""
        frame = make_frame(data, token=token) if token else data
        if len(frame) > MAX_PACKET_BYTES:  # a forwarder would close the connection
            self.drops.count("too large", Data(data).name, f"{len(frame)} bytes")
        else:
            self._face.send(frame)

    def _all_pending(self) -> list[Pending]:
        return [p for table in (self._exact, self._prefixed) for group in table.values() for p in group]

    def _up(self) -> None:
        self.connected = True
        lost = [pending for pending in self._all_pending() if pending.nonce]
        for callback in self._on_up:
            callback()
        for pending in lost:
            pending._fail("reconnected")

    def _soon(self, work: Callable[[], None]) -> None:
        if not self._local:
            self.clock.call_soon(self._run_local)
        self._local.append(work)

    def _run_local(self) -> None:
        work, self._local = self._local, []
        for step in work:
            if not self._closed:
                step()

    def _expire(self) -> None:
        now = self.clock.now()
        deadlines = self._deadlines
        while deadlines and (deadlines[0][0] <= now or not deadlines[0][2].waiting):
            heapq.heappop(deadlines)[2]._fail("timeout")
        if deadlines:
            self._expiry.within(max(deadlines[0][0] - now, 1e-4))

    def _handler_for(self, name: Name) -> tuple[Handler, bool] | None:
        for size in self._prefix_sizes:
            served = self._handlers.get(name[:size])
            if served is not None:
                return served
        return None

    def _park(self, request: Request) -> None:
        served = self._handler_for(request.name)
        if served is None or served[0] == self._park:
            self._parked.append(request)
        else:  # it has been served since the Interest was expressed
            self._handle(served[0], request)

    def _handle(self, handler: Handler, request: Request) -> None:
        try:
            handler(request)
        except Malformed as error:
            self.drops.count("malformed", request.name, str(error))

    def _reply_locally(self, wire: bytes) -> None:
        data = Data(wire)
        data.local = True
        self._soon(partial(self._on_data, data))

    def _reply_wrapped(self, name: Name, token: bytes | None, wire: bytes) -> None:
        self.put(make_data(name, wire), token)

    def _on_frame(self, wire: bytes) -> None:
        try:
            frame = Frame(wire)
            if not frame.packet:
                return
            if frame.count > 1:
                raise Malformed("a fragment on a stream")
            if frame.packet[0] == DATA:
                data = Data(frame.packet)
                data.congested = frame.congested
                self._on_data(data)
            elif frame.packet[0] != INTEREST:
                raise Malformed(f"a packet of type {frame.packet[0]}")
            elif frame.nack is None:
                self._on_interest(Interest(frame.packet), frame.token)
            else:
                self._on_nack(Interest(frame.packet), frame.nack)
        except Malformed as error:
            self.drops.count("malformed", detail=str(error))

    def _on_interest(self, interest: Interest, token: bytes | None) -> None:
        name = interest.name
        send: Callable[[bytes], None] = self.put if token is None else partial(self.put, token=token)
        if name.startswith(_AGAIN, -_AGAIN_BYTES) and len(name) > _AGAIN_BYTES:
            send = partial(self._reply_wrapped, name, token)
            name = name[:-_AGAIN_BYTES]
        request = Request(name, self.clock.now() + interest.lifetime_ms / 1000, send)
        request.can_be_prefix, request.must_be_fresh = interest.can_be_prefix, interest.must_be_fresh
        request.parameters = interest.parameters
        served = self._handler_for(name)
        if served is None:
            self._parked.append(request)
        else:
            self._handle(served[0], request)

    def _on_data(self, data: Data) -> None:
        name = data.name
        matches = list(self._exact.get(name, ()))
        for prefix, group in self._prefixed.items():
            if name.startswith(prefix):
                matches += group
        if not matches and not data.local:
            self.on_unsolicited(name)
        for pending in matches:
            try:
                pending._satisfy(self._unwrap(pending, data) if pending.wrapped else data)
            except Malformed as error:
                self.drops.count("malformed", name, str(error))

    def _unwrap(self, pending: Pending, outer: Data) -> Data:
        inner, wanted = Data(outer.content), pending.name[:-_AGAIN_BYTES]
        if inner.name != wanted and not (pending._table is self._prefixed and inner.name.startswith(wanted)):
            raise Malformed("a wrapped packet of another name")
        return inner

    def _on_nack(self, interest: Interest, reason: int) -> None:
        group = (self._prefixed if interest.can_be_prefix else self._exact).get(interest.name, ())
        if any(pending.nonce == interest.nonce for pending in group):
            why: Failure = "no route" if reason == NO_ROUTE else "congestion" if reason == CONGESTION else "nack"
            for pending in list(group):  # the forwarder keeps one record for all of them
                pending._fail(why)
