"""Running the steps that are fused into an actor.

Fused steps pass objects to each other, where actors pass bytes. Results must not depend on which it is, so a user's
function only ever gets records that nobody else holds: they are copied first wherever that is not so already.
"""

from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any, Protocol, TypeVar

from iceflow.engine.combining import Combiner
from iceflow.engine.failure import StepError
from iceflow.engine.program import ERRORS, Combine, Fused, Stamp, Transform
from iceflow.engine.split_clocks import SplitClocks
from iceflow.engine.transforms import transformed
from iceflow.model.copying import Sharing, all_detached, without_repeats
from iceflow.model.errors import RecordError
from iceflow.model.graph import Edge
from iceflow.model.keys import check_keys, keys_of
from iceflow.model.records import encode_batch
from iceflow.model.splits import SPLITS, SplitNews
from iceflow.model.tags import Tag
from iceflow.model.times import LateTime, Timed, all_to_micros, event_time, like, to_seconds

T = TypeVar("T")

# Takes an output, its records, their tag, the step that made them, and whether the actor may yet change them.
# Returns whether it has kept them.
Emit = Callable[[str, list[Any], Tag, str, bool], bool]


class Runtime(Protocol):
    name: str
    on_error: str
    edges_out: Sequence[Edge]
    read_outputs: set[str]

    def now(self) -> float: ...

    def wall(self) -> float: ...

    def wait_for(self, result: Awaitable[T]) -> T: ...

    def count(self, counter: str, amount: int = 1) -> None: ...

    def bad_record(self, step: str, record: Any, error: BaseException, errors: str | None) -> dict[str, Any]: ...


