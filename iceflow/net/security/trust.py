"""Signs with a node's key, and verifies packets against the application's trust anchor and schema.

A packet names the certificate of the key that signed it. If that certificate is unknown, the packet waits while the
certificate is fetched from its node.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import TypeAlias

import msgspec

from iceflow.model.errors import ConfigError, Malformed
from iceflow.net.clock import TimerHandle
from iceflow.net.drops import put_bounded
from iceflow.net.packets.name import Name, generic, to_uri
from iceflow.net.packets.packet import SHA256_WITH_ECDSA, Data, full_name, make_data, signature_info
from iceflow.net.security.certificate import KEY, NODE, Certificate, holder_of
from iceflow.net.security.keys import Keys
from iceflow.net.security.revocation import RevocationList, revoked_key_error
from iceflow.net.security.schema.checker import allows
from iceflow.net.security.signing import Signer
from iceflow.net.transport.commands import CommandKey
from iceflow.net.transport.endpoint import Endpoint, Failure, Pending, Request

UNTRUSTED = "untrusted key"
EXPIRED = "expired certificate"
REVOKED = "revoked key"
BAD_SIGNATURE = "bad signature"
NOT_ALLOWED = "not allowed by the schema"
NO_CERTIFICATE = "no certificate"

MAX_FETCHES = 256  # when full, the oldest is given up, since a real certificate arrives within a round trip
MAX_WAITING_PACKETS = 1024  # of up to 8800 bytes each; when full, the longest queue loses its oldest packet
FETCH_SECONDS = 4.0  # no Interest for a certificate is sent later than this after the first
REFUSAL_SECONDS = 1.0  # how long a certificate stays refused; short, since a forger may have answered for a real one

_BAD_ANSWERS = 3  # a fetch is given up after this many
_FIRST_PAUSE = 0.02  # seconds after a failed Interest; it doubles each time
_LONGEST_PAUSE = 0.5
_KNOWN = 4096  # certificates that the anchor issued; when full, the oldest is evicted
_REFUSED = 256  # refused certificates; when full, the oldest is evicted
_OWN_KEYS = 4  # the current key and those before it, which packets under way may still need
_RECENT = 64  # verified packets, which need no second signature check; when full, the oldest is evicted

_Done: TypeAlias = Callable[[Signer | None], None]


class _IssuedCertificate(msgspec.Struct):
    """A certificate that the anchor issued. It may have expired or been revoked."""

    certificate: Certificate
    signer: Signer


class _CertificateFetch(msgspec.Struct, eq=False):
    """The fetch of one certificate, and the packets that wait for it."""

    name: Name
    node: str | None
    deadline: float
    waiting: deque[tuple[Data, _Done]] = msgspec.field(default_factory=deque)
    step: Pending | TimerHandle | None = None  # the Interest in flight, or the timer for the next one
    pause: float = _FIRST_PAUSE
    bad_answers: int = 0
    fault: str = ""  # what was wrong with the last bad answer


class KeyedTrust:
    """The `Trust` of a process that has keys.

    It accepts a packet if the signing key was issued by the anchor, is valid now, is not revoked, and may sign that
    name. Packets signed with unknown keys use only the bounded tables of fetches and refusals, so they never delay
    packets from a known key.

    The caller must register `/<app>/node/<node>`, so that others can fetch this node's certificate.
    """

    def __init__(self, keys: Keys, endpoint: Endpoint, *, encrypts: bool = True) -> None:
        self.anchor_id = sha256(keys.anchor.wire).digest()[:8]
        self.encrypts = encrypts
        self.revocations = 0
        self.content_keys: dict[Name, bytes] = {}
        self.revoked = RevocationList(keys.anchor, endpoint.drops)
        self.revoked.watchers.append(self._count_revocation)
        self.renewal_watchers: list[Callable[[], None]] = []
        self._own_keys: deque[Keys] = deque(maxlen=_OWN_KEYS)  # the newest first
        self._holds = 0
        self._held: deque[Callable[[], None]] = deque()
        self._endpoint = endpoint
        self._clock = endpoint.clock
        self._known: dict[Name, _IssuedCertificate] = {}
        self._refused: dict[Name, tuple[float, str]] = {}  # until when, and why
        self._recent: dict[bytes, bytes] = {}  # packets by their signature
        self._fetches: dict[Name, _CertificateFetch] = {}
        self._waiting = 0
        self._use(keys)
        # This is not served locally, since another process may hold another key of this node, and its certificate.
        endpoint.serve(keys.app + NODE + generic(keys.node) + KEY, self._serve_certificate, locally=False)

    @property
    def known_nodes(self) -> list[str]:
        """The other nodes for which this process has seen a certificate that is not revoked."""
        nodes = {known.signer.node or "" for name, known in self._known.items() if not self.revoked.voids(name)}
        return sorted(nodes - {self.keys.node})

    def renew(self, keys: Keys) -> None:
        """Switch to a new key. Raise `ConfigError` unless it is valid, and has the same node and anchor."""
        if keys.anchor.wire != self.keys.anchor.wire:
            raise ConfigError("it was issued by another anchor, which takes a restart of all nodes")
        if keys.node != self.keys.node:
            raise ConfigError(f"it was issued to node {keys.node!r}, not to {self.keys.node!r}")
        if self.revoked.voids(keys.own.name):
            raise revoked_key_error(keys.node)
        keys.check(self._clock.wall())
        self._add_known(self._own)
        self._use(keys)
        for watcher in list(self.renewal_watchers):
            watcher()

    def hold(self) -> Callable[[], None]:
        """Delay `verify` and `encrypt_for` until the returned function is called.

        A process does this while it asks others for revocations that it may have missed.
        """
        self._holds += 1
        return self._end_hold

    def is_revoked(self, certificate: bytes) -> bool:
        try:
            return bool(self.revoked.by_node) and self.revoked.voids(Data(certificate).name)
        except Malformed:
            return False

    def sign(
        self, name: Name, content: bytes, *, freshness_ms: int = 0, final_block: Name | None = None, time_ms: int = 0
    ) -> bytes:
        info, sign = self._signing  # read as one, since another thread may renew the key
        return make_data(
            name, content, freshness_ms=freshness_ms, final_block=final_block, time_ms=time_ms, info=info, sign=sign
        )

    def verify(self, data: Data, done: _Done) -> None:
        if not self._holds or data.local:
            self.verify_now(data, done)
        elif len(self._held) < MAX_WAITING_PACKETS:
            self._held.append(partial(self.verify_now, data, done))
        else:
            self._refuse(data, done, NO_CERTIFICATE, "too many packets await the news of revocations")

    def verify_now(self, data: Data, done: _Done) -> None:
        """Like `verify`, but not delayed by `hold`."""
        if data.local:
            done(self._own.signer)
            return
        signature_type, key = data.signer()
        if signature_type != SHA256_WITH_ECDSA or key is None:
            self._refuse(data, done, UNTRUSTED, "no issued key signed it; does its sender run with --insecure?")
        elif known := self._lookup(key):
            self._verify_with(data, done, known)
        else:
            self._await_certificate(data, done, key)

    def verify_kept(self, data: Data, certificate: bytes) -> Signer | None:
        signers: list[Signer | None] = []
        try:
            self._verify_with(data, signers.append, self._check_certificate(certificate), may_have_expired=True)
        except Malformed as error:
            self._refuse(data, signers.append, UNTRUSTED, f"it was kept with a certificate, but {error}")
        return signers[0]

    def learn(self, certificate: bytes) -> bool:
        return self._if_trusted(certificate) is not None

    def entropy(self, size: int, /) -> bytes:
        return self.keys.entropy(size)

    def encrypt_for(
        self, certificate: bytes, content: bytes, done: Callable[[bytes], None], *, node: str | None = None
    ) -> None:
        if self._holds and certificate != self.certificate:
            if len(self._held) < MAX_WAITING_PACKETS:  # otherwise the reader will ask again
                self._held.append(partial(self.encrypt_for, certificate, content, done, node=node))
            return
        reader = self._if_trusted(certificate)
        if reader is not None and node in (None, reader.signer.node):
            done(self.keys.encrypt_for(reader.certificate, content))

    def decrypt(self, encrypted: bytes) -> bytes:
        *newer, oldest = self._own_keys
        for keys in newer:
            with suppress(Malformed):
                return keys.decrypt(encrypted)
        return oldest.decrypt(encrypted)

    def _use(self, keys: Keys) -> None:
        self.keys, self.certificate = keys, keys.certificate
        self._own_keys.appendleft(keys)
        self._own = _IssuedCertificate(keys.own, Signer(keys.node, keys.admin))
        self._signing = (signature_info(SHA256_WITH_ECDSA, keys.own.name), keys.sign)
        self._endpoint.command_key = CommandKey(SHA256_WITH_ECDSA, keys.own.name, keys.sign)

    def _count_revocation(self) -> None:
        self.revocations += 1

    def _end_hold(self) -> None:
        self._holds -= 1
        while self._held and not self._holds and not self._endpoint.closed:
            self._endpoint.drops.catch_malformed(None, self._held.popleft())

    def _if_trusted(self, certificate: bytes) -> _IssuedCertificate | None:
        try:
            known = self._check_certificate(certificate)
        except Malformed as error:
            self._endpoint.drops.count(UNTRUSTED, detail=f"a certificate was offered, but {error}")
            return None
        self._add_known(known)
        if lapse := self._lapse(known):
            self._endpoint.drops.count(EXPIRED, known.certificate.name, lapse)
            return None
        if self.revoked.voids(known.certificate.name):
            self._endpoint.drops.count(REVOKED, known.certificate.name, routine=True)
            return None
        return known

    def _serve_certificate(self, request: Request) -> None:
        for keys in self._own_keys:
            name = keys.own.name
            is_named = request.name in (name, full_name(name, keys.certificate))
            if is_named or (request.can_be_prefix and name.startswith(request.name)):
                request.reply(keys.certificate)
                return

    def _lookup(self, name: Name) -> _IssuedCertificate | None:
        return self._own if name == self.keys.own.name else self._known.get(name)

    def _verify_with(
        self, data: Data, done: _Done, known: _IssuedCertificate, *, may_have_expired: bool = False
    ) -> None:
        app, node = self.keys.app, known.signer.node
        if not may_have_expired and (lapse := self._lapse(known)):
            self._refuse(data, done, EXPIRED, lapse)
        elif self.revoked.voids(known.certificate.name) and not self.revoked.upholds(node or "", data.wire):
            self._refuse(data, done, REVOKED, f"the key of node {node!r} has been revoked")
        elif self._recent.get(data.signature) == data.wire:
            done(known.signer)
        elif not known.certificate.signed(data):
            self._refuse(data, done, BAD_SIGNATURE, f"it was altered, or the key of node {node!r} never signed it")
        elif not (data.name.startswith(app) and allows(data.name[len(app) :], known.certificate.name[len(app) :])):
            role = "an admin key" if known.signer.admin else "not an admin key"
            self._refuse(data, done, NOT_ALLOWED, f"the key of node {node!r} ({role}) may not sign this name")
        else:
            put_bounded(self._recent, data.signature, data.wire, _RECENT)
            done(known.signer)

    def _lapse(self, known: _IssuedCertificate) -> str | None:
        now = self._clock.wall()
        if lapse := self.keys.anchor.lapse(now):
            return f"the trust anchor {lapse}; check this host's clock, or make a new anchor and new keys"
        if lapse := known.certificate.lapse(now):
            return f"the certificate of node {known.signer.node!r} {lapse}; check the clocks, or issue it a new key"
        return None

    def _refuse(self, data: Data, done: _Done, reason: str, detail: str) -> None:
        self._endpoint.drops.count(reason, data.name, detail)
        done(None)

    def _check_certificate(self, wire: bytes) -> _IssuedCertificate:
        """Raise `Malformed` unless the anchor issued this certificate to a node. The message continues "..., but"."""
        app, anchor = self.keys.app, self.keys.anchor
        try:
            known = self._lookup(Data(wire).name)
            if known and known.certificate.wire == wire:
                return known
            certificate = Certificate(wire)
            signer = holder_of(app, certificate.name)
        except Malformed as error:
            raise Malformed(f"it is unusable ({error})") from None
        if certificate.issuer != anchor.name:
            raise Malformed(
                f"it was issued by {to_uri(certificate.issuer)[:200]}, not by this node's anchor; "
                f"issue all keys from one `iceflow keys init` directory"
            )
        if not anchor.signed(certificate.data):
            raise Malformed("it does not carry the anchor's signature")
        if not allows(certificate.name[len(app) :], anchor.name[len(app) :]):
            raise Malformed("the schema allows no certificate of its name")
        return _IssuedCertificate(certificate, signer)

    def _add_known(self, known: _IssuedCertificate) -> None:
        name = known.certificate.name
        put_bounded(self._known, name, known, _KNOWN)
        self._refused.pop(name, None)
        if fetch := self._fetches.get(name):
            self._finish_fetch(fetch, lambda data, done: self._verify_with(data, done, known))

    def _await_certificate(self, data: Data, done: _Done, key: Name) -> None:
        now = self._clock.now()
        try:
            node = holder_of(self.keys.app, key).node
            if len(key) > len(self.keys.app) + 200:  # too long to have been issued, and perhaps to be asked for
                raise Malformed("too long")
        except Malformed:
            self._refuse(data, done, UNTRUSTED, f"{to_uri(key)[:200]} is not a node's key in this application")
            return
        until, fault = self._refused.get(key, (now, ""))
        if now < until:
            self._refuse(data, done, UNTRUSTED, fault)
            return
        fetch = self._fetches.get(key)
        if fetch is None:
            fetch = self._fetches[key] = _CertificateFetch(key, node, now + FETCH_SECONDS)
            self._send_interest(fetch)
        fetch.waiting.append((data, done))
        self._waiting += 1
        if len(self._fetches) > MAX_FETCHES:
            oldest = next(iter(self._fetches.values()))
            self._finish_fetch(oldest, partial(self._refuse, reason=NO_CERTIFICATE, detail="too many keys are unknown"))
        elif self._waiting > MAX_WAITING_PACKETS:
            longest = max(self._fetches.values(), key=lambda other: len(other.waiting))
            self._waiting -= 1
            self._refuse(*longest.waiting.popleft(), NO_CERTIFICATE, "too many packets await a certificate")

    def _send_interest(self, fetch: _CertificateFetch) -> None:
        on_data, on_fail = partial(self._on_answer, fetch), partial(self._on_failure, fetch)
        fetch.step = self._endpoint.express(fetch.name, on_data, on_fail, bypass_caches=fetch.bad_answers > 0)

    def _on_answer(self, fetch: _CertificateFetch, data: Data) -> None:
        try:
            known = self._check_certificate(data.wire)
        except Malformed as error:
            fetch.bad_answers += 1
            fetch.fault = f"a certificate came for node {fetch.node!r}, but {error}"
            if fetch.bad_answers < _BAD_ANSWERS and self._clock.now() < fetch.deadline:
                self._send_interest(fetch)
            else:
                self._distrust(fetch)
        else:
            self._add_known(known)

    def _on_failure(self, fetch: _CertificateFetch, why: Failure) -> None:
        if self._clock.now() + fetch.pause < fetch.deadline:
            fetch.step = self._clock.call_later(fetch.pause, partial(self._send_interest, fetch))
            fetch.pause = min(2 * fetch.pause, _LONGEST_PAUSE)
        elif fetch.bad_answers:
            self._distrust(fetch)
        else:  # silence proves nothing, so the certificate is not recorded as refused
            prefix = to_uri(self.keys.app + NODE + generic(fetch.node or ""))
            detail = f"node {fetch.node!r} did not send its certificate ({why}); is it up, and is {prefix} routed?"
            self._finish_fetch(fetch, partial(self._refuse, reason=NO_CERTIFICATE, detail=detail))

    def _distrust(self, fetch: _CertificateFetch) -> None:
        put_bounded(self._refused, fetch.name, (self._clock.now() + REFUSAL_SECONDS, fetch.fault), _REFUSED)
        self._finish_fetch(fetch, partial(self._refuse, reason=UNTRUSTED, detail=fetch.fault))

    def _finish_fetch(self, fetch: _CertificateFetch, settle: Callable[[Data, _Done], None]) -> None:
        """End the fetch, and pass each waiting packet to `settle` in order. A malformed one does not stop the rest."""
        del self._fetches[fetch.name]
        self._waiting -= len(fetch.waiting)
        if fetch.step is not None:
            fetch.step.cancel()
        for data, done in fetch.waiting:
            self._endpoint.drops.catch_malformed(data.name, settle, data, done)
