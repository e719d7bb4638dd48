"""Keeping a spreadsheet from running the text in a CSV file as a formula."""

import re
from datetime import timedelta
from numbers import Number
from typing import Any

_SIGNS = "=+-@\t\r"
_NUMBER = re.compile(r" *[+-]?(?:[0-9]+(?:[.,][0-9]+)*\.?|\.[0-9]+)(?:[eE][+-]?[0-9]+)? *")


class Formulas:
    """Finds and escapes the formulas in a table that is written with this delimiter and this quote."""

    def __init__(self, delimiter: str, quote: str | None) -> None:
        # Unless the writer quotes with double quotes, it leaves them as they are, and a spreadsheet takes them off.
        blank = r"\s" if quote == '"' else r'\s"'
        self._formula = re.compile(rf"[{blank}]*[{re.escape(_SIGNS)}]")
        edge, lead = re.escape(delimiter + "\n"), r'\s"' + re.escape(quote or "")
        # Each pattern begins with its sign, which lets the search skip ahead. A sign is suspect where a field may
        # begin, unless it is that of a number which fills a field that is surely not quoted.
        self._suspects = {
            sign: re.compile(
                rf"{re.escape(sign)}(?<![^{edge}{lead}].)"
                rf"(?!(?<=[^{lead}][{edge}]-)[0-9]+(?:\.[0-9]+)?(?:e[+-][0-9]+)?[{edge}])"
            )
            for sign in _SIGNS
        }

    def may_be_in(self, table: str) -> bool:
        """False only if no field of these written rows needs escaping. It is much quicker than a look at each field."""
        table = "0\n" + table  # so that the first row follows another, like all the others
        return any(sign in table and suspect.search(table) for sign, suspect in self._suspects.items())

    def escape(self, field: Any, value: Any = None) -> Any:
        """The field as it is to be written. `value` is what it was made from, since a quantity may be text by now."""
        text = str(field)
        if self._formula.match(text) and not isinstance(value, Number | timedelta) and not _NUMBER.fullmatch(text):
            return "'" + text
        return field

    def unescape(self, text: str) -> str:
        return text[1:] if text.startswith("'") and self._formula.match(text, 1) else text
