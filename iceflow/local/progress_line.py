"""The line at the bottom of the terminal that shows how far a local run is."""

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
    """Return whether standard error is a terminal that nobody else will write to, such as the user or `| head`."""
    if not os.isatty(2) or os.environ.get("TERM") == "dumb" or (reads_standard_input and os.isatty(0)):
        return False
    with contextlib.suppress(OSError):
        os.tcgetpgrp(2)  # raises unless it is our controlling terminal, which a pipe's reader would share
        return not stat.S_ISFIFO(os.fstat(1).st_mode)
    return True


class ProgressLine:
    """One line at the bottom of the terminal on standard error.

    The workers write to a pseudo-terminal instead. `relay` copies their output from there, after it
    has erased the line, so that the two never mix.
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

    def redirect_output(self) -> None:
        """In a child: send to the pseudo-terminal whatever would have gone to the real one."""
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
    """Write to standard error. Errors are ignored, since a terminal that has gone must not stop the clean-up."""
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
