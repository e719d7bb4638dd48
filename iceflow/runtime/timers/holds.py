"""The epochs that pending timers and deferred records keep open."""

import heapq

_SPARE_EPOCHS = 1024


class HeldEpochs(dict[int, int]):
    """How many pieces of work hold each epoch. Add to an epoch's count and subtract from it in place.

    There may be as many epochs as timers, so the earliest is not searched for.
    """

    def __init__(self) -> None:
        self._heap: list[int] = []  # the dict's keys
        self._kept = 0  # by the last `tidy` that forgot any

    def __missing__(self, epoch: int) -> int:
        heapq.heappush(self._heap, epoch)
        return 0

    def tidy(self) -> None:
        """Forget the epochs that nothing holds, if there are many. They gather behind one that is held for long."""
        if len(self) > 2 * self._kept + _SPARE_EPOCHS:
            for epoch in [epoch for epoch, count in self.items() if not count]:
                del self[epoch]
            self._heap, self._kept = sorted(self), len(self)

    def earliest(self) -> int | None:
        while self._heap and not self[self._heap[0]]:
            del self[heapq.heappop(self._heap)]
        return self._heap[0] if self._heap else None
