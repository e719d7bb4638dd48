"""The actors behind side inputs: other TSets that a step's function gets as keyword arguments."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import Sharing
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag, tag_fields
from iceflow.operators.basic import Operator
from iceflow.runtime.actors.program import Transform, takes_batches
from iceflow.runtime.output.transforms import apply_step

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

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        records, tag = batch.rows, batch.tag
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
        else:
            self.state.as_list("early").append((*tag_fields(tag), batch.to_value()))
        if len(self._values) == len(self._forms):
            for *fields, early in self.take_list("early"):
                self._apply(self._values, RecordBatch.from_value(early, Tag(*fields)))
        elif self.context.timed and port == "records":
            self.notify_at(tag)  # a pending notification holds the watermark back while the records wait

    def on_notify(self, tag: Tag) -> None:
        taken = {}
        for port in ("records", *self.by_tag):
            taken[port] = list(self.state.as_list(port, tag=tag).peek_items())
            if tag.epoch or port not in self.lasting:
                self.state.drop(port, tag=tag)
            if port in self.lasting and not taken[port]:
                taken[port] = list(self.state.as_list(port, tag=tag.with_(epoch=0)).peek_items())
        if batches := [RecordBatch.from_value(stored, tag) for stored in taken["records"]]:
            values = self._values | {name: taken[port] for port, name in self.by_tag.items()}
            self._apply(values, RecordBatch.concat(batches))

    def _apply(self, values: Mapping[str, Any], batch: RecordBatch) -> None:
        context = self.context
        step = self._make(partial(self._fn, **values))(context.name, "records", "out")
        reject = None if context.on_error == "fail" else context.reject
        for made in apply_step(step, batch, context.wait_for, reject):
            self.send_batch("out", made)
