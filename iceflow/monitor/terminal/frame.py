"""One frame of `iceflow top`, as lines of text."""

import textwrap
from typing import Literal, NamedTuple

from iceflow.model.printable import harmless, harmless_message
from iceflow.monitor.analysis.history import Snapshot
from iceflow.monitor.figures import some
from iceflow.monitor.health import describe
from iceflow.monitor.tables import Table, tables_of
from iceflow.monitor.text import cells, cut

_GAP = "  "
_NARROWEST_TEXT = 12


class Line(NamedTuple):
    text: str  # harmless
    style: Literal["", "strong", "heading", "blamed"] = ""


def frame_of(snapshot: Snapshot, columns: int | None = None) -> tuple[list[Line], list[Line]]:
    """The lines that stay at the top, and those that scroll. None is wider than `columns`."""
    report = snapshot.report
    up = sum(node["alive"] for node in report["nodes"].values())
    counts = f"{some(len(snapshot.rates.instances), 'instance')}, {up} of {some(len(report['nodes']), 'node')} up"
    head = [Line(harmless(f"{report['app']}: {snapshot.activity}, {counts}"), "strong")]
    sentence = harmless(snapshot.diagnosis.sentence)
    head += map(Line, textwrap.wrap(sentence, columns, break_on_hyphens=False) if columns else [sentence])
    body = _problems(snapshot, columns)
    body += [line for table in tables_of(snapshot) for line in (Line(""), *_table(table, columns))]
    for failure in report.get("failures", ()):
        body += map(Line, ["", *harmless_message(failure).split("\n")])
    if columns:
        head, body = ([line._replace(text=cut(line.text, columns)) for line in part] for part in (head, body))
    return head, body


def _problems(snapshot: Snapshot, columns: int | None) -> list[Line]:
    """They are wrapped and not cut, since the remedy tends to come last."""
    texts = [harmless(f"{problem['kind']}: {describe(problem)}") for problem in snapshot.problems]
    if columns:
        texts = [part for text in texts for part in textwrap.wrap(text, columns, subsequent_indent=_GAP)]
    return [Line(""), *(Line(text, "blamed") for text in texts)] if texts else []


def _table(table: Table, room: int | None) -> list[Line]:
    """To fit, spare columns go, and then names are cut."""
    grid = [[column.title for column in table.columns], *([*map(harmless, row.cells)] for row in table.rows)]
    widths = {place: max(cells(row[place]) for row in grid) for place in range(len(table.columns))}
    while room is not None and sum(widths.values()) + len(_GAP) * (len(widths) - 1) > room:
        widest, sparest = max(widths, key=widths.__getitem__), max(widths, key=lambda p: table.columns[p].spare)
        if table.columns[sparest].spare and widths[widest] <= room // 3:
            del widths[sparest]
        elif widths[widest] > _NARROWEST_TEXT:
            widths[widest] -= 1
        elif table.columns[sparest].spare:
            del widths[sparest]
        else:
            break

    def padded(text: str, place: int) -> str:
        text = cut(text, widths[place])
        padding = " " * (widths[place] - cells(text))
        return padding + text if table.columns[place].numeric else text + padding

    heading, *rows = (_GAP.join(padded(row[place], place) for place in widths).rstrip() for row in grid)
    lines = [Line(text, "blamed" if row.blamed else "") for text, row in zip(rows, table.rows, strict=True)]
    return [Line(heading, "heading"), *lines]
