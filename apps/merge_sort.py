"""Merge sort, as recursion by tags. configs/merge-sort.yaml wires its two cycles.

A record is one call's whole list, and the tag's `path` is its place in the tree of calls: (0, 1) is the second half
of the first half. A call that makes more than two parts first adds their number as text, so ("50", 3) is the fourth of
fifty parts. Calls with different paths go on side by side.

For lines of text, the outermost call is streamed, so that no record holds them all. Its parts are called runs. Their
number is known only at the end, so the fourth has the path ("run", 0, 3), and the last of fifty has ("run", 50, 49).
"""

from bisect import bisect_right
from itertools import pairwise
from typing import Any

import iceflow as ice
from iceflow.codec.copying import Sharing
from iceflow.model.kinds import stored_as

Part = list[Any] | str  # lines may travel as one text, which is far quicker to send and to store than a list
Path = tuple[int | str, ...]

_MOST_PARTS = 256  # of a text, since each level of calls sends all the lines several times
_RUN_LINES, _RUN_CHARACTERS = 20_000, 2**21  # a run ends at whichever comes first
_BLOCK_CHARACTERS = 2**13  # sorted runs are merged block by block
_BLOCKS_AT_ONCE = 64


def lines_of(part: Part) -> list[Any]:
    return part.split("\n") if isinstance(part, str) else part


def cut(text: str, count: int) -> list[str]:
    """Cut a text at line breaks into about `count` parts of about equal size. Two lines give at least two parts."""
    breaks = {text.find("\n", len(text) * n // count) for n in range(1, count)} | {-1}
    breaks = breaks if len(breaks) > 1 else {-1, text.rfind("\n")}
    return [text[start + 1 : end] for start, end in pairwise([*sorted(breaks), len(text)])]


def sorted_lines(parts: list[Part]) -> list[Any]:
    """Return the lines of these parts in order. Python's sort merges stretches that are in order already."""
    lines = []
    for part in parts:
        lines += lines_of(part)
    lines.sort()
    return lines


def sort_together(parts: list[Part]) -> Part:
    return "\n".join(sorted_lines(parts)) if isinstance(parts[0], str) else sorted_lines(parts)


def takes_runs(path: Path) -> bool:
    return path[:-1] == ("run",)


class Gather(ice.Actor):
    """Collects all records into one list, which is the argument of the outermost call."""

    def on_recv(self, port: str, records: list[Any], tag: ice.Tag) -> None:
        self.state.as_list("lines", tag=tag).extend(records)
        self.notify_at(tag)

    def on_notify(self, tag: ice.Tag) -> None:
        self.send_by("out", [list(self.state.as_list("lines", tag=tag))], tag)
        self.state.drop("lines", tag=tag)


@stored_as("Gather")
class GatherText(ice.Actor):
    """Collects lines, which hold no line breaks, into runs. It sends each run as one text when the next one begins."""

    def on_recv(self, port: str, records: list[str], tag: ice.Tag) -> None:
        counts = self.state.as_dict("counts", tag=tag)
        for start in range(0, len(records), _RUN_LINES):
            text = "\n".join(lines := records[start : start + _RUN_LINES])
            held, characters = counts.get("held", (0, 0))
            if held and (held + len(lines) > _RUN_LINES or characters + len(text) > _RUN_CHARACTERS):
                self.send_run(tag, is_last=False)
                held = characters = 0
            self.state.as_list("lines", tag=tag).append(text)
            counts["held"] = (held + len(lines), characters + len(text))
        self.notify_at(tag)

    def on_notify(self, tag: ice.Tag) -> None:
        self.send_run(tag, is_last=True)
        self.state.drop("counts", tag=tag)

    def send_run(self, tag: ice.Tag, *, is_last: bool) -> None:
        counts = self.state.as_dict("counts", tag=tag)
        counts["runs"] = runs = counts.get("runs", 0) + 1
        text = "\n".join(self.state.as_list("lines", tag=tag))
        self.send_by("out", [text], tag.with_(path=("run", runs if is_last else 0, runs - 1)))
        self.state.drop("lines", tag=tag)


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
    """Returns from a call, by removing the last step of the tag's path. With no path, the lines are results."""

    outputs = ("halves", "lines")
    sends_as = Sharing.OWNED  # it keeps nothing, so what it sends need not be copied

    def on_recv(self, port: str, records: list[Part], tag: ice.Tag) -> None:
        for part in records:
            if tag["path"]:
                path = tag["path"][:-1]
                self.send_by("halves", [("runs" if takes_runs(path) else path, part)], tag.with_(path=path))
            else:
                self.send_by("lines", lines_of(part), tag)


class Merge(ice.Actor):
    """Merges the sorted parts of one call, which may arrive in different rounds."""

    def on_recv(self, port: str, records: list[Any], tag: ice.Tag) -> None:
        first = self.context.first_tag().with_(epoch=tag.epoch)
        if port == "piece":
            for numbers, bound in records:
                self.send_piece(numbers, bound, tag, first)
            return
        for path, part in records:
            if takes_runs(tag["path"]):
                self.keep_run(part, tag, first)
            else:
                self.keep_part(path, part, tag, first)

    def keep_part(self, path: Path, part: Part, tag: ice.Tag, first: ice.Tag) -> None:
        count, own_path = (int(path[-1]), path[:-1]) if path and isinstance(path[-1], str) else (2, path)
        waiting = self.state.as_list("parts", key=path, tag=first)
        waiting.append(part)
        if len(waiting) == count:
            self.send_by("out", [sort_together(list(waiting))], tag.with_(path=own_path))
            self.state.drop("parts", key=path, tag=first)

    def keep_run(self, run: str, tag: ice.Tag, first: ice.Tag) -> None:
        """Keep a run in blocks. After the last, plan pieces that take the blocks in the order of their first lines."""
        blocks, counts = self.state.as_list("blocks", tag=first), self.state.as_dict("counts", tag=first)
        blocks.extend(cut(run, len(run) // _BLOCK_CHARACTERS + 1))
        counts["arrived"], counts["all"] = counts.get("arrived", 0) + 1, counts.get("all") or tag["path"][1]
        if counts["arrived"] == counts["all"]:
            starts = sorted((block.partition("\n")[0], number) for number, block in enumerate(blocks))
            step = max(_BLOCKS_AT_ONCE, counts["all"])  # a piece may leave a block of each run to the next one
            for at in range(0, len(starts), step):
                bound = starts[at + step][0] if at + step < len(starts) else None
                piece = ([number for _, number in starts[at : at + step]], bound)
                self.context.take_later("piece", ice.RecordBatch([piece], tag.with_(path=())))
            self.state.drop("counts", tag=first)

    def send_piece(self, numbers: list[int], bound: str | None, tag: ice.Tag, first: ice.Tag) -> None:
        """Merge these blocks with the rest of the earlier ones, and send the lines up to the next block's first."""
        blocks = self.state.as_list("blocks", tag=first)
        lines = sorted_lines([*self.state.as_list("rest", tag=first), *(blocks[number] for number in numbers)])
        end = len(lines) if bound is None else bisect_right(lines, bound)
        self.send_by("out", ["\n".join(lines[:end])], tag)
        self.state.drop("rest", tag=first)
        if end < len(lines):
            self.state.as_list("rest", tag=first).append("\n".join(lines[end:]))
        if bound is None:
            self.state.drop("blocks", tag=first)
