"""Publishing to an MQTT broker. Each message is kept until the broker has acknowledged or refused it."""

from collections import deque
from typing import Any, NamedTuple

from paho.mqtt.client import Client
from paho.mqtt.reasoncodes import ReasonCode

from iceflow.io.host_flags import is_stopping
from iceflow.io.mqtt.broker import MqttOptions
from iceflow.io.mqtt.client import LenientClient
from iceflow.io.mqtt.connection import FIRST_PAUSE_SECONDS, TRANSIENT_REASONS, BrokerConnection
from iceflow.model.errors import InputError
from iceflow.runtime.actors.actor import Context

_IN_FLIGHT = 256  # the limit for unacknowledged messages, unless the broker asks for fewer
_IN_FLIGHT_MQTT_3 = 20  # the same for MQTT 3.1.1, in which a broker cannot state its limit
_HELD_BYTES = 4 * 2**20  # `put` waits while this much is unacknowledged
_MESSAGE_BYTES = 128  # what holding a message costs beyond its topic and payload
_STOP_POLL_SECONDS = 0.1
_HANG_UPS = 4  # a message counts as refused when the broker has hung up on it this many times in a row


class OutgoingMessage(NamedTuple):
    """A message to publish."""

    topic: str
    payload: bytes
    record: Any  # the record that it was made from, which is rejected if the broker refuses the message


