"""Multicast questions, by which a process finds a run or an actor without knowing any address.

A question is an Interest for `<prefix>/<subject>/<nonce>` under the application's sync prefix, which every process
hears. The nonce keeps caches from answering and old answers from being replayed.

NDN delivers only the first answer to an Interest. So besides its arguments, the subject says who should keep silent:
processes under another trust anchor, and the holders of certificates that the asker has refused. The subject is not
signed, and nothing in it is trusted.

Questions and the first fields of answers look alike in every wire format, so that processes of different formats can
tell each other so. From format 2 on, a question's nonce is preceded by a byte with its format.
"""

import logging
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from types import GenericAlias
from typing import Any, Generic, TypeVar, cast

import msgspec

from iceflow.codec.messages import PUBLIC_FORMAT, WIRE_FORMAT, Count, Message, decode, encode, format_of
from iceflow.model.errors import Malformed
from iceflow.net.clock import Alarm
from iceflow.net.packets.name import Name, generic, split, to_uri, value_of
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer, Trust
from iceflow.net.transport.endpoint import Endpoint, Pending, Request
from iceflow.stream.protocol.names import AppNames

log = logging.getLogger("iceflow")

_FIND_SECONDS = 0.5  # between questions about an actor
_NONCE_BYTES = 8
_OTHER_FORMAT_SECONDS = 0.2  # an answer that the asker cannot use waits this long, so that a useful one comes first
_MAX_REFUSED = 16  # when more certificates are refused, the holder of the oldest may answer again
_REFUSAL_SECONDS = 30.0  # a refusal expires, since its cause may be a wrong clock that is then set right


class Answer(Message):
    """The fields that every answer begins with. Each kind of question has a subclass."""

    node: str  # the sender
    certificate: bytes  # the sender's


class _AnswerOfAnyFormat(msgspec.Struct):
    """The fields that an answer has in every wire format."""

    wire_format: Count = msgspec.field(name="v")
    node: str
    certificate: bytes


class ActorLocation(Answer):
    """The answer to the question `find`, whose one argument is the name of an actor."""

    run: Count
    hosts: list[str]  # the node of each instance
    outputs: list[str]  # the names of the actor's public outputs; a sink has none
    former_hosts: list[str] = msgspec.field(default_factory=list)  # see `RunNetwork.former_hosts`


A = TypeVar("A", bound=Answer)


