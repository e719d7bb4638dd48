"""A connection to an MQTT broker that is made again whenever it breaks."""

import contextlib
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

from iceflow.io.mqtt.broker import Broker
from iceflow.io.mqtt.client import LenientClient
from iceflow.model.errors import ConfigError, InputError
from iceflow.runtime.actors.actor import Context

log = logging.getLogger("iceflow")

_KEEPALIVE_SECONDS = 30
FIRST_PAUSE_SECONDS = 0.1  # doubles with each attempt,
_LONGEST_PAUSE_SECONDS = 10.0  # up to this, and starts again after a connection that lasted as long
_GOODBYE_SECONDS = 1.0

_BAD_VERSION, _BAD_CLIENT_ID = 0x84, 0x85
_BAD_LOGIN = (0x86, 0x87)
# Reason codes after which the same request may yet succeed: unspecified, unavailable, busy, shutting down, keep-alive
# missed, session taken over, too fast, over quota, administrative action, connecting too often, connected too long.
PASSING = (0x80, 0x88, 0x89, 0x8B, 0x8D, 0x8E, 0x96, 0x97, 0x98, 0x9F, 0xA0)


class Link:
    """Keeps a connection in a thread of its own, and waits out all that may pass. Speaks MQTT 5, or else 3.1.1.

    Each connection has a new paho client, which only that thread touches, so no packet id outlives its connection.
    What subclasses share with the instance's thread is guarded by `_changed`.
    """

    _keeps_session = False

    def __init__(self, broker: Broker, client_id: str, context: Context) -> None:
        self._broker = broker
        self._client_id = client_id
        self._context = context  # the link's thread uses it only to report and clear problems
        self._step = context.name
        self._tls = broker.tls()
        self._changed = threading.Condition()
        self._error: Exception | None = None  # final
        self._trouble: str | None = None  # why the connection has to be made again
        self._version5 = True
        self._online = False
        self._reported: str | None = None  # the trouble that is in the report
        self._pause = FIRST_PAUSE_SECONDS
        self._closing = threading.Event()
        self._bell, self._rope = socket.socketpair()
        self._rope.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="iceflow-mqtt", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._ring()
        self._thread.join(2 * _GOODBYE_SECONDS)
        self._rope.close()

    def _prepare(self, client: LenientClient, request: Properties) -> None:
        """Set callbacks, and the properties of CONNECT."""
        raise NotImplementedError

    def _connected(self, client: Client, session_present: bool, offer: Any) -> None:
        raise NotImplementedError

    def _send(self, client: LenientClient) -> None:
        raise NotImplementedError

    def _receive(self, client: LenientClient) -> None:
        raise NotImplementedError

    def _disconnected(self) -> None:
        raise NotImplementedError

    def _objected(self, reason: ReasonCode) -> None:
        """The broker has ended the connection, for a reason that will not pass by itself."""
        self._fail(InputError(f"{self._broker} ended the connection: {reason}"))

    def _has_room(self) -> bool:
        return True

    def _ring(self) -> None:
        """Have the link's thread look again."""
        with contextlib.suppress(OSError):  # it has been rung already, or has ended
            self._rope.send(b"\0")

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
                    self._bell.recv(4096)
                    continue
                began, version5 = time.monotonic(), self._version5
                self._converse()
                if self._error or self._closing.is_set():
                    return
                if version5 == self._version5:
                    if time.monotonic() - began > _LONGEST_PAUSE_SECONDS:
                        self._pause = FIRST_PAUSE_SECONDS
                    self._report_trouble()
                    self._closing.wait(self._pause * random.uniform(0.5, 1))
                    self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        except Exception as error:
            self._fail(error)
        finally:
            self._bell.close()

    def _report_trouble(self) -> None:
        trouble = self._trouble or "it closed the connection, as it does when it stops or another client uses this id"
        if trouble != self._reported:
            self._context.clear_problem("disconnected")  # so that the new cause is logged too
            self._context.report_problem("disconnected", f"{self._step} waits for {self._broker}: {trouble}")
            self._reported = trouble

    def _converse(self) -> None:
        """One connection, from its start to its end."""
        self._trouble = None
        try:
            client = self._connect()
        except ssl.SSLCertVerificationError as error:
            raise ConfigError(
                f"{self._step}: the certificate of {self._broker} is not trusted: {error.verify_message.rstrip('.')}; "
                f"{self._broker.certificate_advice(error.verify_code)}"
            ) from None
        except ssl.SSLError as error:
            self._trouble = f"TLS failed ({error.reason}); check that the port is the one for TLS"
        except OSError as error:
            self._trouble = error.strerror or str(error)
            if self._tls is not None and isinstance(error, ConnectionResetError):
                self._trouble += "; check that the port is the one for TLS"
        else:
            try:
                self._serve(client)
            finally:
                self._online = False
                self._disconnected()
                _hang_up(client, patient=self._closing.is_set())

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
        client.on_socket_open = lambda _, __, sock: _hurry(sock, "TCP_NODELAY")
        if broker.user is not None:
            client.username_pw_set(broker.user, broker.password())
        if self._tls is not None:
            client.tls_set_context(self._tls)
        self._prepare(client, request)
        options: Any = {"clean_start": not self._keeps_session, "properties": request} if self._version5 else {}
        client.connect(broker.host, broker.port, _KEEPALIVE_SECONDS, **options)
        return client

    def _serve(self, client: LenientClient) -> None:
        while (sock := client.socket()) is not None and not (self._error or self._trouble):
            closing = self._closing.is_set()
            if self._online:
                self._send(client)
            if closing or client.socket() is None:
                return
            room = self._has_room()
            buffered = room and client.has_unparsed_input()
            poll = select.poll()
            poll.register(self._bell, select.POLLIN)
            poll.register(sock, select.POLLIN * room | select.POLLOUT * client.want_write())
            events = dict(poll.poll(0 if buffered else 1000))
            if self._bell.fileno() in events:
                self._bell.recv(4096)
            if buffered or events.get(sock.fileno(), 0) & ~select.POLLOUT:
                self._receive(client)
                _hurry(sock, "TCP_QUICKACK")  # a broker that uses Nagle's algorithm holds its next packets until then
            if client.want_write():
                client.loop_write()
            client.loop_misc()

    def _on_connect(self, client: Client, _: Any, flags: ConnectFlags, reason: ReasonCode, offer: Any) -> None:
        if not reason.is_failure:
            if self._reported is not None:
                self._context.clear_problem("disconnected")
                log.warning("%s is connected to %s", self._step, self._broker)
            self._online, self._reported = True, None
            self._connected(client, flags.session_present, offer)
        elif reason.value == _BAD_VERSION and self._version5:
            self._version5 = False
        elif reason.value in PASSING:
            self._trouble = f"it answered '{reason}'"
        else:
            remedy = f"; {self._broker.login_advice()}" if reason.value in _BAD_LOGIN else ""
            if reason.value == _BAD_CLIENT_ID:
                remedy = "; give a `client_id` that it accepts"
            self._fail(ConfigError(f"{self._step}: {self._broker} refused the login: {reason}{remedy}"))

    def _on_disconnect(self, _: Client, __: Any, flags: DisconnectFlags, reason: ReasonCode, ___: Any) -> None:
        if self._trouble is not None:
            return
        if not flags.is_disconnect_packet_from_server:
            if reason == "Keep alive timeout":
                self._trouble = "it does not answer" if self._has_room() else "the flow took nothing for too long"
            elif not self._online:
                self._trouble = "it hung up before the login; check the port, mqtt:// or mqtts://, and `cert_file`"
        elif reason.is_failure and reason.value not in PASSING:
            self._objected(reason)
        else:
            self._trouble = f"it ended the connection with '{reason}'"


def _hurry(sock: Any, option: str) -> None:
    with contextlib.suppress(OSError, AttributeError):  # it is closed, or this system lacks the option
        sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), 1)


def _hang_up(client: Client, *, patient: bool) -> None:
    """Closing a socket with unread input resets it, and the broker would miss the last acknowledgements."""
    if (sock := client.socket()) is None:
        return
    client.on_disconnect = client.on_publish = None
    with socket.socket(fileno=os.dup(sock.fileno())) as twin, contextlib.suppress(OSError):
        client.disconnect()
        deadline = time.monotonic() + _GOODBYE_SECONDS
        while patient and (left := deadline - time.monotonic()) > 0:
            twin.settimeout(left)
            if not twin.recv(2**16):
                break
    sock.close()
