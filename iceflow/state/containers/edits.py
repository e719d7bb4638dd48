"""The changes to a cell that are stored, and how they are replayed."""

from enum import IntEnum
from typing import Any, TypeAlias

from iceflow.codec.records import unpack
from iceflow.state.containers.patches import patched


class Edit(IntEnum):
    """A kind of change to one cell. Its arguments are columns of equal length. These numbers are stored."""

    EXTEND = 1  # list: items
    ASSIGN = 2  # list or dict: indices or keys, values
    DELETE = 3  # dict: keys
    ADD = 4  # set: items
    DISCARD = 5  # set: items
    SLICE = 6  # list: [start], [end]; only that part is kept
    PATCH = 7  # dict: keys, an encoded patch for the value of each
    APPEND = 8  # dict of lists: keys, an item for the list of each


Edits: TypeAlias = list[tuple[Edit, list[list[Any]]]]


def items_in_edit(edit: int, columns: list[list[Any]]) -> int:
    """Return how many of a cell's items the edit writes or removes. One that only amends their values counts none."""
    return 0 if edit in (Edit.PATCH, Edit.APPEND) else len(columns[0])


def apply_edit(cell: Any, edit: Edit, columns: list[list[Any]]) -> None:
    """Replay a stored edit on a builtin set, list or dict."""
    first = columns[0]
    if edit is Edit.EXTEND:
        cell.extend(first)
    elif edit is Edit.ASSIGN and type(cell) is dict:
        cell.update(zip(first, columns[1], strict=True))
    elif edit is Edit.ASSIGN:
        for at, value in zip(first, columns[1], strict=True):
            cell[at] = value
    elif edit is Edit.DELETE:
        for key in first:
            cell.pop(key, None)
    elif edit is Edit.ADD:
        cell.update(first)
    elif edit is Edit.DISCARD:
        cell.difference_update(first)
    elif edit is Edit.PATCH:
        for key, patch in zip(first, columns[1], strict=True):
            cell[key] = patched(cell[key], unpack(patch))
    elif edit is Edit.APPEND:
        for key, item in zip(first, columns[1], strict=True):
            cell.setdefault(key, []).append(item)
    else:
        del cell[columns[1][0] :], cell[: first[0]]


def as_edit(cell: Any) -> tuple[Any, Edit, list[list[Any]]]:
    """Return an empty builtin like `cell`, and the edit and columns that would fill it with the contents of `cell`."""
    if isinstance(cell, dict):
        return {}, Edit.ASSIGN, [list(dict.keys(cell)), list(dict.values(cell))]
    if isinstance(cell, set):
        return set(), Edit.ADD, [list(cell)]
    return [], Edit.EXTEND, [cell if type(cell) is list else cell.__iceflow_plain__()]
