"""Routes and strategy choices at the local forwarder, by NFD's management protocol.

Importing python-ndn's management models loads all of its cryptography, which would be a large part of a node's
start-up. So the three commands are encoded here, and tests hold them equal to those models.
"""

import hmac
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256

from iceflow.model.errors import Malformed
from iceflow.net.clock import Timer
from iceflow.net.endpoint import Endpoint, Failure, Pending
from iceflow.net.name import PARAMETERS_DIGEST, Name, generic, to_uri
from iceflow.net.packet import NAME, Data
from iceflow.net.tlv import elements, nni, read_nni, tlv

log = logging.getLogger("iceflow")

MANAGEMENT = generic("localhost") + generic("nfd")
STRATEGIES = MANAGEMENT + generic("strategy")
CONTROL_RESPONSE, STATUS_CODE, STATUS_TEXT, CONTROL_PARAMETERS, STRATEGY, FLAGS = 101, 102, 103, 104, 107, 108
CHILD_INHERIT, CAPTURE = 1, 2

_REGISTER, _UNREGISTER, _SET_STRATEGY = "rib/register", "rib/unregister", "strategy-choice/set"
_SIGNATURE_TYPE, _KEY_LOCATOR, _PARAMETERS, _NONCE, _TIME, _INFO, _VALUE = 27, 28, 36, 38, 40, 44, 46
_HMAC_WITH_SHA256 = 4
_RETRY_SECONDS = (0.005, 2.0)
_PATIENCE = 3  # failures of one command before it is reported


@dataclass(eq=False)
class _Command:
    verb: str
    prefix: Name
    fields: bytes = b""
    waiters: list[Callable[[], None]] = field(default_factory=list)
    failures: int = 0
    attempt: Pending | Timer | None = None  # the Interest in flight, or the wait before the next

    def stop(self) -> None:
        if self.attempt is not None:
            self.attempt.cancel()
            self.attempt = None


