"""The messages of an admin's request, and the admin's side."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from iceflow.cluster.access import RunAccess
from iceflow.codec.messages import Count, NodeMessage, decode, encode
from iceflow.net.clock import Alarm
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.packets.name import generic
from iceflow.net.packets.packet import Data, with_parameters
from iceflow.net.security.signing import Signer

_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 6.0  # with no reply by then, the admin asks under a new name, in case a cache holds a bad reply
_OTHERS_SECONDS = 0.5  # between questions to the other nodes, while the coordinator is silent
_MAY_BE_CALLED_OFF, _ATTEMPTS = ("stop", "snapshot", "drain"), 4


class AdminRequest(NodeMessage):
    """What an admin asks for."""

    verb: str  # "scale", "drain", "replace", "stop" or "snapshot"
    subject: str  # an actor or a node
    instances: Count | None = None  # None hands the actor back to the autoscaler
    version: Count | None = None  # of the plan that the request applies to
    to: str | None = None  # the node that is to take all that a drained one has
    others: Sequence[str] = ()  # further nodes to replace
    accepts_loss: bool = False
    decider: str = ""  # the node that is asked


class RequestParameters(NodeMessage):
    """The parameters of the Interest."""

    request: bytes = msgspec.field(name="wish")  # a signed Data packet that holds an `AdminRequest`
    certificate: bytes  # the admin's


class AdminReply(NodeMessage):
    """A node's reply to a request. A node that would not carry it out gives no `version`."""

    coordinator: str = msgspec.field(name="founder")  # the node to ask, as far as the replying node knows
    version: Count | None = None  # of the current plan
    completed_version: Count = msgspec.field(default=0, name="settled")
    granted: Count | None = None  # the version of the plan that carries out the request
    refused: str | None = None
    encrypted_reason: bytes | None = None  # takes the place of `refused` if the application encrypts
    achieved: Sequence[Count] = ()  # see `Coordinator.achieved`
    is_idle: bool = False  # in a drain: the node has no copy of anything


class RequestSender:
    """Calls `done` with None when the request has been carried out, or with the refusal. `nodes` are all members."""

    def __init__(
        self,
        access: RunAccess,
        admin: str,
        coordinator: str,
        request: AdminRequest,
        done: Callable[[str | None], None],
        nodes: Collection[str] = (),
    ) -> None:
        self.coordinator = coordinator
        self.granted: int | None = None
        self.replied_at = access.endpoint.clock.now()  # by a node that would carry the request out
        self._access = access
        self._prefix = access.names.admin_request(admin)
        self._request = request
        self._done = done
        self._nodes = nodes
        self._attempts = 1
        self._polling = Alarm(access.endpoint.clock, self._poll)
        self._doubting = Alarm(access.endpoint.clock, self._ask_others)
        self._fetchers: dict[str, PacketFetcher] = {}
        self._poll()

    @property
    def is_binding(self) -> bool:
        """Whether the request will be carried out even if the admin stops asking."""
        return self.granted is not None and self._request.verb not in ("stop", "snapshot")

    def cancel(self) -> None:
        self._polling.cancel()
        self._doubting.cancel()
        while self._fetchers:
            self._fetchers.popitem()[1].cancel()

    def _poll(self) -> None:
        self.cancel()
        self._polling.within(_PATIENCE_SECONDS)
        self._doubting.within(_OTHERS_SECONDS)
        self._send(self.coordinator, self._request)

    def _ask_others(self) -> None:
        self._doubting.within(_OTHERS_SECONDS)
        for node in self._nodes:
            if node not in self._fetchers:
                self._send(node, replace(self._request, version=None))

    def _send(self, node: str, request: AdminRequest) -> None:
        endpoint, trust, names = self._access.endpoint, self._access.trust, self._access.names
        signed = trust.sign(
            self._prefix + generic(endpoint.random.randbytes(8)), encode(replace(request, decider=node))
        )
        name, trailer = with_parameters(names.admin_reply(node), encode(RequestParameters(signed, trust.certificate)))
        on_reply = partial(self._on_reply, node)
        self._fetchers[node] = PacketFetcher(
            endpoint, trust, name, on_reply, hint=names.hint(node), signed_by=node, trailer=trailer
        )

    def _on_reply(self, node: str, data: Data, signer: Signer) -> None:
        reply = decode(data.content, AdminReply)
        del self._fetchers[node]
        if reply.encrypted_reason is not None:
            reply.refused = self._access.trust.decrypt(reply.encrypted_reason).decode(errors="replace")
        if reply.version is not None or reply.refused is not None:
            self._on_decider(reply)
        elif node == self.coordinator:
            self.coordinator = reply.coordinator
            self._polling.within(_POLL_SECONDS)
        elif reply.coordinator != node and reply.coordinator not in self._nodes:  # it has joined lately
            self._nodes = [*self._nodes, reply.coordinator]

    def _on_decider(self, reply: AdminReply) -> None:
        verb, self.coordinator = self._request.verb, reply.coordinator
        self.replied_at, self.granted = self._access.endpoint.clock.now(), self.granted or reply.granted
        is_over = self.granted is not None and (reply.completed_version >= self.granted or verb == "replace")
        if self.granted in reply.achieved or (is_over and reply.is_idle):
            is_over, reply.refused = True, None
        elif is_over and verb in _MAY_BE_CALLED_OFF:
            is_over, self.granted, self._attempts = False, None, self._attempts + 1
            if self._attempts > _ATTEMPTS:
                reply.refused = f"it was begun {_ATTEMPTS} times, and each time a node was too slow or restarted"
        if reply.refused is not None or is_over:
            self.cancel()
            self._done(reply.refused)
            return
        only_fetched_version = self._request.version is None and not self.granted
        self._polling.within(0 if only_fetched_version else _POLL_SECONDS)
        self._request = replace(self._request, version=None if self.granted else reply.version)
