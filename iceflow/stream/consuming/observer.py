"""Reading an actor's public output from outside its graph, without ever holding it back."""

import logging
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from iceflow.model.graph import InstanceId
from iceflow.model.tags import Tag
from iceflow.net.clock import Alarm
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.packets.name import Name, to_uri
from iceflow.net.security.signing import Trust
from iceflow.net.transport.endpoint import Endpoint
from iceflow.net.transport.registrar import Registrar
from iceflow.stream.consuming.gaps import Gap, Since
from iceflow.stream.consuming.inlet import Delivery, Inlet
from iceflow.stream.discovery import ActorLocation, Questions
from iceflow.stream.protocol.head import Head, ask_head
from iceflow.stream.protocol.names import AppNames, RunNames
from iceflow.stream.protocol.run_network import RunNetwork

log = logging.getLogger("iceflow")

_LOOK_SECONDS = 0.5
_LAST_LOOK_SECONDS = 1.0  # an application that does not answer by then has gone
_SILENT_SECONDS = 3.0  # a host that takes longer to answer is awaited
_AWAY_SECONDS = 2.0  # an observer that has not run for longer may have missed news
_UNBROKEN_SECONDS = 5.0  # a producer that is asked this often never stops keeping its output for observers
_BUDGET_BYTES = 4 * 2**20  # for each instance
_LEFT_RUNS = 16  # are remembered, so that one which answers again is not read a second time


class Batch(NamedTuple):
    records: list[Any]
    tag: Tag
    instance: int = 1
    output: str = "out"


def batches_of(delivery: Delivery, outputs: list[str]) -> list[Batch]:
    outputs = outputs or ["out"]
    return [
        Batch(delivery.batch(index).rows, tag, delivery.producer.number, outputs[listing.edge % len(outputs)])
        for index, (listing, tag) in enumerate(zip(delivery.manifest.objects, delivery.tags, strict=True))
    ]


class Finder:
    """Asks where an actor runs, again and again for as long as `wanted()`, and says so in the log if nobody knows."""

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        app: Name,
        actor: str,
        on_found: Callable[[ActorLocation], None],
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self._questions = Questions(endpoint, trust, AppNames(app).find, ActorLocation, self._on_answer)
        self._actor = actor
        self._what = f"{actor!r} of {to_uri(app)}"
        self._on_found = on_found
        self._wanted = wanted
        self._unanswered = 0
        self._alarm = Alarm(endpoint.clock, self._look)
        self._alarm.within(0)

    def hurry(self) -> None:
        self._alarm.within(0)

    def cancel(self) -> None:
        self._alarm.cancel()
        self._questions.cancel()

    def _look(self) -> None:
        self._alarm.within(_LOOK_SECONDS)
        if self._wanted():
            self._unanswered += 1
            if self._unanswered >= 8 and self._unanswered & (self._unanswered - 1) == 0:
                log.warning(
                    "awaiting %s: no node that holds these keys has answered; is it running, and on this forwarder "
                    "or routed from it?",
                    self._what,
                )
            self._questions.ask(self._actor)

    def _on_answer(self, found: ActorLocation | None) -> None:
        if found is not None and found.hosts:
            self._unanswered = 0
            self._on_found(found)


class _Stream:
    def __init__(self, manifest: int = 0, records: int = 0, chain: bytes = b"") -> None:
        self.manifest = manifest  # the last that was taken or skipped
        self.records = records  # how many the producer had sent by then
        self.chain = chain  # the digest of that window, if it was taken
        self.anchored = True  # it is settled where reading begins
        self.counted = True  # what is skipped next counts as missed
        self.known_sent = records  # how many the producer is known to have sent
        self.heard_at = -math.inf  # when the last head that came was asked for
        self.ended = False
        self.resting = False  # its instance has been scaled away, and all that it sent has been taken
        self.replaced = False  # its last head came from another run
        self.inlet: Inlet | None = None
        self.asking: PacketFetcher | None = None
        self.asked_at = 0.0

    def close(self) -> None:
        if self.inlet is not None:
            self.inlet.close()
        if self.asking is not None:
            self.asking.cancel()
        self.inlet = self.asking = None


