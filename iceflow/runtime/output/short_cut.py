"""Taking batches round a loop without encoding them, where the loop's whole body runs in one actor."""

from iceflow.codec.batch import RecordBatch
from iceflow.codec.sizes import mean_size
from iceflow.runtime.output.postponed import PostponedWork

_ROUNDS_IN_MEMORY = 8  # a batch then takes the feedback edge, so that a long loop is committed and lets others in
_MOST_BYTES = 32 * 2**20  # of the batches that wait for their next round


class ShortCut:
    """Hands the results of a `FeedBack` step straight back to the loop's head, as `take_later` does.

    Records keep their order. So once a batch has had to take the edge, it closes, or later ones would overtake that.
    """

    def __init__(self, postponed: PostponedWork, *, resumed: bool) -> None:
        self._postponed = postponed
        self._is_open = not resumed  # the edge may have such a batch in its backlog

    def take(self, batch: RecordBatch, later_input: list[tuple[str, RecordBatch]]) -> bool:
        """Add the batch to the head's `later_input` and return True, unless it is to take the edge."""
        next_round = batch.tag.loops[-1] + 1
        if not self._is_open or next_round % _ROUNDS_IN_MEMORY == 0:
            return False
        records = len(batch) + sum(len(waiting) for _, waiting in later_input)
        is_plain = batch.columns is None and not batch.is_timed
        self._is_open = is_plain and not self._postponed.queues and records * mean_size(batch.rows) <= _MOST_BYTES
        if self._is_open:
            later_input.append(("in", batch.detached().with_tag(batch.tag.in_round(next_round))))
        return self._is_open
