"""The actor behind `loop.enter`, and the fused steps that choose which records go round a loop or leave it."""

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import Sharing
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag
from iceflow.operators.basic import Operator


@stored_as("Repeat")
class Repeat(Operator):
    """Keeps the records that enter a loop, and sends them in round 0 and in each later round of their epoch.

    It learns that a round exists from a signal on `rounds`. No round can complete while records may still enter, so
    records that arrive after some signals have missed only rounds that are still open, and are sent in each of those.
    """

    inputs = ("records", "rounds")
    per_tag_step = "loop.enter"
    sends_as = Sharing.SHARED
    takes_columns = True

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        tag = batch.tag
        now = self.context.first_tag().with_(epoch=tag.epoch, loops=tag.loops)  # all dimensions share their rounds
        first = now.in_round(0)
        open_rounds, entered = self.state.as_set("rounds", tag=first), self.state.as_set("dimensions", tag=first)
        if port == "records":
            entered.add(tag.dimensions)
            if batch.columns is None:
                self.state.as_list("records", tag=tag).extend(batch.rows)
            else:
                self.state.as_list("columns", tag=tag).append(batch.without_times().to_value())
            for counter in (0, *sorted(open_rounds)):
                self.send_batch("out", batch.without_times().with_tag(tag.in_round(counter)))
            self.notify_at(now.after_rounds())
        elif now != first and now.loops[-1] not in open_rounds:
            open_rounds.add(now.loops[-1])
            for dimensions in sorted(entered, key=repr):
                self._send_again(Tag(*first.time, dimensions), Tag(*now.time, dimensions))
            self.notify_at(now)

    def _send_again(self, entered: Tag, now: Tag) -> None:
        self.send_by("out", self.state.as_list("records", tag=entered).peek_items(), now)
        for columns in self.state.as_list("columns", tag=entered).peek_items():
            self.send_batch("out", RecordBatch.from_value(columns, now))

    def on_notify(self, tag: Tag) -> None:
        first = tag.in_round(0)
        self.state.as_set("rounds", tag=first).discard(tag.loops[-1])
        if tag == tag.after_rounds():
            for dimensions in self.state.as_set("dimensions", tag=first):
                for name in ("records", "columns"):
                    self.state.drop(name, tag=Tag(*first.time, dimensions))
            self.state.drop("dimensions", tag=first)


def one_signal(batch: RecordBatch) -> RecordBatch:
    """Replace a batch by one empty record, whose tag tells `Repeat` that the round exists."""
    return batch.with_rows([None])


def no_records(batch: RecordBatch) -> RecordBatch:
    return batch.with_rows([])


def select_rounds(index: int, rounds: range, batch: RecordBatch) -> RecordBatch:
    """Keep the batch if the loop counter at `index` in its tag is one of `rounds`."""
    return batch if batch.tag.loops[index] in rounds else batch.with_rows([])
