"""Merge sort, as recursion by tags. configs/merge-sort.yaml wires its two cycles.

A record is one call's whole list, and the tag's `path` is its place in the tree of calls: (0, 1) is the second half
of the first half. Calls with different paths go on side by side.
"""

import iceflow as ice

Part = list[str]
Half = tuple[tuple[int, ...], Part]  # keyed by its parent's path, so that siblings meet


class Gather(ice.Actor):
    """Collects all lines into one list, which is the argument of the outermost call."""

    def on_recv(self, port: str, records: Part, tag: ice.Tag) -> None:
        self.state.as_list("lines", tag=tag).extend(records)
        self.notify_at(tag)

    def on_notify(self, tag: ice.Tag) -> None:
        self.send_by("out", [list(self.state.as_list("lines", tag=tag))], tag)
        self.state.drop("lines", tag=tag)


class Split(ice.Actor):
    """Makes a recursive call: it sorts a small list itself, and sends a large one round the loop again in halves."""

    outputs = ("halves", "sorted")

    def __init__(self, small: int) -> None:
        if small < 1:
            raise ice.ConfigError(f"small is the most lines to sort in one place: at least 1, not {small}")
        self.small = small

    def on_recv(self, port: str, records: list[Part], tag: ice.Tag) -> None:
        for part in records:
            if len(part) <= self.small:
                self.send_by("sorted", [sorted(part)], tag)
            else:
                middle = len(part) // 2
                self.send_by("halves", [part[:middle]], tag.with_(path=(*tag["path"], 0)))
                self.send_by("halves", [part[middle:]], tag.with_(path=(*tag["path"], 1)))


class Unsplit(ice.Actor):
    """Returns from a call, by removing the last step of the tag's path. With no path, the list is the result."""

    outputs = ("halves", "lines")

    def on_recv(self, port: str, records: list[Part], tag: ice.Tag) -> None:
        for part in records:
            if tag["path"]:
                self.send_by("halves", [(tag["path"][:-1], part)], tag.with_(path=tag["path"][:-1]))
            else:
                self.send_by("lines", part, tag)


class Merge(ice.Actor):
    """Merges the two sorted halves of one call, which may arrive in different rounds."""

    def on_recv(self, port: str, records: list[Half], tag: ice.Tag) -> None:
        waiting = self.state.by_key("waiting", tag=self.context.first_tag().with_(epoch=tag.epoch))
        for path, part in records:
            if path in waiting:
                # `sorted` merges two sorted runs in linear time.
                self.send_by("out", [sorted(waiting.pop(path) + part)], tag)
            else:
                waiting[path] = part
