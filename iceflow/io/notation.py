"""Parsing numbers in the user's notation, which is a decimal mark and perhaps a separator between thousands."""

import math
import re
from collections.abc import Callable

from iceflow.model.errors import ConfigError

NO_BREAK_SPACES = "\u00a0\u202f\u2009"

_SEPARATORS = {",": ",", ".": ".", "'": "'\u2019", "space": " " + NO_BREAK_SPACES}
_GROUPED = {  # in threes, or in the Indian manner: 12,34,567
    name: re.compile(rf"\s*[-+]?[1-9]\d{{0,2}}([{marks}]\d\d)*([{marks}]\d{{3}})+([^\d{marks}]\d*)?\s*")
    for name, marks in _SEPARATORS.items()
}
_WHOLE_WITH_POINT = re.compile(r"\s*[-+]?(\d{1,3}|[1-9]\d{0,2}\.\d{3})\s*")


def as_parameter(option: str, mark: str) -> str:
    return f'-p {option}="{mark}"' if mark == "'" else f"-p {option}={mark}"


def as_argument(option: str, mark: str) -> str:
    return f'{option}="{mark}"'


class Notation:
    """The decimal mark and the thousands separator. They are not guessed, as `1,234` and `1.234` are ambiguous."""

    def __init__(self, decimal: str = ".", thousands: str | None = None) -> None:
        if decimal not in (".", ","):
            raise ConfigError(f"decimal is . or , and not {decimal!r}")
        if thousands not in (None, "none", *_SEPARATORS):
            raise ConfigError(f"thousands is one of , . ' space and none, not {thousands!r}")
        if thousands == decimal:
            raise ConfigError(f"thousands and decimal are both {decimal!r}; give each its own mark")
        self.decimal = decimal
        self.thousands = None if thousands == "none" else thousands
        self._is_default = decimal == "." and thousands is None

    def number(self, text: str) -> float | None:
        """Return the value of `text`, or None unless it is a finite number in this notation."""
        plain = self.plain(text)
        return value if plain is not None and math.isfinite(value := float(plain)) else None

    def plain(self, text: str) -> str | None:
        """Return `text` in Python's notation, or None unless it is a number in this one."""
        text = text.replace("\u2212", "-")
        if self.thousands and _GROUPED[self.thousands].fullmatch(text):
            text = text.translate(dict.fromkeys(map(ord, _SEPARATORS[self.thousands])))
        if "_" in text or ("." if self.decimal == "," else ",") in text:
            return None
        try:
            float(text := text.replace(",", "."))
        except ValueError:
            return None
        return text

    @staticmethod
    def only_reading(text: str) -> str | None:
        """Return `text` in Python's notation if it is a number, and the same one whichever mark is the decimal mark."""
        readings = {notation.plain(text) for notation in _POINT_AND_COMMA} - {None}
        return readings.pop() if len(readings) == 1 else None

    def ambiguity(self, texts: list[str], delimiter: str) -> tuple[int, str] | None:
        """Check the first numbers of a file. If one may be misread, return its index and a message with the remedy.

        Spreadsheets put semicolons between fields in countries where the decimal mark is a comma, and there `1.400` is
        1400.
        """
        if self._is_default and delimiter == ";" and all(map(_WHOLE_WITH_POINT.fullmatch, texts)):
            for index, text in enumerate(texts):
                if "." in text:
                    return index, (
                        f"the point in {text!r} may separate thousands, as the fields are separated by ';'; "
                        f"pass -p decimal=, -p thousands=. if it does, or -p thousands=none if it is a decimal point"
                    )
        return None

    def suggestion(self, text: str, spell: Callable[[str, str], str] = as_parameter) -> str | None:
        """Return advice on the parameters with which `text` would be a number, or None if there are none."""
        options: dict[float, str] = {}
        for thousands in (None, *_SEPARATORS):
            for decimal in (self.decimal, "," if self.decimal == "." else "."):
                if decimal != thousands and (value := Notation(decimal, thousands).number(text)) is not None:
                    flags = [spell("decimal", decimal)] if decimal != self.decimal or not thousands else []
                    if thousands:
                        flags.append(spell("thousands", thousands))
                    options.setdefault(value, f"{' '.join(flags)} if it means {value:.15g}")
        return "pass " + ", or ".join(options.values()) if options else None


_POINT_AND_COMMA = (Notation(".", ","), Notation(",", "."))
