"""The end and the epoch of each key's last result, for as long as a later record or result may depend on them."""

from typing import Any

from iceflow.model.times import AFTER_ALL, BEFORE_ALL
from iceflow.operators.windows.open_windows.base import Closed
from iceflow.state.containers import StateDict

_SPARE_KEYS = 1024  # those that no longer matter are searched for when there are this many more than twice the others


class LastResults:
    """The end matters while a late record could fall into that session. The epoch matters while a window could have an
    earlier one. `table` maps a key to both.
    """

    def __init__(self, table: StateDict, gap: int | None) -> None:
        """`gap` is that of the sessions, if late records may come to them."""
        self.table, self._gap = table, gap
        self._greatest_end = max((end for _, (end, _) in table.peek_items()), default=BEFORE_ALL)
        self._greatest_epoch = max((epoch for _, (_, epoch) in table.peek_items()), default=0)
        self._kept = len(table)  # by the last search

    def end_of(self, key: Any) -> int:
        end: int = self.table.get(key, (BEFORE_ALL, 0))[0]
        return end

    def note(self, closed: Closed, watermark: int) -> None:
        """Take new results, and raise the epoch of each to that of its key's last one."""
        rows, times, epochs = closed
        table = self.table
        if self._greatest_epoch or any(epochs):
            for at, ((key, _), _) in enumerate(rows):
                if (last := table.get(key)) is not None and last[1] > epochs[at]:
                    epochs[at] = last[1]
                table.put(key, (times[at] + 1, epochs[at]))
            self._greatest_epoch = max(self._greatest_epoch, *epochs)
        elif times[-1] >= (forgettable := self._forgettable_until(watermark)):
            table.update({row[0][0]: (at + 1, 0) for row, at in zip(rows, times, strict=True) if at >= forgettable})
        self._greatest_end = max(self._greatest_end, times[-1] + 1)

    def tidy(self, watermark: int, least_epoch: int) -> None:
        """Forget what no longer matters. No window has, or can get, an epoch before `least_epoch`."""
        table, until = self.table, self._forgettable_until(watermark)
        if self._greatest_end <= until and self._greatest_epoch <= least_epoch:
            table.clear()
            self._greatest_epoch = self._kept = 0
        elif len(table) > 2 * self._kept + _SPARE_KEYS:
            table.take([key for key, (end, epoch) in table.peek_items() if end <= until and epoch <= least_epoch])
            self._kept = len(table)

    def _forgettable_until(self, watermark: int) -> int:
        """Return the latest end that no late record depends on."""
        return 2 * AFTER_ALL if self._gap is None or watermark == AFTER_ALL else watermark - self._gap
