"""Multicast questions, by which a process finds a run or an actor without knowing any address.

A question is an Interest for `<prefix>/<subject>/<nonce>` under the application's sync prefix, which every process
hears. The nonce keeps caches from answering and old answers from being replayed.

NDN delivers only the first answer to an Interest. So besides its arguments, the subject says who should keep silent:
processes under another trust anchor, and the holders of certificates that the asker has refused. The subject is not
signed, and nothing in it is trusted.
"""

import logging
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from types import GenericAlias
from typing import Any, Generic, TypeVar, cast

import msgspec

from iceflow.codec.messages import Count, Message, decode, encode
from iceflow.model.errors import Malformed
from iceflow.net.clock import Alarm
from iceflow.net.packets.name import Name, generic, split, to_uri, value_of
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer, Trust
from iceflow.net.transport.endpoint import Endpoint, Pending, Request
from iceflow.stream.protocol.names import AppNames

log = logging.getLogger("iceflow")

_FIND_SECONDS = 0.5  # between questions about an actor
_MAX_REFUSED = 16  # when more certificates are refused, the holder of the oldest may answer again
_REFUSAL_SECONDS = 30.0  # a refusal expires, since its cause may be a wrong clock that is then set right


class Answer(Message):
    """The fields that every answer begins with. Each kind of question has a subclass."""

    node: str  # the sender
    certificate: bytes  # the sender's


class ActorLocation(Answer):
    """The answer to the question `find`, whose one argument is the name of an actor."""

    run: Count
    hosts: list[str]  # the node of each instance
    outputs: list[str]  # the names of the actor's public outputs; a sink has none
    former_hosts: list[str] = msgspec.field(default_factory=list)  # the nodes that have ever been drained


A = TypeVar("A", bound=Answer)


class Questions(Generic[A]):
    """Asks questions of one kind. `on_answer` gets each verified answer, or None for an answer that was refused."""

    def __init__(
        self, endpoint: Endpoint, trust: Trust, prefix: Name, kind: type[A], on_answer: Callable[[A | None], None]
    ) -> None:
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
        self._open.append(endpoint.express(name + generic(endpoint.random.randbytes(8)), self._on_data, lambda _: None))

    def cancel(self) -> None:
        self._cancelled = True
        for pending in self._open:
            pending.cancel()

    def _on_data(self, data: Data) -> None:
        try:
            answer = decode(data.content, self._kind)
        except Malformed:
            self._on_answer(None)
            raise
        if self._trust.learn(answer.certificate):  # only the anchor's signature on it counts, whoever sent it
            self._trust.verify(data, partial(self._on_verified, data.name, answer))
            return
        self._refused_until[_short_digest(answer.certificate)] = self._endpoint.clock.now() + _REFUSAL_SECONDS
        if len(self._refused_until) > _MAX_REFUSED:
            del self._refused_until[min(self._refused_until, key=self._refused_until.__getitem__)]
        self._on_answer(None)

    def _on_verified(self, name: Name, answer: A, signer: Signer | None) -> None:
        if signer is not None and not signer.may_speak_for(answer.node):
            self._endpoint.drops.count("wrong signer", name, f"node {signer.node!r} answered as another")
            signer = None
        if not self._cancelled:
            self._on_answer(None if signer is None else answer)


def answer_questions(
    endpoint: Endpoint,
    trust: Trust,
    prefix: Name,
    argument_types: tuple[Any, ...],
    respond: Callable[..., Answer | None],
) -> None:
    """Call `respond` with the arguments of each question under `prefix`, and send its answer if it gives one."""
    subject_type = cast(type[tuple[Any, ...]], GenericAlias(tuple, (bytes, list[bytes], *argument_types)))

    def on_request(request: Request) -> None:
        components = split(request.name[len(prefix) :])
        if len(components) != 2:
            raise Malformed("a question of another form")
        anchor_id, refused, *arguments = decode(value_of(components[0]), subject_type)
        if anchor_id != trust.anchor_id:
            detail = "a process under another trust anchor, or without keys, is looking for this application"
            endpoint.drops.count("untrusted key", prefix, detail)
        elif _short_digest(trust.certificate) in refused:
            endpoint.drops.count("shunned", prefix, "a process refuses this one's certificate; has it expired?")
        elif (answer := respond(*arguments)) is not None:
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
