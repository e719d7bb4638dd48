"""The two steps in which the app `sensor_stats` parsed CSV rows in format 1, as its source does today.

They stay in the app's flow because a migration cannot do their work. Stored state knows the later steps by numbers
that count these two. And the source's state may hold rows that it had read but not sent, of which the bad ones must be
diverted by a running step.
"""

from collections.abc import Callable
from typing import Any

from iceflow.api.flow import TSet


def parse_stored_rows(read: TSet[Any], parse: Callable[[list[Any]], list[Any]]) -> TSet[Any]:
    """Parse the batches of stored rows, which are dicts, and pass on all other batches.

    Those cross the steps as one iterator, which saves the engine from searching each record for parts to copy.
    """
    wrapped: TSet[Any] = read.map_batch(lambda batch: batch if type(batch[0]) is dict else [iter(batch)])
    return wrapped.map_batch(
        lambda batch: parse(batch) if type(batch[0]) is dict else list(batch[0]), on_error="divert"
    )
