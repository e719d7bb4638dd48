"""How `iceflow get` shows the open windows of one key."""

from collections.abc import Callable
from typing import Any, TypeAlias

from iceflow.codec.batch import RecordBatch
from iceflow.model.tags import Tag
from iceflow.runtime.actors.inspected import NO_STATE, labelled

# The step that makes dict rows of a window step's results, if that is part of an `aggregate`.
AsRows: TypeAlias = Callable[[RecordBatch], RecordBatch]

MOST_SHOWN = 200_000  # windows; as JSON, more would not fit into an answer


def show_windows(as_rows: AsRows | None, results: list[tuple[Tag, list[Any]]]) -> Any:
    """Show the running results `((key, (start, end)), value)` of each scope."""
    shown = []
    for scope, windows in sorted(results, key=lambda item: repr(item[0].dimensions)):
        if as_rows is None:
            rows = [{"start": start, "end": end, "value": value} for (_, (start, end)), value in windows]
        else:
            rows = as_rows(RecordBatch(windows, scope)).rows
        shown += [labelled(scope, row) for row in rows]
    return shown or NO_STATE
