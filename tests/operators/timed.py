"""Event time by brute force, in exact fractions, and random flows to hold against it."""

import math
import operator
from collections import defaultdict
from fractions import Fraction
from itertools import product
from typing import NamedTuple

import iceflow as ice


class Row(NamedTuple):
    """A pair on its way to a window, and the time that the engine should know it by."""

    key: object
    value: object
    time: Fraction


def exact(seconds):
    return Fraction(str(seconds))


def draw_events(random, count, unit, origin, first_id=0):
    """(id, key, seconds): rising on the whole, with ties, gaps and stragglers. `unit` is the least step."""
    events, now = [], exact(origin)
    for number in range(first_id, first_id + count):
        now += exact(unit) * random.choice([0, 1, 1, 2, 3, 5, 25])
        behind = exact(unit) * random.choice([0, 0, 0, 1, 2, 4, 8, 30])
        events.append((number, random.choice("aabc"), float(now - behind)))
    return events


def sift(events, splits, lateness):
    """The events that are on time, as rows of (key, id), and those that are late."""
    rows, late = [], []
    for share in (events[split::splits] for split in range(splits)):
        for index, (number, key, seconds) in enumerate(share):
            if any(exact(earlier) - exact(seconds) > exact(lateness) for _, _, earlier in share[:index]):
                late.append((number, key, seconds))
            else:
                rows.append(Row(key, number, exact(seconds)))
    return rows, late


def window_of(kind, *sizes):
    return {"fixed": ice.Fixed, "sliding": ice.Sliding, "sessions": ice.Sessions}[kind](*sizes)


def grouped(rows, kind, size, step=None):
    """The values in each (key, (start, end))."""
    size, step, groups = exact(size), exact(step or size), defaultdict(list)
    for row in rows:
        if kind == "sessions":
            spans = [_session(row.time, {other.time for other in rows if other.key == row.key}, size)]
        else:
            near = range(math.floor((row.time - size) / step) - 1, math.ceil(row.time / step) + 2)
            spans = [(n * step, n * step + size) for n in near if n * step <= row.time < n * step + size]
        for span in spans:
            groups[row.key, span].append(row.value)
    return groups


def _session(time, times, gap):
    first = last = time
    while near := [t for t in times if first - gap < t < first or last < t < last + gap]:
        first, last = min(first, *near), max(last, *near)
    return first, last + gap


def in_seconds(window):
    key, bounds = window
    return key, tuple(int(bound) if bound.denominator == 1 else float(bound) for bound in bounds)


def gathered(rows, *shape):
    return [(in_seconds(window), sorted(values)) for window, values in grouped(rows, *shape).items()]


def reduced(rows, *shape):
    return [(window, sum(values)) for window, values in gathered(rows, *shape)]


def joined(left, right, *shape, how="inner"):
    sided = [row._replace(value=(side, row.value)) for side, rows in enumerate((left, right)) for row in rows]
    results = []
    for window, values in grouped(sided, *shape).items():
        ours, theirs = ([value for side, value in values if side == wanted] for wanted in (0, 1))
        results += [(in_seconds(window), pair) for pair in product(ours, theirs or [None] * (how == "left"))]
    return results


def draw_shape(random, unit):
    kind = random.choice(["fixed", "sliding", "sessions"])
    sizes = [random.choice([1, 2, 3, 7, 13, 40]), *([random.choice([2, 3, 6, 20])] if kind == "sliding" else [])]
    return kind, *(size * unit if type(unit) is int else float(size * exact(unit)) for size in sizes)


def pairs_of(tset):
    return tset.map(operator.itemgetter(1, 0))
