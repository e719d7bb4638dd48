"""A local run's progress line."""

import contextlib
import fcntl
import os
import select
import stat
import termios
import time
import tty
from typing import Any

from iceflow.model.printable import harmless
from iceflow.monitor.figures import short_number
from iceflow.monitor.text import cut

_REDRAW_SECONDS = 0.1
_RELAY_READS = 256  # more than a pseudo-terminal holds, and a bound if some process never stops writing
_ERASE = b"\r\x1b[K"


def has_room_for_progress(*, reads_standard_input: bool) -> bool:
    """Whether standard error is a terminal on which nobody else is about to write: the user, or `| head`."""
    if not os.isatty(2) or os.environ.get("TERM") == "dumb" or (reads_standard_input and os.isatty(0)):
        return False
    with contextlib.suppress(OSError):
        os.tcgetpgrp(2)  # it is our shell's terminal, and so that of whatever reads the pipe
        return not stat.S_ISFIFO(os.fstat(1).st_mode)
    return True


class ProgressLine:
    """One line at the bottom of the terminal on standard error.

    The nodes write to a pseudo-terminal instead, and `relay` passes that on, so that the line can be taken away first.
    """

    def __init__(self) -> None:
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        fcntl.ioctl(self._slave, termios.TIOCSWINSZ, fcntl.ioctl(2, termios.TIOCGWINSZ, bytes(8)))
        os.set_blocking(self._master, False)
        self._started = self._drawn_at = time.monotonic()
        self._shown = False
        self._mid_line = False

    def fileno(self) -> int:
        return self._master

    def adopt(self) -> None:
        """In a child: write through the relay whatever would have gone to this terminal."""
        if os.isatty(1) and os.path.sameopenfile(1, 2):
            os.dup2(self._slave, 1)
        os.dup2(self._slave, 2)
        os.close(self._slave)
        os.close(self._master)

    def relay(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(_RELAY_READS):
                chunk = os.read(self._master, 65536)
                self.erase()
                self._mid_line = not chunk.endswith(b"\n")
                _show(chunk)

    def draw(self, report: dict[str, Any]) -> None:
        now = time.monotonic()
        if self._mid_line or now - self._drawn_at < _REDRAW_SECONDS or _in_background():
            return
        self._drawn_at, self._shown = now, True
        steps = (_describe(name, actor["instances"]) for name, actor in report["actors"].items())
        kinds = ", ".join(dict.fromkeys(problem["kind"] for problem in report["problems"]))
        line = f"{now - self._started:.1f} s  " + (f"[{harmless(kinds)}]  " if kinds else "") + " > ".join(steps)
        with contextlib.suppress(OSError):
            # A line that wraps cannot be erased.
            _show(_ERASE + cut(line, (os.get_terminal_size(2).columns or 80) - 1).encode())

    def erase(self) -> None:
        if self._shown:
            self._shown = False
            _show(_ERASE)

    def close(self) -> None:
        self.relay()
        self.erase()
        os.close(self._master)
        os.close(self._slave)


def _show(data: bytes) -> None:
    """A terminal that has gone away is no reason to stop tidying up."""
    with contextlib.suppress(OSError):
        while data:
            select.select([], [2], [])
            data = data[os.write(2, data) :]


def _in_background() -> bool:
    try:
        return os.tcgetpgrp(2) != os.getpgrp()
    except OSError:
        return False


def _describe(actor: str, instances: list[dict[str, Any]]) -> str:
    records = sum(row["records_in"] for row in instances) or sum(row["records_out"] for row in instances)
    return f"{actor} {short_number(records)}" + (" done" if all(row["done"] for row in instances) else "")
