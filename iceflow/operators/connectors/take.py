"""The actor behind `take`. To the steps after it, it is a bounded source with one epoch."""

from collections.abc import Mapping

from iceflow.codec.batch import RecordBatch
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag
from iceflow.operators.basic import Operator


@stored_as("Take")
class Take(Operator):
    """Sends the first `count` records in epoch 0, and then ends its output. It has one instance.

    With `by_epoch`, records wait until all earlier epochs are complete. Otherwise they count as they arrive.
    """

    timed_inputs = None
    takes_columns = True

    def __init__(self, count: int, *, by_epoch: bool) -> None:
        self._count, self._by_epoch = count, by_epoch

    def stored_options(self) -> Mapping[str, object]:
        return {"n": self._count}

    def why_fixed(self) -> str:
        return "it is a take, which counts all records in one place"

    def on_start(self) -> None:
        self._remaining: int = self._count - self.state.as_dict("take").get("sent", 0)
        self.context.hold(self.context.first_tag())
        self.notify_at(self.context.first_tag().after_input())
        self._stop_if_done()

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        if not self._remaining:
            return
        if not self._by_epoch or self.context.is_first(batch.tag):
            self._send(batch)
            return
        waiting = self.state.as_list("waiting", tag=batch.tag)
        if (kept := waiting[-1][0] if waiting else 0) < self._remaining:
            batch = batch.slice(0, self._remaining - kept)
            waiting.append((kept + len(batch), batch.to_value()))
            self.context.notify_when_first(batch.tag)

    def on_first(self, tag: Tag) -> None:
        for _, stored in self.take_list("waiting", tag=tag):
            if self._remaining:
                self._send(RecordBatch.from_value(stored, tag))

    def on_notify(self, tag: Tag) -> None:
        self.context.hold(None)

    def _send(self, batch: RecordBatch) -> None:
        batch = batch.slice(0, self._remaining)
        self.send_batch("out", batch.with_tag(batch.tag.with_(epoch=self.context.first_tag().epoch)))
        self._remaining -= len(batch)
        self.state.as_dict("take")["sent"] = self._count - self._remaining
        self._stop_if_done()

    def _stop_if_done(self) -> None:
        if not self._remaining:
            self.context.stop_early()
