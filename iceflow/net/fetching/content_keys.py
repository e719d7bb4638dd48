"""Content keys, the symmetric keys with which records and documents are encrypted.

The producer of the content makes the key, and hands it to any trusted node that asks. The Interest is named
`<owner>/content-key/<key id>/<the requester's certificate>/<nonce>`. The answer is signed, and encrypted for that
certificate, so the Interest itself needs no signature. An untrusted certificate gets no answer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

from iceflow.model.errors import Malformed
from iceflow.net.clock import Alarm
from iceflow.net.drops import put_bounded
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.packets.name import Name, generic, split, value_of
from iceflow.net.packets.packet import Data
from iceflow.net.security.cipher import SECRET_BYTES
from iceflow.net.security.signing import Signer, Trust
from iceflow.net.transport.endpoint import Endpoint, Failure, Request

CONTENT_KEY = generic("content-key")
KEY_ID_BYTES = 8

_USES = 2**24  # encryptions with one key; far below the 2**32 at which random nonces might repeat
_FETCHED_KEYS = 4096  # kept by one process; when full, the oldest is evicted
_RESTART_SECONDS = 5.0  # a fetch starts over this often, since our certificate may have been renewed


class ContentKey(NamedTuple):
    """A secret, and the public id by which readers ask for it."""

    id: bytes
    secret: bytes


class KeyMaker:
    """Supplies the key to encrypt with, and switches to a new key after every revocation. It is not thread-safe."""

    def __init__(self, trust: Trust) -> None:
        self.entropy = trust.entropy
        self._trust = trust
        self._made: list[ContentKey] = []  # all are kept, since a document may be served for as long as a run lasts
        self._revocations = trust.revocations
        self._uses_left = 0

    def use(self) -> ContentKey:
        """Return the key for one encryption."""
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
    """Hand out the keys of `owner` to any trusted node, or `only_to` one. Return a function that stops doing so."""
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


# Starts a fetch that only the key's owner may answer, given the name and the `on_data` callback.
FetchFromOwner: TypeAlias = Callable[[Name, Callable[[Data, Signer], None]], PacketFetcher]


@dataclass(eq=False, repr=False)
class KeyFetcher:
    """Fetches a content key until it has it or is cancelled. A key that this process already has is not fetched."""

    _endpoint: Endpoint
    _trust: Trust
    _owner: Name
    _key_id: bytes
    _fetch_from_owner: FetchFromOwner
    _on_secret: Callable[[bytes], None]

    def __post_init__(self) -> None:
        self._name = self._owner + CONTENT_KEY + generic(self._key_id)
        self._fetcher: PacketFetcher | None = None
        self._restart = Alarm(self._endpoint.clock, self._start)
        self._restart.within(0)

    @property
    def trouble(self) -> Failure | None:
        return self._fetcher.trouble if self._fetcher else None

    def cancel(self) -> None:
        self._restart.cancel()
        if self._fetcher is not None:
            self._fetcher.cancel()

    def _start(self) -> None:
        self.cancel()
        if (secret := self._trust.content_keys.get(self._name)) is not None:
            self._on_secret(secret)
            return
        self._restart.within(_RESTART_SECONDS)
        question = generic(self._trust.certificate) + generic(self._endpoint.random.randbytes(8))
        self._fetcher = self._fetch_from_owner(self._name + question, self._on_data)

    def _on_data(self, data: Data, signer: Signer) -> None:
        secret = self._trust.decrypt(data.content)
        if len(secret) != SECRET_BYTES:
            raise Malformed(f"a content key of {len(secret)} bytes")
        self._restart.cancel()
        put_bounded(self._trust.content_keys, self._name, secret, _FETCHED_KEYS)
        self._on_secret(secret)
