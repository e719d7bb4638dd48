"""A connection to an MQTT broker that reconnects whenever it breaks."""

import contextlib
import hashlib
import logging
import os
import random
import select
import socket
import ssl
import threading
import time
from typing import Any

from paho.mqtt.client import Client, ConnectFlags, DisconnectFlags, MQTTv5, MQTTv311
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from iceflow.io.mqtt.broker import MqttOptions
from iceflow.io.mqtt.client import LenientClient
from iceflow.model.errors import ConfigError, InputError
from iceflow.runtime.actors.actor import Context

log = logging.getLogger("iceflow")

_KEEPALIVE_SECONDS = 30
FIRST_PAUSE_SECONDS = 0.1  # the pause before reconnecting, which doubles with each attempt
_LONGEST_PAUSE_SECONDS = 10.0  # its limit; a connection that lasts this long also resets the pause
_DISCONNECT_SECONDS = 1.0

_BAD_VERSION, _BAD_CLIENT_ID = 0x84, 0x85
_BAD_LOGIN = (0x86, 0x87)
# Reason codes after which the same request may yet succeed: unspecified, unavailable, busy, shutting down, keep-alive
# missed, session taken over, too fast, over quota, administrative action, connecting too often, connected too long.
TRANSIENT_REASONS = (0x80, 0x88, 0x89, 0x8B, 0x8D, 0x8E, 0x96, 0x97, 0x98, 0x9F, 0xA0)


