"""Lays out boxes and arrows in columns from left to right, by Sugiyama's method for layered graphs.

Boxes stand in the even columns. An arrow has a cell of its own in every column that it crosses, and one of those cells
holds its label. So no arrow runs through a box, and no label covers anything.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

import msgspec

_MARGIN = 16.0
_COLUMN_GAP = 22.0  # arrows bend in this gap, which is widened for large bends
_BOX_GAP = 26.0
_ARROW_GAP = 14.0
_PORT_GAP = 14.0
_SWEEPS = 12


class Size(NamedTuple):
    """A width and a height, in pixels."""

    width: float
    height: float


class Point(NamedTuple):
    """A position in pixels, from the top left."""

    x: float
    y: float


class Arrow(NamedTuple):
    """An arrow to lay out: the names of its two boxes, and the size of its label."""

    source: str
    target: str
    label: Size


class ArrowPath(NamedTuple):
    """Where an arrow runs."""

    points: list[Point]  # from source to target; for an arrow from a box to itself, the corners of an arch
    label: Point  # the centre of the label


class GraphLayout(NamedTuple):
    """The result: the size of the drawing, and the place of every box and arrow."""

    size: Size
    boxes: dict[str, Point]  # their top left corners
    routes: list[ArrowPath]  # in the order of the arrows


class _LayoutCell(msgspec.Struct, eq=False):
    """A place in a column: a box, or the part of an arrow that crosses the column."""

    column: int
    size: Size
    is_box: bool = False
    headroom: float = 0.0  # for the arches on top of a box
    y: float = 0.0  # of its middle
    left: list["_LayoutCell"] = []
    right: list["_LayoutCell"] = []


def lay_out(boxes: Mapping[str, Size], arrows: Sequence[Arrow]) -> GraphLayout:
    """Place the boxes and arrows. An arrow to a box that comes earlier in `boxes` points left, and all others right."""
    order = {name: place for place, name in enumerate(boxes)}
    spans = [sorted((arrow.source, arrow.target), key=order.__getitem__) for arrow in arrows]
    ranks = _ranks(list(boxes), [(first, last) for first, last in spans if first != last])
    cells = {name: _LayoutCell(2 * ranks[name], size, is_box=True) for name, size in boxes.items()}
    chains = [_chain(cells[first], cells[last], a.label) for (first, last), a in zip(spans, arrows, strict=True)]
    columns: list[list[_LayoutCell]] = [[] for _ in range(2 * max(ranks.values(), default=0) + 1)]
    for cell in [*cells.values(), *(cell for chain in chains for cell in chain[1:-1])]:
        columns[cell.column].append(cell)
    _reduce_crossings(columns)
    height = _place_vertically(columns)
    extents = _place_horizontally(columns)
    corners = {
        name: Point((sum(extents[cell.column]) - cell.size.width) / 2, cell.y - cell.size.height / 2)
        for name, cell in cells.items()
    }
    routes, stacked = [], dict.fromkeys(boxes, 0.0)
    for arrow, chain in zip(arrows, chains, strict=True):
        if arrow.source == arrow.target:
            routes.append(_arch(corners[arrow.source], boxes[arrow.source], arrow.label, stacked[arrow.source]))
            stacked[arrow.source] += arrow.label.height + _ARROW_GAP
        else:
            points, middle = _points_through(chain, extents), _labelled(chain)
            forward = order[arrow.source] < order[arrow.target]
            routes.append(
                ArrowPath(points if forward else points[::-1], Point(sum(extents[middle.column]) / 2, middle.y))
            )
    return GraphLayout(Size(extents[-1][1] + _MARGIN, height), corners, routes)


def _ranks(names: list[str], spans: list[tuple[str, str]]) -> dict[str, int]:
    """Give each box the leftmost rank that its inputs allow.

    A box with more outputs than inputs then moves right, next to its outputs, which makes the arrows shorter in total.
    """
    ranks: dict[str, int] = {}
    for name in names:
        ranks[name] = max((ranks[first] + 1 for first, last in spans if last == name), default=0)
    for name in reversed(names):
        after = [ranks[last] for first, last in spans if first == name]
        if len(after) > sum(last == name for _, last in spans):
            ranks[name] = min(after) - 1
    return ranks


def _chain(first: _LayoutCell, last: _LayoutCell, label: Size) -> list[_LayoutCell]:
    """Make the cells that an arrow passes through, and return them with the boxes at its two ends."""
    if first is last:
        first.headroom += label.height + _ARROW_GAP
        return []
    chain = [first, *(_LayoutCell(column, Size(0, 0)) for column in range(first.column + 1, last.column)), last]
    _labelled(chain).size = label
    for left, right in pairwise(chain):
        left.right.append(right)
        right.left.append(left)
    return chain


def _labelled(chain: list[_LayoutCell]) -> _LayoutCell:
    """Return the cell that holds an arrow's label: the one nearest the middle, in a column without boxes."""
    return chain[(len(chain) - 2) // 2 | 1]


def _reduce_crossings(columns: list[list[_LayoutCell]]) -> None:
    """Sort each column by where its neighbours are, back and forth, and keep the order with the fewest crossings."""
    places = {cell: place for column in columns for place, cell in enumerate(column)}

    def crossings() -> int:
        pieces = ([(places[cell], places[other]) for cell in column for other in cell.right] for column in columns)
        return sum((a - c) * (b - d) < 0 for between in pieces for (a, b), (c, d) in combinations(between, 2))

    fewest, best = crossings(), dict(places)
    for sweep in range(_SWEEPS):
        if not fewest:
            break
        for column in columns[::-1] if sweep % 2 else columns:
            pulls = {cell: [places[other] for other in (cell.right if sweep % 2 else cell.left)] for cell in column}
            moving = [cell for cell in column if pulls[cell]][:: -1 if sweep % 4 > 1 else 1]  # alternate how ties fall
            ordered = iter(sorted(moving, key=lambda cell: sum(pulls[cell]) / len(pulls[cell])))
            column[:] = [next(ordered) if pulls[cell] else cell for cell in column]
            places |= {cell: place for place, cell in enumerate(column)}
        if (count := crossings()) < fewest:
            fewest, best = count, dict(places)
    for column in columns:
        column.sort(key=best.__getitem__)


def _place_vertically(columns: list[list[_LayoutCell]]) -> float:
    for sweep in range(8 * _SWEEPS):
        for column in columns[::-1] if sweep % 2 else columns:
            _pack(column, [_preferred_y(cell) for cell in column])
    cells = [cell for column in columns for cell in column]
    top = min((cell.y - cell.size.height / 2 - cell.headroom for cell in cells), default=0.0)
    for cell in cells:
        cell.y = round(cell.y - top + _MARGIN)
    return max((cell.y + cell.size.height / 2 for cell in cells), default=0.0) + _MARGIN


def _preferred_y(cell: _LayoutCell) -> float:
    """Return the mean height of a cell's neighbours. Cells of one arrow weigh most, which keeps arrows straight."""
    pulls = [(other.y, 1 if cell.is_box or other.is_box else 6) for other in (*cell.left, *cell.right)]
    return sum(y * weight for y, weight in pulls) / sum(weight for _, weight in pulls) if pulls else cell.y


def _pack(column: list[_LayoutCell], preferred: list[float]) -> None:
    """Put each cell as near its preferred height as order and gaps allow. Colliding cells move as one block."""
    offsets = [0.0]
    for upper, lower in pairwise(column):
        gap = _BOX_GAP if upper.is_box and lower.is_box else _ARROW_GAP
        offsets.append(offsets[-1] + (upper.size.height + lower.size.height) / 2 + lower.headroom + gap)
    blocks: list[tuple[float, int]] = []  # for each block: the sum of its cells' preferred positions, and their number
    for y, offset in zip(preferred, offsets, strict=False):
        total, count = y - offset, 1
        while blocks and blocks[-1][0] / blocks[-1][1] > total / count:
            above = blocks.pop()
            total, count = total + above[0], count + above[1]
        blocks.append((total, count))
    bases = [total / count for total, count in blocks for _ in range(count)]
    for cell, base, offset in zip(column, bases, offsets, strict=False):
        cell.y = base + offset


def _place_horizontally(columns: list[list[_LayoutCell]]) -> list[tuple[float, float]]:
    """Return the left and right edge of each column."""
    extents, x = [], _MARGIN
    for column in columns:
        width = max((cell.size.width for cell in column), default=0.0)
        extents.append((x, x + width))
        bend = max((abs(cell.y - other.y) for cell in column for other in cell.right), default=0.0)
        x += width + _COLUMN_GAP + round(min(bend / 3, 2 * _COLUMN_GAP))
    return extents


def _points_through(chain: list[_LayoutCell], extents: list[tuple[float, float]]) -> list[Point]:
    """Return the points of an arrow. It runs level through each column, and changes height only in the gaps."""
    first, last = chain[0], chain[-1]
    start, end = _port(first, first.right, chain[1]), _port(last, last.left, chain[-2])
    points = [Point((sum(extents[first.column]) + first.size.width) / 2, start), Point(extents[first.column][1], start)]
    points += [Point(x, cell.y) for cell in chain[1:-1] for x in extents[cell.column]]
    points += [Point(extents[last.column][0], end), Point((sum(extents[last.column]) - last.size.width) / 2, end)]
    return list(dict.fromkeys(points))


def _port(box: _LayoutCell, side: list[_LayoutCell], cell: _LayoutCell) -> float:
    """Return the height at which an arrow meets a box.

    Each arrow has its own: level with the arrow if all fit that way, and otherwise spread out in the arrows' order.
    """
    ordered, reach = sorted(side, key=lambda other: other.y), max(box.size.height / 2 - _PORT_GAP, 0.0)
    if all(abs(other.y - box.y) <= reach for other in ordered):
        return cell.y
    step = min(_PORT_GAP, 2 * reach / max(len(ordered) - 1, 1))
    return box.y + step * (ordered.index(cell) - (len(ordered) - 1) / 2)


def _arch(corner: Point, box: Size, label: Size, below: float) -> ArrowPath:
    inset, top = max(24 - below / 4, 8.0), corner.y - below - _ARROW_GAP - label.height / 2
    left, right = corner.x + inset, corner.x + box.width - inset
    corners = [Point(right, corner.y), Point(right, top), Point(left, top), Point(left, corner.y)]
    return ArrowPath(corners, Point(corner.x + box.width / 2, top))
