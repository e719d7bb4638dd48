"""Questions to whoever hears them: the only names, beside status queries, that hold no run id.

A question is `<prefix>/<subject>/<nonce>` under the multicast sync prefix. The nonce keeps caches from answering and
old answers from being replayed. The subject starts with the id of the asker's trust anchor, so that processes under
another anchor stay silent; nothing else about it is trusted.
"""

from collections.abc import Callable
from typing import Any

from iceflow.model.errors import Malformed
from iceflow.model.messages import dump, fits, load, read_message, write_message
from iceflow.net.endpoint import Endpoint, Failure, Pending, Request
from iceflow.net.name import Name, generic, split, value_of
from iceflow.net.packet import Data
from iceflow.net.signing import Signer, Trust


class Question:
    """Asks once. `done` gets the first answer's verified fields, or None; `answered` says if None was a bad answer."""

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        prefix: Name,
        subject: list[Any],
        shapes: dict[str, Any],
        done: Callable[[dict[str, Any] | None], None],
        *,
        lifetime: float = 1.0,
    ) -> None:
        self.answered = False
        self._endpoint = endpoint
        self._trust = trust
        self._shapes = shapes
        self._done: Callable[[dict[str, Any] | None], None] | None = done
        name = prefix + generic(dump([trust.anchor_id, *subject])) + generic(endpoint.random.randbytes(8))
        self._pending: Pending = endpoint.express(name, self._received, self._failed, lifetime=lifetime)

    def cancel(self) -> None:
        self._done = None
        self._pending.cancel()

    def _failed(self, why: Failure) -> None:
        self._finish(None)

    def _received(self, data: Data) -> None:
        self.answered = True
        try:
            fields = read_message(data.content, node=str, certificate=bytes, **self._shapes)
        except Malformed as error:
            self._endpoint.drops.count("malformed", data.name, str(error))
            self._finish(None)
            return

        def verified(signer: Signer | None) -> None:
            self._finish(fields if signer is not None and signer.may_speak_for(fields["node"]) else None)

        self._trust.learn(fields["certificate"])  # it stands or falls by the anchor's signature, whoever sent it
        self._trust.verify(data, verified)

    def _finish(self, fields: dict[str, Any] | None) -> None:
        done, self._done = self._done, None
        if done is not None:
            done(fields)


def answer_questions(
    endpoint: Endpoint,
    trust: Trust,
    node: str,
    prefix: Name,
    shape: tuple[Any, ...],
    answer: Callable[..., dict[str, Any] | None],
    *,
    locally: bool = False,
) -> None:
    """Call `answer` with each question's subject, which fits `shape`, and send the fields that it returns, if any."""

    def on_request(request: Request) -> None:
        parts = split(request.name[len(prefix) :])
        subject = load(value_of(parts[0])) if len(parts) == 2 else None
        if not fits(subject, (bytes, *shape)):
            raise Malformed("a question of another form")
        assert subject is not None
        if subject[0] != trust.anchor_id:
            detail = "a process under another trust anchor, or without keys, is looking for this application"
            endpoint.drops.count("untrusted key", prefix, detail)
        elif (fields := answer(*subject[1:])) is not None:
            request.reply(trust.sign(request.name, write_message(node=node, certificate=trust.certificate, **fields)))

    endpoint.serve(prefix, on_request, locally=locally)
