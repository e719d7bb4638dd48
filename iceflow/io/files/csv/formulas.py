"""Escaping the fields of CSV output that a spreadsheet would run as formulas."""

import re
from datetime import timedelta
from numbers import Number
from typing import Any

_SIGNS = "=+-@\t\r"
_NUMBER = re.compile(r" *[+-]?(?:[0-9]+(?:[.,][0-9]+)*\.?|\.[0-9]+)(?:[eE][+-]?[0-9]+)? *")


class Formulas:
    """Finds and escapes formulas in a table that is written with the given delimiter and quote."""

    def __init__(self, delimiter: str, quote: str | None) -> None:
        # A writer with another quote character leaves double quotes as they are. A spreadsheet strips them, so they can
        # hide a formula just as white space can.
        blank = r"\s" if quote == '"' else r'\s"'
        self._formula = re.compile(rf"[{blank}]*[{re.escape(_SIGNS)}]")
        edge, lead = re.escape(delimiter + "\n"), r'\s"' + re.escape(quote or "")
        # Each pattern begins with its sign, which lets the search skip ahead. It matches the sign wherever a field may
        # begin, unless the sign belongs to a negative number that fills an unquoted field.
        self._suspects = {
            sign: re.compile(
                rf"{re.escape(sign)}(?<![^{edge}{lead}].)"
                rf"(?!(?<=[^{lead}][{edge}]-)[0-9]+(?:\.[0-9]+)?(?:e[+-][0-9]+)?[{edge}])"
            )
            for sign in _SIGNS
        }

    def may_be_in(self, table: str) -> bool:
        """Return False if no field of these formatted rows needs escaping. This is much quicker than checking each."""
        table = "0\n" + table  # the patterns look behind, so the first row needs one before it
        return any(sign in table and suspect.search(table) for sign, suspect in self._suspects.items())

    def escape(self, field: Any, value: Any = None) -> Any:
        """Return the field, with a leading apostrophe if it looks like a formula.

        `value` is what the field was made from. Numbers and durations are never escaped, even if they are text by now.
        """
        text = str(field)
        if self._formula.match(text) and not isinstance(value, Number | timedelta) and not _NUMBER.fullmatch(text):
            return "'" + text
        return field

    def unescape(self, text: str) -> str:
        return text[1:] if text.startswith("'") and self._formula.match(text, 1) else text