class Fusion:
    """Passes what is sent on an output through the steps that hang on it, and gives `emit` every output's records.

    Records keep their event times only on the `timed` outputs.
    """

    def __init__(
        self,
        steps: Sequence[Fused],
        timed: Collection[str],
        clocks: dict[str, SplitClocks],
        emit: Emit,
        runtime: Runtime,
    ) -> None:
        self._timed = timed
        self._clocks = clocks
        self._emit = emit
        self._runtime = runtime
        self._combiner = Combiner()
        self._steps: dict[str, list[Fused]] = {}
        self._makers: dict[str, Transform] = {}  # the step that answers for an output's records, unless the actor does
        for step in steps:
            self._steps.setdefault(step.source, []).append(step)
            if isinstance(step, Transform) and (step.role in ("map", "expand") or step.on_error != "fail"):
                self._makers[step.to] = step
            elif step.source in self._makers:
                self._makers[step.to] = self._makers[step.source]
        runtime.read_outputs.update(self._steps)
        self._checked = self._outputs_to_check(steps)

    def send(self, port: str, records: list[Any], tag: Tag, sharing: Sharing = Sharing.OWNED) -> None:
        maker, steps = self._makers.get(port), self._steps.get(port, [])
        leaving = records
        if port in self._checked and (sharing is not Sharing.PLAIN or self._checked[port]):
            leaving = self._sendable(maker, records, tag, as_pairs=self._checked[port])
        name = maker.step if maker else self._runtime.name
        if leaving and self._emit(port, leaving, tag, name, sharing is Sharing.SHARED):
            sharing = Sharing.SHARED
        for step in steps:
            try:
                given = leaving if _only_routes(step) else records
                self._run(step, given, tag, sharing if step is steps[-1] else Sharing.SHARED)
            except StepError:
                raise
            except BaseException as error:
                raise StepError(step.step, error) from None
            if not _calls_function(step):  # so it got no copies, and what follows it may still hold the records
                sharing = Sharing.SHARED

    def announce(self, news: SplitNews, tag: Tag) -> None:
        """Tell this instance's `with_time` steps, and those of the actors that follow."""
        for clocks in self._clocks.values():
            clocks.learn(news, self._runtime.now(), self._runtime.wall())
        if not news.repeats:
            self._emit(SPLITS, news.as_batch(), tag, self._runtime.name, False)

    def flush(self) -> None:
        for port, records, tag in self._combiner.take_all():
            self.send(port, records, tag)

    def _run(self, step: Fused, records: list[Any], tag: Tag, sharing: Sharing) -> None:
        if not records:
            return
        if type(records) is Timed and (step.to not in self._timed or isinstance(step, Stamp)):
            records = list(records)
        if _calls_function(step) and sharing in (Sharing.SHARED, Sharing.REPEATED):
            own = all_detached(records) if sharing is Sharing.SHARED else without_repeats(records)
            records, sharing = records if own is records else like(records, own), Sharing.OWNED
        if isinstance(step, Combine):
            for port, merged, at in self._combiner.add(step, records, tag):
                self.send(port, merged, at)
            return
        sharing = {"map": Sharing.OWNED, "expand": Sharing.REPEATED}.get(step.role, sharing)
        for made in self._pieces(step, records, tag):
            if isinstance(step, Stamp):
                made = self._stamp(step, made[0::2], made[1::2], tag)
            if made:
                self.send(step.to, made, tag, sharing)

    def _pieces(self, step: Transform, records: list[Any], tag: Tag) -> Iterator[list[Any]]:
        reject = None if step.on_error == "fail" else partial(self._reject, step, tag)
        return transformed(step, records, tag, self._runtime.wait_for, reject)

    def _reject(self, step: Transform | None, tag: Tag, record: Any, error: Exception) -> None:
        """Follow the policy of `step`, or with None the actor's."""
        if step is None:
            name, policy, errors = self._runtime.name, self._runtime.on_error, ERRORS
        else:
            name, policy, errors = step.step, step.on_error, step.errors or ERRORS
        if policy == "fail":
            raise error
        described = self._runtime.bad_record(name, record, error, errors if policy == "divert" else None)
        if policy == "divert":
            self.send(errors, [described], tag)

    def _stamp(self, step: Stamp, records: list[Any], values: list[Any], tag: Tag) -> list[Any]:
        """Return the records that go on, with their times. `values` are what the step's function gave for each."""
        try:
            times = all_to_micros(values, step.unit)
        except RecordError:
            records, times = self._with_valid_times(step, records, values, tag)
        late, too_far_ahead = self._clocks[step.to].judge(times, self._runtime.wall())
        for at in too_far_ahead:
            self._reject(step, tag, records[at], _too_far_ahead(step, times[at]))
        left_out = set(too_far_ahead)
        if step.heeded and late:
            self._runtime.count("late", len(late))
            self.send(step.late, [records[at] for at in late], tag, Sharing.SHARED)
            left_out.update(late)
        else:
            for at, watermark in late.items():
                times[at] = LateTime(times[at], watermark, step.step)
        if left_out:
            stays = [at not in left_out for at in range(len(records))]
            records, times = list(compress(records, stays)), list(compress(times, stays))
        return Timed(records, times) if step.to in self._timed else records

    def _with_valid_times(
        self, step: Stamp, records: list[Any], values: list[Any], tag: Tag
    ) -> tuple[list[Any], list[int]]:
        valid, times = [], []
        for record, value in zip(records, values, strict=True):
            try:
                times.append(event_time(value, step.unit))
                valid.append(record)
            except RecordError as error:
                self._reject(step, tag, record, error)
        return valid, times

    def _outputs_to_check(self, steps: Sequence[Fused]) -> dict[str, bool]:
        """The outputs whose records leave the actor, and have a maker with a policy for those that cannot.

        With each, whether they must be pairs with a valid key.
        """
        readers = [(edge.output, edge.link == "keyed_partition") for edge in self._runtime.edges_out]
        readers += [
            (step.source, isinstance(step, Combine) or step.role == "key") for step in steps if _only_routes(step)
        ]
        # What these carry was checked further up, or was made by the engine.
        exempt = {ERRORS, *(step.to for step in steps if _only_routes(step))}
        exempt.update(step.errors for step in steps if isinstance(step, Transform) and step.errors)
        checked: dict[str, bool] = {}
        for port, keyed in readers:
            if port not in exempt and (self._makers.get(port) or self._runtime).on_error != "fail":
                checked[port] = keyed or checked.get(port, False)
        return checked

    def _sendable(self, maker: Transform | None, records: list[Any], tag: Tag, *, as_pairs: bool) -> list[Any]:
        if _why_unsendable(records, as_pairs) is None:
            return records
        faults = [_why_unsendable([record], as_pairs) for record in records]
        for record, fault in zip(records, faults, strict=True):
            if fault is not None:
                self._reject(maker, tag, record, fault)
        good = [fault is None for fault in faults]
        kept = compress(records, good)
        return Timed(kept, compress(records.times, good)) if type(records) is Timed else list(kept)


def _only_routes(step: Fused) -> bool:
    """Whether the step is part of the way to the next actor, rather than one that the flow's author added."""
    return isinstance(step, Combine) or step.role in ("route", "key")


def _calls_function(step: Fused) -> bool:
    return isinstance(step, Combine) or not _only_routes(step)


def _why_unsendable(records: list[Any], as_pairs: bool) -> RecordError | None:
    try:
        encode_batch(records)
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
        f'`max_ahead`, or on_error="skip"'
    )
