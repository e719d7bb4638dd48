"""Which of a file source's options may change once it has read something."""

from collections.abc import Mapping
from typing import Any

from iceflow.io.files.decoding.blocks import is_wide
from iceflow.model.errors import InputError


class OptionsInUse:
    """The options that gave the records so far. They are part of the position.

    A resume may differ from them only by a correction that an error message advises for a line further on.
    """

    def __init__(self, name: str, options: Mapping[str, object], saved: Any = None) -> None:
        self._options = dict(options)
        before, only_ascii = saved or (self._options, True)
        self.only_ascii: bool = only_ascii  # whether all text so far is ASCII
        for option, value in self._options.items():
            was = before.get(option, value)
            if was != value and not self._is_correction(option, was, value):
                raise InputError(
                    f"this run began to read {name} with {option}={was!r}, so it cannot resume with "
                    f"{option}={value!r}; put that back, or start again with an empty state directory"
                )

    def saved(self) -> Any:
        return self._options, self.only_ascii

    def _is_correction(self, option: str, was: Any, value: Any) -> bool:
        if option == "encoding":
            return self.only_ascii and not is_wide(was) and not is_wide(value)
        if option == "errors":
            return bool(was == "strict")
        if option == "quote":
            return value is None
        return was is None and (option in ("fill", "repeated_header") or (option, value) == ("skip", 0))
