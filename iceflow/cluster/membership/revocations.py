"""Revoking a member's key: how an admin makes a revocation, and how a node stores those that it learns of."""

from collections.abc import Callable, Iterable
from hashlib import sha256

from iceflow.cluster.flowgraph.document import Flowgraph
from iceflow.cluster.plan.plan import SignedPlan
from iceflow.codec.messages import decode, decode_row, encode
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
_GRACE_SECONDS = 2.0  # the wait for members that do not answer; then a node goes on with what the others have said


class Revocations:
    """Keeps a node's list of revocations in its store, and calls `on_news` when the list has grown.

    The constructor raises `ConfigError` if the stored list revokes the node's own key. If the node learns of that
    later, it is halted.
    """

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
        self._exchange: RevocationExchange | None = None
        if (row := store.get(_ROW)) is not None:
            trust.revoked.add(decode_row(row, list[bytes]))
        if trust.is_revoked(trust.certificate):
            raise revoked_key_error(trust.keys.node)
        trust.revoked.watchers.append(self._on_revocation)
        answer_exchanges(endpoint, trust)

    def catch_up(self, run: RunNames, members: Iterable[str]) -> None:
        """Ask the `members` for the revocations that this node missed while it was down.

        Until they have answered, the node hands out no content key and accepts no packet.
        """
        others = [node for node in members if node != self._trust.keys.node]
        if not others or not self._trust.encrypts:
            return

        def ask() -> None:
            if self._exchange is None:
                self._exchange = RevocationExchange(
                    self._endpoint, self._trust, run, others, _GRACE_SECONDS, lambda _: release()
                )

        release = self._trust.hold()
        self._endpoint.on_up(ask)
        if self._endpoint.connected:
            ask()

    def close(self) -> None:
        self._trust.revoked.watchers.remove(self._on_revocation)
        if self._exchange is not None:
            self._exchange.cancel()

    def _on_revocation(self) -> None:
        batch = WriteBatch()
        batch.put(_ROW, encode(self._trust.revoked.statements()))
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
    """Add a revocation of all keys issued to `node` so far to an admin's own list.

    Members that are down may not have seen what the node has legitimately signed, so that must stay valid. The
    revocation therefore upholds the node's plans, and the revocations that the node made as an admin are signed again.
    """
    keys, known = trust.keys, trust.revoked.by_node
    earlier = known.get(node)
    upheld = set(earlier.upheld if earlier else ())
    certificates = [member.certificate for member in flowgraph.members.values() if member.node == node]
    issued = [issued_at(Data(certificate).name) for certificate in certificates if trust.learn(certificate)]
    upheld.update(sha256(seal).digest() for seal in _seals_by(trust, node, flowgraph))
    until_ms = max(int(now * 1000), earlier.until_ms + 1 if earlier else 0, *issued)  # the issuer's clock may be ahead
    wanted = [(other.node, other.until_ms + 1, other.upheld) for other in known.values() if other.admin == node]
    wanted.append((node, until_ms, sorted(upheld)))
    trust.revoked.add([make_statement(keys.app, keys.own, trust.sign, *fields) for fields in wanted])


def _seals_by(trust: KeyedTrust, node: str, flowgraph: Flowgraph) -> list[bytes]:
    """Return the signed packets of the plans that `node` has issued."""
    seals = []
    for signed in flowgraph.plans.values():
        signers: list[Signer | None] = []
        try:
            seal = decode(signed, SignedPlan).seal
            trust.verify_now(Data(seal), signers.append)
        except Malformed:
            continue
        if any(signer is not None and signer.node == node for signer in signers):
            seals.append(seal)
    return seals
