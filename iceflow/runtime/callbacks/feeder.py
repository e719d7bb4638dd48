"""Giving batches to the actor in order, for as long as the turn has room for its output."""

from collections.abc import Callable

from iceflow.codec.batch import RecordBatch
from iceflow.model.times import SPLITS, SplitNews
from iceflow.runtime.callbacks.caller import CallbackCaller
from iceflow.runtime.callbacks.context import RunningContext
from iceflow.runtime.output.fusion import Fusion
from iceflow.runtime.output.postponed import INPUT, PostponedWork
from iceflow.runtime.output.router import Router


class BatchFeeder:
    """While any work is postponed, further input waits behind it. So does what the actor hands to `take_later`."""

    def __init__(
        self,
        context: RunningContext,
        caller: CallbackCaller,
        fusion: Fusion,
        router: Router,
        postponed: PostponedWork,
        on_receiving: Callable[[str, RecordBatch, int], None] | None,
    ) -> None:
        """`on_receiving(port, batch, instances)` is called just before the actor gets records."""
        self._context, self._caller, self._fusion, self._router = context, caller, fusion, router
        self._postponed, self._on_receiving = postponed, on_receiving

    def give(self, port: str, batch: RecordBatch) -> None:
        """Give the actor records, or with the port `SPLITS` the news of a source's splits."""
        if not self._postponed.queues:
            self._call(port, batch)
        else:
            self._postponed.append(INPUT, port, batch)
        if self._context.later_input:
            self.give_later_input()

    def give_later_input(self) -> None:
        """Call this after any callback that may have used `take_later`."""
        context, postponed, expander = self._context, self._postponed, self._fusion.expander
        waiting: list[tuple[str, RecordBatch]] = []  # the last is the next
        while (waiting := waiting + context.later_input[::-1]) and not context.stops_early:
            context.later_input = []
            expander.results_in_turn += self._router.waiting_records
            self._router.flush()
            if not expander.has_room or len(postponed.queues) > (INPUT in postponed.queues):
                break
            self._call(*waiting.pop())
        context.later_input = []
        for port, batch in waiting:
            postponed.prepend(INPUT, port, batch)
        if waiting and postponed.must_finish:
            self.go_on()

    def go_on(self) -> None:
        """Do what earlier turns have postponed, until that is done or this turn is full."""
        postponed = self._postponed
        self._fusion.go_on()
        while INPUT in postponed.queues and self._fusion.expander.has_room and not self._context.stops_early:
            self._call(*postponed.pop(INPUT))
            self.give_later_input()
            self._fusion.go_on()

    def _call(self, port: str, batch: RecordBatch) -> None:
        if port == SPLITS:
            self._caller.receive_news(SplitNews.from_batch(batch.rows), batch.tag)
            return
        if self._on_receiving is not None:
            self._on_receiving(port, batch, self._context.instances)
        self._caller.receive(port, batch)
