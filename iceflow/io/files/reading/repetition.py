"""Telling whether a new stream repeats the one that an interrupted run had been reading."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

from iceflow.io.files.decoding.blocks import BLOCK_BYTES
from iceflow.model.errors import InputError

HEAD_BYTES = 4096


class Summary(NamedTuple):
    """Enough of the first `size` bytes of a stream to recognise them."""

    size: int = 0
    checksum: int = 0
    head: bytes = b""

    def extended(self, block: bytes) -> "Summary":
        head = self.head + block[: HEAD_BYTES - len(self.head)]
        return Summary(self.size + len(block), zlib.crc32(block, self.checksum), head)


class Repetition:
    """Compares the start of a new stream with all that was read of the old one, which is None if that is not known.

    Bounded input must be sent again from its start, and what has been read before is passed over. A live feed carries
    on, so it must not begin as the old one did. Input whose end had been read need not be sent again.
    """

    def __init__(self, name: str, old: Summary | None, *, live: bool, ended: bool) -> None:
        self._name = name
        self._old = old
        self._new = Summary()
        self._live = live and not ended
        self._ended = ended

    def check(self, read: Callable[[int], bytes | None]) -> bytes | None:
        """Take what `read` has ready. None until the answer is known, and then the new input that was taken."""
        if self._old is None:
            if self._live or self._ended:
                return b""
            raise self._refusal("cannot be compared with it")
        wanted = len(self._old.head) if self._live else self._old.size + self._ended  # one more, to see the end
        block = read(min(BLOCK_BYTES, wanted - self._new.size))
        self._new = self._new.extended(block or b"")
        if self._live:
            if block is None or not self._old.head.startswith(self._new.head):
                return self._new.head
            if self._new.size == wanted:
                raise InputError(
                    f"{self._name} is a new pipe that begins as the interrupted run's did, so its lines might be "
                    f"counted twice; send only what is new, or start again with an empty state directory"
                )
            return None
        if block is not None and self._new.size < wanted and self._old.head.startswith(self._new.head):
            return None
        if self._new == self._old or (self._ended and not self._new.size):
            return b""
        raise self._refusal(f"does not repeat the {self._old.size} bytes that were read from that")

    def _refusal(self, fault: str) -> InputError:
        return InputError(
            f"{self._name} is another pipe than the interrupted run's, and {fault}; send the same input again from "
            f"its start, or start again with an empty state directory (and with follow=True, if it is a live feed)"
        )
