"""Receiving from an MQTT broker. A message is acknowledged only after the flow has committed it."""

import itertools
import logging
import math
import zlib
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from paho.mqtt.client import Client
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from iceflow.io.mqtt.backlog import TAKE_BYTES, MessageBacklog, Received
from iceflow.io.mqtt.broker import MqttOptions
from iceflow.io.mqtt.client import IncomingMessage, LenientClient
from iceflow.io.mqtt.connection import BrokerConnection
from iceflow.io.mqtt.topics import may_match, without_overlaps
from iceflow.model.errors import ConfigError
from iceflow.runtime.actors.actor import Context

log = logging.getLogger("iceflow")

# How many unacknowledged messages an MQTT 5 broker may send. This is the largest possible value, because a broker
# queues only a limited number beyond it, and drops the rest.
IN_FLIGHT = 65_535
_MESSAGE_BYTES = 256  # what holding a message costs beyond its topic and payload
_BURST = 256  # the most messages that are read before the instance's thread is woken
_MAX_SUBSCRIPTION_ID = 2**28 - 1
_SESSION_SECONDS = 7 * 24 * 3600
_SHORT_SESSION_SECONDS = 600  # for a run that cannot be resumed

_REMEMBERED = 50_000  # the limit for topics and for retained messages; then all are forgotten, and one may come twice


class DuplicateFilter:
    """Recognises the extra copies that a broker sends of one published message.

    It must be shown each message once, in order. It never takes two publications of the same content for one.
    """

    def __init__(self) -> None:
        self._previous: int | None = None
        self._subscriptions: set[int] = set()  # the subscriptions for which the previous message has come
        self._retained: set[int] = set()
        self._latest: dict[int, int] = {}  # the digest of each topic's last message, by the topic's hash

    def is_duplicate(self, message: IncomingMessage, digest: int) -> bool:
        """Return whether this is a copy of an earlier message. `digest` is a hash of its topic and payload."""
        if message.is_retained:
            return self._is_known_retained(message, digest)
        if len(self._latest) >= _REMEMBERED:
            self._latest.clear()
        self._latest[hash(message.topic)] = digest
        # Where filters overlap, a broker may send a copy for each, one after the other.
        subscriptions = message.subscriptions
        if subscriptions and digest == self._previous and self._subscriptions.isdisjoint(subscriptions):
            self._subscriptions.update(subscriptions)
            return True
        self._previous, self._subscriptions = digest if subscriptions else None, set(subscriptions)
        return False

    def _is_known_retained(self, message: IncomingMessage, digest: int) -> bool:
        """Return whether a retained message has come before. A broker sends it again for every new subscription."""
        if digest in self._retained or self._latest.get(hash(message.topic)) == digest:
            return True
        if len(self._retained) >= _REMEMBERED:
            self._retained.clear()
        self._retained.add(digest)
        return False


class _PendingAck(NamedTuple):
    """An acknowledgement that is to be sent once the message with this `number` has been committed."""

    packet_id: int
    number: int
    digest: int


class _BacklogProbe:
    """Finds the end of what a broker had kept: retained messages, and those that a resumed session had queued.

    MQTT marks no such end. But a broker answers a ping only after it has sent what it could, and it holds more back
    only for lack of acknowledgements. So the end has come when all such messages have been acknowledged, and a ping
    after that is answered before another arrives.
    """

    def __init__(self) -> None:
        self.is_wanted = False
        self.end: int | None = None  # the number of the last such message, once that is known
        self._last = 0
        self._session_resumed = self._has_more_come = False
        self._ping: int | None = None

    def on_connected(self, *, session_resumed: bool) -> None:
        self._session_resumed, self._ping = session_resumed, None

    def on_message(self, number: int, *, is_retained: bool) -> None:
        if is_retained or self._session_resumed:
            self._last, self._has_more_come = number, True

    def go_on(self, client: LenientClient, first_unacknowledged: float) -> None:
        """Call it whenever something has come or has been acknowledged, once all subscriptions are confirmed."""
        if self._ping is not None and client.pings_answered >= self._ping:
            self._ping, self.end = None, None if self._has_more_come else self._last
        if self._ping is None and self.end is None and first_unacknowledged > self._last:
            self._ping, self._has_more_come = client.ping(), False


