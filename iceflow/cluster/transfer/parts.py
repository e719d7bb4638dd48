"""Cutting a store and its files into parts, and putting them together again. Snapshots store parts as they are."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec

from iceflow.codec.messages import Message, decode, encode
from iceflow.codec.payload import MAX_BATCH_BYTES
from iceflow.model.errors import Malformed
from iceflow.net.fetching.content_keys import KEY_ID_BYTES
from iceflow.runtime.callbacks.context import HostServices
from iceflow.store import Store, disk
from iceflow.store.batch import WriteBatch
from iceflow.store.pinning import PinnedStore
from iceflow.stream.protocol.manifest import LEAST_SEGMENT_BYTES

KEY_ID = bytes(KEY_ID_BYTES)  # a transfer has only one key

_PART_BYTES = 2**21


class PartHeader(Message):
    """The content of the signed packet that describes a part."""

    segments: Annotated[int, msgspec.Meta(ge=1, le=2 * MAX_BATCH_BYTES // LEAST_SEGMENT_BYTES)]
    digest: bytes
    encrypted: bool


class StorePart(Message):
    """One part of an instance's data."""

    rows: list[tuple[bytes, bytes]]  # keys and values of the store
    files: list[tuple[bytes, bytes]]  # a relative path, and a block to append to that file
    last: bool


def parts_of(pinned: PinnedStore) -> Iterator[bytes]:
    part, size = StorePart([], [], last=False), 0
    for field, entries in (("rows", pinned.rows()), ("files", pinned.file_blocks())):
        for key, value in entries:
            getattr(part, field).append((key, value))
            if (size := size + len(key) + len(value)) >= _PART_BYTES:
                yield encode(part)
                part, size = StorePart([], [], last=False), 0
    yield encode(StorePart(part.rows, part.files, last=True))


def store_part(content: bytes, store: Store, host: HostServices) -> bool:
    """Add a part to a store and to the files beside it. Return whether it was the last."""
    part, batch = decode(content, StorePart), WriteBatch()
    for key, value in part.rows:
        batch.put(key, value)
    store.commit(batch)
    for name, block in part.files if host.directory else ():
        relative = PurePosixPath(os.fsdecode(name))
        if relative.is_absolute() or ".." in relative.parts or host.directory is None:
            raise Malformed("a file outside the instance's directory")
        _append(host.directory / relative, block, durable=host.durable)
    return part.last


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