class Registrar:
    """Keeps the forwarder's tables as they were asked for, through lost packets, refusals and reconnections.

    `on_done` runs once, when the forwarder first agrees. All commands are in flight together.

    NFD refuses a command whose timestamp is not later than the last one of the same key, and takes all digest
    signers of a host for one key. Each connection therefore signs with a throwaway key of its own.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._routes: dict[Name, _Command] = {}
        self._strategies: dict[Name, _Command] = {}
        self._warned = ""  # the cause last reported; many commands tend to fail for one
        self._new_key()
        endpoint.on_up(self._repeat)

    def register(self, prefix: Name, on_done: Callable[[], None] | None = None, *, capture: bool = False) -> None:
        """`capture` hides the routes of shorter prefixes from the names under this one."""
        flags = tlv(FLAGS, nni(CHILD_INHERIT | CAPTURE if capture else CHILD_INHERIT))
        self._want(self._routes, _Command(_REGISTER, prefix, flags), on_done)

    def unregister(self, prefix: Name) -> None:
        """Withdraw the route. An `on_done` that still awaits its registration is never called."""
        if prefix in self._routes:
            self._want(self._routes, _Command(_UNREGISTER, prefix), None)

    def multicast(self, prefix: Name, on_done: Callable[[], None] | None = None) -> None:
        """Choose the multicast strategy. A refusal is logged and counts as done: the operator may have chosen it."""
        strategy = tlv(STRATEGY, tlv(NAME, STRATEGIES + generic("multicast")))
        self._want(self._strategies, _Command(_SET_STRATEGY, prefix, strategy), on_done)

    def close(self) -> None:
        """Stop retrying. Routes last until the face closes."""
        for table in (self._routes, self._strategies):
            for command in table.values():
                command.stop()
            table.clear()

    def _want(self, table: dict[Name, _Command], command: _Command, on_done: Callable[[], None] | None) -> None:
        if (old := table.get(command.prefix)) is not None:
            old.stop()
            if old.verb == command.verb:
                command.waiters = old.waiters
        if on_done is not None:
            command.waiters.append(on_done)
        table[command.prefix] = command
        if self._endpoint.connected:
            self._send(command)

    def _repeat(self) -> None:
        self._new_key()
        self._routes = {prefix: command for prefix, command in self._routes.items() if self._renew(command)}
        for command in (*self._strategies.values(), *self._routes.values()):
            self._send(command)

    @staticmethod
    def _renew(command: _Command) -> bool:
        """Whether a new connection, which has no routes, still needs the command."""
        command.stop()
        command.failures = 0
        return command.verb != _UNREGISTER

    def _new_key(self) -> None:
        random = self._endpoint.random
        self._key_name = generic("localhost") + generic("iceflow") + generic("KEY") + generic(random.randbytes(8))
        self._key = random.randbytes(32)
        self._stamp_ms = 0

    def _send(self, command: _Command) -> None:
        command.stop()
        module, verb = command.verb.split("/")
        parameters = tlv(CONTROL_PARAMETERS, tlv(NAME, command.prefix) + command.fields)
        name, trailer = self._sign(MANAGEMENT + generic(module) + generic(verb) + generic(parameters))
        command.attempt = self._endpoint.express(
            name,
            partial(self._on_data, command),
            partial(self._on_fail, command),
            must_be_fresh=True,
            trailer=trailer,
        )

    def _sign(self, name: Name) -> tuple[Name, bytes]:
        """The name and trailer of a signed Interest, packet format 0.3."""
        self._stamp_ms = max(self._stamp_ms + 1, int(self._endpoint.clock.wall() * 1000))
        info = tlv(_SIGNATURE_TYPE, nni(_HMAC_WITH_SHA256)) + tlv(_KEY_LOCATOR, tlv(NAME, self._key_name))
        info += tlv(_NONCE, self._endpoint.random.randbytes(8)) + tlv(_TIME, nni(self._stamp_ms))
        trailer = tlv(_PARAMETERS, b"") + tlv(_INFO, info)
        trailer += tlv(_VALUE, hmac.digest(self._key, name + trailer, "sha256"))
        return name + tlv(PARAMETERS_DIGEST, sha256(trailer).digest()), trailer

    def _on_data(self, command: _Command, data: Data) -> None:
        try:
            response = dict(elements(dict(elements(data.content)).get(CONTROL_RESPONSE, b"")))
            code = read_nni(response.get(STATUS_CODE, b""))
        except Malformed:
            self._failed(command, "its answer is not a ControlResponse")
            return
        if code == 200:
            if command.failures >= _PATIENCE:
                log.info("the forwarder has now accepted %s for %s", command.verb, to_uri(command.prefix))
                self._warned = ""
            self._finish(command)
            return
        if code == 403:
            self._new_key()  # if the wall clock has stepped back, the old key's timestamps are ahead of it
        text = response.get(STATUS_TEXT, b"")[:200].decode(errors="replace")
        self._failed(command, f"it answered {code} {text}")

    def _on_fail(self, command: _Command, why: Failure) -> None:
        if why == "timeout":
            self._failed(command, "it does not answer", refused=False)
        else:
            self._failed(command, f"it answered with a Nack ({why})")

    def _failed(self, command: _Command, why: str, *, refused: bool = True) -> None:
        command.failures += 1
        if refused and command.failures >= _PATIENCE and command.verb != _REGISTER:
            self._give_up(command, why)
            return
        if command.failures == _PATIENCE and why != self._warned:
            self._warned = why
            log.warning(
                "the forwarder has not accepted %s for %s: %s; still trying. It must be running on this host "
                "and allow its local applications that command",
                *(command.verb, to_uri(command.prefix), why),
            )
        first, longest = _RETRY_SECONDS
        delay = min(first * 2 ** min(command.failures, 16), longest) * self._endpoint.random.uniform(0.5, 1.0)
        command.attempt = self._endpoint.clock.call_later(delay, partial(self._send, command))

    def _give_up(self, command: _Command, why: str) -> None:
        uri = to_uri(command.prefix)
        if command.verb == _SET_STRATEGY:
            log.warning(
                "the forwarder would not choose multicast for %s: %s; unless that is its strategy already, "
                "run `nfdc strategy set %s /localhost/nfd/strategy/multicast`",
                *(uri, why, uri),
            )
        else:
            log.warning("the forwarder would not unregister %s: %s; the route goes when this process ends", uri, why)
        self._finish(command)

    def _finish(self, command: _Command) -> None:
        command.failures = 0
        if command.verb == _UNREGISTER:
            del self._routes[command.prefix]
        waiters, command.waiters = command.waiters, []
        for on_done in waiters:
            on_done()
