"""Spreading revocations between all processes that hold keys, by gossip.

There is one message. It holds the short digests of all the revocations that its sender has, and some signed statements
of revocation that the receiver may lack. A process sends it as the parameters of an Interest, and gets one back as the
answer. Anyone may pass a statement on, since an admin has signed it.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial

import msgspec

from iceflow.codec.messages import Message, decode, encode
from iceflow.net.clock import Alarm, TimerHandle
from iceflow.net.packets.packet import Data, with_parameters
from iceflow.net.security.signing import Signer
from iceflow.net.security.trust import KeyedTrust
from iceflow.net.transport.endpoint import Endpoint, Pending, Request
from iceflow.stream.protocol.names import AppNames, RunNames

_MESSAGE_BYTES = 6000  # for digests and statements. Statements that do not fit go in later messages
_DIGEST_BYTES = 8  # when encoded
_IDLE_SECONDS = 5.0  # between announcements while nothing changes
_SOON_SECONDS = 0.05  # so that a flood of messages causes no flood of announcements
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.02, 0.5


class _RevocationMessage(Message):
    digests: list[bytes] = msgspec.field(name="marks")
    statements: list[bytes]
    certificate: bytes  # the sender's
    nonce: bytes = b""  # keeps caches from answering


def _write(endpoint: Endpoint, trust: KeyedTrust, theirs: Collection[bytes]) -> bytes:
    """Return the message for a process that has the revocations with the digests `theirs`."""
    digests, statements = trust.revoked.ids, []
    room = _MESSAGE_BYTES - _DIGEST_BYTES * len(digests)
    for statement in trust.revoked.statements(without=theirs):
        if (room := room - len(statement)) >= 0:
            statements.append(statement)
    return encode(_RevocationMessage(digests, statements, trust.certificate, endpoint.random.randbytes(8)))


def _take(trust: KeyedTrust, content: bytes | None) -> _RevocationMessage:
    """Decode a message, and apply the revocations in it."""
    message = decode(content or b"", _RevocationMessage)
    trust.revoked.add(message.statements)
    return message


class RevocationNews:
    """Multicasts which revocations this process has, and asks for those that it lacks.

    NDN delivers only the first answer, so a revoked node could hide a revocation by answering first. There are two
    defences. A process that has more also announces it in an Interest of its own, which nobody can intercept. And for
    processes that Interests do not reach, an answer that brings nothing starts an exchange with each node by name.
    """

    def __init__(self, endpoint: Endpoint, trust: KeyedTrust, *, asking: bool = True) -> None:
        self._endpoint = endpoint
        self._trust = trust
        self._names = AppNames(trust.keys.app)
        self._asking = asking
        # The digests that every process which lacked some, since the last announcement, already has.
        self._shared: set[bytes] | None = None
        self._exchange: RevocationExchange | None = None
        self._alarm = Alarm(endpoint.clock, self._announce)
        endpoint.serve(self._names.revoked, self._on_request, locally=False)
        if asking:
            endpoint.on_up(self.ask)
            if endpoint.connected:
                self.ask()

    def ask(self) -> None:
        self._alarm.within(0)

    def announce(self, shared: Collection[bytes] = ()) -> None:
        """Multicast the statements whose digests are not in `shared`."""
        self._shared = set(shared) if self._shared is None else self._shared.intersection(shared)
        self._alarm.within(_SOON_SECONDS)

    def _announce(self) -> None:
        if self._endpoint.closed:
            return
        digests, shared, self._shared = self._trust.revoked.ids, self._shared, None
        message = _write(self._endpoint, self._trust, digests if shared is None else shared)
        name, trailer = with_parameters(self._names.revoked, message)
        self._endpoint.express(name, partial(self._on_answer, digests), lambda _: None, trailer=trailer)
        if self._asking:
            self._alarm.within(_IDLE_SECONDS)

    def _on_request(self, request: Request) -> None:
        theirs = set(_take(self._trust, request.parameters).digests)
        ours = set(self._trust.revoked.ids)
        if ours - theirs:
            request.reply(self._trust.sign(request.name, _write(self._endpoint, self._trust, theirs)))
            self.announce(theirs)

    def _on_answer(self, digests_before: list[bytes], data: Data) -> None:
        try:
            _take(self._trust, data.content)
        finally:
            if self._trust.revoked.ids != digests_before:
                self._alarm.within(_SOON_SECONDS)  # there may be more than one message holds
            elif self._exchange is None:
                self._exchange = RevocationExchange(
                    self._endpoint, self._trust, None, self._trust.known_nodes, 1.0, self._on_exchange
                )

    def _on_exchange(self, silent: list[str]) -> None:
        self._exchange = None


def answer_exchanges(endpoint: Endpoint, trust: KeyedTrust) -> None:
    """Answer each `RevocationExchange` with this node. New revocations are stored, by watchers, before the answer."""

    def on_request(request: Request) -> None:
        theirs = set(_take(trust, request.parameters).digests)
        if not endpoint.closed:
            request.reply(trust.sign(request.name, _write(endpoint, trust, theirs)))

    endpoint.serve(AppNames(trust.keys.app).revocations(trust.keys.node), on_request)


class RevocationExchange(msgspec.Struct, eq=False, dict=True):
    """Exchanges revocations with each of some nodes, until that node's signed answer shows the same ones as here.

    `_done` gets the nodes that have not given such an answer within `_seconds`. A node that turns out to be revoked is
    not waited for. With `_run`, the Interests go to that run's nodes, and not to other processes with the same keys.
    """

    _endpoint: Endpoint
    _trust: KeyedTrust
    _run: RunNames | None
    _nodes: Iterable[str]
    _seconds: float
    _done: Callable[[list[str]], None]

    def __post_init__(self) -> None:
        self._revoked_before = dict(self._trust.revoked.by_node)
        self._open: dict[str, Pending | TimerHandle] = {}  # each node's Interest in flight, or timer for the next
        self._deadline = Alarm(self._endpoint.clock, self._finish)
        for node in self._nodes:
            self._ask(node, set(self._trust.revoked.ids), _FIRST_RETRY_SECONDS)
        self._deadline.within(self._seconds if self._open else 0)

    def cancel(self) -> None:
        self._deadline.cancel()
        while self._open:
            self._open.popitem()[1].cancel()

    def _ask(self, node: str, theirs: set[bytes], pause: float) -> None:
        prefix = AppNames(self._trust.keys.app).revocations(node)
        name, trailer = with_parameters(prefix, _write(self._endpoint, self._trust, theirs))
        hint = self._run.hint(node) if self._run else None
        on_data, on_failure = partial(self._on_data, node, pause), lambda _: self._retry(node, theirs, pause)
        self._open[node] = self._endpoint.express(
            name, on_data, on_failure, timeout=0.2 + pause, hint=hint, trailer=trailer
        )

    def _retry(self, node: str, theirs: set[bytes], pause: float) -> None:
        self._open[node].cancel()
        again = partial(self._ask, node, theirs, min(2 * pause, _LONGEST_RETRY_SECONDS))
        self._open[node] = self._endpoint.clock.call_later(pause, again)

    def _on_data(self, node: str, pause: float, data: Data) -> None:
        self._retry(node, set(), pause)  # unless this answer proves good
        message = _take(self._trust, data.content)
        if self._trust.learn(message.certificate):
            self._trust.verify_now(data, partial(self._on_verified, node, set(message.digests), pause))
        for other, revocation in self._trust.revoked.by_node.items():
            if revocation != self._revoked_before.get(other):
                self._settle(other)

    def _on_verified(self, node: str, theirs: set[bytes], pause: float, signer: Signer | None) -> None:
        if signer is not None and node in self._open:  # the schema ties the name to the node's key
            if theirs == set(self._trust.revoked.ids):
                self._settle(node)
            else:
                self._retry(node, theirs, pause)

    def _settle(self, node: str) -> None:
        if node in self._open:
            self._open.pop(node).cancel()
            if not self._open:
                self._deadline.within(0)

    def _finish(self) -> None:
        silent = sorted(self._open)
        self.cancel()
        self._done(silent)
