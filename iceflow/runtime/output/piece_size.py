"""The rule for how many results a fused step makes at once: as many as take about 4 MiB of memory."""

from typing import Any

from iceflow.codec.sizes import mean_size
from iceflow.runtime.actors.program import LARGEST_SLICE

_FIRST_SLICE = 4  # the records that a map is given before anything is known of its results
_LARGE_RESULT_BYTES, _LARGE_GROWTH = 512, 4
_PIECE_BYTES = 4 * 2**20
_GROWTH = 16  # a few results say little about the rest
_MEASURED_EVERY = 8  # results; measuring each of many single ones would cost more than making it


class PieceSize:
    """Learns from one step's results how large they are. The size of its input says nothing about that."""

    __slots__ = ("_most", "_unmeasured", "fitting", "next", "result_bytes")

    def __init__(self, first: int = _FIRST_SLICE, most: int = LARGEST_SLICE) -> None:
        self.result_bytes = 0  # of one of the latest results
        self.fitting = self._most = most  # how many of those make a piece
        self.next = min(first, most)  # how many to make before they are measured again
        self._unmeasured = _MEASURED_EVERY

    def is_far_larger_than(self, records: list[Any], start: int) -> bool:
        """Whether the records from `start` on will grow so much that it pays to store them for a later turn."""
        size = self.result_bytes
        return size > _LARGE_RESULT_BYTES and size > _LARGE_GROWTH * mean_size(records[start:])

    def note(self, results: list[Any]) -> None:
        self._unmeasured += len(results)
        if results and (self._unmeasured >= _MEASURED_EVERY or self.fitting < self._most):
            self._unmeasured, self.result_bytes = 0, mean_size(results)
            self.fitting = max(min(_PIECE_BYTES // self.result_bytes, self._most), 1)
            self.next = min(max(self.next, _GROWTH * len(results)), self.fitting)
