"""Telling whether the first row of an edge file is a header. Node ids are text, so a header looks like an edge."""

import re
from typing import NamedTuple

_SOURCE = re.compile(r"(from|source|src)[ _.-]?(node)?[ _.-]?(id)?|node[ _]?[1a]", re.IGNORECASE)
_TARGET = re.compile(r"(to|target|dst|dest|destination)[ _.-]?(node)?[ _.-]?(id)?|node[ _]?[2b]", re.IGNORECASE)
_WEIGHT = re.compile(r"weights?", re.IGNORECASE)
_DIGITS = re.compile(r"-?[0-9]+")


class PossibleHeader(NamedTuple):
    """A first row that might be a header, because no later row has yet shown it to be an edge.

    It counts as an edge once a later row has one of its ids, or once later rows have had ids of the same forms as both
    of its ids.
    """

    line_number: int
    ids: tuple[str, str]
    unseen_forms: tuple[str, ...]
    rows_below: bool = False

    @classmethod
    def about(cls, line_number: int, rows: list[list[str]]) -> "PossibleHeader | None":
        """Return the first of `rows` if it might be a header. A header has letters, except for pandas' `0,1`."""
        ids = rows[0][0], rows[0][1]
        if ids != ("0", "1") and not any(map(str.isalpha, "".join(ids))):
            return None
        return cls(line_number, ids, (_form(ids[0]), _form(ids[1]))).after(ids_in(rows[1:]))

    def after(self, nodes: list[str]) -> "PossibleHeader | None":
        """Take in the ids of further rows. Return None if they show that the first row is an edge."""
        if any(node in nodes for node in self.ids if not node.isdigit()):
            return None
        unseen = set(self.unseen_forms)
        for node in nodes:
            unseen.discard(_form(node))
            if not unseen:
                return None
        return self._replace(unseen_forms=tuple(sorted(unseen)), rows_below=self.rows_below or bool(nodes))

    def remains_at_end(self) -> bool:
        """Return whether the file must be refused. A lone row is an edge, unless it has the usual column names."""
        return self.rows_below or has_usual_names(list(self.ids))


def ids_in(rows: list[list[str]]) -> list[str]:
    return [node for row in rows for node in row[:2]]


def _form(node: str) -> str:
    """Return the form of an id. All whole numbers have the same form, as do `n7` and `n12`, and all single letters."""
    return "a" if len(node) == 1 and node.isalpha() else _DIGITS.sub("0", node)


def has_usual_names(row: list[str]) -> bool:
    return len(row) > 1 and bool(_SOURCE.fullmatch(row[0]) and _TARGET.fullmatch(row[1]))


def is_out_of_order(header: list[str]) -> bool:
    """Return whether the header puts the sources, the targets or the weights elsewhere than in columns 1, 2 and 3."""
    patterns = (_SOURCE, _TARGET, _WEIGHT)
    places = ([at for at, name in enumerate(header) if pattern.fullmatch(name)] for pattern in patterns)
    return not header[0] or any(found and wanted not in found for wanted, found in enumerate(places))


def names_weights(header: list[str]) -> bool:
    return len(header) > 2 and bool(_WEIGHT.fullmatch(header[2]))
