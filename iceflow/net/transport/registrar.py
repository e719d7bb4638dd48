"""Registers prefixes and chooses strategies at the local forwarder, with NFD's management protocol.

The three commands are encoded here because python-ndn's management models import all of its cryptography, which would
take a large part of a node's start-up. Tests ensure that the encoding agrees with those models.
"""

import logging
from collections.abc import Callable
from functools import partial

import msgspec

from iceflow.model.errors import Malformed
from iceflow.net.clock import TimerHandle
from iceflow.net.packets.name import Name, generic, to_uri
from iceflow.net.packets.packet import NAME, Data
from iceflow.net.packets.tlv import elements, nni, read_nni, tlv
from iceflow.net.transport import commands
from iceflow.net.transport.commands import CommandKey
from iceflow.net.transport.endpoint import Endpoint, Failure, Pending

log = logging.getLogger("iceflow")

_REGISTER, _UNREGISTER, _SET_STRATEGY = "rib/register", "rib/unregister", "strategy-choice/set"
_RETRY_SECONDS = (0.005, 2.0)  # the first and the longest pause
_FAILURES_TO_REPORT = 3  # a command is reported when it has failed this often


class _ForwarderCommand(msgspec.Struct, eq=False):
    """The latest command for one prefix, and the state of the attempts to get it accepted."""

    verb: str
    prefix: Name
    fields: bytes = b""
    waiters: list[Callable[[], None]] = []
    failures: int = 0
    attempt: Pending | TimerHandle | None = None  # the Interest in flight, or the timer for the next one

    def stop(self) -> None:
        if self.attempt is not None:
            self.attempt.cancel()
            self.attempt = None


