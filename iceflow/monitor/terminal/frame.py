"""Makes one frame of `iceflow top`, as lines of text."""

import textwrap
from typing import Literal, NamedTuple

from iceflow.model.printable import harmless, harmless_message
from iceflow.monitor.analysis.history import Snapshot
from iceflow.monitor.figures import some
from iceflow.monitor.health import problem_line
from iceflow.monitor.tables import TitledTable, tables_of
from iceflow.monitor.text import cells, cut

_GAP = "  "
_NARROWEST_TEXT = 12


class FrameLine(NamedTuple):
    """One line of a frame."""

    text: str  # without control characters
    style: Literal["", "strong", "heading", "blamed"] = ""


def frame_of(snapshot: Snapshot, columns: int | None = None) -> tuple[list[FrameLine], list[FrameLine]]:
    """Return the lines that stay at the top of the screen, and the lines that scroll. None is wider than `columns`."""
    report = snapshot.report
    up = sum(node["alive"] for node in report["nodes"].values())
    counts = f"{some(len(snapshot.rates.instances), 'instance')}, {up} of {some(len(report['nodes']), 'node')} up"
    head = [FrameLine(harmless(f"{report['app']}: {snapshot.activity}, {counts}"), "strong")]
    sentence = harmless(snapshot.diagnosis.sentence)
    head += map(FrameLine, textwrap.wrap(sentence, columns, break_on_hyphens=False) if columns else [sentence])
    body = _problems(snapshot, columns)
    body += [line for table in tables_of(snapshot) for line in (FrameLine(""), *_table(table, columns))]
    for failure in report.get("failures", ()):
        body += map(FrameLine, ["", *harmless_message(failure).split("\n")])
    if columns:
        head, body = ([line._replace(text=cut(line.text, columns)) for line in part] for part in (head, body))
    return head, body


def _problems(snapshot: Snapshot, columns: int | None) -> list[FrameLine]:
    """Return the lines about problems. They are wrapped and not cut, because the remedy tends to come last."""
    texts = [problem_line(problem) for problem in snapshot.problems]
    if columns:
        texts = [part for text in texts for part in textwrap.wrap(text, columns, subsequent_indent=_GAP)]
    return [FrameLine(""), *(FrameLine(text, "blamed") for text in texts)] if texts else []


def _table(table: TitledTable, room: int | None) -> list[FrameLine]:
    """Return a table's lines. To fit them into `room`, drop the less important columns and shorten long names."""
    grid = [[column.title for column in table.columns], *([*map(harmless, row.cells)] for row in table.rows)]
    widths = {place: max(cells(row[place]) for row in grid) for place in range(len(table.columns))}
    while room is not None and sum(widths.values()) + len(_GAP) * (len(widths) - 1) > room:
        widest = max(widths, key=widths.__getitem__)
        first_to_go = max(widths, key=lambda place: table.columns[place].drop_order)
        if table.columns[first_to_go].drop_order and widths[widest] <= max(room // 3, _NARROWEST_TEXT):
            del widths[first_to_go]
        elif widths[widest] > _NARROWEST_TEXT:
            widths[widest] -= 1
        else:
            break

    def padded(text: str, place: int) -> str:
        text = cut(text, widths[place])
        padding = " " * (widths[place] - cells(text))
        return padding + text if table.columns[place].numeric else text + padding

    heading, *rows = (_GAP.join(padded(row[place], place) for place in widths).rstrip() for row in grid)
    lines = [FrameLine(text, "blamed" if row.blamed else "") for text, row in zip(rows, table.rows, strict=True)]
    return [FrameLine(heading, "heading"), *lines]
