"""Computes the transitive closure with shortest path lengths, by recursive doubling and with no barrier.

configs/closure.yaml wires the actors. A pair (x, y) with the tag (i, l) says that i doublings found a walk of l edges
from x to y. docs/apps.md shows why these rules find every shortest length, in whatever order the pairs arrive.
"""

from collections import defaultdict

import iceflow as ice

Pair = tuple[str, str]


class DupElim(ice.Actor):
    """Passes a pair only if it is new or its tag is smaller, and gives the best lengths when the input has ended."""

    outputs = ("left", "right", "rows")

    def on_recv(self, port: str, records: list[Pair], tag: ice.Tag) -> None:
        rank = (tag["l"], tag["i"])
        passed = []
        for x, y in records:
            best = self.state.as_dict("best", key=x)
            if y not in best or rank < best[y]:
                best[y] = rank
                passed.append((x, y))
        self.send_by("right", passed, tag)
        if tag["l"] == 2 ** tag["i"]:
            self.send_by("left", [(y, x) for x, y in passed], tag)  # keyed by the end that is joined on
        self.notify_at(self.context.first_tag().after_input())

    def on_notify(self, tag: ice.Tag) -> None:
        for x in self.state.keys("best"):
            best = self.state.as_dict("best", key=x)
            self.send_by("rows", [(x, y, length) for y, (length, _) in best.items()], tag)


class Join(ice.Actor):
    """Joins a left pair (x, z) with each right pair (z, y) whose walk is no longer, and sends (x, y)."""

    inputs = ("left", "right")

    def on_recv(self, port: str, records: list[Pair], tag: ice.Tag) -> None:
        length, i = own = (tag["l"], tag["i"])
        made: dict[tuple[int, int], set[Pair]] = defaultdict(set)
        joins = 0
        for z, end in records:
            self.state.as_dict(port, key=z)[end] = own  # dup-elim passes a pair's tags in falling order
            for other, (other_length, j) in self.state.as_dict("right" if port == "left" else "left", key=z).items():
                if other_length <= length if port == "left" else length <= other_length:
                    made[length + other_length, max(i, j) + 1].add((end, other) if port == "left" else (other, end))
                    joins += 1
        for (length, i), pairs in sorted(made.items()):
            self.send_by("out", sorted(pairs), tag.with_(i=i, l=length))
        self.context.count("joins", joins)
