"""Wishes: an admin's signed requests to the founder, carried in an Interest's parameters.

A wish names the version of the plan that it is about, and has effect only on that one, so a copy of it that is sent
again later has none. The admin asks again and again, until the verdict says that the change is over. The reason
for a refusal may quote an actor's error, so it is encrypted for the admin.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from iceflow.cluster.coordination.coordinator import Coordinator
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.codec.messages import read_message, write_message
from iceflow.net.clock import Alarm
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.packets.name import Name, generic
from iceflow.net.packets.packet import Data, with_parameters
from iceflow.net.security.signing import Signer, Trust
from iceflow.net.transport.endpoint import Endpoint, Request
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.protocol.run_network import RunNetwork

_PAUSE_SECONDS = 0.05
_PATIENCE_SECONDS = 6.0  # for a verdict; then it is asked for under a new name, which no cache can hold a bad copy of
_REMEMBERED = 32  # verdicts, for Interests that are sent again; full: the oldest is forgotten
_REASON_CHARACTERS = 1500


class AdminRequest(NamedTuple):
    verb: str  # "scale" or "drain"
    subject: str  # an actor or a node
    instances: int | None = None  # None lets the actor be scaled automatically


class RequestReply(NamedTuple):
    founder: str  # as far as the node that answers knows
    version: int  # of its plan
    settled: int  # the last version that has been carried out
    granted: int | None = None  # the version that holds the wish
    refused: str | None = None


class RequestSender:
    """Calls `done` with None when the wish has been carried out, or with the founder's reason for refusing it."""

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        names: RunNames,
        admin: str,
        founder: str,
        wish: AdminRequest,
        done: Callable[[str | None], None],
    ) -> None:
        self.founder = founder
        self.granted: int | None = None
        self.answered_at = endpoint.clock.now()
        self._endpoint = endpoint
        self._trust = trust
        self._names = names
        self._admin = admin
        self._wish = wish
        self._done = done
        self._version: int | None = None
        self._again = Alarm(endpoint.clock, self._ask)
        self._asking: PacketFetcher | None = None
        self._ask()

    def cancel(self) -> None:
        self._again.cancel()
        if self._asking is not None:
            self._asking.cancel()

    def _ask(self) -> None:
        self.cancel()
        self._again.within(_PATIENCE_SECONDS)
        names, trust, founder = self._names, self._trust, self.founder
        name = names.admin_request(self._admin) + generic(self._endpoint.random.randbytes(8))
        wish = trust.sign(name, write_message(**self._wish._asdict(), version=self._version))
        name, trailer = with_parameters(
            names.admin_reply(founder), write_message(wish=wish, certificate=trust.certificate)
        )
        self._asking = PacketFetcher(
            self._endpoint, trust, name, self._on_verdict, hint=names.hint(founder), signed_by=founder, trailer=trailer
        )

    def _on_verdict(self, data: Data, signer: Signer) -> None:
        shapes = {"founder": str, "version": int, "settled": int, "granted": int | None, "refused": str | None}
        fields = read_message(data.content, **shapes, encrypted_reason=bytes | None)
        if fields["encrypted_reason"] is not None:
            fields["refused"] = self._trust.decrypt(fields["encrypted_reason"]).decode(errors="replace")
        verdict = RequestReply(*(fields[key] for key in RequestReply._fields))
        self.answered_at, self.granted = self._endpoint.clock.now(), self.granted or verdict.granted
        if verdict.refused is not None or (self.granted is not None and verdict.settled >= self.granted):
            self._again.cancel()
            self._done(verdict.refused)
            return
        self._again.within(_PAUSE_SECONDS if self._version is not None or self.granted else 0)
        self.founder, self._version = verdict.founder, None if self.granted else verdict.version


class RequestServer:
    """Answers wishes. A node that is not the founder only says who is."""

    def __init__(self, network: RunNetwork, identity: NodeIdentity, founder: Callable[[], Coordinator | None]) -> None:
        self._network = network
        self._identity = identity
        self._founder = founder
        self._answers: dict[Name, Request | bytes] = {}  # the latest Interest while a wish is being considered
        network.endpoint.serve(network.names.admin_reply(identity.node), self._on_request)

    def _on_request(self, request: Request) -> None:
        answer = self._answers.get(request.name)
        if isinstance(answer, bytes):
            request.reply(answer)
        elif answer is not None:
            self._answers[request.name] = request
        else:
            parcel = read_message(request.parameters or b"", wish=bytes, certificate=bytes)
            data = Data(parcel["wish"])
            wish = read_message(data.content, verb=str, subject=str, instances=int | None, version=int | None)
            self._network.trust.learn(parcel["certificate"])
            self._network.trust.verify(data, partial(self._on_wish, request, data.name, wish, parcel["certificate"]))

    def _on_wish(
        self, request: Request, name: Name, wish: dict[str, Any], certificate: bytes, signer: Signer | None
    ) -> None:
        network, founder = self._network, self._founder()
        if signer is None or not signer.admin:
            refused = "only an admin key may do that; issue one with `iceflow keys issue --admin`"
            request.reply(self._sign(request.name, founder, refused=refused))
        elif signer.node is not None and not name.startswith(network.names.admin_request(signer.node)):
            network.endpoint.drops.count("malformed", name, "not a wish for this run")
        elif founder is None or founder.busy or wish["version"] != founder.plan.version:
            request.reply(self._sign(request.name, founder))
        else:
            self._answers[request.name] = request
            if len(self._answers) > _REMEMBERED:
                del self._answers[next(iter(self._answers))]
            done = partial(self._decided, request.name, founder, certificate)
            if wish["verb"] == "scale":
                founder.scale(wish["subject"], wish["instances"], done, pin=True)
            elif wish["verb"] == "drain":
                founder.drain(wish["subject"], done)
            else:
                done(f"this version of IceFlow cannot {wish['verb'][:40]!r}")

    def _decided(self, name: Name, founder: Coordinator, certificate: bytes, refused: str | None) -> None:
        def answer_privately(reason: bytes) -> None:
            self._answer(name, self._sign(name, self._founder(), encrypted_reason=reason))

        if refused and self._network.trust.encrypts:
            reason = refused[:_REASON_CHARACTERS].encode(errors="replace")
            self._network.trust.encrypt_for(certificate, reason, answer_privately)
        else:
            self._answer(name, self._sign(name, self._founder(), None if refused else founder.plan.version, refused))

    def _answer(self, name: Name, answer: bytes) -> None:
        request, self._answers[name] = self._answers.get(name), answer
        if isinstance(request, Request):
            request.reply(answer)

    def _sign(
        self,
        name: Name,
        founder: Coordinator | None,
        granted: int | None = None,
        refused: str | None = None,
        encrypted_reason: bytes | None = None,
    ) -> bytes:
        version, settled = (founder.plan.version, founder.settled) if founder else (0, 0)
        reason = refused and refused[:_REASON_CHARACTERS]
        verdict = RequestReply(self._identity.coordinator or "", version, settled, granted, reason)
        return self._network.trust.sign(name, write_message(**verdict._asdict(), encrypted_reason=encrypted_reason))
