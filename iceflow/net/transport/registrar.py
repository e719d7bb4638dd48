"""Routes and strategy choices at the local forwarder, by NFD's management protocol.

Importing python-ndn's management models loads all of its cryptography, which would be a large part of a node's
start-up. So the three commands are encoded here, and tests hold them equal to those models.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from iceflow.model.errors import Malformed
from iceflow.net.clock import TimerHandle
from iceflow.net.packets.name import Name, generic, to_uri
from iceflow.net.packets.packet import NAME, Data
from iceflow.net.packets.tlv import elements, nni, read_nni, tlv
from iceflow.net.transport.commands import (
    CAPTURE,
    CHILD_INHERIT,
    CONTROL_PARAMETERS,
    CONTROL_RESPONSE,
    FLAGS,
    MANAGEMENT,
    STATUS_CODE,
    STATUS_TEXT,
    STRATEGIES,
    STRATEGY,
    CommandKey,
)
from iceflow.net.transport.endpoint import Endpoint, Failure, Pending

log = logging.getLogger("iceflow")

_REGISTER, _UNREGISTER, _SET_STRATEGY = "rib/register", "rib/unregister", "strategy-choice/set"
_RETRY_SECONDS = (0.005, 2.0)
_PATIENCE = 3  # failures of one command before it is reported


@dataclass(eq=False)
class _Command:
    verb: str
    prefix: Name
    fields: bytes = b""
    waiters: list[Callable[[], None]] = field(default_factory=list)
    failures: int = 0
    attempt: Pending | TimerHandle | None = None  # the Interest in flight, or the wait before the next

    def stop(self) -> None:
        if self.attempt is not None:
            self.attempt.cancel()
            self.attempt = None


class Registrar:
    """Keeps the forwarder's tables as they were asked for, through lost packets, refusals and reconnections.

    `on_done` runs once, when the forwarder first agrees. All commands are in flight together.

    Commands are signed with the endpoint's issued key, which a forwarder that checks signatures can be told to trust.
    But NFD also refuses a timestamp that is not later than the last one of the same key, even if it checks nothing
    else, and several processes may hold one key. So every second attempt is signed with a throwaway key, as are all
    those of a process without keys.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._routes: dict[Name, _Command] = {}
        self._strategies: dict[Name, _Command] = {}
        self._warned = ""  # the cause last reported; many commands tend to fail for one
        self._throwaway = CommandKey.throwaway(endpoint.random)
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
        self._throwaway = CommandKey.throwaway(self._endpoint.random)
        self._routes = {prefix: command for prefix, command in self._routes.items() if self._renew(command)}
        for command in (*self._strategies.values(), *self._routes.values()):
            self._send(command)

    @staticmethod
    def _renew(command: _Command) -> bool:
        """Whether a new connection, which has no routes, still needs the command."""
        command.stop()
        command.failures = 0
        return command.verb != _UNREGISTER

    def _send(self, command: _Command) -> None:
        command.stop()
        module, verb = command.verb.split("/")
        parameters = tlv(CONTROL_PARAMETERS, tlv(NAME, command.prefix) + command.fields)
        endpoint = self._endpoint
        key = endpoint.command_key if endpoint.command_key and command.failures % 2 == 0 else self._throwaway
        name, trailer = key.sign(
            MANAGEMENT + generic(module) + generic(verb) + generic(parameters),
            endpoint.clock.wall(),
            endpoint.random.randbytes(8),
        )
        command.attempt = endpoint.express(
            name,
            partial(self._on_data, command),
            partial(self._on_fail, command),
            must_be_fresh=True,
            trailer=trailer,
        )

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
        if code == 403:  # if the wall clock has stepped back, the old key's timestamps are ahead of it
            self._throwaway = CommandKey.throwaway(self._endpoint.random)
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
                "the forwarder has not accepted %s for %s: %s; still trying. %s",
                *(command.verb, to_uri(command.prefix), why, self._remedy()),
            )
        first, longest = _RETRY_SECONDS
        delay = min(first * 2 ** min(command.failures, 16), longest) * self._endpoint.random.uniform(0.5, 1.0)
        command.attempt = self._endpoint.clock.call_later(delay, partial(self._send, command))

    def _remedy(self) -> str:
        """NFD may also stay silent about a key that it does not know, while it tries to fetch the certificate."""
        trusting = "as a trust-anchor of rib.localhost_security in its nfd.conf"
        if key := self._endpoint.command_key:
            remedy = f"add the node.cert of this process's keys ({to_uri(key.name)}) {trusting}"
        else:
            remedy = f"this process needs --keys, and the node.cert of those keys must be added {trusting}"
        return f"It must be running on this host. If it checks who signs its commands, {remedy}"

    def _give_up(self, command: _Command, why: str) -> None:
        uri = to_uri(command.prefix)
        if command.verb == _SET_STRATEGY:
            log.warning(
                "the forwarder would not choose multicast for %s: %s; unless that is its strategy already, "
                "run `nfdc strategy set %s /localhost/nfd/strategy/multicast`, or give the node.cert of this "
                "process's keys the privilege strategy-choice in the authorizations of nfd.conf",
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
