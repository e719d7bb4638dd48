"""Fused steps: the stateless steps that run inside the actor that makes their input, like Flink's chained operators.

Fused steps pass Python objects to each other, where separate actors pass bytes. Results must not depend on which it
is. So a user's function only ever gets records that nobody else holds, and they are copied first wherever needed.
"""

import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from iceflow.codec.batch import ColumnBatch, RecordBatch
from iceflow.codec.copying import Sharing, without_repeats
from iceflow.codec.keys.groups import check_keys, keys_of
from iceflow.codec.records import encode_records
from iceflow.model.errors import OR_SKIP, RecordError
from iceflow.model.graph import Edge
from iceflow.model.tags import Tag
from iceflow.model.times import SPLITS, SplitNews, all_to_micros, event_time, to_seconds
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.failure import StepError
from iceflow.runtime.actors.program import ERRORS, Combine, FeedBack, Fused, Place, Stamp, Transform
from iceflow.runtime.output.combining import Combiner
from iceflow.runtime.output.expander import Expander, can_make_much
from iceflow.runtime.output.expansion import Reject
from iceflow.runtime.output.postponed import INPUT, SENT, PostponedWork
from iceflow.runtime.output.router import Router
from iceflow.runtime.output.short_cut import ShortCut
from iceflow.runtime.output.transforms import apply_step
from iceflow.runtime.progress.places import PlaceCounter
from iceflow.runtime.progress.watermarks import Watermarks

# Looking up a member of an enum is slow, and these are needed for every batch.
_PLAIN, _OWNED, _REPEATED, _SHARED = Sharing.PLAIN, Sharing.OWNED, Sharing.REPEATED, Sharing.SHARED
_SHARING_AFTER = {"map": _OWNED, "expand": _REPEATED}  # by role; other steps pass their records on
_STOP = "iceflow.stop"  # stands in for an output's name, where the actor has stopped early
_ROWS_AT_ONCE = 8192  # columns become rows a piece at a time, since dicts take many times their memory


class FusionContext(Context, Protocol):
    """What fused steps need of the actor's `RunningContext`, beyond what the actor itself gets."""

    edges_out: Sequence[Edge]
    read_outputs: set[str]
    later_input: list[tuple[str, RecordBatch]]

    def bad_record(self, step: str, record: Any, error: BaseException, errors: str | None) -> dict[str, Any]: ...


class _Reader(NamedTuple):
    """A step that reads an output, and what that means for the records that it is given."""

    step: Fused
    only_routes: bool  # see `_only_routes`
    calls_function: bool  # a user's function gets the records, and may change them
    keeps_times: bool
    can_make_much: bool


