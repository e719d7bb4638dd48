"""An admin's signed requests to the coordinator, to rescale an actor, drain a node, stop the run or take a snapshot.

A request travels in the parameters of an Interest, and the reply is the Data packet that answers it. The admin polls:

1. The first request carries no plan version, and only fetches the current one.
2. The next request carries that version. The coordinator acts on it only if the plan still has that version, so a
   replayed request has no effect.
3. Once the request has been granted, the admin polls without a version until the change has been carried out.
4. A stop or a snapshot may have been called off, as when the coordinator was restarted. The admin then begins again.

The reason for a refusal may quote an actor's error, so it is encrypted for the admin.
"""

from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from iceflow.cluster.access import RunAccess
from iceflow.cluster.coordination.coordinator import Coordinator, Done
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.codec.messages import Count, NodeMessage, decode, encode
from iceflow.net.clock import Alarm
from iceflow.net.drops import put_bounded
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.packets.name import Name, generic
from iceflow.net.packets.packet import Data, with_parameters
from iceflow.net.security.signing import Signer
from iceflow.net.transport.endpoint import Request
from iceflow.stream.protocol.run_network import RunNetwork

ONLY_ADMINS = "only an admin key may do that; issue one with `iceflow keys issue --admin`"

_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 6.0  # with no reply by then, the admin asks under a new name, in case a cache holds a bad reply
_KEPT_REPLIES = 32  # for retransmitted Interests; when there are more, the oldest is forgotten
_MAX_REASON_CHARACTERS = 1500
_MAY_BE_CALLED_OFF, _ATTEMPTS = ("stop", "snapshot"), 4


class AdminRequest(NodeMessage):
    """What an admin asks for."""

    verb: str  # "scale", "drain", "stop" or "snapshot"
    subject: str  # an actor or a node
    instances: Count | None = None  # None hands the actor back to the autoscaler
    version: Count | None = None  # of the plan that the request applies to
    to: str | None = None  # the node that is to take all that a drained one has


class _RequestParameters(NodeMessage):
    """The parameters of the Interest."""

    request: bytes = msgspec.field(name="wish")  # a signed Data packet that holds an `AdminRequest`
    certificate: bytes  # the admin's


class _AdminReply(NodeMessage):
    """A node's reply to a request. A node that is not the coordinator gives 0 for both versions."""

    coordinator: str = msgspec.field(name="founder")  # as far as the replying node knows
    version: Count  # of the current plan
    completed_version: Count = msgspec.field(name="settled")
    granted: Count | None = None  # the version of the plan that carries out the request
    refused: str | None = None
    encrypted_reason: bytes | None = None  # takes the place of `refused` if the application encrypts
    achieved: Sequence[Count] = ()  # see `Coordinator.achieved`


class RequestSender:
    """The admin's side. It calls `done` with None when the request has been carried out, or with the refusal."""

    def __init__(self, access: RunAccess, admin: str, coordinator: str, request: AdminRequest, done: Done) -> None:
        self.coordinator = coordinator
        self.granted: int | None = None
        self.replied_at = access.endpoint.clock.now()
        self._access = access
        self._prefix = access.names.admin_request(admin)
        self._request = request
        self._done = done
        self._attempts = 1
        self._polling = Alarm(access.endpoint.clock, self._poll)
        self._fetcher = self._send()

    @property
    def is_binding(self) -> bool:
        """Whether the request will be carried out even if the admin stops asking."""
        return self.granted is not None and self._request.verb not in _MAY_BE_CALLED_OFF

    def cancel(self) -> None:
        self._polling.cancel()
        self._fetcher.cancel()

    def _poll(self) -> None:
        self._fetcher.cancel()
        self._fetcher = self._send()

    def _send(self) -> PacketFetcher:
        self._polling.within(_PATIENCE_SECONDS)
        endpoint, trust, names, node = self._access.endpoint, self._access.trust, self._access.names, self.coordinator
        signed = trust.sign(self._prefix + generic(endpoint.random.randbytes(8)), encode(self._request))
        name, trailer = with_parameters(names.admin_reply(node), encode(_RequestParameters(signed, trust.certificate)))
        return PacketFetcher(
            endpoint, trust, name, self._on_reply, hint=names.hint(node), signed_by=node, trailer=trailer
        )

    def _on_reply(self, data: Data, signer: Signer) -> None:
        reply = decode(data.content, _AdminReply)
        if reply.encrypted_reason is not None:
            reply.refused = self._access.trust.decrypt(reply.encrypted_reason).decode(errors="replace")
        self.replied_at, self.granted = self._access.endpoint.clock.now(), self.granted or reply.granted
        is_over = self.granted is not None and reply.completed_version >= self.granted
        if self.granted in reply.achieved:
            is_over, reply.refused = True, None
        elif is_over and self._request.verb in _MAY_BE_CALLED_OFF:
            is_over, self.granted, self._attempts = False, None, self._attempts + 1
            if self._attempts > _ATTEMPTS:
                reply.refused = f"it was begun {_ATTEMPTS} times, and each time a node was too slow or restarted"
        if reply.refused is not None or is_over:
            self._polling.cancel()
            self._done(reply.refused)
            return
        only_fetched_version = self._request.version is None and not self.granted
        self._polling.within(0 if only_fetched_version else _POLL_SECONDS)
        self.coordinator = reply.coordinator
        self._request = msgspec.structs.replace(self._request, version=None if self.granted else reply.version)


