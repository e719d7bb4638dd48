"""Receiving from an MQTT broker, which hears of a message only once that has been committed."""

import itertools
import logging
import zlib
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from paho.mqtt.client import Client
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from iceflow.io.mqtt.backlog import TAKE_BYTES, Backlog, Received
from iceflow.io.mqtt.broker import Broker
from iceflow.io.mqtt.client import LenientClient, Message
from iceflow.io.mqtt.connection import Link
from iceflow.io.mqtt.repeats import Repeats
from iceflow.io.mqtt.topics import may_match, without_overlaps
from iceflow.model.errors import ConfigError
from iceflow.runtime.actors.actor import Context

log = logging.getLogger("iceflow")

# What an MQTT 5 broker is asked to send before it waits for acknowledgements. This is the most that one can ask for,
# because a broker queues only so many more, and drops the rest.
IN_FLIGHT = 65_535
_MESSAGE_BYTES = 256  # what holding a message costs beyond its topic and payload
_BURST = 256  # messages that are read before the instance is told of them
_MAX_SUBSCRIPTION_ID = 2**28 - 1


class Subscription(NamedTuple):
    filters: Sequence[str]
    qos: int
    session_seconds: int
    wants_retained: bool
    may_hold_others: bool  # the session may have subscriptions that another run or program made


class _Debt(NamedTuple):
    """An acknowledgement that is due once the `number`th message has been committed."""

    packet_id: int
    number: int
    digest: int