class Observer:
    """Reads from `position`. It reports nothing, so it may be overtaken; `take_gaps` tells what that has cost.

    Without a position it begins `since` the "start", "now", or the oldest output that is still "kept". If the
    application starts a new run, it goes on with that one. `caught_up` says that the observer which gave the position
    was `caught_up` just now.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        app: Name,
        actor: str,
        on_ready: Callable[[], None],
        position: Any = None,
        *,
        since: Since | Literal["kept"] = "start",
        caught_up: bool = False,
    ) -> None:
        self.missed = 0  # records, in all gaps so far
        self.outputs: list[str] | None = None  # once the actor has been found. A sink has none
        self._since = since
        self._endpoint = endpoint
        self._trust = trust
        self._app = app
        self._actor = actor
        self._on_ready = on_ready
        self._run: int | None = position[0] if position else None
        self._streams = [_Stream(*at) if at else self._first_stream() for at in (position[1] if position else ())]
        self._gaps: list[Gap] = []
        self._looked_at = self._attentive_since = endpoint.clock.now()
        for stream in self._streams if caught_up else ():
            stream.heard_at = self._attentive_since
        self._left: deque[int | None] = deque(maxlen=_LEFT_RUNS)
        self._instances = 0  # the most that any head has spoken of
        self._last_look: float | None = None  # when that ends; it begins when the first stream has ended
        self._found_all = False  # it has been told of the instances since then
        self._registrar = Registrar(endpoint)
        self._network: RunNetwork | None = None
        self._finder = Finder(endpoint, trust, app, actor, self._on_found, self._look)

    @property
    def position(self) -> Any:
        return self._run, [(s.manifest, s.records, s.chain) if s.anchored else None for s in self._streams]

    @property
    def is_sink(self) -> bool:
        return self.outputs == []

    @property
    def unread(self) -> int:
        """How many records are known to have been sent, and have not been taken."""
        return sum(max(stream.known_sent - stream.records, 0) for stream in self._streams)

    @property
    def caught_up(self) -> bool:
        """Whether it has taken all that the actor had sent when that last answered, and has been asking ever since."""
        attentive = self._endpoint.clock.now() - self._looked_at <= _AWAY_SECONDS
        return not self.unread and all(
            stream.ended or not stream.anchored or (attentive and stream.heard_at >= self._attentive_since)
            for stream in self._streams
        )

    @property
    def out_of_reach(self) -> bool:
        """Whether it has looked in vain for some seconds, for the actor or for an instance that has more to give."""
        if self._network is None:
            return self._looked_at - self._attentive_since > _SILENT_SECONDS
        return bool(self.awaited)

    @property
    def has_read_ends(self) -> bool:
        """Unlike `ended`, it does not wait for the last look."""
        return self._last_look is not None and self._instances <= len(self._streams) and self._all_read

    @property
    def ended(self) -> bool:
        """The count may have changed since the last heads, so at the end it looks for instances once more."""
        if self._last_look is None or not self.has_read_ends:
            return False
        sure = self._found_all and all(stream.asking is None for stream in self._streams if stream.resting)
        return sure or self._endpoint.clock.now() >= self._last_look

    @property
    def awaited(self) -> list[str]:
        """The nodes that host an instance which has more to give, and do not answer."""
        hosts = self._network.hosts if self._network else {}
        silent = (InstanceId(self._actor, n) for n, stream in enumerate(self._streams, 1) if self._is_silent(stream))
        return sorted({host for producer in silent if (host := hosts.get(producer))})

    @property
    def stalled(self) -> bool:
        """Whether all that is left to read is on `awaited` nodes."""
        return all(stream.ended or stream.resting or self._is_silent(stream) for stream in self._streams)

    @property
    def _all_read(self) -> bool:
        return all(stream.ended or stream.resting for stream in self._streams)

    def take(self) -> list[Batch]:
        """The next window of each instance that has one ready."""
        batches = []
        for stream in self._streams:
            if stream.inlet is not None and stream.inlet.ready:
                delivery = stream.inlet.take()
                stream.inlet.release(delivery)
                manifest = delivery.manifest
                batches += batches_of(delivery, self.outputs or [])
                if stream.chain not in (b"", manifest.previous):
                    self._rewind(stream, manifest.offset or 0)
                self._skip_to(stream, manifest.offset or 0)
                stream.manifest, stream.chain, stream.counted = delivery.number, delivery.chain, True
                stream.records += manifest.records
                if manifest.frontier is None:
                    self._end(stream)
                if stream.inlet is not None and stream.inlet.ready:
                    self._on_ready()
        return batches

    def take_gaps(self) -> list[Gap]:
        """Those found since the last call. Call it after `take`, whose batches may come from beyond them."""
        gaps, self._gaps = self._gaps, []
        return gaps

    def close(self) -> None:
        self._finder.cancel()
        for stream in self._streams:
            stream.close()

    def _first_stream(self) -> _Stream:
        stream = _Stream()
        stream.anchored = stream.counted = self._since == "start"
        return stream

    def _is_silent(self, stream: _Stream) -> bool:
        unanswered = stream.asking is not None and not (stream.ended or stream.resting)
        return unanswered and self._looked_at - max(stream.asked_at, self._attentive_since) > _SILENT_SECONDS

    def _end(self, stream: _Stream) -> None:
        stream.ended = True
        if self._last_look is None:
            self._last_look = self._endpoint.clock.now() + _LAST_LOOK_SECONDS
            self._finder.hurry()

    def _add_gap(self, gap: Gap) -> None:
        self.missed += gap.records
        self._gaps.append(gap)
        self._on_ready()

    def _skip_to(self, stream: _Stream, sent: int) -> None:
        if stream.counted and sent > stream.records:
            self._add_gap(Gap("overtaken" if stream.records else "earlier", sent - stream.records))
        stream.records = max(sent, stream.records)

    def _rewind(self, stream: _Stream, sent: int) -> None:
        self._add_gap(Gap("older copy", 0))
        stream.records = stream.known_sent = sent

    def _anchor(self, stream: _Stream, head: Head) -> None:
        """Settle where a stream begins that is not read from its start.

        The turn that is under way when the producer first hears of an observer is not kept for it. So nothing counts
        as missed before the first window, for as long as the producer cannot have forgotten the observer again.
        """
        if not stream.anchored:
            stream.anchored = True
            stream.manifest = head.last if self._since == "now" else head.first - 1
        elif head.first > stream.manifest + 1 or self._endpoint.clock.now() - stream.heard_at > _UNBROKEN_SECONDS:
            stream.counted = True

    def _on_found(self, found: ActorLocation) -> None:
        if found.run in self._left or (found.run != self._run and self._last_look is not None and self._all_read):
            return
        if found.run != self._run:
            if not self.caught_up:
                self._add_gap(Gap("afresh", self.unread))
            if any(stream.anchored for stream in self._streams):
                self._since = "start"
            self._left.append(self._run)
            for stream in self._streams:
                stream.close()
            self._run, self._streams, self._instances, self._network = found.run, [], 0, None
            self._last_look = None
        self._found_all = self._last_look is not None
        self._network = self._network or RunNetwork(
            self._endpoint, self._registrar, self._trust, RunNames(self._app, found.run)
        )
        added = found.hosts[len(self._streams) :]
        self._streams += [_Stream() for _ in added] if self._streams else [self._first_stream() for _ in added]
        self.outputs = found.outputs
        for number, host in enumerate(found.hosts, 1):
            self._network.place(InstanceId(self._actor, number), host)
        self._look()
        if self.ended or self.is_sink:
            self._on_ready()

    def _look(self) -> bool:
        """Ask each instance for its head, which also tells it that it is observed. Returns whether one is missing."""
        now = self._endpoint.clock.now()
        if now - self._looked_at > _AWAY_SECONDS:
            self._attentive_since = now
        self._looked_at = now
        if self._network is None:
            return True
        gone = any(stream.asking is not None or stream.replaced for stream in self._streams)
        if self._last_look is not None and not self._found_all:
            gone = True
        if self.ended:
            self._on_ready()
        for number, stream in enumerate(self._streams, 1):
            producer = InstanceId(self._actor, number)
            if stream.asking is None and not stream.ended and producer in self._network.hosts:
                on_head = partial(self._on_head, producer, stream, stream.manifest)
                stream.asking, stream.asked_at = ask_head(self._network, producer, on_head, observing=True), now
        return gone or max(self._instances, len(self._streams)) > len(self._network.hosts)

    def _on_head(self, producer: InstanceId, stream: _Stream, manifest_when_asked: int, head: Head) -> None:
        stream.asking, stream.replaced = None, head.run != self._run
        if stream.replaced or self._network is None:
            return
        self._instances = max(self._instances, head.instances)
        self._anchor(stream, head)
        stream.heard_at, stream.known_sent = stream.asked_at, head.sent
        if head.last < manifest_when_asked:
            self._rewind(stream, head.sent)
            stream.close()
            stream.manifest, stream.chain = head.last, b""
        if stream.inlet is not None and stream.inlet.ready:
            return
        if head.first > stream.manifest + 1:
            stream.close()
            stream.manifest, stream.chain = head.first - 1, b""
        if stream.manifest >= head.last:
            self._skip_to(stream, head.sent)
        if stream.inlet is None:
            stream.inlet = Inlet(
                self._network, producer, None, stream.manifest, budget_bytes=_BUDGET_BYTES, on_ready=self._on_ready
            )
        stream.inlet.reader.announced(head.last)
        stream.resting = producer.number > head.instances and stream.manifest >= head.last
        if stream.resting or (head.ended and stream.manifest >= head.last):
            if head.ended:
                self._end(stream)
            stream.close()
            self._on_ready()