class MqttSubscriber(BrokerConnection):
    """Receives messages into a backlog, and acknowledges them in order of arrival once they are committed.

    Messages are counted at three stages, and committed <= taken <= received.

    A packet id is acknowledged only on the connection that delivered it. When a connection breaks, its messages stay in
    the backlog, and the broker sends the unacknowledged ones again. It cannot have reused their ids, so these
    duplicates are recognised by id and content, and are not passed on.
    """

    _keeps_session = True

    def __init__(self, options: MqttOptions, context: Context, filters: Sequence[str], *, has_read: bool) -> None:
        """`has_read` says that an earlier start of this run received messages, and so had subscribed."""
        super().__init__(options, context)
        self._filters = filters
        lasting = context.durable or options.client_id is not None
        self._session_seconds = options.session_seconds or (_SESSION_SECONDS if lasting else _SHORT_SESSION_SECONDS)
        self._had_session = has_read or context.resumed
        self._subscribed = has_read
        self._unanswered: dict[int | None, Sequence[str]] = {}  # the filters of each request, by its packet id
        self._checks_topics = options.client_id is not None  # a named session may have other programs' subscriptions
        self._gets_qos_0 = options.qos == 0
        self._is_behind = False
        self._duplicates = DuplicateFilter()
        self._burst: list[Received] = []
        self._burst_bytes = 0
        self._pending_acks: deque[_PendingAck] = deque()
        self._unacknowledged: dict[int, _PendingAck] = {}  # what earlier connections left pending, by packet id
        self._packets = self._received = 0
        # Shared with the instance's thread:
        self._backlog = MessageBacklog(context.scratch_directory)
        self._probe = _BacklogProbe()
        self._taken = self._committed = 0
        self._lost_sessions = self._dropped = 0

    def take(self, seconds: float) -> list[Received]:
        """Wait up to `seconds`, and return the oldest messages. This counts losses, so call it on the instance's
        thread.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._backlog or self._error, seconds)
            self._check()
            messages = self._backlog.take()
            self._taken += len(messages)
            lost_sessions, dropped, self._lost_sessions, self._dropped = self._lost_sessions, self._dropped, 0, 0
        if lost_sessions:
            self._context.count("lost_sessions", lost_sessions)
        if dropped:
            cause = "they came at QoS 0 while the source's backlog was full; pass qos=1, or make the flow faster"
            self._context.count_loss("dropped", self._step, cause, dropped)
        return messages

    def has_caught_up(self) -> bool:
        """Whether all that the broker had kept for the subscriptions has been taken."""
        if not self._probe.is_wanted:
            self._probe.is_wanted = True
            self._wake_thread()
        return (end := self._probe.end) is not None and self._taken >= end

    def acknowledge(self) -> None:
        with self._changed:
            self._committed = self._taken
        self._wake_thread()

    def close(self) -> None:
        super().close()
        with self._changed:
            self._backlog.close()

    def _has_room(self) -> bool:
        """At QoS 0, always read on: a message that is dropped here can be counted, unlike one that the broker drops."""
        return self._options.qos == 0 or not self._backlog.is_full()

    def _prepare(self, client: LenientClient, request: Any) -> None:
        request.SessionExpiryInterval, request.ReceiveMaximum = self._session_seconds, IN_FLIGHT
        client.receiver, client.on_subscribe = self._on_message, self._on_subscribe

    def _connected(self, client: Client, session_present: bool, properties: Any) -> None:
        if self._had_session:
            self._report_gap(session_present)
        if not session_present:
            self._unacknowledged.clear()
            self._subscribed = False
        self._had_session = True
        self._probe.on_connected(session_resumed=session_present)
        self._unanswered.clear()
        has_identifiers = bool(getattr(properties, "SubscriptionIdentifierAvailable", self._version5))
        self._subscribe(client, has_identifiers=has_identifiers)

    def _report_gap(self, session_present: bool) -> None:
        """Report what was lost while the source was disconnected. The broker does not say how many messages that is."""
        if not session_present:
            with self._changed:
                self._lost_sessions += 1
            self._context.report_problem(
                "dropped",
                f"{self._broker} has forgotten the session {self._client_id}, so what was published meanwhile is "
                f"lost; turn on the broker's persistence, or raise `session_seconds`",
            )
        elif self._gets_qos_0:
            self._context.report_problem(
                "dropped",
                f"what was sent at QoS 0 while the source was not connected to {self._broker} is lost; "
                f"publish and subscribe at QoS 1",
            )

    def _subscribe(self, client: Client, *, has_identifiers: bool) -> None:
        """Subscribe to the filters.

        Subscription identifiers reveal the copies that a broker sends for overlapping filters. If the broker does not
        support them, overlapping filters are merged into a wider one, and the topics are checked here.
        """
        wanted, qos = self._filters, self._options.qos
        filters = list(dict.fromkeys(wanted)) if has_identifiers else without_overlaps(wanted)
        self._checks_topics |= not set(filters) <= set(wanted)
        if not self._version5:
            if not self._subscribed:  # in 3.1.1, subscribing again repeats the retained messages
                self._unanswered[client.subscribe([(pattern, qos) for pattern in filters])[1]] = filters
            return
        skips = self._options.retained == "skip"
        handling = SubscribeOptions.RETAIN_DO_NOT_SEND if skips else SubscribeOptions.RETAIN_SEND_IF_NEW_SUB
        options = SubscribeOptions(qos, retainHandling=handling)
        for pattern in filters:
            request: Any = Properties(PacketTypes.SUBSCRIBE)  # type: ignore[no-untyped-call]
            # A shared subscription gets only some of the messages.
            if has_identifiers and not pattern.startswith("$share/"):
                request.SubscriptionIdentifier = 1 + zlib.crc32(pattern.encode()) % _MAX_SUBSCRIPTION_ID
            self._unanswered[client.subscribe([(pattern, options)], properties=request)[1]] = [pattern]

    def _on_subscribe(self, _: Client, __: Any, packet_id: int, reasons: list[ReasonCode], ___: Any) -> None:
        for pattern, reason in zip(self._unanswered.pop(packet_id, ()), reasons, strict=False):
            if reason.is_failure:
                fault = f"refused the subscription to {pattern!r}: {reason}; check `topic` and the user's rights"
            elif reason.value < self._options.qos:
                fault = f"grants only QoS 0 for {pattern!r}, so messages can be lost; pass qos=0 to accept that"
            else:
                continue
            self._fail(ConfigError(f"{self._step}: {self._broker} {fault}"))
            return
        if not self._unanswered:
            self._subscribed = True
            log.info("%s has subscribed to %s at %s", self._step, ", ".join(self._filters), self._broker)

    def _receive(self, client: LenientClient) -> None:
        client.read_ahead()
        for _ in range(_BURST):
            before = self._packets
            client.loop_read()
            if self._packets == before or self._burst_bytes >= TAKE_BYTES:
                break
        if self._burst:
            with self._changed:
                self._backlog.add(self._burst, self._burst_bytes)
                self._changed.notify_all()
            self._burst, self._burst_bytes = [], 0

    def _on_message(self, message: IncomingMessage) -> None:
        self._packets += 1
        if message.qos > 1:
            self._fail(
                ConfigError(
                    f"{self._step}: the session {self._client_id} at {self._broker} holds another program's "
                    f"subscription at QoS 2; give this source a `client_id` of its own"
                )
            )
            return
        digest = hash((message.topic, message.payload))
        earlier = self._unacknowledged.pop(message.packet_id, None)
        if earlier is not None and message.is_resent and earlier.digest == digest:
            self._pending_acks.append(earlier)
            self._probe.on_message(self._received, is_retained=True)
            return
        if self._is_wanted(message) and not self._duplicates.is_duplicate(message, digest):
            self._accept(message)
        self._probe.on_message(self._received, is_retained=message.is_retained)
        if message.qos:
            self._pending_acks.append(_PendingAck(message.packet_id, self._received, digest))
        else:
            self._gets_qos_0 = True

    def _is_wanted(self, message: IncomingMessage) -> bool:
        if message.is_retained and self._options.retained == "skip":
            return False
        return not self._checks_topics or any(may_match(p, message.topic) for p in self._filters)

    def _accept(self, message: IncomingMessage) -> None:
        if self._options.qos == message.qos == 0 and self._backlog.is_full():
            with self._changed:
                self._dropped += 1
            return
        self._received += 1
        self._burst.append((message.topic, message.payload, message.is_retained))
        self._burst_bytes += len(message.topic) + len(message.payload) + _MESSAGE_BYTES

    def _send(self, client: LenientClient) -> None:
        self._report_if_behind()
        for count in itertools.count(1):
            if not self._pending_acks or self._pending_acks[0].number > self._committed or client.socket() is None:
                break
            client.ack(self._pending_acks.popleft().packet_id, 1)
            if count % _BURST == 0:
                client.read_ahead()
        if self._probe.is_wanted and self._subscribed and not self._unanswered and client.socket() is not None:
            self._probe.go_on(client, self._pending_acks[0].number if self._pending_acks else math.inf)

    def _report_if_behind(self) -> None:
        """Report that the broker has had to queue messages. This is never cleared, as some may have been dropped."""
        if not self._is_behind and (len(self._pending_acks) >= IN_FLIGHT or not self._has_room()):
            self._is_behind = True
            self._context.report_problem(
                "overflowed",
                f"the flow fell so far behind that {self._broker} had to queue messages, and a broker drops what its "
                f"queue cannot hold; make the flow faster, or raise that limit (Mosquitto's `max_queued_messages`)",
            )

    def _disconnected(self) -> None:
        self._unacknowledged |= {ack.packet_id: ack for ack in self._pending_acks}
        self._pending_acks.clear()