class Subscriber(Link):
    """committed <= taken <= received, and acknowledgements go out in the order in which messages came.

    A packet id is acknowledged only on the connection that delivered it. When a connection breaks, its messages stay
    here, and the broker sends those that it still has again. It cannot have reused an id that was never acknowledged,
    so these repeats are known by their id and content, and are not passed on.
    """

    _keeps_session = True

    def __init__(
        self, broker: Broker, client_id: str, context: Context, subscription: Subscription, *, has_read: bool
    ) -> None:
        """`has_read` says that an earlier start of this run received messages, and so had subscribed."""
        super().__init__(broker, client_id, context)
        self._subscription = subscription
        self._had_session = has_read or context.resumed
        self._subscribed = has_read
        self._unanswered: dict[int | None, Sequence[str]] = {}  # the filters of each request, by its packet id
        self._checks_topics = subscription.may_hold_others
        self._gets_qos_0 = subscription.qos == 0
        self._is_behind = False
        self._repeats = Repeats()
        self._burst: list[Received] = []
        self._burst_bytes = 0
        self._debts: deque[_Debt] = deque()
        self._unpaid: dict[int, _Debt] = {}  # of earlier connections in this session, by packet id
        self._packets = self._received = 0
        # Shared with the instance's thread:
        self._backlog = Backlog(context.directory)
        self._taken = self._committed = 0
        self._lost_sessions = self._dropped = 0

    def take(self, seconds: float) -> list[Received]:
        """Return the oldest messages that have come. Call it on the instance's thread, where it also counts losses."""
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

    def acknowledge(self) -> None:
        with self._changed:
            self._committed = self._taken
        self._ring()

    def close(self) -> None:
        super().close()
        with self._changed:
            self._backlog.close()

    def _has_room(self) -> bool:
        """At QoS 0 there is always room, since a message that is dropped here can at least be counted."""
        return self._subscription.qos == 0 or not self._backlog.is_full()

    def _prepare(self, client: LenientClient, request: Any) -> None:
        request.SessionExpiryInterval, request.ReceiveMaximum = self._subscription.session_seconds, IN_FLIGHT
        client.receiver, client.on_subscribe = self._on_message, self._on_subscribe

    def _connected(self, client: Client, session_present: bool, offer: Any) -> None:
        if self._had_session:
            self._report_gap(session_present)
        if not session_present:
            self._unpaid.clear()
            self._subscribed = False
        self._had_session = True
        self._unanswered.clear()
        self._subscribe(client, has_identifiers=bool(getattr(offer, "SubscriptionIdentifierAvailable", self._version5)))

    def _report_gap(self, session_present: bool) -> None:
        """A broker does not say how many messages a client missed, so these losses have no count."""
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
        """Identifiers show which messages are copies for overlapping filters. Without them, no two may overlap."""
        wanted = self._subscription
        filters = list(dict.fromkeys(wanted.filters)) if has_identifiers else without_overlaps(wanted.filters)
        self._checks_topics |= not set(filters) <= set(wanted.filters)
        if not self._version5:
            if not self._subscribed:  # in 3.1.1, subscribing again repeats the retained messages
                self._unanswered[client.subscribe([(pattern, wanted.qos) for pattern in filters])[1]] = filters
            return
        handling = SubscribeOptions.RETAIN_SEND_IF_NEW_SUB
        options = SubscribeOptions(
            wanted.qos, retainHandling=handling if wanted.wants_retained else SubscribeOptions.RETAIN_DO_NOT_SEND
        )
        for pattern in filters:
            request: Any = Properties(PacketTypes.SUBSCRIBE)  # type: ignore[no-untyped-call]
            if has_identifiers and not pattern.startswith("$share/"):  # which gets only some of the messages
                request.SubscriptionIdentifier = 1 + zlib.crc32(pattern.encode()) % _MAX_SUBSCRIPTION_ID
            self._unanswered[client.subscribe([(pattern, options)], properties=request)[1]] = [pattern]

    def _on_subscribe(self, _: Client, __: Any, packet_id: int, reasons: list[ReasonCode], ___: Any) -> None:
        for pattern, reason in zip(self._unanswered.pop(packet_id, ()), reasons, strict=False):
            if reason.is_failure:
                fault = f"refused the subscription to {pattern!r}: {reason}; check `topic` and the user's rights"
            elif reason.value < self._subscription.qos:
                fault = f"grants only QoS 0 for {pattern!r}, so messages can be lost; pass qos=0 to accept that"
            else:
                continue
            self._fail(ConfigError(f"{self._step}: {self._broker} {fault}"))
            return
        if not self._unanswered:
            self._subscribed = True
            log.info("%s has subscribed to %s at %s", self._step, ", ".join(self._subscription.filters), self._broker)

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

    def _on_message(self, message: Message) -> None:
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
        earlier = self._unpaid.pop(message.packet_id, None)
        if earlier is not None and message.is_resent and earlier.digest == digest:
            self._debts.append(earlier)
            return
        if self._is_wanted(message) and not self._repeats.is_repeat(message, digest):
            self._accept(message)
        if message.qos:
            self._debts.append(_Debt(message.packet_id, self._received, digest))
        else:
            self._gets_qos_0 = True

    def _is_wanted(self, message: Message) -> bool:
        if message.is_retained and not self._subscription.wants_retained:
            return False
        return not self._checks_topics or any(may_match(p, message.topic) for p in self._subscription.filters)

    def _accept(self, message: Message) -> None:
        if self._subscription.qos == message.qos == 0 and self._backlog.is_full():
            with self._changed:
                self._dropped += 1
            return
        self._received += 1
        self._burst.append((message.topic, message.payload, message.is_retained))
        self._burst_bytes += len(message.topic) + len(message.payload) + _MESSAGE_BYTES

    def _send(self, client: LenientClient) -> None:
        self._report_if_behind()
        for count in itertools.count(1):
            if not self._debts or self._debts[0].number > self._committed or client.socket() is None:
                return
            client.ack(self._debts.popleft().packet_id, 1)
            if count % _BURST == 0:
                client.read_ahead()

    def _report_if_behind(self) -> None:
        """The report stays, since nothing will show whether the broker has dropped messages."""
        if not self._is_behind and (len(self._debts) >= IN_FLIGHT or not self._has_room()):
            self._is_behind = True
            self._context.report_problem(
                "overflowed",
                f"the flow fell so far behind that {self._broker} had to queue messages, and a broker drops what its "
                f"queue cannot hold; make the flow faster, or raise that limit (Mosquitto's `max_queued_messages`)",
            )

    def _disconnected(self) -> None:
        self._unpaid |= {debt.packet_id: debt for debt in self._debts}
        self._debts.clear()
