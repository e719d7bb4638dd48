"""Merge sort, as recursion by tags. configs/merge-sort.yaml wires its two cycles.

A record is one call's whole list, and the tag's `path` is its place in the tree of calls: (0, 1) is the second half
of the first half. A call that makes more than two parts first adds their number as text, so ("50", 3) is the fourth of
fifty parts. Calls with different paths go on side by side.
"""

from itertools import pairwise
from typing import Any

import iceflow as ice
from iceflow.codec.copying import Sharing
from iceflow.model.kinds import stored_as

Part = list[Any] | str  # lines may travel as one text, which is far quicker to send and to store than a list
Path = tuple[int | str, ...]

_MOST_PARTS = 256  # of a text, since each level of calls sends all the lines several times
_CHARACTERS_AT_ONCE = 2**20


def lines_of(part: Part) -> list[Any]:
    return part.split("\n") if isinstance(part, str) else part


def cut(text: str, count: int) -> list[str]:
    """Cut a text at line breaks into about `count` parts of about equal size. Two lines give at least two parts."""
    breaks = {text.find("\n", len(text) * n // count) for n in range(1, count)} | {-1}
    breaks = breaks if len(breaks) > 1 else {-1, text.rfind("\n")}
    return [text[start + 1 : end] for start, end in pairwise([*sorted(breaks), len(text)])]


def sort_together(parts: list[Part]) -> Part:
    """Return the lines of these parts in order, and empty `parts`. Python's sort merges runs that are in order."""
    is_text = isinstance(parts[0], str)
    lines = []
    while parts:
        lines += lines_of(parts.pop(0))
    lines.sort()
    return "\n".join(lines) if is_text else lines


class Gather(ice.Actor):
    """Collects all records into one list, which is the argument of the outermost call."""

    def on_recv(self, port: str, records: list[Any], tag: ice.Tag) -> None:
        self.state.as_list("lines", tag=tag).extend(records)
        self.notify_at(tag)

    def on_notify(self, tag: ice.Tag) -> None:
        self.send_by("out", [self.whole(list(self.state.as_list("lines", tag=tag)))], tag)
        self.state.drop("lines", tag=tag)

    def whole(self, records: list[Any]) -> Part:
        return records


@stored_as("Gather")
class GatherText(Gather):
    """Collects lines, which hold no line breaks, into one text."""

    def on_recv(self, port: str, records: list[str], tag: ice.Tag) -> None:
        super().on_recv(port, [self.whole(records)], tag)

    def whole(self, records: list[str]) -> str:
        return "\n".join(records)


class Split(ice.Actor):
    """Makes a recursive call: it sorts a small list itself, and sends a large one round the loop again in parts."""

    outputs = ("halves", "sorted")

    def __init__(self, small: int) -> None:
        if small < 1:
            raise ice.ConfigError(f"small is the most lines to sort in one place: at least 1, not {small}")
        self.small = small

    def on_recv(self, port: str, records: list[Part], tag: ice.Tag) -> None:
        for whole in records:
            length = whole.count("\n") + 1 if isinstance(whole, str) else len(whole)
            if length <= self.small:
                self.send_by("sorted", [sort_together([whole])], tag)
            elif isinstance(whole, str):  # lines differ in length, so the parts aim at a little less than `small`
                self.call_with(cut(whole, min(int(1.1 * length / self.small) + 1, _MOST_PARTS)), tag)
            else:
                self.call_with([whole[: length // 2], whole[length // 2 :]], tag)

    def call_with(self, parts: list[Any], tag: ice.Tag) -> None:
        path = tag["path"] if len(parts) == 2 else (*tag["path"], str(len(parts)))
        for number, part in enumerate(parts):
            self.send_by("halves", [part], tag.with_(path=(*path, number)))


class Unsplit(ice.Actor):
    """Returns from a call, by removing the last step of the tag's path. With no path, the list is the result."""

    outputs = ("halves", "lines")
    sends_as = Sharing.OWNED  # it keeps nothing, so what it sends need not be copied

    def on_recv(self, port: str, records: list[Part], tag: ice.Tag) -> None:
        for part in records:
            if tag["path"]:
                self.send_by("halves", [(tag["path"][:-1], part)], tag.with_(path=tag["path"][:-1]))
            elif port == "piece" or isinstance(part, list):
                self.send_by("lines", lines_of(part), tag)
            else:  # each piece waits until the lines before it have found room
                for piece in cut(part, len(part) // _CHARACTERS_AT_ONCE + 1):
                    self.context.take_later("piece", ice.RecordBatch([piece], tag))


class Merge(ice.Actor):
    """Merges the sorted parts of one call, which may arrive in different rounds."""

    def on_recv(self, port: str, records: list[tuple[Path, Part]], tag: ice.Tag) -> None:
        first = self.context.first_tag().with_(epoch=tag.epoch)
        for path, part in records:
            count, own_path = (int(path[-1]), path[:-1]) if path and isinstance(path[-1], str) else (2, path)
            waiting = self.state.as_list("parts", key=path, tag=first)
            waiting.append(part)
            if len(waiting) == count:
                parts = [waiting.pop(0) for _ in range(count)]
                self.state.drop("parts", key=path, tag=first)
                self.send_by("out", [sort_together(parts)], tag.with_(path=own_path))