class Registrar:
    """Sends commands to the forwarder, and repeats them after lost packets, refusals and reconnections.

    A command's `on_done` runs once, when the forwarder first accepts it. Commands do not wait for each other.

    Commands are signed with the endpoint's issued key, which a forwarder that checks signatures can be told to trust.
    However, NFD refuses a timestamp that is not later than the same key's last one, even if it checks nothing else, and
    several processes may hold one key. So every second attempt is signed with a throwaway key. A process without keys
    always uses a throwaway key.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._routes: dict[Name, _ForwarderCommand] = {}
        self._strategies: dict[Name, _ForwarderCommand] = {}
        self._warned = ""  # the cause that was last reported; commands tend to fail for the same cause
        self._throwaway = CommandKey.throwaway(endpoint.random)
        endpoint.on_up(self._on_connected)

    def register(self, prefix: Name, on_done: Callable[[], None] | None = None, *, capture: bool = False) -> None:
        """Ask for the Interests under `prefix`. With `capture`, they do not also follow shorter prefixes' routes."""
        flags = commands.CHILD_INHERIT | (commands.CAPTURE if capture else 0)
        self._submit(self._routes, _ForwarderCommand(_REGISTER, prefix, tlv(commands.FLAGS, nni(flags))), on_done)

    def unregister(self, prefix: Name) -> None:
        """Withdraw the route. If it has not been accepted yet, its `on_done` is never called."""
        if prefix in self._routes:
            self._submit(self._routes, _ForwarderCommand(_UNREGISTER, prefix), None)

    def multicast(self, prefix: Name, on_done: Callable[[], None] | None = None) -> None:
        """Choose the multicast strategy for `prefix`.

        A refusal is logged and then counts as done, since the operator may already have chosen that strategy.
        """
        strategy = tlv(commands.STRATEGY, tlv(NAME, commands.STRATEGIES + generic("multicast")))
        self._submit(self._strategies, _ForwarderCommand(_SET_STRATEGY, prefix, strategy), on_done)

    def close(self) -> None:
        """Stop retrying. Routes last until the face closes."""
        for table in (self._routes, self._strategies):
            for command in table.values():
                command.stop()
            table.clear()

    def _submit(
        self, table: dict[Name, _ForwarderCommand], command: _ForwarderCommand, on_done: Callable[[], None] | None
    ) -> None:
        if (old := table.get(command.prefix)) is not None:
            old.stop()
            if old.verb == command.verb:
                command.waiters = old.waiters
        if on_done is not None:
            command.waiters.append(on_done)
        table[command.prefix] = command
        if self._endpoint.connected:
            self._send(command)

    def _on_connected(self) -> None:
        """Repeat the commands on a new connection. It has no routes, so there is nothing to unregister."""
        self._throwaway = CommandKey.throwaway(self._endpoint.random)
        for command in (*self._strategies.values(), *self._routes.values()):
            command.stop()
            command.failures = 0
            if command.verb == _UNREGISTER:
                del self._routes[command.prefix]
            else:
                self._send(command)

    def _send(self, command: _ForwarderCommand) -> None:
        command.stop()
        module, verb = command.verb.split("/")
        parameters = tlv(commands.CONTROL_PARAMETERS, tlv(NAME, command.prefix) + command.fields)
        endpoint = self._endpoint
        key = endpoint.command_key if endpoint.command_key and command.failures % 2 == 0 else self._throwaway
        unsigned = commands.MANAGEMENT + generic(module) + generic(verb) + generic(parameters)
        name, trailer = key.sign(unsigned, endpoint.clock.wall(), endpoint.random.randbytes(8))
        on_data, on_fail = partial(self._on_data, command), partial(self._on_fail, command)
        command.attempt = endpoint.express(name, on_data, on_fail, must_be_fresh=True, trailer=trailer)

    def _on_data(self, command: _ForwarderCommand, data: Data) -> None:
        try:
            response = dict(elements(dict(elements(data.content)).get(commands.CONTROL_RESPONSE, b"")))
            code = read_nni(response.get(commands.STATUS_CODE, b""))
        except Malformed:
            self._failed(command, "its answer is not a ControlResponse")
            return
        if code == 200:
            if command.failures >= _FAILURES_TO_REPORT:
                log.info("the forwarder has now accepted %s for %s", command.verb, to_uri(command.prefix))
                self._warned = ""
            self._finish(command)
            return
        if code == 403:  # if the wall clock has stepped back, the old key's timestamps are ahead of it
            self._throwaway = CommandKey.throwaway(self._endpoint.random)
        text = response.get(commands.STATUS_TEXT, b"")[:200].decode(errors="replace")
        self._failed(command, f"it answered {code} {text}")

    def _on_fail(self, command: _ForwarderCommand, why: Failure) -> None:
        if why == "timeout":
            self._failed(command, "it does not answer", refused=False)
        else:
            self._failed(command, f"it answered with a Nack ({why})")

    def _failed(self, command: _ForwarderCommand, why: str, *, refused: bool = True) -> None:
        command.failures += 1
        if refused and command.failures >= _FAILURES_TO_REPORT and command.verb != _REGISTER:
            self._give_up(command, why)
            return
        if command.failures == _FAILURES_TO_REPORT and why != self._warned:
            self._warned = why
            log.warning(
                "the forwarder has not accepted %s for %s: %s; still trying. %s",
                *(command.verb, to_uri(command.prefix), why, self._remedy()),
            )
        first, longest = _RETRY_SECONDS
        delay = min(first * 2 ** min(command.failures, 16), longest) * self._endpoint.random.uniform(0.5, 1.0)
        command.attempt = self._endpoint.clock.call_later(delay, partial(self._send, command))

    def _remedy(self) -> str:
        """Return advice for a refusal or for silence. NFD is silent while it looks for an unknown key's certificate."""
        trusting = "as a trust-anchor of rib.localhost_security in its nfd.conf"
        if key := self._endpoint.command_key:
            remedy = f"add the node.cert of this process's keys ({to_uri(key.name)}) {trusting}"
        else:
            remedy = f"this process needs --keys, and the node.cert of those keys must be added {trusting}"
        return f"It must be running on this host. If it checks who signs its commands, {remedy}"

    def _give_up(self, command: _ForwarderCommand, why: str) -> None:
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

    def _finish(self, command: _ForwarderCommand) -> None:
        command.failures = 0
        if command.verb == _UNREGISTER:
            del self._routes[command.prefix]
        waiters, command.waiters = command.waiters, []
        for on_done in waiters:
            on_done()
