"""A terminal that shows frames, and is left as it was found."""

import asyncio
import contextlib
import os
import re
import signal
import sys
import termios
import tty
from collections.abc import Callable
from typing import Any, Self

from iceflow.monitor.analysis.history import Snapshot
from iceflow.monitor.terminal.frame import Line, frame_of
from iceflow.monitor.text import cut

_ENTER = "\x1b[?1049h\x1b[?25l\x1b[?7l"  # the other screen, with no cursor and no wrapping
_LEAVE = "\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l"
_STYLES = {"strong": "1", "heading": "7", "blamed": "1;31"}
_KEY = re.compile(rb"\x1b[\[O][0-9;]*[A-Z~]|.", re.DOTALL)
_LINES = {b"j": 1, b"k": -1, b"\x1b[B": 1, b"\x1b[A": -1, b"\x1bOB": 1, b"\x1bOA": -1}
_PAGES = {b" ": 1, b"b": -1, b"\x1b[6~": 1, b"\x1b[5~": -1}


def is_screen() -> bool:
    return os.isatty(1) and os.environ.get("TERM") != "dumb"


class Screen:
    """On standard output, inside a running event loop. `q` and the signals that end a program call `on_quit`."""

    def __init__(self, on_quit: Callable[[], object]) -> None:
        self._on_quit = on_quit
        self._loop = asyncio.get_running_loop()
        self._modes: list[Any] | None = termios.tcgetattr(0) if os.isatty(0) else None
        self._styles = _STYLES | ({"blamed": "1"} if os.environ.get("NO_COLOR") else {})
        self._snapshot: Snapshot | None = None
        self._scrolled = 0
        self._room = 1
        self._signals = {signal.SIGWINCH: self._draw, signal.SIGTSTP: self._suspend} | dict.fromkeys(
            (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT), on_quit
        )

    def __enter__(self) -> Self:
        for number, handler in self._signals.items():
            self._loop.add_signal_handler(number, handler)
        if self._modes is not None:
            self._loop.add_reader(0, self._on_keys)
        self._take()
        return self

    def __exit__(self, *_: object) -> None:
        self._give_back()
        self._loop.remove_reader(0)
        for number in self._signals:
            self._loop.remove_signal_handler(number)

    def show(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._draw()

    def _take(self) -> None:
        if self._modes is not None:
            tty.setcbreak(0)
        _write(_ENTER)

    def _give_back(self) -> None:
        _write(_LEAVE)
        if self._modes is not None:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSAFLUSH, self._modes)

    def _suspend(self) -> None:
        self._give_back()
        os.kill(os.getpid(), signal.SIGSTOP)
        self._take()
        self._draw()

    def _on_keys(self) -> None:
        try:
            typed = os.read(0, 1024)
        except OSError:
            typed = b""
        for key in _KEY.findall(typed or b"q"):  # nothing: the terminal has gone
            if key in (b"q", b"Q"):
                self._loop.remove_reader(0)
                self._on_quit()
                return
            self._scrolled += _LINES.get(key, 0) + _PAGES.get(key, 0) * self._room
        self._draw()

    def _draw(self) -> None:
        try:
            columns, rows = os.get_terminal_size(1)
        except OSError:
            self._on_quit()
            return
        columns, rows = columns or 80, rows or 24
        head, body = frame_of(self._snapshot, columns) if self._snapshot else ([], [])
        self._room = max(rows - len(head) - 1, 1)
        first = self._scrolled = max(min(self._scrolled, len(body) - self._room), 0)
        hint = "q quits"
        if len(body) > self._room:
            hint += f"; arrows, space and b scroll (lines {first + 1}-{first + self._room} of {len(body)})"
        lines = [*head, *body[first : first + self._room], *[Line("")] * rows][: rows - 1]
        _write("\x1b[H" + "\r\n".join(map(self._styled, [*lines, Line(cut(hint, columns))])))

    def _styled(self, line: Line) -> str:
        return "\x1b[K" + (f"\x1b[{self._styles[line.style]}m{line.text}\x1b[0m" if line.style else line.text)


def _write(text: str) -> None:
    with contextlib.suppress(OSError):
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
        sys.stdout.buffer.flush()