class RequestServer:
    """A node's side. If `coordinator()` returns None, the node has no such role and only replies who has."""

    def __init__(
        self, network: RunNetwork, identity: NodeIdentity, coordinator: Callable[[], Coordinator | None]
    ) -> None:
        self._network = network
        self._identity = identity
        self._coordinator = coordinator
        self._replies: dict[Name, Request | bytes] = {}  # the signed reply or, until it is ready, the latest Interest
        network.endpoint.serve(network.names.admin_reply(identity.node), self._on_interest)

    def _on_interest(self, interest: Request) -> None:
        reply, trust = self._replies.get(interest.name), self._network.trust
        if isinstance(reply, bytes):
            interest.reply(reply)
        elif reply is not None:
            self._replies[interest.name] = interest
        else:
            parameters = decode(interest.parameters or b"", _RequestParameters)
            data = Data(parameters.request)
            request = decode(data.content, AdminRequest)
            trust.learn(parameters.certificate)
            trust.verify(data, partial(self._on_verified, interest, data.name, request, parameters.certificate))

    def _on_verified(
        self, interest: Request, name: Name, request: AdminRequest, certificate: bytes, signer: Signer | None
    ) -> None:
        network, coordinator = self._network, self._coordinator()
        if signer is None or not signer.admin:
            interest.reply(self._sign(interest.name, refused=ONLY_ADMINS))
            return
        if signer.node is not None and not name.startswith(network.names.admin_request(signer.node)):
            network.endpoint.drops.count("malformed", name, "not a request for this run")
            return
        if coordinator is not None and request.verb == "stop":
            coordinator.stopper.note_wanted()
        if coordinator is not None and (why_blocked := coordinator.why_blocked):
            interest.reply(self._sign(interest.name, refused=why_blocked[:_MAX_REASON_CHARACTERS]))
        elif coordinator is None or coordinator.busy or request.version != coordinator.plan.version:
            interest.reply(self._sign(interest.name))
        else:
            put_bounded(self._replies, interest.name, interest, _KEPT_REPLIES)
            done = partial(self._on_decided, interest.name, coordinator, certificate)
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

    def _on_decided(self, name: Name, coordinator: Coordinator, certificate: bytes, refused: str | None) -> None:
        def reply(signed: bytes) -> None:
            interest, self._replies[name] = self._replies.get(name), signed
            if isinstance(interest, Request):
                interest.reply(signed)

        if not refused:
            reply(self._sign(name, granted=coordinator.plan.version))
        elif self._network.trust.encrypts:
            reason = refused[:_MAX_REASON_CHARACTERS].encode(errors="replace")
            self._network.trust.encrypt_for(certificate, reason, lambda text: reply(self._sign(name, encrypted=text)))
        else:
            reply(self._sign(name, refused=refused[:_MAX_REASON_CHARACTERS]))

    def _sign(
        self, name: Name, granted: int | None = None, refused: str | None = None, encrypted: bytes | None = None
    ) -> bytes:
        coordinator = self._coordinator()
        version, completed = (coordinator.plan.version, coordinator.completed_version) if coordinator else (0, 0)
        reply = _AdminReply(self._identity.coordinator or "", version, completed, granted, refused, encrypted)
        reply.achieved = coordinator.achieved if coordinator else []
        return self._network.trust.sign(name, encode(reply))
