"""A layered layout, from left to right, after Sugiyama.

Boxes stand in the even columns. An arrow has a slot of its own in every column that it crosses, and its label is in
one of them, so no arrow runs through a box and no label covers anything.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from typing import NamedTuple

_MARGIN = 16.0
_COLUMN_GAP = 22.0  # where arrows bend; it grows with how far they have to
_BOX_GAP = 26.0
_ARROW_GAP = 14.0
_PORT_GAP = 14.0
_SWEEPS = 12


class Size(NamedTuple):
    width: float
    height: float


class Point(NamedTuple):
    x: float
    y: float


class Arrow(NamedTuple):
    source: str
    target: str
    label: Size


class Route(NamedTuple):
    points: list[Point]  # from source to target. Those of an arrow from a box to itself are the corners of an arch
    label: Point  # its centre


class Layout(NamedTuple):
    size: Size
    boxes: dict[str, Point]  # their top left corners
    routes: list[Route]  # in the order of the arrows


@dataclass(eq=False)
class _Slot:
    column: int
    size: Size
    is_box: bool = False
    headroom: float = 0.0  # for the arches on top of a box
    y: float = 0.0  # of its middle
    left: list["_Slot"] = field(default_factory=list)
    right: list["_Slot"] = field(default_factory=list)


def lay_out(boxes: Mapping[str, Size], arrows: Sequence[Arrow]) -> Layout:
    """An arrow to a box that comes earlier in `boxes` points left, and all others point right."""
    order = {name: place for place, name in enumerate(boxes)}
    spans = [sorted((arrow.source, arrow.target), key=order.__getitem__) for arrow in arrows]
    ranks = _ranks(list(boxes), [(first, last) for first, last in spans if first != last])
    slots = {name: _Slot(2 * ranks[name], size, is_box=True) for name, size in boxes.items()}
    chains = [_chain(slots[first], slots[last], a.label) for (first, last), a in zip(spans, arrows, strict=True)]
    columns: list[list[_Slot]] = [[] for _ in range(2 * max(ranks.values(), default=0) + 1)]
    for slot in [*slots.values(), *(slot for chain in chains for slot in chain[1:-1])]:
        columns[slot.column].append(slot)
    _untangle(columns)
    height = _place_vertically(columns)
    extents = _place_horizontally(columns)
    corners = {
        name: Point((sum(extents[slot.column]) - slot.size.width) / 2, slot.y - slot.size.height / 2)
        for name, slot in slots.items()
    }
    routes, stacked = [], dict.fromkeys(boxes, 0.0)
    for arrow, chain in zip(arrows, chains, strict=True):
        if arrow.source == arrow.target:
            routes.append(_arch(corners[arrow.source], boxes[arrow.source], arrow.label, stacked[arrow.source]))
            stacked[arrow.source] += arrow.label.height + _ARROW_GAP
        else:
            points, middle = _thread(chain, extents), _labelled(chain)
            forward = order[arrow.source] < order[arrow.target]
            routes.append(Route(points if forward else points[::-1], Point(sum(extents[middle.column]) / 2, middle.y)))
    return Layout(Size(extents[-1][1] + _MARGIN, height), corners, routes)


def _ranks(names: list[str], spans: list[tuple[str, str]]) -> dict[str, int]:
    """As far left as its inputs allow; but a box with more outputs than inputs moves up to them."""
    ranks: dict[str, int] = {}
    for name in names:
        ranks[name] = max((ranks[first] + 1 for first, last in spans if last == name), default=0)
    for name in reversed(names):
        after = [ranks[last] for first, last in spans if first == name]
        if len(after) > sum(last == name for _, last in spans):
            ranks[name] = min(after) - 1
    return ranks


def _chain(first: _Slot, last: _Slot, label: Size) -> list[_Slot]:
    if first is last:
        first.headroom += label.height + _ARROW_GAP
        return []
    chain = [first, *(_Slot(column, Size(0, 0)) for column in range(first.column + 1, last.column)), last]
    _labelled(chain).size = label
    for left, right in pairwise(chain):
        left.right.append(right)
        right.left.append(left)
    return chain


def _labelled(chain: list[_Slot]) -> _Slot:
    return chain[(len(chain) - 2) // 2 | 1]


def _untangle(columns: list[list[_Slot]]) -> None:
    """Sort each column by where its neighbours are, back and forth, and keep the order with the fewest crossings."""
    places = {slot: place for column in columns for place, slot in enumerate(column)}

    def crossings() -> int:
        pieces = ([(places[slot], places[other]) for slot in column for other in slot.right] for column in columns)
        return sum((a - c) * (b - d) < 0 for between in pieces for (a, b), (c, d) in combinations(between, 2))

    fewest, best = crossings(), dict(places)
    for sweep in range(_SWEEPS):
        if not fewest:
            break
        for column in columns[::-1] if sweep % 2 else columns:
            pulls = {slot: [places[other] for other in (slot.right if sweep % 2 else slot.left)] for slot in column}
            moving = [slot for slot in column if pulls[slot]][:: -1 if sweep % 4 > 1 else 1]  # ties go both ways
            ordered = iter(sorted(moving, key=lambda slot: sum(pulls[slot]) / len(pulls[slot])))
            column[:] = [next(ordered) if pulls[slot] else slot for slot in column]
            places |= {slot: place for place, slot in enumerate(column)}
        if (count := crossings()) < fewest:
            fewest, best = count, dict(places)
    for column in columns:
        column.sort(key=best.__getitem__)


def _place_vertically(columns: list[list[_Slot]]) -> float:
    for sweep in range(8 * _SWEEPS):
        for column in columns[::-1] if sweep % 2 else columns:
            _pack(column, [_wish(slot) for slot in column])
    slots = [slot for column in columns for slot in column]
    top = min((slot.y - slot.size.height / 2 - slot.headroom for slot in slots), default=0.0)
    for slot in slots:
        slot.y = round(slot.y - top + _MARGIN)
    return max((slot.y + slot.size.height / 2 for slot in slots), default=0.0) + _MARGIN


def _wish(slot: _Slot) -> float:
    """Level with its neighbours. The slots of one arrow pull hardest, so that long arrows run straight."""
    pulls = [(other.y, 1 if slot.is_box or other.is_box else 6) for other in (*slot.left, *slot.right)]
    return sum(y * weight for y, weight in pulls) / sum(weight for _, weight in pulls) if pulls else slot.y


def _pack(column: list[_Slot], wishes: list[float]) -> None:
    """As near to the wishes as order and gaps allow: neighbours that would collide move as one block."""
    offsets = [0.0]
    for upper, lower in pairwise(column):
        gap = _BOX_GAP if upper.is_box and lower.is_box else _ARROW_GAP
        offsets.append(offsets[-1] + (upper.size.height + lower.size.height) / 2 + lower.headroom + gap)
    blocks: list[tuple[float, int]] = []  # the sum of the wishes, less their offsets, and their number
    for wish, offset in zip(wishes, offsets, strict=False):
        total, count = wish - offset, 1
        while blocks and blocks[-1][0] / blocks[-1][1] > total / count:
            above = blocks.pop()
            total, count = total + above[0], count + above[1]
        blocks.append((total, count))
    bases = [total / count for total, count in blocks for _ in range(count)]
    for slot, base, offset in zip(column, bases, offsets, strict=False):
        slot.y = base + offset


def _place_horizontally(columns: list[list[_Slot]]) -> list[tuple[float, float]]:
    extents, x = [], _MARGIN
    for column in columns:
        width = max((slot.size.width for slot in column), default=0.0)
        extents.append((x, x + width))
        bend = max((abs(slot.y - other.y) for slot in column for other in slot.right), default=0.0)
        x += width + _COLUMN_GAP + round(min(bend / 3, 2 * _COLUMN_GAP))
    return extents


def _thread(chain: list[_Slot], extents: list[tuple[float, float]]) -> list[Point]:
    """Level through each column, so that it changes height only in the gaps."""
    first, last = chain[0], chain[-1]
    start, end = _port(first, first.right, chain[1]), _port(last, last.left, chain[-2])
    points = [Point((sum(extents[first.column]) + first.size.width) / 2, start), Point(extents[first.column][1], start)]
    points += [Point(x, slot.y) for slot in chain[1:-1] for x in extents[slot.column]]
    points += [Point(extents[last.column][0], end), Point((sum(extents[last.column]) - last.size.width) / 2, end)]
    return list(dict.fromkeys(points))


def _port(box: _Slot, side: list[_Slot], slot: _Slot) -> float:
    """Each arrow meets a box in a place of its own: level with it if there is room, and else in the arrows' order."""
    ordered, reach = sorted(side, key=lambda other: other.y), max(box.size.height / 2 - _PORT_GAP, 0.0)
    if all(abs(other.y - box.y) <= reach for other in ordered):
        return slot.y
    step = min(_PORT_GAP, 2 * reach / max(len(ordered) - 1, 1))
    return box.y + step * (ordered.index(slot) - (len(ordered) - 1) / 2)


def _arch(corner: Point, box: Size, label: Size, below: float) -> Route:
    inset, top = max(24 - below / 4, 8.0), corner.y - below - _ARROW_GAP - label.height / 2
    left, right = corner.x + inset, corner.x + box.width - inset
    corners = [Point(right, corner.y), Point(right, top), Point(left, top), Point(left, corner.y)]
    return Route(corners, Point(corner.x + box.width / 2, top))
