"""Content keys: whoever encrypts something makes its key, and hands that to each key holder who asks.

The question is `<owner>/content-key/<key id>/<the asker's certificate>/<nonce>`. The answer is signed, and encrypted
for that certificate, so the question itself needs no signature. A certificate that is not trusted gets no answer.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from iceflow.model.errors import Malformed
from iceflow.net.clock import Alarm
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.packets.name import Name, generic, split, value_of
from iceflow.net.packets.packet import Data
from iceflow.net.security.cipher import SECRET_BYTES
from iceflow.net.security.signing import Signer, Trust
from iceflow.net.transport.endpoint import Endpoint, Failure, Request

CONTENT_KEY = generic("content-key")
KEY_ID_BYTES = 8

_USES = 2**24  # of one key, far below the 2**32 at which random nonces might repeat
_FETCHED_KEYS = 4096  # of a process; full: the oldest is fetched again when it is needed
_PATIENCE_SECONDS = 5.0  # then the question is asked anew, since the asker's certificate may have been renewed


class ContentKey(NamedTuple):
    id: bytes
    secret: bytes


class KeyMaker:
    """Gives the key to encrypt under. It starts a new one after every revocation. For one thread at a time."""

    def __init__(self, trust: Trust) -> None:
        self.entropy = trust.entropy
        self._trust = trust
        self._made: list[ContentKey] = []  # all are kept, since a document may be served for as long as a run lasts
        self._revocations = trust.revocations
        self._uses_left = 0

    def use(self) -> ContentKey:
        """The key for one encryption."""
        revocations = self._trust.revocations
        if not self._uses_left or revocations != self._revocations:
            self._made.append(ContentKey(self.entropy(KEY_ID_BYTES), self.entropy(SECRET_BYTES)))
            self._revocations, self._uses_left = revocations, _USES
        self._uses_left -= 1
        return self._made[-1]

    def secret_of(self, key_id: bytes) -> bytes | None:
        return dict(self._made).get(key_id)


def serve_keys(
    endpoint: Endpoint,
    trust: Trust,
    owner: Name,
    secret_of: Callable[[bytes], bytes | None],
    *,
    only_to: str | None = None,
) -> Callable[[], None]:
    """Hand out the keys of `owner` to any key holder, or `only_to` one node. Returns what ends that."""
    prefix = owner + CONTENT_KEY

    def on_request(request: Request) -> None:
        parts = [value_of(part) for part in split(request.name[len(prefix) :])]
        if len(parts) != 3:
            raise Malformed("a question for a content key of another form")
        if (secret := secret_of(parts[0])) is None:
            endpoint.drops.count("collected", prefix, routine=True)
        else:
            trust.encrypt_for(parts[1], secret, partial(reply, request), node=only_to)

    def reply(request: Request, encrypted: bytes) -> None:
        request.reply(trust.sign(request.name, encrypted))

    endpoint.serve(prefix, on_request)
    return partial(endpoint.unserve, prefix)


class AskOwner(Protocol):
    """Starts an `PacketFetcher` that only a key's owner may answer."""

    def __call__(self, name: Name, on_data: Callable[[Data, Signer], None], /) -> PacketFetcher: ...


class KeyFetcher:
    """Fetches a content key, until it has it or is cancelled. A process fetches each key only once."""

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        owner: Name,
        key_id: bytes,
        ask: AskOwner,
        on_secret: Callable[[bytes], None],
    ) -> None:
        self._endpoint = endpoint
        self._trust = trust
        self._name = owner + CONTENT_KEY + generic(key_id)
        self._ask_owner = ask
        self._on_secret = on_secret
        self._asking: PacketFetcher | None = None
        self._again = Alarm(endpoint.clock, self._ask)
        self._again.within(0)

    @property
    def trouble(self) -> Failure | None:
        return self._asking.trouble if self._asking else None

    def cancel(self) -> None:
        self._again.cancel()
        if self._asking is not None:
            self._asking.cancel()

    def _ask(self) -> None:
        self.cancel()
        if (secret := self._trust.content_keys.get(self._name)) is not None:
            self._on_secret(secret)
            return
        self._again.within(_PATIENCE_SECONDS)
        question = generic(self._trust.certificate) + generic(self._endpoint.random.randbytes(8))
        self._asking = self._ask_owner(self._name + question, self._on_data)

    def _on_data(self, data: Data, signer: Signer) -> None:
        secret, fetched = self._trust.decrypt(data.content), self._trust.content_keys
        if len(secret) != SECRET_BYTES:
            raise Malformed(f"a content key of {len(secret)} bytes")
        self._again.cancel()
        fetched[self._name] = secret
        if len(fetched) > _FETCHED_KEYS:
            del fetched[next(iter(fetched))]
        self._on_secret(secret)