class Questions(Generic[A]):
    """Asks questions of one kind. `on_answer` gets each verified answer, or None for an answer that was refused.

    An answer of another wire format is refused, after `on_other_format` has been given that format and its sender.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        prefix: Name,
        kind: type[A],
        on_answer: Callable[[A | None], None],
        on_other_format: Callable[[int, str], None] | None = None,
    ) -> None:
        self._format = format_of(kind)
        self._on_other_format = on_other_format
        self._endpoint = endpoint
        self._trust = trust
        self._prefix = prefix
        self._kind = kind
        self._on_answer = on_answer
        self._open: list[Pending] = []
        self._refused_until: dict[bytes, float] = {}  # by the certificate's short digest
        self._cancelled = False

    @property
    def open(self) -> bool:
        """Whether a question is still waiting for its answer."""
        return any(pending.waiting for pending in self._open)

    def ask(self, *arguments: Any) -> None:
        endpoint, now = self._endpoint, self._endpoint.clock.now()
        refused = [digest for digest, until in self._refused_until.items() if now < until]
        name = self._prefix + generic(encode([self._trust.anchor_id, refused, *arguments]))
        self._open = [pending for pending in self._open if pending.waiting]
        nonce = (b"" if self._format == PUBLIC_FORMAT else bytes([self._format])) + endpoint.random.randbytes(
            _NONCE_BYTES
        )
        self._open.append(endpoint.express(name + generic(nonce), self._on_data, lambda _: None))

    def cancel(self) -> None:
        self._cancelled = True
        for pending in self._open:
            pending.cancel()

    def _on_data(self, data: Data) -> None:
        try:
            sender = decode(data.content, _AnswerOfAnyFormat)
            is_foreign = sender.wire_format != self._format and self._on_other_format is not None
            answer = None if is_foreign else decode(data.content, self._kind)
        except Malformed:
            self._on_answer(None)
            raise
        if self._trust.learn(sender.certificate):  # only the anchor's signature on it counts, whoever sent it
            self._trust.verify(data, partial(self._on_verified, data.name, sender, answer))
            return
        self._refused_until[_short_digest(sender.certificate)] = self._endpoint.clock.now() + _REFUSAL_SECONDS
        if len(self._refused_until) > _MAX_REFUSED:
            del self._refused_until[min(self._refused_until, key=self._refused_until.__getitem__)]
        self._on_answer(None)

    def _on_verified(self, name: Name, sender: _AnswerOfAnyFormat, answer: A | None, signer: Signer | None) -> None:
        if signer is not None and not signer.may_speak_for(sender.node):
            self._endpoint.drops.count("wrong signer", name, f"node {signer.node!r} answered as another")
            signer = None
        if self._cancelled:
            return
        if signer is not None and answer is None and self._on_other_format is not None:
            self._on_other_format(sender.wire_format, sender.node)
        self._on_answer(None if signer is None else answer)


def answer_questions(
    endpoint: Endpoint,
    trust: Trust,
    prefix: Name,
    argument_types: tuple[Any, ...],
    respond: Callable[..., Answer | None],
    respond_to_other_format: Callable[[int], Answer] | None = None,
) -> None:
    """Call `respond` with the arguments of each question under `prefix`, and send its answer if it gives one.

    A question that only nodes ask has `respond_to_other_format`, which is given the format of an asker that differs.
    """
    subject_type = cast(type[tuple[Any, ...]], GenericAlias(tuple, (bytes, list[bytes], *argument_types)))

    def on_request(request: Request) -> None:
        components = split(request.name[len(prefix) :])
        if len(components) != 2:
            raise Malformed("a question of another form")
        anchor_id, refused, *arguments = decode(value_of(components[0]), subject_type)
        nonce = value_of(components[1])
        wire_format = nonce[0] if len(nonce) > _NONCE_BYTES else PUBLIC_FORMAT
        if anchor_id != trust.anchor_id:
            detail = "a process under another trust anchor, or without keys, is looking for this application"
            endpoint.drops.count("untrusted key", prefix, detail)
        elif _short_digest(trust.certificate) in refused:
            endpoint.drops.count("shunned", prefix, "a process refuses this one's certificate; has it expired?")
        elif respond_to_other_format is not None and wire_format != WIRE_FORMAT:
            endpoint.clock.call_later(
                _OTHER_FORMAT_SECONDS, partial(reply, request, respond_to_other_format(wire_format))
            )
        elif (answer := respond(*arguments)) is not None:
            reply(request, answer)

    def reply(request: Request, answer: Answer) -> None:
        if not endpoint.closed:
            request.reply(trust.sign(request.name, encode(answer)))

    endpoint.serve(prefix, on_request, locally=False)


def _short_digest(certificate: bytes) -> bytes:
    return sha256(certificate).digest()[:8]


class ActorFinder:
    """Asks where an actor runs, again and again for as long as `wanted()`. It logs a warning if nobody answers."""

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        app: Name,
        actor: str,
        on_found: Callable[[ActorLocation], None],
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self._questions = Questions(endpoint, trust, AppNames(app).find, ActorLocation, self._on_answer)
        self._actor = actor
        self._description = f"{actor!r} of {to_uri(app)}"
        self._on_found = on_found
        self._wanted = wanted
        self._unanswered = 0
        self._alarm = Alarm(endpoint.clock, self._ask)
        self.hurry()

    def hurry(self) -> None:
        self._alarm.within(0)

    def cancel(self) -> None:
        self._alarm.cancel()
        self._questions.cancel()

    def _ask(self) -> None:
        self._alarm.within(_FIND_SECONDS)
        if self._wanted():
            self._unanswered += 1
            if self._unanswered >= 8 and self._unanswered.bit_count() == 1:  # at 8, 16, 32 and so on
                log.warning(
                    "awaiting %s: no node that holds these keys has answered; is it running, and on this forwarder "
                    "or routed from it?",
                    self._description,
                )
            self._questions.ask(self._actor)

    def _on_answer(self, found: ActorLocation | None) -> None:
        if found is not None and found.hosts:
            self._unanswered = 0
            self._on_found(found)
