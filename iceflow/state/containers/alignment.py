"""Finding what two lists have in common. Their items are compared by identity, so that 1 is not taken for 1.0."""

from collections.abc import Collection
from itertools import compress, count
from operator import is_not
from typing import Any, NamedTuple

_ANCHOR = 16  # a run of items that has moved is found if it is about twice this long
_END = object()


class Alignment(NamedTuple):
    """How a new list comes from an old one. See `patches` for the order of these steps."""

    cuts: list[list[int]]  # each is a start and an end in the old list
    insertions: list[list[int]]  # the same in the new list
    assigned: list[int]

    @property
    def new_items(self) -> int:
        return len(self.assigned) + sum(end - start for start, end in self.insertions)


def differences(old: list[Any], new: Collection[Any]) -> list[int]:
    """Return the positions at which both lists have an item, but not the same one."""
    return list(compress(count(), map(is_not, old, new))) if any(map(is_not, old, new)) else []


def left_over(whole: list[Any], part: list[Any]) -> list[int]:
    """Find as many of the first items of `part` as possible in `whole`, in order. Return the other positions there."""
    if not any(map(is_not, whole, part)):
        return list(range(len(part), len(whole)))
    positions, wanted = [], iter(part)
    next_wanted = next(wanted)
    for at, item in enumerate(whole):
        if item is next_wanted:
            next_wanted = next(wanted, _END)
        else:
            positions.append(at)
    return positions


def align(old: list[Any], new: list[Any]) -> Alignment:
    """Return a way to make `new` from `old` that needs few new items."""
    cuts = [[len(new), len(old)]] if len(new) < len(old) else []
    insertions = [[len(old), len(new)]] if len(new) > len(old) else []
    in_place = Alignment(cuts, insertions, differences(old, new))
    if len(in_place.assigned) <= max(_ANCHOR, len(new) // _ANCHOR**2):
        return in_place
    shifted = _align_runs(old, new)
    return shifted if shifted.new_items < in_place.new_items else in_place


def _align_runs(old: list[Any], new: list[Any]) -> Alignment:
    """Find the runs of items that have kept their order, wherever they are now, much as rsync does."""
    old_ids, new_ids = tuple(map(id, old)), tuple(map(id, new))
    anchors = {old_ids[at : at + _ANCHOR]: at for at in reversed(range(0, len(old) - _ANCHOR + 1, _ANCHOR))}
    found = Alignment([], [], [])
    old_done = new_done = at = 0

    def skip_to(old_at: int, new_at: int) -> None:
        if old_at > old_done:
            found.cuts.append([old_done, old_at])
        if new_at > new_done:
            found.insertions.append([new_done, new_at])

    while at < len(new) and old_done + _ANCHOR <= len(old):
        if (old_at := anchors.get(new_ids[at : at + _ANCHOR], -1)) < old_done:
            at += 1
            continue
        while old_at > old_done and at > new_done and old[old_at - 1] is new[at - 1]:
            old_at, at = old_at - 1, at - 1
        skip_to(old_at, at)
        while (run := old_ids[old_at : old_at + _ANCHOR]) == new_ids[at : at + _ANCHOR] and run:
            old_at, at = old_at + len(run), at + len(run)
        while old_at < len(old) and at < len(new) and old[old_at] is new[at]:
            old_at, at = old_at + 1, at + 1
        old_done, new_done = old_at, at
    skip_to(len(old), len(new))
    return found
