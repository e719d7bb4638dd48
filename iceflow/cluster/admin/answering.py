"""A node's side of an admin's requests."""

from functools import partial

from iceflow.cluster.access import ONLY_ADMINS
from iceflow.cluster.admin.asking import AdminReply, AdminRequest, RequestParameters
from iceflow.cluster.admin.replacing import Replacement, ReplaceOrder
from iceflow.cluster.coordination.coordinator import OUTVOTED, Coordinator, Done
from iceflow.cluster.failover.evidence import Witness
from iceflow.cluster.membership.membership import Membership
from iceflow.cluster.plan.seals import Warrant
from iceflow.codec.messages import decode, encode
from iceflow.net.packets.name import Name
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer
from iceflow.net.transport.endpoint import Request
from iceflow.net.transport.late_replies import LateReplies

_MAX_REASON_CHARACTERS = 1500


class RequestServer:
    """The coordinator carries requests out. Any other node only says whom to ask, unless no majority is left."""

    def __init__(self, membership: Membership, witness: Witness) -> None:
        self._membership, self._witness, self._network = membership, witness, membership.network
        self._replies = LateReplies()
        self._replacement: Replacement | None = None
        self._network.endpoint.serve(self._network.names.admin_reply(membership.identity.node), self._on_interest)

    def close(self) -> None:
        if self._replacement is not None:
            self._replacement.cancel()

    def _on_interest(self, interest: Request) -> None:
        if not self._replies.take_if_repeated(interest):
            parameters = decode(interest.parameters or b"", RequestParameters)
            data, signed = Data(parameters.request), Warrant(parameters.request, parameters.certificate)
            request = decode(data.content, AdminRequest)
            self._network.trust.learn(parameters.certificate)
            self._network.trust.verify(data, partial(self._on_verified, interest, data.name, request, signed))

    def _on_verified(
        self, interest: Request, name: Name, request: AdminRequest, signed: Warrant, signer: Signer | None
    ) -> None:
        network, membership = self._network, self._membership
        coordinator, answer = membership.coordinator, partial(self._answer, interest, request, signed.certificate)
        if signer is None or not signer.admin:
            interest.reply(self._sign(interest.name, request, refused=ONLY_ADMINS))
        elif signer.node is not None and not name.startswith(network.names.admin_request(signer.node)):
            network.endpoint.drops.count("malformed", name, "not a request for this run")
        elif request.verb == "replace" and self._decides(request) and request.version == membership.plan.version:
            self._replace(request, signed, interest, answer)
        elif coordinator is None or request.verb == "replace":
            if coordinator is None:
                membership.candidacy.note_wanted()
            interest.reply(self._sign(interest.name, request))
        else:
            self._coordinate(coordinator, request, signer, interest, answer)

    def _decides(self, request: AdminRequest) -> bool:
        membership = self._membership
        is_last_resort = (
            membership.candidacy.contact == membership.identity.node and not membership.liveness.has_majority
        )
        return membership.coordinator is not None or (request.verb == "replace" and is_last_resort)

    def _replace(self, request: AdminRequest, signed: Warrant, interest: Request, done: Done) -> None:
        """A replacement does not wait for an earlier change to end, since that may be waiting for the lost node."""
        order = ReplaceOrder([request.subject, *request.others], request.accepts_loss, signed)
        earlier = self._replacement if self._replacement and self._replacement.done else None
        if request.decider != self._membership.identity.node or (earlier and earlier.order[:2] != order[:2]):
            interest.reply(self._sign(interest.name, request))
            return
        self._replies.hold(interest)
        if earlier is None:
            self._replacement = Replacement(self._membership, self._witness, order, done)
        else:  # the admin has asked again, and no longer waits for the first reply
            earlier.done = done

    def _coordinate(
        self, coordinator: Coordinator, request: AdminRequest, signer: Signer, interest: Request, done: Done
    ) -> None:
        if request.verb == "stop":
            coordinator.stopper.note_wanted()
        if why_blocked := coordinator.why_blocked:
            interest.reply(self._sign(interest.name, request, refused=why_blocked[:_MAX_REASON_CHARACTERS]))
            return
        if coordinator.busy or request.version != coordinator.plan.version:
            interest.reply(self._sign(interest.name, request))
            return
        self._replies.hold(interest)
        if request.verb == "scale":
            coordinator.scale(request.subject, request.instances, done, pin=True)
        elif request.verb == "drain":
            coordinator.drain(request.subject, done, request.to)
        elif request.verb == "stop":
            coordinator.stop(done)
        elif request.verb == "snapshot":
            coordinator.snapshot(signer.node or "", done)
        else:
            done(f"this version of IceFlow cannot {request.verb[:40]!r}")

    def _answer(self, asked: Request, request: AdminRequest, certificate: bytes, refused: str | None) -> None:
        def reply(granted: int | None = None, refused: str | None = None, encrypted: bytes | None = None) -> None:
            self._replies.reply(asked.name, self._sign(asked.name, request, granted, refused, encrypted))

        if refused is None:
            reply(granted=self._membership.plan.version)
        elif refused == OUTVOTED:  # the admin asks again
            reply()
        elif self._network.trust.encrypts:
            reason = refused[:_MAX_REASON_CHARACTERS].encode(errors="replace")
            self._network.trust.encrypt_for(certificate, reason, lambda text: reply(encrypted=text))
        else:
            reply(refused=refused[:_MAX_REASON_CHARACTERS])

    def _sign(
        self,
        name: Name,
        request: AdminRequest,
        granted: int | None = None,
        refused: str | None = None,
        encrypted: bytes | None = None,
    ) -> bytes:
        membership, plan = self._membership, self._membership.plan
        reply = AdminReply(membership.candidacy.contact, granted=granted, refused=refused, encrypted_reason=encrypted)
        if granted is not None or self._decides(request):
            reply.version = plan.version
        if (coordinator := membership.coordinator) is not None:
            reply.completed_version, reply.achieved = coordinator.completed_version, coordinator.achieved
            holders = {node for owner in plan.owners.values() for node in owner.stores.values()}
            reply.is_idle = request.verb == "drain" and request.subject not in holders
        return self._network.trust.sign(name, encode(reply))