class MqttPublisher(BrokerConnection):
    """Publishes messages in order. After a broken connection it starts again at the first unacknowledged one.

    It needs no session at the broker. At QoS 0, a message counts as acknowledged once the socket has taken it.

    Some brokers refuse a message by hanging up. So the messages that a connection left unanswered are sent again one at
    a time, which shows whether one of them is the cause.
    """

    def __init__(self, options: MqttOptions, context: Context) -> None:
        super().__init__(options, context)
        self._window = 0
        self._largest: int | None = None
        self._sent: dict[int, OutgoingMessage] = {}  # on this connection, by packet id
        self._has_sent = False  # on this connection
        self._answers: list[tuple[int, ReasonCode]] = []
        self._send_singly = 0  # how many of the next messages are sent one at a time
        self._hang_ups = 0  # how often the broker has hung up on the first of those
        self._disconnect_reason: str | None = None  # the reason that the broker gave for ending this connection
        # Shared with the instance's thread:
        self._waiting: deque[OutgoingMessage] = deque()
        self._held_bytes = 0
        self._refused: list[tuple[Any, InputError]] = []

    def put(self, topic: str, payload: bytes, record: Any) -> None:
        message = OutgoingMessage(topic, payload, record)
        with self._changed:
            if self._held_bytes >= _HELD_BYTES:
                self._wait_until_below(_HELD_BYTES)
            self._check()
            self._held_bytes += _cost(message)
            self._waiting.append(message)
            if len(self._waiting) == 1:
                self._wake_thread()

    def drain(self) -> None:
        """Wait until the broker has acknowledged or refused every message."""
        with self._changed:
            self._wait_until_below(1)
            self._check()
        self.reject_refused()

    def reject_refused(self) -> None:
        """Reject the records that the broker will not take. Call this on the instance's thread."""
        with self._changed:
            refused, self._refused = self._refused, []
        for record, error in refused:
            self._context.reject(record, error)

    def _wait_until_below(self, held_bytes: int) -> None:
        """Wait until fewer bytes are held.

        A node that is stopping waits only while the broker is connected, since its answers avoid duplicates later.
        """
        while not self._changed.wait_for(lambda: self._held_bytes < held_bytes or self._error, _STOP_POLL_SECONDS):
            if is_stopping() and not self._online:
                raise InputError(f"{self._step} was stopped while it waited for {self._broker}")

    def _prepare(self, client: LenientClient, request: Any) -> None:
        client.max_inflight_messages = 0
        client.on_publish = lambda _, __, packet_id, reason, ___: self._answers.append((packet_id, reason))

    def _connected(self, client: Client, session_present: bool, properties: Any) -> None:
        asked = getattr(properties, "ReceiveMaximum", _IN_FLIGHT) if self._version5 else _IN_FLIGHT_MQTT_3
        self._window = min(asked, _IN_FLIGHT)
        self._largest = getattr(properties, "MaximumPacketSize", None)
        if getattr(properties, "MaximumQoS", 1) < self._options.qos:
            self._fail(InputError(f"{self._broker} takes only QoS 0, so messages can be lost; pass qos=0 to accept it"))
        if self._options.retain and not getattr(properties, "RetainAvailable", True):
            self._fail(InputError(f"{self._broker} retains no messages; leave out `retain=True`"))

    def _send(self, client: Client) -> None:
        self._process_answers()
        while client.socket() is not None and not (self._error or self._retry_cause):
            with self._changed:
                if not self._waiting or len(self._sent) >= (1 if self._send_singly else self._window):
                    return
                message = self._waiting.popleft()
            if self._largest and self._packet_bytes(message) > self._largest:
                self._finish(
                    message,
                    f"a payload of {len(message.payload)} bytes for {message.topic!r} is too large for "
                    f"{self._broker}, which takes packets of {self._largest} bytes; send less, or raise the "
                    f"broker's limit",
                )
                continue
            self._has_sent = True
            packet_id = client.publish(message.topic, message.payload, self._options.qos, self._options.retain).mid
            self._sent[packet_id] = message
            self._process_answers()

    def _packet_bytes(self, message: OutgoingMessage) -> int:
        """Return the size of an MQTT 5 packet: its type, length, topic, packet id, empty properties and payload."""
        rest = 2 + len(message.topic.encode()) + 2 * self._options.qos + 1 + len(message.payload)
        return 1 + (rest.bit_length() + 6) // 7 + rest

    def _process_answers(self) -> None:
        answers, self._answers = self._answers, []
        for packet_id, reason in answers:
            if not reason.is_failure:
                self._finish(self._sent.pop(packet_id))
            elif reason.value in TRANSIENT_REASONS:
                self._retry_cause = f"it answered a message with '{reason}'"
            else:
                message = self._sent.pop(packet_id)
                self._finish(message, self._refusal(message, str(reason)))

    def _refusal(self, message: OutgoingMessage, reason: str) -> str:
        return (
            f"{self._broker} refused a message for {message.topic!r}: {reason}; check the topic, the user's rights, "
            f"and that the broker takes a payload of {len(message.payload)} bytes"
        )

    def _finish(self, message: OutgoingMessage, refusal: str | None = None) -> None:
        """Release a message that the broker has acknowledged, or has refused with the cause `refusal`."""
        self._send_singly, self._hang_ups = max(0, self._send_singly - 1), 0
        with self._changed:
            if refusal is not None:
                self._refused.append((message.record, InputError(refusal)))
            self._held_bytes -= _cost(message)
            if not self._held_bytes or self._held_bytes < _HELD_BYTES <= self._held_bytes + _cost(message):
                self._changed.notify_all()

    def _on_fatal_disconnect(self, reason: ReasonCode) -> None:
        if self._sent:
            self._disconnect_reason = str(reason)
        else:
            super()._on_fatal_disconnect(reason)

    def _disconnected(self) -> None:
        self._process_answers()
        if self._options.qos == 0 and self._has_sent and not self._closing.is_set():
            self._context.report_problem(
                "dropped",
                f"the connection to {self._broker} broke, and messages that were under way at QoS 0 may be lost; "
                f"pass qos=1",
            )
        if self._sent and self._retry_cause is None:
            self._find_cause()
        with self._changed:
            self._waiting.extendleft(reversed(self._sent.values()))
        self._sent.clear()
        self._has_sent, self._disconnect_reason = False, None

    def _find_cause(self) -> None:
        """Handle a hang-up with messages unanswered: send them singly, and refuse one that keeps causing hang-ups."""
        self._retry_cause = "it closed the connection with messages unanswered"
        if not self._send_singly:
            self._send_singly = len(self._sent)
            return
        self._hang_ups += 1
        if self._disconnect_reason or self._hang_ups >= _HANG_UPS:
            _, message = self._sent.popitem()
            self._finish(
                message, self._refusal(message, self._disconnect_reason or "it hangs up whenever that is sent")
            )
            self._pause = FIRST_PAUSE_SECONDS  # the message was at fault and not the broker, so reconnect quickly


def _cost(message: OutgoingMessage) -> int:
    return len(message.topic) + len(message.payload) + _MESSAGE_BYTES
