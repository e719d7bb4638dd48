"""Counting what was refused."""

import logging
from collections import Counter

from iceflow.net.packets.name import Name, to_uri

log = logging.getLogger("iceflow")


class DropCounter:
    """Counts dropped packets by reason, and logs a reason's 1st, 2nd, 4th, 8th... occurrence.

    A reason is one of a fixed set of short words, so that the table is bounded; `detail` may say more.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def count(self, reason: str, name: Name | None = None, detail: str = "", *, routine: bool = False) -> None:
        """`routine` marks what healthy networks do too, such as a duplicate; it is logged only for debugging."""
        self.counts[reason] += 1
        total = self.counts[reason]
        level = logging.DEBUG if routine else logging.WARNING
        if total & (total - 1) == 0 and log.isEnabledFor(level):
            what = to_uri(name)[:200] if name else "a packet"
            log.log(level, "dropped %s: %s%s (%d so far)", what, reason, detail and f": {detail}", total)
