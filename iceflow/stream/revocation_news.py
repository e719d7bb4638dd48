"""How revocations spread between all processes that hold keys.

There is one message: the marks of the revocations that its sender has, and some statements that the receiver may lack.
It is the parameters of an Interest, and the content of the answer. Anyone may bring a statement, as it is signed.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial

from iceflow.codec.messages import read_message, write_message
from iceflow.net.clock import Alarm
from iceflow.net.packets.packet import Data, with_parameters
from iceflow.net.security.signing import Signer
from iceflow.net.security.trust import KeyedTrust
from iceflow.net.transport.endpoint import Endpoint, Pending, Request
from iceflow.stream.protocol.names import AppNames, RunNames

_MESSAGE_BYTES = 6000  # of marks and statements; the statements that do not fit go in later messages
_MARK_BYTES = 8  # when encoded
_IDLE_SECONDS = 5.0
_SOON_SECONDS = 0.05  # so that a flood of messages causes no flood of announcements
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.02, 0.5


def _write(endpoint: Endpoint, trust: KeyedTrust, theirs: Collection[bytes]) -> bytes:
    marks, statements = trust.revoked.ids, []
    room = _MESSAGE_BYTES - _MARK_BYTES * len(marks)
    for statement in trust.revoked.statements(without=theirs):
        if (room := room - len(statement)) >= 0:
            statements.append(statement)
    nonce = endpoint.random.randbytes(8)  # keeps caches from answering
    return write_message(marks=marks, statements=statements, certificate=trust.certificate, nonce=nonce)


def _take(trust: KeyedTrust, message: bytes | None) -> set[bytes]:
    """Returns the marks that its sender has."""
    fields = read_message(message or b"", marks=[bytes], statements=[bytes], certificate=bytes)
    trust.revoked.add(fields["statements"])
    return set(fields["marks"])


class RevocationNews:
    """Tells all who listen on the sync prefix which revocations this process has, and asks them for the others.

    The first answer uses an Interest up, so a revoked node could answer that there are none. Whoever has more therefore
    also announces it in an Interest of its own, which nobody can hold back. A process that Interests do not reach
    asks the nodes one by one when an answer brings it nothing.
    """

    def __init__(self, endpoint: Endpoint, trust: KeyedTrust, *, asking: bool = True) -> None:
        self._endpoint = endpoint
        self._trust = trust
        self._names = AppNames(trust.keys.app)
        self._asking = asking
        self._shared: set[bytes] | None = None  # the marks that all who lacked some have, since the last announcement
        self._round: RevocationExchange | None = None
        self._alarm = Alarm(endpoint.clock, self._announce)
        endpoint.serve(self._names.revoked, self._on_request, locally=False)
        if asking:
            endpoint.on_up(self.ask)
            if endpoint.connected:
                self.ask()

    def ask(self) -> None:
        self._alarm.within(0)

    def announce(self, shared: Collection[bytes] = ()) -> None:
        """Send out the statements whose marks are not among these."""
        self._shared = set(shared) if self._shared is None else self._shared.intersection(shared)
        self._alarm.within(_SOON_SECONDS)

    def _announce(self) -> None:
        if self._endpoint.closed:
            return
        marks, shared, self._shared = self._trust.revoked.ids, self._shared, None
        message = _write(self._endpoint, self._trust, marks if shared is None else shared)
        name, trailer = with_parameters(self._names.revoked, message)
        self._endpoint.express(name, partial(self._on_answer, marks), lambda _: None, trailer=trailer)
        if self._asking:
            self._alarm.within(_IDLE_SECONDS)

    def _on_request(self, request: Request) -> None:
        theirs = _take(self._trust, request.parameters)
        ours = set(self._trust.revoked.ids)
        if ours - theirs:
            request.reply(self._trust.sign(request.name, _write(self._endpoint, self._trust, theirs)))
            self.announce(theirs)

    def _on_answer(self, marks_before: list[bytes], data: Data) -> None:
        try:
            _take(self._trust, data.content)
        finally:
            if self._trust.revoked.ids != marks_before:
                self._alarm.within(_SOON_SECONDS)  # there may be more than one message holds
            elif self._round is None:
                self._round = RevocationExchange(
                    self._endpoint, self._trust, None, self._trust.known_nodes, 1.0, self._on_round
                )

    def _on_round(self, silent: list[str]) -> None:
        self._round = None


def answer_exchanges(endpoint: Endpoint, trust: KeyedTrust) -> None:
    """Answer those who ask this node by name. What came is stored, by the list's watchers, before it is confirmed."""

    def on_request(request: Request) -> None:
        theirs = _take(trust, request.parameters)
        if not endpoint.closed:
            request.reply(trust.sign(request.name, _write(endpoint, trust, theirs)))

    endpoint.serve(AppNames(trust.keys.app).revocations(trust.keys.node), on_request)


class RevocationExchange:
    """Exchanges revocations with each of some nodes, until that node's signed answer shows the same ones as here.

    `done` gets the nodes that have not given such an answer within `seconds`. A node that turns out to be revoked is no
    longer waited for. With `run`, the questions go to that run's nodes and not to others who hold their keys.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        trust: KeyedTrust,
        run: RunNames | None,
        nodes: Iterable[str],
        seconds: float,
        done: Callable[[list[str]], None],
    ) -> None:
        self._endpoint = endpoint
        self._trust = trust
        self._run = run
        self._done = done
        self._revoked_before = dict(trust.revoked.by_node)
        self._open: dict[str, Pending | Alarm] = {}
        self._deadline = Alarm(endpoint.clock, self._finish)
        for node in nodes:
            self._ask(node, set(trust.revoked.ids), _FIRST_RETRY_SECONDS)
        self._deadline.within(seconds if self._open else 0)

    def cancel(self) -> None:
        self._deadline.cancel()
        while self._open:
            self._open.popitem()[1].cancel()

    def _ask(self, node: str, theirs: set[bytes], pause: float) -> None:
        prefix = AppNames(self._trust.keys.app).revocations(node)
        name, trailer = with_parameters(prefix, _write(self._endpoint, self._trust, theirs))
        on_data = partial(self._on_data, node, pause)
        self._open[node] = self._endpoint.express(
            name,
            on_data,
            lambda _: self._retry(node, theirs, pause),
            timeout=0.2 + pause,
            hint=self._run.hint(node) if self._run else None,
            trailer=trailer,
        )

    def _retry(self, node: str, theirs: set[bytes], pause: float) -> None:
        self._open[node].cancel()
        again = partial(self._ask, node, theirs, min(2 * pause, _LONGEST_RETRY_SECONDS))
        self._open[node] = alarm = Alarm(self._endpoint.clock, again)
        alarm.within(pause)

    def _on_data(self, node: str, pause: float, data: Data) -> None:
        self._retry(node, set(), pause)  # unless this answer proves good
        theirs = _take(self._trust, data.content)
        if self._trust.learn(read_message(data.content, certificate=bytes)["certificate"]):
            self._trust.verify_now(data, partial(self._on_verified, node, theirs, pause))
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
