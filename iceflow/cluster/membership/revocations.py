"""Revoking a member's key: how an admin makes a revocation, and how a node stores those that it learns of."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha256

from iceflow.cluster.access import NodeServices
from iceflow.cluster.flowgraph.document import Flowgraph
from iceflow.cluster.plan.seals import SealedEntry
from iceflow.cluster.settings.assignments import packets_in_force
from iceflow.codec.messages import decode, decode_row
from iceflow.model.errors import IceFlowError, Malformed
from iceflow.net.packets.packet import Data
from iceflow.net.security.certificate import issued_at
from iceflow.net.security.revocation import make_statement, revoked_key_error
from iceflow.net.security.trust import KeyedTrust
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.revocation_news import RevocationExchange, answer_exchanges

_ROW = b"revocations"
_GRACE_SECONDS = 2.0  # the wait for members that do not answer; then a node goes on with what the others have said


class Revocations:
    """Keeps a node's list of revocations in its store, and calls `on_news` when the list has grown.

    The constructor raises `ConfigError` if the stored list revokes the node's own key. If the node learns of that
    later, it is halted.
    """

    def __init__(self, services: NodeServices, trust: KeyedTrust, on_news: Callable[[], None]) -> None:
        self._services = services
        self._trust = trust
        self._on_news = on_news
        self._exchange: RevocationExchange | None = None
        if (row := services.store.get(_ROW)) is not None:
            trust.revoked.add(decode_row(row, list[bytes]))
        if trust.is_revoked(trust.certificate):
            raise revoked_key_error(trust.keys.node)
        trust.revoked.watchers.append(self._on_revocation)
        answer_exchanges(services.endpoint, trust)

    def catch_up(self, run: RunNames, members: Iterable[str]) -> None:
        """Ask the `members` for the revocations that this node missed while it was down.

        Until they have answered, the node hands out no content key and accepts no packet.
        """
        endpoint = self._services.endpoint
        others = [node for node in members if node != self._trust.keys.node]
        if not others or not self._trust.encrypts:
            return

        def ask() -> None:
            if self._exchange is None:
                self._exchange = RevocationExchange(
                    endpoint, self._trust, run, others, _GRACE_SECONDS, lambda _: release()
                )

        release = self._trust.hold()
        endpoint.on_up(ask)
        if endpoint.connected:
            ask()

    def close(self) -> None:
        self._trust.revoked.watchers.remove(self._on_revocation)
        if self._exchange is not None:
            self._exchange.cancel()

    def _on_revocation(self) -> None:
        if not self._services.commit(_ROW, self._trust.revoked.statements()):
            return
        if self._trust.is_revoked(self._trust.certificate):
            self._services.halt(IceFlowError(str(revoked_key_error(self._trust.keys.node))))
        else:
            self._on_news()


def revoke(trust: KeyedTrust, node: str, now: float, flowgraph: Flowgraph) -> None:
    """Add a revocation of all keys issued to `node` so far to an admin's own list.

    Members that are down may not have seen what the node has legitimately signed, so that must stay valid. The
    revocation therefore upholds its plans, ballots and settings, and the revocations that it made are signed again.
    """
    keys, known = trust.keys, trust.revoked.by_node
    earlier = known.get(node)
    upheld = set(earlier.upheld if earlier else ())
    certificates = [member.certificate for member in flowgraph.members.values() if member.node == node]
    issued = [issued_at(Data(certificate).name) for certificate in certificates if trust.learn(certificate)]
    upheld.update(sha256(seal).digest() for seal in _seals_by(trust, node, flowgraph))
    upheld.update(sha256(packet).digest() for packet in packets_in_force(trust, node, flowgraph))
    until_ms = max(int(now * 1000), earlier.until_ms + 1 if earlier else 0, *issued)  # the issuer's clock may be ahead
    wanted = [(other.node, other.until_ms + 1, other.upheld) for other in known.values() if other.admin == node]
    wanted.append((node, until_ms, sorted(upheld)))
    trust.revoked.add([make_statement(keys.app, keys.own, trust.sign, *fields) for fields in wanted])


def _seals_by(trust: KeyedTrust, node: str, flowgraph: Flowgraph) -> list[bytes]:
    """Return the signed packets of the plans and ballots that `node` has published."""
    seals = []
    for signed in (*flowgraph.plans.values(), *flowgraph.ballots.values()):
        with suppress(Malformed):
            entry = decode(signed, SealedEntry)
            signer = trust.verify_kept(Data(entry.seal), entry.certificate) if entry.node == node else None
            if signer is not None and signer.node == node:
                seals.append(entry.seal)
    return seals
