"""Questions to whoever hears them.

A question is `<prefix>/<subject>/<nonce>` under the multicast sync prefix. The nonce keeps caches from answering and
old answers from being replayed. The first answer uses a question up, so the subject says who should keep silent: all
under another trust anchor, and the holders of certificates that the asker has refused. Nothing in it is trusted.
"""

from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import Any, TypeAlias

from iceflow.codec.messages import dump, fits, load, read_message, write_message
from iceflow.model.errors import Malformed
from iceflow.net.packets.name import Name, generic, split, value_of
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer, Trust
from iceflow.net.transport.endpoint import Endpoint, Pending, Request

Answer: TypeAlias = dict[str, Any]

_SHUNNED = 16  # full: the oldest may answer again
_SHUN_SECONDS = 30.0  # a certificate may have been refused by a clock that is then set right


class Questions:
    """`on_answer` gets the verified fields of each answer, which fit `shapes`; or None if an answer was refused."""

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        prefix: Name,
        shapes: dict[str, Any],
        on_answer: Callable[[Answer | None], None],
    ) -> None:
        self._endpoint = endpoint
        self._trust = trust
        self._prefix = prefix
        self._shapes = shapes
        self._on_answer = on_answer
        self._open: list[Pending] = []
        self._shunned: dict[bytes, float] = {}  # until when
        self._cancelled = False

    @property
    def open(self) -> bool:
        return any(pending.waiting for pending in self._open)

    def ask(self, *subject: Any) -> None:
        endpoint, now = self._endpoint, self._endpoint.clock.now()
        shunned = [mark for mark, until in self._shunned.items() if now < until]
        name = self._prefix + generic(dump([self._trust.anchor_id, shunned, *subject]))
        self._open = [pending for pending in self._open if pending.waiting]
        self._open.append(endpoint.express(name + generic(endpoint.random.randbytes(8)), self._on_data, lambda _: None))

    def cancel(self) -> None:
        self._cancelled = True
        for pending in self._open:
            pending.cancel()

    def _on_data(self, data: Data) -> None:
        try:
            fields = read_message(data.content, node=str, certificate=bytes, **self._shapes)
        except Malformed:
            self._on_answer(None)
            raise
        if self._trust.learn(fields["certificate"]):  # it stands or falls by the anchor's signature, whoever sent it
            self._trust.verify(data, partial(self._on_verified, data.name, fields))
            return
        self._shunned[_mark(fields["certificate"])] = self._endpoint.clock.now() + _SHUN_SECONDS
        if len(self._shunned) > _SHUNNED:
            del self._shunned[min(self._shunned, key=self._shunned.__getitem__)]
        self._on_answer(None)

    def _on_verified(self, name: Name, fields: Answer, signer: Signer | None) -> None:
        if signer is not None and not signer.may_speak_for(fields["node"]):
            self._endpoint.drops.count("wrong signer", name, f"node {signer.node!r} answered as another")
            signer = None
        if not self._cancelled:
            self._on_answer(None if signer is None else fields)


def answer_questions(
    endpoint: Endpoint,
    trust: Trust,
    node: str,
    prefix: Name,
    shape: tuple[Any, ...],
    answer: Callable[..., Answer | None],
) -> None:
    """Call `answer` with each question's subject, which fits `shape`, and send the fields that it returns, if any."""

    def on_request(request: Request) -> None:
        parts = split(request.name[len(prefix) :])
        subject: Any = load(value_of(parts[0])) if len(parts) == 2 else None
        if not fits(subject, (bytes, [bytes], *shape)):
            raise Malformed("a question of another form")
        if subject[0] != trust.anchor_id:
            detail = "a process under another trust anchor, or without keys, is looking for this application"
            endpoint.drops.count("untrusted key", prefix, detail)
        elif _mark(trust.certificate) in subject[1]:
            endpoint.drops.count("shunned", prefix, "a process refuses this one's certificate; has it expired?")
        elif (fields := answer(*subject[2:])) is not None:
            request.reply(trust.sign(request.name, write_message(node=node, certificate=trust.certificate, **fields)))

    endpoint.serve(prefix, on_request, locally=False)


def _mark(certificate: bytes) -> bytes:
    return sha256(certificate).digest()[:8]
