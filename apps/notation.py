"""How a file writes its numbers: the decimal mark, and the separator between thousands."""

import math
import re

import iceflow as ice

NO_BREAK_SPACES = "\u00a0\u202f\u2009"

_SEPARATORS = {",": ",", ".": ".", "'": "'\u2019", "space": " " + NO_BREAK_SPACES}
_GROUPED = {  # in threes, or in the Indian manner: 12,34,567
    name: re.compile(rf"\s*[-+]?[1-9]\d{{0,2}}([{marks}]\d\d)*([{marks}]\d{{3}})+([^\d{marks}]\d*)?\s*")
    for name, marks in _SEPARATORS.items()
}


class Notation:
    """The marks are never guessed, because `1,234` and `1.234` each have two meanings."""

    def __init__(self, decimal: str = ".", thousands: str | None = None) -> None:
        if decimal not in (".", ","):
            raise ice.ConfigError(f"decimal is . or , and not {decimal!r}")
        if thousands is not None and thousands not in _SEPARATORS:
            raise ice.ConfigError(f"thousands is one of , . ' and space, not {thousands!r}")
        if thousands == decimal:
            raise ice.ConfigError(f"thousands and decimal are both {decimal!r}; give each its own mark")
        self.decimal = decimal
        self.thousands = thousands

    def number(self, text: str) -> float | None:
        """The value of `text`, or None unless it is a finite number in this notation."""
        text = text.replace("\u2212", "-")
        if self.thousands and _GROUPED[self.thousands].fullmatch(text):
            text = text.translate(dict.fromkeys(map(ord, _SEPARATORS[self.thousands])))
        if "_" in text or ("." if self.decimal == "," else ",") in text:
            return None
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            return None
        return value if math.isfinite(value) else None

    def advice(self, text: str) -> str | None:
        """Name the parameters that would make a number of `text`, if there are any."""
        options: dict[float, str] = {}
        for thousands in (None, *_SEPARATORS):
            for decimal in (self.decimal, "," if self.decimal == "." else "."):
                if decimal != thousands and (value := Notation(decimal, thousands).number(text)) is not None:
                    flags = [f"-p decimal={decimal}"] if decimal != self.decimal else []
                    if thousands:
                        flags.append('-p thousands="\'"' if thousands == "'" else f"-p thousands={thousands}")
                    options.setdefault(value, f"{' '.join(flags)} if it means {value:.15g}")
        return "pass " + ", or ".join(options.values()) if options else None
