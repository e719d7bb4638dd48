"""Deciding which of a file source's options may change when a run resumes."""

from collections.abc import Mapping
from typing import Any

import msgspec

from iceflow.io.files.decoding.blocks import is_wide
from iceflow.model.errors import InputError


class CommittedOptions(msgspec.Struct, array_like=True):
    """The options with which the records so far were read. They are stored in the source's position.

    A resumed run must use the same options, so that the whole input is read in one way. The exception is a correction
    that an error message recommends, and that could not have changed any record that was already read.
    """

    options: dict[str, Any] = {}
    only_ascii: bool = True  # all text so far was ASCII, so it would read the same in another encoding

    def change_to(self, options: Mapping[str, object], input_name: str) -> None:
        """Take the options of this run, or raise if they differ by more than a correction."""
        for option, value in options.items():
            was = self.options.get(option, value)
            if was != value and not self._is_correction(option, was, value):
                raise InputError(
                    f"this run began to read {input_name} with {option}={was!r}, so it cannot resume with "
                    f"{option}={value!r}; put that back, or start again with an empty state directory"
                )
        self.options = dict(options)

    def _is_correction(self, option: str, was: Any, value: Any) -> bool:
        if option == "encoding":
            return self.only_ascii and not is_wide(was) and not is_wide(value)
        if option == "errors":
            return bool(was == "strict")
        if option == "quote":
            return value is None
        return was is None and (option in ("fill", "repeated_header") or (option, value) == ("skip", 0))