class BrokerConnection:
    """The base of the publisher and the subscriber. It keeps a connection to the broker, in a thread of its own.

    It retries after every failure that may be temporary. It speaks MQTT 5, and falls back to 3.1.1.

    Each connection has a new paho client, which only that thread uses, so no packet id outlives its connection. The
    lock `_changed` guards what subclasses share with the instance's thread.
    """

    _keeps_session = False

    def __init__(self, options: MqttOptions, context: Context) -> None:
        self._options = options
        self._broker = options.broker
        # The id stays the same across restarts of one instance. Every broker accepts 23 letters and digits.
        instance = repr((context.started_at, context.name, context.instance, options.topic))
        self._client_id = options.client_id or "iceflow" + hashlib.sha256(instance.encode()).hexdigest()[:16]
        self._context = context  # the connection's thread uses it only to report and clear problems
        self._step = context.name
        self._tls = options.broker.tls()
        self._changed = threading.Condition()
        self._error: Exception | None = None  # a failure that ends the retries, and is raised in the instance's thread
        self._retry_cause: str | None = None  # why the connection has to be made again
        self._version5 = True
        self._online = False
        self._reported: str | None = None  # the cause that the run's report shows at present
        self._pause = FIRST_PAUSE_SECONDS
        self._closing = threading.Event()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="iceflow-mqtt", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._wake_thread()
        self._thread.join(2 * _DISCONNECT_SECONDS)
        self._wakeup_writer.close()

    def _prepare(self, client: LenientClient, request: Properties) -> None:
        """Set the client's callbacks, and the properties of the CONNECT packet. Subclasses fill in these hooks."""

    def _connected(self, client: Client, session_present: bool, properties: Any) -> None:
        """Handle a successful login. `properties` are those of the broker's CONNACK packet, with its limits."""

    def _send(self, client: LenientClient) -> None:
        """Give the client all that is ready to be sent."""

    def _receive(self, client: LenientClient) -> None:
        """Process what has come from the broker."""
        client.loop_read()

    def _disconnected(self) -> None:
        """Prepare for the next connection, after this one has ended."""

    def _on_fatal_disconnect(self, reason: ReasonCode) -> None:
        """Handle a disconnection by the broker, for a reason that is not temporary."""
        self._fail(InputError(f"{self._broker} ended the connection: {reason}"))

    def _has_room(self) -> bool:
        """Return whether more may be read from the broker."""
        return True

    def _wake_thread(self) -> None:
        """Interrupt the wait of the connection's thread, so that it sees a change in the shared state."""
        with contextlib.suppress(OSError):  # enough wake-ups are pending, or the thread has ended
            self._wakeup_writer.send(b"\0")

    def _check(self) -> None:
        if self._error is not None:
            raise self._error

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            while not self._closing.is_set():
                if not self._has_room():
                    self._wakeup_reader.recv(4096)
                    continue
                began, version5 = time.monotonic(), self._version5
                self._run_connection()
                if self._error or self._closing.is_set():
                    return
                if version5 == self._version5:
                    if time.monotonic() - began > _LONGEST_PAUSE_SECONDS:
                        self._pause = FIRST_PAUSE_SECONDS
                    self._report_disconnected()
                    self._closing.wait(self._pause * random.uniform(0.5, 1))
                    self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        except Exception as error:
            self._fail(error)
        finally:
            self._wakeup_reader.close()

    def _report_disconnected(self) -> None:
        cause = self._retry_cause or "it closed the connection, as it does when it stops or another client uses this id"
        if cause != self._reported:
            self._context.clear_problem("disconnected")  # so that the new cause is logged too
            self._context.report_problem("disconnected", f"{self._step} waits for {self._broker}: {cause}")
            self._reported = cause

    def _run_connection(self) -> None:
        """Connect, and serve that one connection until it ends."""
        self._retry_cause = None
        try:
            client = self._connect()
        except ssl.SSLCertVerificationError as error:
            raise ConfigError(
                f"{self._step}: the certificate of {self._broker} is not trusted: {error.verify_message.rstrip('.')}; "
                f"{self._broker.certificate_advice(error.verify_code)}"
            ) from None
        except ssl.SSLError as error:
            self._retry_cause = f"TLS failed ({error.reason}); check that the port is the one for TLS"
        except OSError as error:
            self._retry_cause = error.strerror or str(error)
            if self._tls is not None and isinstance(error, ConnectionResetError):
                self._retry_cause += "; check that the port is the one for TLS"
        else:
            try:
                self._serve(client)
            finally:
                self._online = False
                self._disconnected()
                _disconnect(client, wait=self._closing.is_set())

    def _connect(self) -> LenientClient:
        broker, request = self._broker, Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        client = LenientClient(
            CallbackAPIVersion.VERSION2,
            self._client_id,
            clean_session=None if self._version5 else not self._keeps_session,
            protocol=MQTTv5 if self._version5 else MQTTv311,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_socket_open = lambda _, __, sock: _enable_tcp_option(sock, "TCP_NODELAY")
        if broker.user is not None:
            client.username_pw_set(broker.user, broker.password())
        if self._tls is not None:
            client.tls_set_context(self._tls)
        self._prepare(client, request)
        options: Any = {"clean_start": not self._keeps_session, "properties": request} if self._version5 else {}
        client.connect(broker.host, broker.port, _KEEPALIVE_SECONDS, **options)
        return client

    def _serve(self, client: LenientClient) -> None:
        while (sock := client.socket()) is not None and not (self._error or self._retry_cause):
            closing = self._closing.is_set()
            if self._online:
                self._send(client)
            if closing or client.socket() is None:
                return
            room = self._has_room()
            buffered = room and client.has_unparsed_input()
            poll = select.poll()
            poll.register(self._wakeup_reader, select.POLLIN)
            poll.register(sock, select.POLLIN * room | select.POLLOUT * client.want_write())
            events = dict(poll.poll(0 if buffered else 1000))
            if self._wakeup_reader.fileno() in events:
                self._wakeup_reader.recv(4096)
            if buffered or events.get(sock.fileno(), 0) & ~select.POLLOUT:
                self._receive(client)
                # A broker with Nagle's algorithm holds its next packets until the TCP acknowledgement.
                _enable_tcp_option(sock, "TCP_QUICKACK")
            if client.want_write():
                client.loop_write()
            client.loop_misc()

    def _on_connect(self, client: Client, _: Any, flags: ConnectFlags, reason: ReasonCode, properties: Any) -> None:
        if not reason.is_failure:
            if self._reported is not None:
                self._context.clear_problem("disconnected")
                log.warning("%s is connected to %s", self._step, self._broker)
            self._online, self._reported = True, None
            self._connected(client, flags.session_present, properties)
        elif reason.value == _BAD_VERSION and self._version5:
            self._version5 = False
        elif reason.value in TRANSIENT_REASONS:
            self._retry_cause = f"it answered '{reason}'"
        else:
            remedy = f"; {self._broker.login_advice()}" if reason.value in _BAD_LOGIN else ""
            if reason.value == _BAD_CLIENT_ID:
                remedy = "; give a `client_id` that it accepts"
            self._fail(ConfigError(f"{self._step}: {self._broker} refused the login: {reason}{remedy}"))

    def _on_disconnect(self, _: Client, __: Any, flags: DisconnectFlags, reason: ReasonCode, ___: Any) -> None:
        if self._retry_cause is not None:
            return
        if not flags.is_disconnect_packet_from_server:
            if reason == "Keep alive timeout":
                self._retry_cause = "it does not answer" if self._has_room() else "the flow took nothing for too long"
            elif not self._online:
                self._retry_cause = "it hung up before the login; check the port, mqtt:// or mqtts://, and `cert_file`"
        elif reason.is_failure and reason.value not in TRANSIENT_REASONS:
            self._on_fatal_disconnect(reason)
        else:
            self._retry_cause = f"it ended the connection with '{reason}'"


def _enable_tcp_option(sock: Any, option: str) -> None:
    with contextlib.suppress(OSError, AttributeError):  # it is closed, or this system lacks the option
        sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), 1)


def _disconnect(client: Client, *, wait: bool) -> None:
    """Send DISCONNECT and close the socket. With `wait`, first read until the broker has closed its end.

    Closing a socket that has unread input resets it, and the broker would miss the last acknowledgements.
    """
    if (sock := client.socket()) is None:
        return
    client.on_disconnect = client.on_publish = None
    with socket.socket(fileno=os.dup(sock.fileno())) as twin, contextlib.suppress(OSError):
        client.disconnect()
        deadline = time.monotonic() + _DISCONNECT_SECONDS
        while wait and (left := deadline - time.monotonic()) > 0:
            twin.settimeout(left)
            if not twin.recv(2**16):
                break
    sock.close()
