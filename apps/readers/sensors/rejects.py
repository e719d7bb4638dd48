"""What becomes of readings that are late or cannot be read."""

import re
from dataclasses import dataclass
from typing import Any

import iceflow as ice
from iceflow.io.files import lines

from .readings import Reading

Rejected = tuple[str, str, str]  # "late" or "bad", the reading, and the cause

STANDARD_ERROR = "/dev/stderr"


@dataclass(frozen=True)
class Rejection:
    """Makes rows for the rejects, or fails the run at the first if it is `fatal`."""

    lateness: float
    fatal: bool

    def late(self, reading: Reading) -> Rejected:
        cause = f"more than {self.lateness:g} s behind; pass a greater -p lateness"
        self._fail_if_fatal(f"the reading {reading!r} is {cause}, or none")
        return "late", repr(reading), cause

    def bad(self, diverted: dict[str, Any]) -> Rejected:
        record, cause = diverted["record"], diverted["error"].partition(", or give the ")[0]  # there is no `on_error`
        self._fail_if_fatal(cause)
        return "bad", repr(record), re.sub(r"[\t\r\n]", " ", cause)

    def _fail_if_fatal(self, fault: str) -> None:
        if self.fatal:
            raise ice.InputError(f"{fault}; or pass -p rejects=FILE to set such rows aside there and go on")


class LinesSink(lines.LinesSink):
    """Writes rejects that nobody asked for, and says in the run's report that readings are missing.

    Stored state knows a sink by its class name, so that is kept.
    """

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
