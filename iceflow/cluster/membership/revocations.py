"""A node's part in revocation: it stores what it learns, and catches up on what it missed while it was down."""

from collections.abc import Callable, Iterable
from hashlib import sha256

from iceflow.cluster.flowgraph.document import Flowgraph
from iceflow.codec.messages import dump, load, read_message
from iceflow.model.errors import IceFlowError, Malformed, StoreError
from iceflow.net.packets.packet import Data
from iceflow.net.security.certificate import issued_at
from iceflow.net.security.revocation import make_statement, revoked_key_error
from iceflow.net.security.signing import Signer
from iceflow.net.security.trust import KeyedTrust
from iceflow.net.transport.endpoint import Endpoint
from iceflow.store import Store
from iceflow.store.batch import WriteBatch
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.revocation_news import RevocationExchange, answer_exchanges

_ROW = b"revocations"
_GRACE_SECONDS = 2.0  # for members that do not answer; then the node goes on with what the others have told it


class Revocations:
    """Raises `ConfigError` if this node's own key is known to be revoked. If it learns that later, it halts."""

    def __init__(
        self,
        endpoint: Endpoint,
        trust: KeyedTrust,
        store: Store,
        on_news: Callable[[], None],
        halt: Callable[[IceFlowError], None],
    ) -> None:
        self._endpoint = endpoint
        self._trust = trust
        self._store = store
        self._on_news = on_news
        self._halt = halt
        self._round: RevocationExchange | None = None
        if (row := store.get(_ROW)) is not None:
            trust.revoked.add(load(row))
        if trust.is_revoked(trust.certificate):
            raise revoked_key_error(trust.keys.node)
        trust.revoked.watchers.append(self._on_revocation)
        answer_exchanges(endpoint, trust)

    def catch_up(self, run: RunNames, members: Iterable[str]) -> None:
        """Hand out no key, and accept no packet, until these have said which revocations they know of."""
        others = [node for node in members if node != self._trust.keys.node]
        if not others or not self._trust.encrypts:
            return

        def ask() -> None:
            if self._round is None:
                self._round = RevocationExchange(
                    self._endpoint, self._trust, run, others, _GRACE_SECONDS, lambda _: release()
                )

        release = self._trust.hold()
        self._endpoint.on_up(ask)
        if self._endpoint.connected:
            ask()

    def close(self) -> None:
        self._trust.revoked.watchers.remove(self._on_revocation)
        if self._round is not None:
            self._round.cancel()

    def _on_revocation(self) -> None:
        batch = WriteBatch()
        batch.put(_ROW, dump(self._trust.revoked.statements()))
        try:
            self._store.commit(batch)
        except StoreError as error:
            self._halt(error)
            return
        if self._trust.is_revoked(self._trust.certificate):
            self._halt(IceFlowError(str(revoked_key_error(self._trust.keys.node))))
        else:
            self._on_news()


def revoke(trust: KeyedTrust, node: str, now: float, flowgraph: Flowgraph) -> None:
    """Add to an admin's own list that all keys issued to `node` so far are void. The flowgraph's members are learnt.

    What the node has rightly signed must outlast its key, for members that are down and have yet to see it. So its
    plans are upheld, and the revocations that it made as an admin are signed again.
    """
    keys, known = trust.keys, trust.revoked.by_node
    earlier = known.get(node)
    upheld = set(earlier.upheld if earlier else ())
    certificates = [member.certificate for member in flowgraph.members.values() if member.node == node]
    issued = [issued_at(Data(certificate).name) for certificate in certificates if trust.learn(certificate)]
    upheld.update(sha256(seal).digest() for seal in _seals_by(trust, node, flowgraph))
    until_ms = max(int(now * 1000), earlier.until_ms + 1 if earlier else 0, *issued)  # clocks may differ
    wanted = [(other.node, other.until_ms + 1, other.upheld) for other in known.values() if other.admin == node]
    wanted.append((node, until_ms, sorted(upheld)))
    trust.revoked.add([make_statement(keys.app, keys.own, trust.sign, *fields) for fields in wanted])


def _seals_by(trust: KeyedTrust, node: str, flowgraph: Flowgraph) -> list[bytes]:
    seals = []
    for signed in flowgraph.plans.values():
        signers: list[Signer | None] = []
        try:
            seal = read_message(signed, seal=bytes)["seal"]
            trust.verify_now(Data(seal), signers.append)
        except Malformed:
            continue
        if any(signer is not None and signer.node == node for signer in signers):
            seals.append(seal)
    return seals
