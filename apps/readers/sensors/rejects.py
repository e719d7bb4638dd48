"""Reporting the readings that are late or cannot be parsed."""

import re
from dataclasses import dataclass
from typing import Any

import iceflow as ice
from iceflow.io.files.lines import LinesSink
from iceflow.model.kinds import stored_as

from .readings import Reading

Rejected = tuple[str, str, str]  # "late" or "bad", the reading, and the cause

STANDARD_ERROR = "/dev/stderr"


@dataclass(frozen=True)
class Rejection:
    """Makes a row of output for each rejected reading. If it is `fatal`, it fails the run at the first one instead."""

    lateness: float
    fatal: bool

    def late(self, reading: Reading) -> Rejected:
        cause = f"more than {self.lateness:g} s behind; pass a greater -p lateness"
        self._fail_if_fatal(f"the reading {reading!r} is {cause}, or none")
        return "late", repr(reading), cause

    def bad(self, diverted: dict[str, Any]) -> Rejected:
        # The app has no `on_error` to suggest.
        record, cause = diverted["record"], diverted["error"].partition(", or give the ")[0]
        self._fail_if_fatal(cause)
        return "bad", repr(record), re.sub(r"[\t\r\n]", " ", cause)

    def _fail_if_fatal(self, fault: str) -> None:
        if self.fatal:
            raise ice.InputError(f"{fault}; or pass -p rejects=FILE to set such rows aside there and go on")


@stored_as("LinesSink")
class RejectsSink(LinesSink):
    """Writes the rejects if the user has named no file for them, and says in the run's report that they are missing."""

    def open(self, context: ice.Context, position: Any) -> None:
        self._report_problem = context.report_problem
        super().open(context, position)

    def write(self, records: list[Rejected], tag: ice.Tag) -> None:
        super().write(records, tag)
        for kind, cause in {kind: cause for kind, _, cause in records}.items():
            self._report_problem(
                "late" if kind == "late" else "skipped",
                f"{kind} readings are left out, and listed on standard error ({cause}); -p rejects=FILE keeps them",
            )
