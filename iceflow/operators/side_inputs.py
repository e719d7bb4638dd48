"""The actors behind side inputs: other TSets that a step's function gets as keyword arguments."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import Sharing
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag, tag_fields
from iceflow.operators.basic import Operator
from iceflow.runtime.actors.program import Expand, Transform, takes_batches
from iceflow.runtime.output.expansion import Expansion, LongCall, Reject
from iceflow.runtime.output.piece_size import PieceSize
from iceflow.runtime.output.postponed import CallProgress
from iceflow.runtime.output.transforms import apply_to_rows

# The ports of what `WithInputs` takes later: records that need not wait, and those of a call that is under way.
_READY, _CALL = ".ready", ".call"
_DONE = ".done"  # and of a batch that only says that all records of its tag are done

MakeStep = Callable[[Callable[..., Any]], Callable[[str, str, str], Transform]]


def input_port(argument: str) -> str:
    """Return the name of the input that feeds this keyword argument."""
    return f"input {argument}"


@stored_as("FirstCopy")
class FirstCopy(Operator):
    """Passes on only what its first instance receives, so that a broadcast TSet counts once."""

    timed_inputs = None
    takes_columns = True

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        if self.context.instance == 1:
            self.send_batch("out", batch)


@stored_as("Whole")
class WholeInput(Operator):
    """Sends all its input as one list when that has ended. The list has the earliest tag, so any record can use it."""

    def on_start(self) -> None:
        self.context.hold(self.context.first_tag())
        self.notify_at(self.context.first_tag().after_input())

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        self.state.as_list("records").extend(records)

    def on_notify(self, tag: Tag) -> None:
        self.send_by("out", [self.take_list("records")], self.context.first_tag())
        self.context.hold(None)


class WithInputs(Operator):
    """Runs a stateless step whose function takes side inputs. There are two kinds of them.

    A *cached* input arrives once, from a `WholeInput`, and serves every tag. Records wait until all of those are here.

    Any other input is matched *by tag*: the function gets that input's records of the same tag, so records wait until
    their tag is complete. If such an input is `lasting`, its records of epoch 0 also serve every epoch that has none.
    """

    timed_inputs = ("records",)
    supports_on_error = True
    sends_as = Sharing.SHARED  # results may hold parts of the inputs
    lasting: Collection[str] = ()  # the names of inputs; set when the flow is compiled

    def __init__(
        self,
        kind: str,
        fn: Callable[..., Any],
        make: MakeStep,
        forms: Mapping[str, Callable[[list[Any]], Any] | None],
    ) -> None:
        """`make(fn)` builds the step. `forms` has an entry for each keyword argument.

        For a cached input, the entry converts its list of records to the argument. For an input by tag it is None.
        """
        self.inputs = ("records", *map(input_port, forms))
        self._kind, self._fn, self._make = kind, fn, make
        self.expands = kind in ("flat_map", "map_batch")
        self._forms = {input_port(name): (name, form) for name, form in forms.items() if form is not None}
        self.by_tag = {input_port(name): name for name, form in forms.items() if form is None}

    def describe(self) -> str:
        return f"{self._kind} with inputs"

    @property
    def takes_batches(self) -> bool:
        """Whether its function gets several records in one call."""
        return takes_batches(self._make(self._fn)("", "", ""))

    def on_start(self) -> None:
        stored = self.state.as_dict("cached")
        self._values = {name: form(stored.peek(port)) for port, (name, form) in self._forms.items() if port in stored}
        self._tag_values: dict[str, Any] | None = None  # the arguments for the tag whose records are being taken
        self._has_left_work = False  # it will take some of those records later
        self._long_call: LongCall | None = None
        self._piece_size = PieceSize()

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        records, tag = batch.rows, batch.tag
        if port.startswith("."):
            self._go_on(port, batch)
            return
        if port in self._forms:
            name, form = self._forms[port]
            (self.state.as_dict("cached")[port],) = records
            self._values[name] = form(records[0])
        elif port in self.lasting:
            self.state.as_list(port, tag=tag).extend(records)
            if tag.epoch:  # an actor upstream sent them in a later epoch, so they serve only that one
                self.notify_at(tag)
            return
        elif self.by_tag:
            self.state.as_list(port, tag=tag).extend([batch.to_value()] if port == "records" else records)
            self.notify_at(tag)
            return
        elif len(self._values) == len(self._forms):
            self._apply(self._values, batch)
            return
        else:
            self.state.as_list("early").append((*tag_fields(tag), batch.to_value()))
        if len(self._values) == len(self._forms):
            for *fields, early in self.take_list("early"):
                self.context.take_later(_READY, RecordBatch.from_value(early, Tag(*fields)))
        elif self.context.timed and port == "records":
            self.notify_at(tag)  # a pending notification holds the watermark back while the records wait

    def on_notify(self, tag: Tag) -> None:
        if batches := [RecordBatch.from_value(stored, tag) for stored in self.take_list("records", tag=tag)]:
            self._apply(self._arguments(tag), RecordBatch.concat(batches))
        if self._has_left_work:
            self.context.take_later(_DONE, RecordBatch([None], tag))
        else:
            self._drop_inputs(tag)

    def _arguments(self, tag: Tag) -> Mapping[str, Any]:
        """Return the side inputs for the records of this tag."""
        if not self.by_tag:
            return self._values
        if self._tag_values is None:
            self._tag_values = dict(self._values)
            for port, name in self.by_tag.items():
                records = self.state.as_list(port, tag=tag)
                if port in self.lasting and not records:
                    records = self.state.as_list(port, tag=tag.with_(epoch=0))
                self._tag_values[name] = list(records.peek_items())
        return self._tag_values

    def _drop_inputs(self, tag: Tag) -> None:
        self._tag_values, self._has_left_work = None, False
        for port in self.by_tag:
            if tag.epoch or port not in self.lasting:
                self.state.drop(port, tag=tag)

    def _go_on(self, port: str, batch: RecordBatch) -> None:
        if port == _DONE:
            self._drop_inputs(batch.tag)
        elif port == _READY:
            self._apply(self._arguments(batch.tag), batch)
        else:
            self._continue_call(self._long_call or self._interrupted_call(port, batch))

    def _apply(self, values: Mapping[str, Any], batch: RecordBatch) -> None:
        """Call the function for the first records, and have the others taken later."""
        step, wait_for = self._step(values), self.context.wait_for
        if not isinstance(step, Expand):
            self._apply_to_each(step, batch)
            return
        expansion = Expansion(step, batch, wait_for, self._reject)
        self.send_batch("out", piece := expansion.next_piece(self.most_results))
        if len(piece) >= self.most_results:
            self.fit_portions(piece.rows)
        if (call := expansion.long_call) is not None:
            self._continue_call(call)
        if not expansion.is_done:
            self._leave(_READY, expansion.rest())

    def _apply_to_each(self, step: Transform, batch: RecordBatch) -> None:
        size, at = self._piece_size, 0
        while at < len(batch):
            part = batch.slice(at, at + size.next)
            at += len(part)
            self.send_batch("out", made := apply_to_rows(step, part, self.context.wait_for, self._reject))
            size.note(made.rows)
            if at < len(batch) and size.is_far_larger_than(batch.rows, at):
                self._leave(_READY, batch.slice(at, len(batch)))
                return

    def _interrupted_call(self, port: str, boxed: RecordBatch) -> LongCall:
        """Return the call that `_continue_call` had left for later before a restart."""
        _, results, digest = port.split()
        (rows,), step = boxed.rows, self._step(self._arguments(boxed.tag))
        assert isinstance(step, Expand)
        given = RecordBatch(rows, boxed.tag, boxed.times and boxed.times * len(rows))
        return LongCall.interrupted(step, given, CallProgress(int(results), digest), self.context.wait_for)

    def _continue_call(self, call: LongCall) -> None:
        """Send more results of a call that has very many."""
        self.send_batch("out", call.next_piece(self._reject))
        self._long_call, given = None if call.has_ended else call, call.given
        if not call.has_ended:
            # As one record, since a batch that waits may be cut up. Those of one call have one event time.
            boxed = RecordBatch([given.rows], given.tag, given.times and given.times[:1])
            self._leave(f"{_CALL} {call.progress.results} {call.progress.digest}", boxed)

    def _leave(self, port: str, batch: RecordBatch) -> None:
        self._has_left_work = True
        self.context.take_later(port, batch)

    def _step(self, values: Mapping[str, Any]) -> Transform:
        return self._make(partial(self._fn, **values))(self.context.name, "records", "out")

    @property
    def _reject(self) -> Reject | None:
        return None if self.context.on_error == "fail" else self.context.reject
