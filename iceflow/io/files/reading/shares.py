"""Dividing files between the instances of a source."""

from typing import NamedTuple

from iceflow.io.files.decoding.blocks import is_plain
from iceflow.io.files.decoding.unpacking import MAGIC_BYTES
from iceflow.io.files.reading.inventory import Entry


class Share(NamedTuple):
    """The records of a file that are complete after more than `start` of its bytes, and after at most `stop`."""

    path: str
    size: int
    start: int = 0
    stop: int | None = None  # None for the end of the file, which may complete a record too


def shares_of(files: list[Entry], instance: int, instances: int, encoding: str) -> list[Share]:
    """An equal run of the bytes of all files laid end to end. A packed file goes whole to whoever has its middle."""
    if instances == 1:
        return [Share(file.path, file.size) for file in files]
    total = sum(file.size for file in files)
    start, stop = total * (instance - 1) // instances, total * instance // instances
    shares = []
    for file in files:
        if max(start, 0) < min(stop, file.size):
            if (start <= 0 and file.size <= stop) or _can_be_split(file.path, encoding):
                shares.append(Share(file.path, file.size, max(start, 0), stop if stop < file.size else None))
            elif start <= file.size // 2 < stop:
                shares.append(Share(file.path, file.size))
        start, stop = start - file.size, stop - file.size
    return shares


def _can_be_split(path: str, encoding: str) -> bool:
    with open(path, "rb") as file:
        return is_plain(file.read(MAGIC_BYTES), encoding)