class Fusion:
    """Passes what is sent on an output to the router, and through each fused step that reads that output.

    A step's results are an output of their own, and go the same way. Only `timed_outputs` keep event times.

    While a step has postponed some of its input, all that the actor sends waits behind that, and so keeps its order.
    """

    def __init__(
        self,
        steps: Sequence[Fused],
        timed_outputs: Collection[str],
        watermarks: Watermarks,
        router: Router,
        context: FusionContext,
        postponed: PostponedWork,
    ) -> None:
        self._timed_outputs = timed_outputs
        self._clocks, self._places = watermarks.clocks, watermarks.places
        self._router = router
        self._context = context
        self._combiner = Combiner()
        self._postponed = postponed
        self._short_cut = ShortCut(postponed, resumed=context.resumed)
        self._expanding = [step for step in reversed(steps) if can_make_much(step)]  # each after those it feeds
        self.expander = Expander(postponed, router, context.wait_for, weakref.proxy(self))
        self._readers: dict[str, list[_Reader]] = {}  # the steps that read each output
        self._makers: dict[str, Transform] = {}  # the step to blame for an output's bad records, if not the actor
        for step in steps:
            only_routes, keeps_times = _only_routes(step), step.to in timed_outputs and not isinstance(step, Stamp)
            calls_function = isinstance(step, Combine) or not only_routes
            reader = _Reader(step, only_routes, calls_function, keeps_times, can_make_much(step))
            self._readers.setdefault(step.source, []).append(reader)
            if isinstance(step, Transform) and (step.role in ("map", "expand") or step.on_error != "fail"):
                self._makers[step.to] = step
            elif step.source in self._makers:
                self._makers[step.to] = self._makers[step.source]
        context.read_outputs.update(self._readers)
        self._checked_outputs = self._outputs_to_check(steps)  # each with whether its records must be pairs

    def send(self, port: str, batch: RecordBatch, sharing: Sharing = _OWNED) -> None:
        """Take what the actor has sent."""
        if self._postponed.queues and self._has_postponed_output():
            self._postponed.append(SENT, port, batch)
        else:
            self.pass_on(port, batch, sharing)
        if self._postponed.queues and self._postponed.must_finish:
            self.go_on()

    def announce(self, news: SplitNews, tag: Tag) -> None:
        """Tell this instance's `with_time` steps about a source's splits, and those of the actors that follow."""
        if self._has_postponed_output():
            fields = news._replace(open=None if news.open is None else tuple(news.open), silent=tuple(news.silent))
            self._postponed.append(SENT, SPLITS, RecordBatch([tuple(fields)], tag))
        else:
            self._announce(news, tag)

    def postpone_stop(self, tag: Tag) -> bool:
        """If output is waiting, have the actor stop early only after it, and return True."""
        if must_wait := self._has_postponed_output():
            self._postponed.append(SENT, _STOP, RecordBatch([None], tag))
        return must_wait

    def go_on(self) -> None:
        """Pass on what earlier turns have postponed, until that is done or this turn is full."""
        postponed = self._postponed
        while self._has_postponed_output() and self.expander.has_room:
            if step := next((step for step in self._expanding if step.to in postponed.queues), None):
                try:
                    self.expander.go_on(step)
                except StepError:
                    raise
                except BaseException as error:
                    raise StepError(step.step, error) from None
                continue
            port, batch = postponed.pop(SENT)
            if port == SPLITS:
                self._announce(SplitNews(*batch.rows[0]), batch.tag)
            elif port == _STOP:
                self._context.stop_early()
            else:
                self.pass_on(port, batch)

    def _has_postponed_output(self) -> bool:
        queues = self._postponed.queues
        return len(queues) > (INPUT in queues)

    def pass_on(self, port: str, batch: RecordBatch, sharing: Sharing = _OWNED) -> None:
        """Give an output's records to the router, and to each step that reads them."""
        maker, readers = self._makers.get(port), self._readers.get(port, [])
        leaving = batch
        if port in self._checked_outputs and (sharing is not _PLAIN or self._checked_outputs[port]):
            leaving = self._without_unsendable(maker, batch, as_pairs=self._checked_outputs[port])
        maker_name = maker.step if maker else self._context.name
        if self._router.send(port, leaving, maker_name, shared=sharing is _SHARED):
            sharing = _SHARED
        for reader in readers:
            try:
                given = leaving if reader.only_routes else batch
                self._run(reader, given, sharing if reader is readers[-1] else _SHARED)
            except StepError:
                raise
            except BaseException as error:
                raise StepError(reader.step.step, error) from None
            if not reader.calls_function:  # it got no copies, so the steps after it may still hold the records
                sharing = _SHARED

    def _announce(self, news: SplitNews, tag: Tag) -> None:
        for clocks in self._clocks.values():
            clocks.learn(news, self._context.now(), self._context.wall())
        if not news.repeats:
            self._router.send_split_news(news, tag)
        for counter in self._places.values():
            self._tell_reorders(counter, news, tag)

    def found_nothing(self, tag: Tag) -> None:
        """Tell each `Reorder` of a source's silence, if its splits do not. News without open splits stands for all."""
        for counter in self._places.values():
            if not counter.step.has_splits:
                self._tell_reorders(counter, SplitNews(open=(), repeats=True), tag)

    def _tell_reorders(self, counter: PlaceCounter, news: SplitNews, tag: Tag) -> None:
        if counter.step.news and (told := counter.to_tell(news, self._context.now(), self._context.wall())):
            self.pass_on(counter.step.news, RecordBatch(told.as_batch(), tag, counter.take(1)))

    def flush(self) -> None:
        """Send on what the combiners hold."""
        if self._combiner.holds_results:
            for port, batch in self._combiner.take_all():
                self.pass_on(port, batch)

    def _run(self, reader: _Reader, batch: RecordBatch, sharing: Sharing) -> None:
        step, _, calls_function, keeps_times, makes_much = reader
        if not (batch.rows if batch.columns is None else batch):
            return
        if not keeps_times:
            batch = batch.without_times()
        if batch.columns is not None:
            if not step.takes_columns:
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    self._run(reader, batch.slice(start, start + _ROWS_AT_ONCE).as_rows(), _OWNED)
                return
        elif calls_function and (sharing is _SHARED or sharing is _REPEATED):
            batch = batch.detached() if sharing is _SHARED else batch.with_rows(without_repeats(batch.rows))
            sharing = _OWNED
        if isinstance(step, Combine):
            for port, merged in self._combiner.add(step, batch):
                self.pass_on(port, merged)
            return
        if makes_much:
            self.expander.expand(step, batch)
            return
        for results in apply_step(step, batch, self._context.wait_for, self.rejecter(step, batch.tag)):
            if isinstance(step, Stamp):
                results = self._stamp(step, results)
            elif type(step) is Place:
                results = results.with_times(self._places[step.to].take(len(results)))
            elif type(step) is FeedBack and results and self._short_cut.take(results, self._context.later_input):
                continue
            if results:
                self.pass_on(step.to, results, _SHARING_AFTER.get(step.role, sharing))

    def rejecter(self, step: Transform, tag: Tag) -> Reject | None:
        return None if step.on_error == "fail" else partial(self._reject, step, tag)

    def _reject(self, step: Transform | None, tag: Tag, record: Any, error: Exception) -> None:
        """Treat a bad record by the `on_error` of `step`, or by the actor's if that is None."""
        if step is None:
            name, policy, errors = self._context.name, self._context.on_error, ERRORS
        else:
            name, policy, errors = step.step, step.on_error, step.errors or ERRORS
        if policy == "fail":
            raise error
        described = self._context.bad_record(name, record, error, errors if policy == "divert" else None)
        if policy == "divert":
            self.pass_on(errors, RecordBatch([described], tag))

    def _stamp(self, step: Stamp, given: RecordBatch) -> RecordBatch:
        """Return the records that go on from a `with_time`. For what it is `given`, see `Stamp`."""
        clocks, wall = self._clocks[step.to], self._context.wall()
        if isinstance(given, ColumnBatch):
            assert given.time_array is not None
            stamped: RecordBatch = given
            late, too_far_ahead = clocks.judge_array(given.time_array, wall)
        else:
            stamped = self._with_valid_times(step, given)
            late, too_far_ahead = clocks.judge(stamped.times or [], wall)
        if too_far_ahead:
            ahead = stamped.take(too_far_ahead)
            for record, time in zip(ahead.rows, ahead.times or (), strict=True):
                self._reject(step, given.tag, record, _too_far_ahead(step, time))
        left_out = too_far_ahead
        if late and step.late_is_read:
            self._context.count("late", len(late))
            self.pass_on(step.late, stamped.without_times().take(list(late)), _SHARED)
            left_out = [*left_out, *late]
        if step.to not in self._timed_outputs:
            stamped = stamped.without_times()
        elif late and not step.late_is_read:
            stamped = stamped.marked_late(late, step.step)
        return stamped.without(left_out) if left_out else stamped

    def _with_valid_times(self, step: Stamp, given: RecordBatch) -> RecordBatch:
        with suppress(RecordError):
            return given.with_times(all_to_micros(given.times or [], step.unit))
        rows, times = [], []
        for record, value in zip(given.rows, given.times or [], strict=True):
            try:
                times.append(event_time(value, step.unit))
                rows.append(record)
            except RecordError as error:
                self._reject(step, given.tag, record, error)
        return RecordBatch(rows, given.tag, times)

    def _outputs_to_check(self, steps: Sequence[Fused]) -> dict[str, bool]:
        """Find the outputs that leave the actor, and whose maker skips or diverts records that cannot be sent.

        Return for each whether its records must also be pairs with a valid key.
        """
        if self._context.on_error == "fail" and all(maker.on_error == "fail" for maker in self._makers.values()):
            return {}
        readers = [(edge.output, edge.link == "keyed_partition") for edge in self._context.edges_out]
        readers += [
            (step.source, isinstance(step, Combine) or step.role == "key") for step in steps if _only_routes(step)
        ]
        # What these carry was checked further up, or was made by the engine.
        exempt = {ERRORS, *(step.to for step in steps if _only_routes(step))}
        exempt.update(step.errors for step in steps if isinstance(step, Transform) and step.errors)
        needs_pairs: dict[str, bool] = {}
        for port, keyed in readers:
            if port not in exempt and (self._makers.get(port) or self._context).on_error != "fail":
                needs_pairs[port] = keyed or needs_pairs.get(port, False)
        return needs_pairs

    def _without_unsendable(self, maker: Transform | None, batch: RecordBatch, *, as_pairs: bool) -> RecordBatch:
        if isinstance(batch, ColumnBatch) and (batch.key_columns is not None or not as_pairs):
            return batch
        if _why_unsendable(batch.rows, as_pairs) is None:
            return batch
        faults = [_why_unsendable([record], as_pairs) for record in batch.rows]
        for record, fault in zip(batch.rows, faults, strict=True):
            if fault is not None:
                self._reject(maker, batch.tag, record, fault)
        return batch.where([fault is None for fault in faults])


def _only_routes(step: Fused) -> bool:
    """Whether the step is part of the way to the next actor, rather than one that the flow's author added."""
    return isinstance(step, Combine) or step.role in ("route", "key")


def _why_unsendable(records: list[Any], as_pairs: bool) -> RecordError | None:
    try:
        encode_records(records)
        if as_pairs:
            check_keys(keys_of(records))
    except RecordError as error:
        return error
    return None


def _too_far_ahead(step: Stamp, time: int) -> RecordError:
    assert step.max_ahead is not None
    return RecordError(
        f"the event time {to_seconds(time)} is more than {to_seconds(step.max_ahead)} s ahead of both the clock and "
        f"all earlier records, and would make those that follow late; correct it, or give with_time a greater "
        f"`max_ahead`, {OR_SKIP}"
    )
