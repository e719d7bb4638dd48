"""Word count: text-to-lines -> lines-to-words -> word-count -> collect-results. configs/word-count.yaml wires it."""

import heapq
import operator
from collections import Counter
from typing import Any

import iceflow as ice

Row = tuple[str, int]

LINES_AT_ONCE = 64  # so that a list of words stays small, and in the CPU's cache
MOST_WORDS = 250_000  # the unsent counts of this many words take about 30 MB
TOP = 20


class LinesToWords(ice.Actor):
    """Counts words before it sends them as (word, n), so that far less crosses the network than was read."""

    state_stays = True  # any instance may count any word, so a rescale has nothing to move

    def on_recv(self, port: str, records: list[str], tag: ice.Tag) -> None:
        counts = self.state.as_dict("unsent", tag=tag).setdefault("counts", Counter())
        for start in range(0, len(records), LINES_AT_ONCE):
            counts.update(" ".join(records[start : start + LINES_AT_ONCE]).split())
        if len(counts) < MOST_WORDS:  # counts that are kept absorb the words of later batches
            self.notify_at(tag)
        else:
            self._send_counts(tag)

    def on_notify(self, tag: ice.Tag) -> None:
        self._send_counts(tag)

    def _send_counts(self, tag: ice.Tag) -> None:
        self.send_by("out", self.state.as_dict("unsent", tag=tag).get("counts", {}).items(), tag)
        self.state.drop("unsent", tag=tag)


class Count(ice.Actor):
    """Adds up each word's counts, and sends the totals when no more can come."""

    def on_recv(self, port: str, records: list[Row], tag: ice.Tag) -> None:
        self.state.by_key("counts", tag=tag).fold(records, operator.add)
        self.notify_at(tag)

    def on_notify(self, tag: ice.Tag) -> None:
        self.send_by("out", self.state.by_key("counts", tag=tag).peek_items(), tag)
        self.state.drop("counts", tag=tag)


class Collect(ice.io.Sink[Row]):
    """Writes tab-separated rows; a terminal gets a table of the commonest words at the end instead."""

    splits = False

    def __init__(self, path: str = "-") -> None:
        self.file = ice.io.Lines(path).as_sink()
        self.top: list[Row] = []

    def check(self) -> None:
        self.file.check()

    def files(self) -> list[str | int]:
        return self.file.files()

    def open(self, context: ice.Context, position: Any) -> None:
        written, self.top = position or (None, [])
        self.file.open(context, written)

    def write(self, records: list[Row], tag: ice.Tag) -> None:
        if self.file.is_terminal():
            self.top = heapq.nsmallest(TOP, self.top + records, key=lambda row: (-row[1], row[0]))
        else:
            self.file.write(records, tag)

    def flush(self) -> Any:
        return self.file.flush(), self.top

    def close(self) -> None:
        if self.top and self.file.is_terminal():
            rows = [("word", "count"), *((printable(word), str(count)) for word, count in self.top)]
            width = max(len(word) for word, _ in rows)
            self.file.write_text("".join(f"{word:<{width}}  {count:>9}\n" for word, count in rows))
        self.file.close()


def printable(word: str, most: int = 40) -> str:
    """Return the word, shortened if it is long, with escapes for control characters that a terminal would obey."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in word[:most])
    return shown + "..." if len(word) > most else shown
