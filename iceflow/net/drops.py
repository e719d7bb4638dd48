"""What a process drops: bad or late packets, which are routine on a network, and old entries of bounded tables."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from iceflow.model.errors import Malformed
from iceflow.net.packets.name import Name, to_uri

log = logging.getLogger("iceflow")

K = TypeVar("K")
V = TypeVar("V")


def put_bounded(table: dict[K, V], key: K, value: V, limit: int) -> None:
    """Set `table[key]`. If the table then has more than `limit` entries, drop the one that was added first."""
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]


class DropCounter:
    """Counts dropped packets by reason, and logs the 1st, 2nd, 4th, 8th... drop for each reason.

    Reasons must come from a fixed set of short phrases, so that the table is bounded. `detail` may say more.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def count(self, reason: str, name: Name | None = None, detail: str = "", *, routine: bool = False) -> None:
        """Count one drop. A `routine` drop, such as a duplicate, is logged only at the debug level."""
        self.counts[reason] += 1
        total = self.counts[reason]
        level = logging.DEBUG if routine else logging.WARNING
        if total & (total - 1) == 0 and log.isEnabledFor(level):
            what = to_uri(name)[:200] if name else "a packet"
            log.log(level, "dropped %s: %s%s (%d so far)", what, reason, detail and f": {detail}", total)

    def catch_malformed(self, name: Name | None, handle: Callable[..., None], *arguments: object) -> None:
        """Call `handle(*arguments)`. If it raises `Malformed`, count the packet called `name` as dropped."""
        try:
            handle(*arguments)
        except Malformed as error:
            self.count("malformed", name, str(error))
