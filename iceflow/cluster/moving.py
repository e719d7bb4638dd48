"""Moving a whole instance: its old node serves its store and files as named data, and the new one fetches them.

They go in parts, numbered from 1. `<prefix>/<part>` is signed and gives the part's digest; its segments follow that
name. The old node never runs the instance again, so a part is the same whenever it is made. Its encryption is
repeatable too, under a key that is handed to the new node alone.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import Any

from iceflow.codec.messages import read_message, write_message
from iceflow.codec.payload import MAX_BATCH_BYTES
from iceflow.model.errors import Malformed
from iceflow.net.fetching.content_keys import KEY_ID_BYTES, KeyFetcher, serve_keys
from iceflow.net.fetching.objects import ObjectFetcher
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.packets.name import SEGMENT, Name, digits, read_digits, read_number, segment, split
from iceflow.net.packets.packet import Data, make_data
from iceflow.net.security.cipher import decrypt_repeatable, encrypt_repeatably
from iceflow.net.security.signing import Signer
from iceflow.net.transport.endpoint import Request
from iceflow.runtime.instance import InstanceResources
from iceflow.store import Store, disk
from iceflow.store.batch import WriteBatch
from iceflow.stream.protocol.manifest import LEAST_SEGMENT_BYTES, segment_bytes
from iceflow.stream.protocol.run_network import RunNetwork

_KEY_ID = bytes(KEY_ID_BYTES)  # a move has one key
_PART_BYTES = 2**21
_KEPT_PARTS = 3  # full: the oldest goes, and is made again from the start if it is asked for
_WAITING_REQUESTS = 512  # full: the oldest is forgotten, and its sender retries


def _pieces(store: Store, directory: Path | None) -> Iterator[tuple[str, bytes, bytes]]:
    for key, value in store.scan(b""):
        yield "rows", key, value
    for path in sorted(directory.rglob("*")) if directory else ():
        if path.is_file():
            assert directory is not None
            name = os.fsencode(path.relative_to(directory))
            yield "files", name, b""
            with path.open("rb") as file:
                yield from (("files", name, block) for block in iter(partial(file.read, _PART_BYTES // 2), b""))


def _parts(store: Store, directory: Path | None) -> Iterator[bytes]:
    part: dict[str, list[tuple[bytes, bytes]]] = {"rows": [], "files": []}
    size = 0
    for kind, key, value in _pieces(store, directory):
        part[kind].append((key, value))
        if (size := size + len(key) + len(value)) >= _PART_BYTES:
            yield write_message(**part, last=False)
            part, size = {"rows": [], "files": []}, 0
    yield write_message(**part, last=True)


class _Move:
    """One side of a move. It uses the store on the home's worker only."""

    def __init__(
        self, network: RunNetwork, prefix: Name, home: InstanceResources, on_error: Callable[[BaseException], None]
    ) -> None:
        self._network = network
        self._prefix = prefix
        self._home = home
        self._on_error = on_error
        self._store: Store | None = None
        self._stopped = False

    def stop(self, stopped: Callable[[], None]) -> None:
        def finish(_: object) -> None:
            self._home.worker.close()
            stopped()

        self._stopped = True
        self._home.worker.submit(self._close, finish, finish)

    def _close(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            store.close()

    def _submit(self, job: Callable[[], Any], done: Callable[[Any], None]) -> None:
        self._home.worker.submit(job, lambda result: None if self._stopped else done(result), self._on_error)


class Giving(_Move):
    """`secret` is the key of this move, and is the same at each start of this node."""

    def __init__(
        self,
        network: RunNetwork,
        prefix: Name,
        home: InstanceResources,
        on_error: Callable[[BaseException], None],
        taker: str,
        secret: bytes,
    ) -> None:
        super().__init__(network, prefix, home, on_error)
        self._secret = secret if network.trust.encrypts else None
        self._unserve_key = serve_keys(network.endpoint, network.trust, prefix, lambda _: self._secret, only_to=taker)
        self._made: dict[int, bytes] = {}
        self._waiting: list[Request] = []
        self._rest: Iterator[tuple[int, bytes]] = iter(())
        self._last = -1  # the last part that `_rest` has given
        self._making = False
        network.endpoint.serve(prefix, self._on_request)

    def stop(self, stopped: Callable[[], None]) -> None:
        self._network.endpoint.unserve(self._prefix)
        self._unserve_key()
        super().stop(stopped)

    def _close(self) -> None:
        self._rest = iter(())
        super()._close()

    def _on_request(self, request: Request) -> None:
        first, *rest = split(request.name[len(self._prefix) :]) or [b""]
        number = read_digits(first)
        if (part := self._made.get(number)) is None:
            self._waiting = [*self._waiting[1 - _WAITING_REQUESTS :], request]
            if not self._making:
                self._making = True
                self._submit(partial(self._make, number), partial(self._on_made, number))
            return
        size = segment_bytes(self._prefix + first)
        segments = -(-len(part) // size)
        if not rest:
            manifest = write_message(segments=segments, digest=sha256(part).digest(), encrypted=bool(self._secret))
            request.reply(self._network.trust.sign(request.name, manifest))
        elif len(rest) == 1 and (at := read_number(rest[0], SEGMENT)) < segments:
            request.reply(make_data(request.name, part[at * size : (at + 1) * size], final_block=segment(segments - 1)))

    def _make(self, number: int) -> bytes | None:
        if self._store is None or number <= self._last:
            self._store = self._store or self._home.open_store()
            self._rest = enumerate(_parts(self._store, self._home.host.directory), 1)
        for made, part in self._rest:
            self._last = made
            if made == number:
                return encrypt_repeatably(self._secret, part, digits(number)) if self._secret else part
        return None

    def _on_made(self, number: int, part: bytes | None) -> None:
        waiting, self._waiting, self._making = self._waiting, [], False
        if part is not None:
            self._made = dict([*list(self._made.items())[1 - _KEPT_PARTS :], (number, part)])
            for request in waiting:
                with contextlib.suppress(Malformed):
                    self._on_request(request)


class Taking(_Move):
    """Starts from an empty store each time, and calls `on_received` once all of it is safe."""

    def __init__(
        self,
        network: RunNetwork,
        prefix: Name,
        home: InstanceResources,
        on_error: Callable[[BaseException], None],
        giver: str,
        on_received: Callable[[], None],
    ) -> None:
        super().__init__(network, prefix, home, on_error)
        self._giver = giver
        self._on_received = on_received
        self._fetcher = ObjectFetcher(network.endpoint, partial(network.names.hint, giver))
        self._ask_giver = partial(
            PacketFetcher, network.endpoint, network.trust, hint=network.names.hint(giver), signed_by=giver
        )
        self._asking: PacketFetcher | KeyFetcher | None = None
        self._part = 0
        self._submit(self._open, self._next)

    def stop(self, stopped: Callable[[], None]) -> None:
        self._fetcher.clear()
        if self._asking is not None:
            self._asking.cancel()
        super().stop(stopped)

    def _open(self) -> bool:
        self._home.erase()
        self._store = self._home.open_store()
        return False

    def _next(self, whole: bool) -> None:
        if whole:
            self._on_received()
            return
        self._part += 1
        self._asking = self._ask_giver(self._prefix + digits(self._part), self._on_manifest)

    def _on_manifest(self, data: Data, signer: Signer) -> None:
        manifest = read_message(data.content, segments=int, digest=bytes, encrypted=bool)
        if not 1 <= manifest["segments"] <= 2 * MAX_BATCH_BYTES // LEAST_SEGMENT_BYTES:
            raise Malformed(f"a part of {manifest['segments']} segments")

        def fetch(secret: bytes | None) -> None:
            self._fetcher.fetch(data.name, manifest["segments"], manifest["digest"], partial(on_part, secret))

        def on_part(secret: bytes | None, part: bytes) -> None:
            self._submit(partial(self._write, part, secret), self._next)

        if manifest["encrypted"]:
            self._asking = KeyFetcher(
                self._network.endpoint, self._network.trust, self._prefix, _KEY_ID, self._ask_giver, fetch
            )
        else:
            fetch(None)

    def _write(self, content: bytes, secret: bytes | None) -> bool:
        if secret is not None:
            content = decrypt_repeatable(secret, content, digits(self._part))
        part = read_message(content, rows=[(bytes, bytes)], files=[(bytes, bytes)], last=bool)
        batch, host = WriteBatch(), self._home.host
        for key, value in part["rows"]:
            batch.put(key, value)
        assert self._store is not None
        self._store.commit(batch)
        for name, block in part["files"] if host.directory else ():
            relative = PurePosixPath(os.fsdecode(name))
            if relative.is_absolute() or ".." in relative.parts or host.directory is None:
                raise Malformed(f"node {self._giver!r} sent a file outside the instance's directory")
            _append(host.directory / relative, block, durable=host.durable)
        return bool(part["last"])


def _append(path: Path, block: bytes, *, durable: bool) -> None:
    try:
        disk.make_directories(path.parent, durable=durable)
        with open(path, "ab", opener=disk.private) as file:
            file.write(block)
        if durable:
            disk.flush(path)
            disk.flush(path.parent)
    except OSError as error:
        raise disk.unusable(path, error) from None
