"""Computes the transitive closure with shortest path lengths, by recursive doubling and with no barrier.

configs/closure.yaml wires the actors. A pair (x, y) with the tag (i, l) says that i doublings found a walk of l edges
from x to y. docs/apps.md shows why these rules find every shortest length, in whatever order the pairs arrive.
"""

from collections import defaultdict
from itertools import repeat
from math import inf
from typing import Any

import iceflow as ice
from iceflow.runtime.actors.pooling import Pool, Pooling
from iceflow.state.disk_list import DiskList

Pairs = tuple[str, str | list[str]]  # one pair, or all the pairs of one node
Partners = dict[str, list[list[str]]]  # for each node x, the lists of nodes y that joins have found

_ROWS_AT_ONCE = 20_000


def tagged(tag: ice.Tag, length: int) -> ice.Tag:
    """Return the tag of walks of this length, which the rules find after ⌈log₂ length⌉ doublings."""
    return tag.with_(i=(length - 1).bit_length(), l=length)


def ends_of(ends: str | list[str]) -> list[str]:
    return ends if isinstance(ends, list) else [ends]


class DupElim(Pooling):
    """Passes a pair only if it is new or its tag is smaller, and gives the best lengths when the input has ended."""

    outputs = ("left", "right", "rows")

    def on_start(self) -> None:
        self.best: dict[str, dict[str, int]] = defaultdict(dict)  # the least length from x to y
        self.passed = DiskList(self.state, "passed")
        for length, records in self.passed:
            self.improve(length, records)

    def on_recv(self, port: str, records: list[Any], tag: ice.Tag) -> None:
        if port == "rows":
            self.send_rows(records, tag)
        else:
            self.pool(tag["l"], records, tag)

    def on_pool(self, pool: Pool, tag: ice.Tag) -> None:
        passed = [(length, better) for length in sorted(pool) if (better := self.improve(length, pool[length]))]
        self.passed.extend(passed)
        for length, records in passed:
            self.send_by("right", records, tagged(tag, length))
            if length.bit_count() == 1:  # l = 2^i
                self.send_by("left", turned_round(records), tagged(tag, length))
        self.notify_at(self.context.first_tag().after_input())

    def improve(self, length: int, records: list[Pairs]) -> list[Pairs]:
        """Keep and return the pairs that have no walk as short as `length` yet."""
        better: list[Pairs] = []
        for x, ends in records:
            best = self.best[x]
            if isinstance(ends, list):
                if ends := [y for y in ends if best.get(y, inf) > length]:
                    best.update(dict.fromkeys(ends, length))
                    better.append((x, ends))
            elif best.get(ends, inf) > length:
                best[ends] = length
                better.append((x, ends))
        return better

    def on_notify(self, tag: ice.Tag) -> None:
        self.send_rows(list(self.best), tag)

    def send_rows(self, nodes: list[str], tag: ice.Tag) -> None:
        """Send the rows of some of these nodes, and leave the others until those have found room."""
        rows: list[tuple[str, str, int]] = []
        while nodes and len(rows) < _ROWS_AT_ONCE:
            x = nodes.pop()
            rows += zip(repeat(x), self.best[x], self.best[x].values())
        self.send_by("rows", rows, tag)
        self.context.take_later("rows", ice.RecordBatch(nodes, tag))


def turned_round(records: list[Pairs]) -> list[Pairs]:
    """Key the pairs (x, z) by z, which is the end that a left pair is joined on."""
    starts = defaultdict(list)
    for x, ends in records:
        for z in ends_of(ends):
            starts[z].append(x)
    return list(starts.items())


class Join(Pooling):
    """Joins a left pair (x, z) with each right pair (z, y) whose walk is no longer, and sends (x, y)."""

    inputs = ("left", "right")

    def on_start(self) -> None:
        # For each input, node z and length, the other ends of the pairs.
        self.ends: dict[str, dict[str, dict[int, list[str]]]] = {port: defaultdict(dict) for port in self.inputs}
        self.names: dict[str, str] = {}  # one object for each node, which sets find quicker than its equals
        self.received = DiskList(self.state, "received")
        for (port, length), records in self.received:
            for z, ends in records:
                self.keep(self.ends[port][z], length, ends)

    def on_recv(self, port: str, records: list[Pairs], tag: ice.Tag) -> None:
        self.pool((port, tag["l"]), records, tag)

    def on_pool(self, pool: Pool, tag: ice.Tag) -> None:
        self.received.extend(list(pool.items()))
        found: dict[int, Partners] = defaultdict(lambda: defaultdict(list))  # by length
        joins = 0
        for (port, length), records in pool.items():
            is_left = port == "left"
            own, others = self.ends[port], self.ends["right" if is_left else "left"]
            for z, new in records:
                ends = self.keep(own[z], length, new)
                for other_length, other_ends in others[z].items():
                    if other_length <= length if is_left else length <= other_length:
                        xs, ys = (ends, other_ends) if is_left else (other_ends, ends)
                        joins += len(xs) * len(ys)
                        partners = found[length + other_length]
                        for x in xs:
                            partners[x].append(ys)
        sent: dict[str, set[str]] = defaultdict(set)
        for length in sorted(found):
            self.send_by("out", merged(found.pop(length), sent), tagged(tag, length))
        self.context.count("joins", joins)

    def keep(self, known: dict[int, list[str]], length: int, new: str | list[str]) -> list[str]:
        """Add the other ends of a node's new pairs to the `known` ones, and return them."""
        name = self.names.setdefault
        ends = list(map(name, new, new)) if isinstance(new, list) else [name(new, new)]
        if length in known:
            known[length] += ends
        else:
            known[length] = ends
        return ends


def merged(partners: Partners, sent: dict[str, set[str]]) -> list[Pairs]:
    """Return a record for each node. Lists become one, less the partners that were `sent` with a shorter walk."""
    records: list[Pairs] = []
    for x, lists in partners.items():
        if len(lists) == 1 and len(lists[0]) == 1:
            records.append((x, lists[0][0]))
        elif new := set().union(*lists) - sent[x]:
            sent[x] |= new
            records.append((x, list(new)))
    return records
