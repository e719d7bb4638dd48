"""The actors behind the steps that keep state. They use nothing that an application's actors could not."""

import copy
import reprlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Self

from iceflow.api.calls import is_async
from iceflow.engine.actor import Actor
from iceflow.model.errors import RecordError
from iceflow.model.tags import Tag


class Operator(Actor):
    """Instances share the user's functions; only the operator itself is copied."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)


class Forward(Operator):
    """Sends on what it receives: a place for stateless steps that cannot run inside their input."""

    def __init__(self, output: str = "out") -> None:
        self.outputs = (output,)

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        self.send_by(self.outputs[0], records, tag)


class Distinct(Operator):
    """Takes `keyed_by_value` pairs."""

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        seen = self.state.by_key("seen", tag=tag)
        new = {key: boxed for key, boxed in records if key not in seen}
        seen.update(dict.fromkeys(new))
        self.send_by("out", [key if boxed is None else boxed[0] for key, boxed in new.items()], tag)
        self.notify_at(tag)

    def on_notify(self, tag: Tag) -> None:
        self.state.drop("seen", tag=tag)


class Gather(Operator):
    """Takes pairs, all under one key, so that they all reach one instance."""

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        self.state.as_list("records", tag=tag).extend(record for _, record in records)
        self.notify_at(tag)

    def on_notify(self, tag: Tag) -> None:
        self.send_by("out", [list(self.state.as_list("records", tag=tag).peek_items())], tag)
        self.state.drop("records", tag=tag)


class KeyedReduce(Operator):
    def __init__(self, fn: Callable[[Any, Any], Any]) -> None:
        self._fn = fn
        self._awaits = is_async(fn)

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> Awaitable[None] | None:
        self.notify_at(tag)
        if self._awaits:
            return self._fold_awaiting(records, tag)
        self.state.by_key("values", tag=tag).fold(records, self._fn)
        return None

    async def _fold_awaiting(self, records: list[Any], tag: Tag) -> None:
        values = self.state.by_key("values", tag=tag)
        for key, value in records:
            values[key] = await self._fn(values[key], value) if key in values else value

    def on_notify(self, tag: Tag) -> None:
        self.send_by("out", self.state.by_key("values", tag=tag).peek_items(), tag)
        self.state.drop("values", tag=tag)


class Stateful(Operator):
    """One state for each key. Records of a time wait, in order, until all earlier times are complete."""

    def __init__(self, fn: Callable[[Any, Any], Any], initial: Any) -> None:
        self._fn = fn
        self._awaits = is_async(fn)
        self._initial = initial

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> Awaitable[None] | None:
        if self.context.is_first(tag):
            return self._apply(records, tag)
        self.state.as_list("waiting", tag=tag).extend(records)
        self.context.notify_when_first(tag)
        return None

    def on_first(self, tag: Tag) -> Awaitable[None] | None:
        records = list(self.state.as_list("waiting", tag=tag))
        self.state.drop("waiting", tag=tag)
        return self._apply(records, tag)

    def _apply(self, records: list[Any], tag: Tag) -> Awaitable[None] | None:
        if self._awaits:
            return self._apply_awaiting(records, tag)
        states, fn = self.state.by_key("state"), self._fn
        results: list[tuple[Any, Any]] = []
        for key, value in records:
            states[key], outputs = _parts(fn(states[key] if key in states else self._fresh(), value))
            results += [(key, output) for output in outputs]
        self.send_by("out", results, tag)
        return None

    async def _apply_awaiting(self, records: list[Any], tag: Tag) -> None:
        states = self.state.by_key("state")
        for key, value in records:
            states[key], outputs = _parts(await self._fn(states[key] if key in states else self._fresh(), value))
            self.send_by("out", [(key, output) for output in outputs], tag)

    def _fresh(self) -> Any:
        return self._initial if self._initial is None or type(self._initial) is int else copy.deepcopy(self._initial)


def _parts(result: Any) -> tuple[Any, Iterator[Any]]:
    try:
        state, outputs = result
        return state, iter(outputs)
    except (TypeError, ValueError):
        raise RecordError(
            f"the function of stateful must return (state, outputs), with the outputs in a list, "
            f"not {reprlib.repr(result)}"
        ) from None
