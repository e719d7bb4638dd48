"""The actors behind the steps that keep state. They use nothing that an application's actors could not."""

import copy
import reprlib
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from operator import sub
from typing import Any, Self

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import IMMUTABLE, Sharing, detached
from iceflow.model.errors import RecordError
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag
from iceflow.operators.calls import blocking, is_one_record
from iceflow.runtime.actors.actor import BatchActor


def to_rows(pairs: RecordBatch) -> list[Any]:
    """Return the pairs as rows to keep in state: `(key, value)`, or `(key, value, time)` if they have event times."""
    if pairs.times is None:
        return pairs.rows
    return [(*pair, time) for pair, time in zip(pairs.rows, pairs.times, strict=True)]


def from_rows(rows: list[Any], tag: Tag) -> RecordBatch:
    if rows and len(rows[0]) == 3:
        return RecordBatch([row[:2] for row in rows], tag, [row[2] for row in rows])
    return RecordBatch(rows, tag)


class Operator(BatchActor):
    """Instances share the user's functions; only the operator itself is copied."""

    timed_inputs: tuple[str, ...] | None = ()
    rejects = False  # whether it can follow an `on_error` policy
    keyed = False  # all its state is by key
    sends_as = Sharing.OWNED
    sides: tuple[str, ...] = ()  # the outputs for records that it sets aside
    per_tag: str | None = None  # the name of its step, if its results depend on where epochs begin and end

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)

    def why_fixed(self) -> str | None:
        return None if self.keyed else f"it is a {self.describe()}, whose state is not kept by key"


@stored_as("Forward")
class Forward(Operator):
    """Sends on what it receives: a place for stateless steps that cannot run inside their input."""

    timed_inputs = None

    def __init__(self, output: str = "out") -> None:
        self.outputs = (output,)

    def why_fixed(self) -> None:
        return None

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        self.send_batch(self.outputs[0], batch)


@stored_as("Distinct")
class Distinct(Operator):
    """Takes `keyed_by_value` pairs."""

    timed_inputs = None
    keyed = True
    per_tag = "distinct"

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        seen = self.state.by_key("seen", tag=batch.tag)
        new: dict[Any, Any] = {}
        for row in to_rows(batch):
            if row[0] not in seen:
                new.setdefault(row[0], row)
        seen.update(dict.fromkeys(new))
        firsts = from_rows(list(new.values()), batch.tag)
        self.send_batch("out", firsts.with_rows([key if boxed is None else boxed[0] for key, boxed in firsts.rows]))
        self.notify_at(batch.tag)

    def on_notify(self, tag: Tag) -> None:
        self.state.drop("seen", tag=tag)


@stored_as("Gather")
class GlobalGather(Operator):
    """Takes pairs, all under one key, so that they all reach one instance."""

    per_tag = "gather"

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        self.state.as_list("records", tag=tag).extend(record for _, record in records)
        self.notify_at(tag)

    def on_notify(self, tag: Tag) -> None:
        self.send_by("out", [list(self.state.as_list("records", tag=tag).peek_items())], tag)
        self.state.drop("records", tag=tag)


@stored_as("KeyedReduce")
class KeyedReduce(Operator):
    keyed = True

    def __init__(self, fn: Callable[[Any, Any], Any], per_tag: str | None) -> None:
        self._fn = fn
        self.per_tag = per_tag

    def on_start(self) -> None:
        self._merge = blocking(self._fn, self.context.wait_for)

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        self.notify_at(tag)
        self.state.by_key("values", tag=tag).fold(records, self._merge)

    def on_notify(self, tag: Tag) -> None:
        self.send_by("out", self.state.by_key("values", tag=tag).peek_items(), tag)
        self.state.drop("values", tag=tag)


@stored_as("Stateful")
class Stateful(Operator):
    """One state for each key. Records of a time wait, in order, until all earlier times are complete."""

    timed_inputs = None
    rejects = keyed = True

    def __init__(self, fn: Callable[[Any, Any], Any], initial: Any) -> None:
        self._fn = fn
        self._initial = initial

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        if self.context.is_first(batch.tag):
            self._apply(batch)
        else:
            self.state.as_rows("waiting", tag=batch.tag).extend(to_rows(batch))
            self.context.notify_when_first(batch.tag)

    def on_first(self, tag: Tag) -> None:
        batch = from_rows(list(self.state.as_rows("waiting", tag=tag).peek_items()), tag)
        self.state.drop("waiting", tag=tag)
        self._apply(batch)

    def _apply(self, batch: RecordBatch) -> None:
        states, fn = self.state.by_key("state"), blocking(self._fn, self.context.wait_for)
        results: list[tuple[Any, Any]] = []
        ends = []
        for key, value in batch.rows:
            try:
                state, outputs = _parts(fn(states[key] if key in states else self._fresh(), value))
                # An output may be part of the state, which the next call is free to change.
                results += [(key, output if type(output) in IMMUTABLE else detached(output)) for output in outputs]
                states[key] = state
            except Exception as error:
                self.context.reject((key, value), error)
            ends.append(len(results))
        counts = map(sub, ends, [0, *ends])
        times = batch.times and list(chain.from_iterable(map(repeat, batch.times, counts)))
        self.send_batch("out", RecordBatch(results, batch.tag, times))

    def _fresh(self) -> Any:
        return detached(self._initial)


def _parts(result: Any) -> tuple[Any, Iterator[Any]]:
    try:
        state, outputs = result
        if type(outputs) is list or not is_one_record(outputs):
            return state, iter(outputs)
    except (TypeError, ValueError):
        pass
    raise RecordError(
        f"the function of stateful must return (state, outputs), with the outputs in a list, not {reprlib.repr(result)}"
    )
