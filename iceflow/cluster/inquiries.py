"""Inquiries: signed questions to a run's nodes, of which outsiders can read neither the question nor the answer.

The question is a signed Data packet. It is encrypted for the node's certificate, and travels in the parameters of an
Interest, so the asker needs no route. When the node has its answer, it replies with a receipt, whose name ends in a
random id. The asker then fetches the answer by that id, as an encrypted document. So no cache has an answer beforehand,
and a node that is asked again after a restart answers under new names.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from iceflow.cluster.access import RunAccess
from iceflow.codec.messages import NodeMessage, decode, encode
from iceflow.model.errors import Malformed
from iceflow.net.clock import Alarm
from iceflow.net.fetching.documents import SEGMENT_BYTES, DocumentFetcher, SignedSegments, encrypted_document
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.packets.name import SEGMENT, Name, generic, read_number, split
from iceflow.net.packets.packet import Data, with_parameters
from iceflow.net.security.signing import Signer
from iceflow.net.transport.endpoint import Request
from iceflow.net.transport.late_replies import LateReplies
from iceflow.stream.index.shelf import Shelf, padded
from iceflow.stream.protocol.run_network import RunNetwork

Q = TypeVar("Q")
A = TypeVar("A")

MAX_TEXT_BYTES = 3000  # of what a user wrote, in one question; with signatures and certificates, that fills a packet

_ID_BYTES = 8
_STRAGGLER_SECONDS = 0.4  # the wait for the other nodes, once one has given an answer that is enough

Handler: TypeAlias = Callable[[Q, Signer, Callable[[A], None]], None]  # calls its last argument once, at any time


@dataclass(frozen=True)
class Topic(Generic[Q, A]):
    """A kind of inquiry: its name on the wire, and the types of its question and its answer."""

    name: str
    question: type[Q]
    answer: type[A]


class _InquiryParameters(NodeMessage):
    """The parameters of the Interest."""

    question: bytes  # a `_SignedQuestion`
    is_encrypted: bool


class _SignedQuestion(NodeMessage):
    packet: bytes  # a Data packet that holds the topic's name and the encoded question
    certificate: bytes  # the asker's


class _PaddedAnswer(NodeMessage):
    content: bytes
    padding: bytes = b""


class Inquiry(Generic[Q, A]):
    """Puts a question to `nodes`, and calls `done` with the answers, by node, of those that have given one.

    `nodes` has each node's certificate, for which the question is encrypted, or `b""` if it need not be. The inquiry
    ends when all have answered, when nothing has come for `patience` seconds, or soon after an answer that `is_enough`.
    """

    def __init__(
        self,
        access: RunAccess,
        asker: str,
        topic: Topic[Q, A],
        question: Q,
        nodes: Mapping[str, bytes],
        done: Callable[[dict[str, A]], None],
        *,
        patience: float,
        is_enough: Callable[[A], bool] = lambda answer: False,
    ) -> None:
        endpoint, trust = access.endpoint, access.trust
        self._access = access
        self._topic = topic
        self._nodes = nodes
        self._done: Callable[[dict[str, A]], None] | None = done
        self._patience = patience
        self._is_enough = is_enough
        self._answers: dict[str, A] = {}
        self._fetchers: dict[str, PacketFetcher | DocumentFetcher] = {}
        self._ending = Alarm(endpoint.clock, self._finish)
        self._waiting = Alarm(endpoint.clock, self._finish_unless_advancing)
        self._waiting.within(patience if nodes else 0)
        name = access.names.question(asker) + generic(endpoint.random.randbytes(_ID_BYTES))
        signed = encode(_SignedQuestion(trust.sign(name, encode((topic.name, encode(question)))), trust.certificate))
        for node, certificate in sorted(nodes.items()):
            if certificate:
                trust.encrypt_for(certificate, signed, partial(self._send, node, is_encrypted=True), node=node)
            else:
                self._send(node, signed, is_encrypted=False)

    def cancel(self) -> None:
        self._done = None
        self._ending.cancel()
        self._waiting.cancel()
        for fetcher in self._fetchers.values():
            fetcher.cancel()

    def _send(self, node: str, question: bytes, *, is_encrypted: bool) -> None:
        if self._done is None:
            return
        endpoint, trust, names = self._access.endpoint, self._access.trust, self._access.names
        name, trailer = with_parameters(names.inquiries(node), encode(_InquiryParameters(question, is_encrypted)))
        fetch = partial(PacketFetcher, endpoint, trust, hint=names.hint(node), signed_by=node, can_be_prefix=True)
        self._fetchers[node] = fetch(name, partial(self._on_receipt, node), trailer=trailer)

    def _on_receipt(self, node: str, receipt: Data, signer: Signer) -> None:
        endpoint, trust, names = self._access.endpoint, self._access.trust, self._access.names
        name, on_answer = names.answers(node) + split(receipt.name)[-1], partial(self._on_answer, node)
        self._fetchers[node] = DocumentFetcher(endpoint, trust, name, on_answer, hint=names.hint(node), signed_by=node)

    def _on_answer(self, node: str, document: bytes) -> None:
        answer = self._answers[node] = decode(decode(document, _PaddedAnswer).content, self._topic.answer)
        del self._fetchers[node]
        if len(self._answers) == len(self._nodes):
            self._ending.within(0)
        elif self._is_enough(answer):
            self._ending.within(_STRAGGLER_SECONDS)

    def _finish_unless_advancing(self) -> None:
        heard = [fetcher.advanced_at for fetcher in self._fetchers.values() if isinstance(fetcher, DocumentFetcher)]
        if heard and (left := max(heard) + self._patience - self._access.endpoint.clock.now()) > 0.01:
            self._waiting.within(left)
        else:
            self._finish()

    def _finish(self) -> None:
        if (done := self._done) is not None:
            self.cancel()
            done(self._answers)


class InquiryServer:
    """A node's side. It answers only askers whose keys it trusts, and tells the topic's handler who has signed."""

    def __init__(self, network: RunNetwork, node: str) -> None:
        self._network = network
        self._answers = network.names.answers(node)
        self._topics: dict[str, tuple[Topic[Any, Any], Handler[Any, Any]]] = {}
        self._receipts = LateReplies()
        self._shelf = Shelf()
        network.endpoint.serve(network.names.inquiries(node), self._on_interest)
        network.endpoint.serve(self._answers, self._on_fetch)

    def handle(self, topic: Topic[Q, A], handler: Handler[Q, A]) -> None:
        self._topics[topic.name] = (topic, handler)

    def _on_interest(self, interest: Request) -> None:
        trust = self._network.trust
        if not self._receipts.take_if_repeated(interest):
            parameters = decode(interest.parameters or b"", _InquiryParameters)
            plain = trust.decrypt(parameters.question) if parameters.is_encrypted else parameters.question
            signed = decode(plain, _SignedQuestion)
            packet = Data(signed.packet)
            trust.learn(signed.certificate)
            trust.verify(packet, partial(self._on_verified, interest, packet))

    def _on_verified(self, interest: Request, packet: Data, signer: Signer | None) -> None:
        if signer is None or self._receipts.take_if_repeated(interest):  # as it may be while it is being verified
            return
        if signer.node is not None and not packet.name.startswith(self._network.names.question(signer.node)):
            raise Malformed("not a question for this run")
        topic_name, question = decode(packet.content, tuple[str, bytes])
        if topic_name not in self._topics:
            raise Malformed(f"a question on the unknown topic {topic_name[:40]!r}")
        topic, handler = self._topics[topic_name]
        decoded = decode(question, topic.question)
        self._receipts.hold(interest)
        handler(decoded, signer, partial(self._reply, interest.name))

    def _reply(self, name: Name, answer: object) -> None:
        network = self._network
        if network.endpoint.closed:
            return
        answer_id = generic(network.endpoint.random.randbytes(_ID_BYTES))
        content = encode(padded(_PaddedAnswer(encode(answer))))
        document = encrypted_document(network.trust, network.document_keys, content)
        self._shelf.keep(SignedSegments(self._answers + answer_id, document, SEGMENT_BYTES))
        self._receipts.reply(name, network.trust.sign(name + answer_id, b""))

    def _on_fetch(self, request: Request) -> None:
        last = split(request.name)[-1]
        document = self._shelf.get(request.name[: -len(last)])
        if document is not None and (packet := document.packet(self._network.trust, read_number(last, SEGMENT))):
            request.reply(packet)
