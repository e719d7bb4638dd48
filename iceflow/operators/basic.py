"""`Operator`, the base of IceFlow's own actors, and the simpler steps that keep state."""

from collections.abc import Callable, Iterable
from typing import Any, Self

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import Sharing
from iceflow.codec.sizes import approximate_size
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag
from iceflow.operators.calls import blocking
from iceflow.operators.functions import unboxed
from iceflow.runtime.actors.inspected import InspectedActor, for_each_tag

_LARGEST_PORTION, _PORTION_BYTES, _GROWTH = 2**14, 4 * 2**20, 16  # see `Operator.most_results`


def as_state_rows(pairs: RecordBatch) -> list[Any]:
    """Return the pairs as rows to keep in state: `(key, value)`, or `(key, value, time)` if they have event times."""
    if pairs.times is None:
        return pairs.rows
    return [(*pair, time) for pair, time in zip(pairs.rows, pairs.times, strict=True)]


def batch_of_state_rows(rows: list[Any], tag: Tag) -> RecordBatch:
    """Return the batch that `as_state_rows` made these rows from."""
    if rows and len(rows[0]) == 3:
        return RecordBatch([row[:2] for row in rows], tag, [row[2] for row in rows])
    return RecordBatch(rows, tag)


def group_by_key(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for key, value in pairs:
        if key in groups:
            groups[key].append(value)
        else:
            groups[key] = [value]
    return groups


class Operator(InspectedActor):
    """The base of the actors behind steps. Its attributes tell the compiler what the step can do.

    Each instance gets only a shallow copy of the operator, so the instances in a process share the user's functions.
    """

    # The inputs whose event times its results keep: None is all of them, and () is none. This reverses the default of
    # `Actor`, so a new operator drops event times unless it sets this and passes `RecordBatch.times` on.
    timed_inputs: tuple[str, ...] | None = ()
    needs_times_on_all_inputs = False  # its results have no event times unless each of its `timed_inputs` has
    tables: tuple[str, ...] = ()  # inputs that are loaded before it gets any other, and then hold no epoch back
    supports_on_error = False  # it passes bad records to `context.reject`, so its step may have an `on_error` policy
    may_lose_input = True  # its results mean something without some of its input, so its step may have a `max_age`
    state_is_keyed = False  # all its state is kept by record key, so it can be rescaled
    # What it sends is not copied, and later steps may change it. So copy a value with `detached` to both store and send
    # it, or set this to `Sharing.SHARED`.
    sends_as = Sharing.OWNED
    expands = True  # it may make several results of one record
    results_share_times = False  # it sends many results at each event time, so a `map_batch` can keep their times
    side_outputs: tuple[str, ...] = ()  # those of its outputs that carry the records that it sets aside
    adjustable_options: tuple[str, ...] = ("ttl", "memory_bytes")  # the stored options that an upgrade may change
    per_tag_step: str | None = None  # the name of its step, if it gives one result per tag and so depends on epochs
    # If it makes much from little, a callback stops at this many results, and leaves the rest to `take_later`.
    most_results = 256

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def why_fixed(self) -> str | None:
        return None if self.state_is_keyed else f"it is a {self.describe()}, whose state is not kept by key"

    def fit_portions(self, results: list[Any]) -> None:
        """Call this with some results of a callback that has reached `most_results`, to fit that to their size."""
        fitting = len(results) * _PORTION_BYTES // approximate_size(results, depth=5)
        self.most_results = max(min(fitting, _GROWTH * self.most_results, _LARGEST_PORTION), 1)

    def entries_by_tag(self, name: str, key: Any) -> list[tuple[Tag, Any]]:
        """Return a key's entry in the `by_key` state of this name, for each tag that has one."""
        tables = ((tag, self.state.by_key(name, tag=tag)) for tag in self.state.tags(name))
        return [(tag, table.peek(key)) for tag, table in tables if key in table]

    def take_list(self, name: str, *, tag: Tag | None = None) -> list[Any]:
        """Drop a list from the state, and return its items."""
        items = list(self.state.as_list(name, tag=tag).peek_items())
        self.state.drop(name, tag=tag)
        return items


@stored_as("Forward")
class Forward(Operator):
    """Sends on what it receives. It hosts the stateless steps that cannot be fused into the actor before them."""

    timed_inputs = None
    expands = False
    takes_columns = True

    def __init__(self, output: str = "out") -> None:
        self.outputs = (output,)

    def why_fixed(self) -> None:
        return None

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        self.send_batch(self.outputs[0], batch)


@stored_as("Distinct")
class Distinct(Operator):
    """Sends the first of each set of equal records of a tag. Its input has been through `keyed_by_value`."""

    timed_inputs = None
    state_is_keyed = True
    per_tag_step = "distinct"

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        seen = self.state.by_key("seen", tag=batch.tag)
        new: dict[Any, Any] = {}
        for row in as_state_rows(batch):
            if row[0] not in seen:
                new.setdefault(row[0], row)
        seen.update(dict.fromkeys(new))
        firsts = batch_of_state_rows(list(new.values()), batch.tag)
        self.send_batch("out", firsts.with_rows(unboxed(firsts.rows)))
        self.notify_at(batch.tag)

    def on_notify(self, tag: Tag) -> None:
        self.state.drop("seen", tag=tag)


@stored_as("Gather")
class GlobalGather(Operator):
    """Sends all the records of a tag as one list. They arrive as pairs with one key, and so at one instance."""

    per_tag_step = "gather"

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        self.state.as_list("records", tag=tag).extend([record for _, record in records])
        self.notify_at(tag)

    def on_notify(self, tag: Tag) -> None:
        self.send_by("out", [self.take_list("records", tag=tag)], tag)


@stored_as("KeyedReduce")
class KeyedReduce(Operator):
    """Reduces the values of each key, and sends `(key, result)` when their tag is complete."""

    state_is_keyed = True

    def __init__(self, fn: Callable[[Any, Any], Any], per_tag_step: str | None) -> None:
        self._fn = fn
        self.per_tag_step = per_tag_step

    def on_start(self) -> None:
        self._merge = blocking(self._fn, self.context.wait_for)

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        context = self.context
        context.notify_at(tag)
        values, merge = context.state.draft("values", tag, dict), self._merge
        if type(values) is not dict:
            values.fold(records, merge)
            return
        for key, value in records:
            values[key] = merge(values[key], value) if key in values else value

    def on_notify(self, tag: Tag) -> None:
        context = self.context
        context.send_batch("out", RecordBatch(context.state.take("values", tag), tag))

    def show_key(self, key: Any) -> Any:
        return for_each_tag(self.entries_by_tag("values", key))
