"""The base of the joins that can make much from little, and so send their results a portion at a time.

No other callback comes between two portions, so the stored values stay as they are, and a count says where to go on.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import Sharing
from iceflow.model.tags import Tag
from iceflow.operators.basic import Operator

_UNMATCHED = ".unmatched"  # the port of a batch whose one record says how many unmatched values have been sent
_SAMPLES = 16


class PortionedJoin(Operator):
    """The rest of a batch comes back on a port such as "left.0", and a record that has had 7 partners on "left.7"."""

    sends_as = Sharing.SHARED
    _unsent: Iterator[Any] | None = None

    def match(self, side: str, batch: RecordBatch, matched: int | None) -> None:
        """Take a side's records, with the help of `portion`. `matched` is None unless they are the rest of a batch."""
        raise NotImplementedError

    def unmatched_values(self, tag: Tag) -> Iterator[Any]:
        """Yield something for each value that has found no match, in an order that a restart does not change."""
        raise NotImplementedError

    def send_unmatched(self, values: list[Any], tag: Tag) -> None:
        """Send the results for some of the `unmatched_values`."""
        raise NotImplementedError

    def least_unmatched_time(self, tag: Tag) -> int | None:
        """Return the least event time of those results, if they have any."""
        return None

    def finish(self, tag: Tag) -> None:
        """Called when all the unmatched values have been sent."""

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        if port == _UNMATCHED:
            self._send_more_unmatched(batch)
        else:
            side, _, matched = port.partition(".")
            self.match(side, batch, int(matched) if matched else None)

    def on_notify(self, tag: Tag) -> None:
        self._send_more_unmatched(RecordBatch([0], tag))

    def portion(
        self, side: str, batch: RecordBatch, matched: int | None, partners: Iterable[Sequence[Any]]
    ) -> tuple[list[Sequence[Any]], int]:
        """Choose the matches to send now, given the partners of each record, and have the rest taken later.

        Return some partners for each of the first records, and how many records are then done. One more may be begun.
        """
        chosen, room = [], self.most_results + (matched or 0)
        for some in partners:
            chosen.append(some)
            room -= len(some)
            if room <= 0:
                self.fit_portions([(batch.rows[len(chosen) - 1], partner) for partner in some[:_SAMPLES]])
                break
        taken = done = len(chosen)
        if room < 0:  # that record goes by itself, since a batch that waits may be cut up
            chosen[-1], done = chosen[-1][:room], done - 1
            self.context.take_later(f"{side}.{len(chosen[-1])}", batch.slice(done, taken))
        if taken < len(batch):
            self.context.take_later(f"{side}.0", batch.slice(taken, len(batch)))
        if matched:
            chosen[0] = chosen[0][matched:]
        return chosen, done

    def _send_more_unmatched(self, progress: RecordBatch) -> None:
        (sent,), tag = progress.rows, progress.tag
        if self._unsent is None:
            self._unsent = islice(self.unmatched_values(tag), sent, None)
        if values := list(islice(self._unsent, self.most_results)):
            self.send_unmatched(values, tag)
        if len(values) < self.most_results:
            self._unsent = None
            self.finish(tag)
            return
        self.fit_portions(values)
        if not sent and (time := self.least_unmatched_time(tag)) is not None:
            progress = progress.at_time(time)  # so that it holds the watermark back
        self.context.take_later(_UNMATCHED, progress.with_rows([sent + len(values)]))
