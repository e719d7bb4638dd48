"""`InspectedActor`: how one of IceFlow's own actors shows a key's state to `iceflow get`, in the terms of its step."""

from collections.abc import Callable, Iterable
from typing import Any

from iceflow.model.tags import Tag
from iceflow.runtime.actors.actor import BatchActor

NO_STATE: Any = object()  # None cannot stand for it, since None can be a state


class InspectedActor(BatchActor):
    """An actor whose state can be shown defines one of the two methods.

    Either is called between turns, on a copy of the actor that has a context but has not been started. It returns any
    value that is to be shown as JSON, or `NO_STATE`.
    """

    keys_are_tuples = False  # so a single value that a user gives stands for a tuple of one

    def show_key(self, key: Any) -> Any:
        """Show a key's state. `self.state` is a copy that holds nothing but that, and may be used up."""
        return NO_STATE

    def search_for_key(self, is_wanted: Callable[[Any], bool]) -> Any:
        """Show a key's state, if it is not stored by key. `self.state` is the real one, and must not be changed."""
        return NO_STATE

    @classmethod
    def can_show_keys(cls) -> bool:
        return cls.show_key is not InspectedActor.show_key or cls.search_for_key is not InspectedActor.search_for_key


def labelled(tag: Tag, fields: dict[str, Any], *, with_time: bool = False) -> dict[str, Any]:
    """Put a tag's dimensions before `fields`, and `with_time` also its epoch and loop counters."""
    time = {"epoch": tag.epoch} | ({"loops": tag.loops} if tag.loops else {}) if with_time else {}
    return time | ({"dimensions": dict(tag.dimensions)} if tag.dimensions else {}) | fields


def for_each_tag(values: Iterable[tuple[Tag, Any]]) -> Any:
    """Show the values that a step has for the tags that are not complete yet, earliest first."""
    in_order = sorted(values, key=lambda item: (item[0].time, repr(item[0].dimensions)))
    return [labelled(tag, {"value": value}, with_time=True) for tag, value in in_order] or NO_STATE


def for_each_scope(values: Iterable[tuple[Tag, Any]]) -> Any:
    """Show a value that spans epochs. Only a flow with dimensions can have several, and so gets a list."""
    in_order = sorted(values, key=lambda item: repr(item[0].dimensions))
    if in_order and not in_order[0][0].dimensions:
        return in_order[0][1]
    return [labelled(tag, {"value": value}) for tag, value in in_order] or NO_STATE
