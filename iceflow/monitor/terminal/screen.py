"""Shows frames on the terminal's alternate screen, lets the user scroll, and restores the terminal afterwards.

rich does the drawing. It reads no keys and handles no signals, so this module does both.
"""

import asyncio
import contextlib
import io
import os
import re
import signal
import sys
import termios
import tty
from collections.abc import Callable
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from iceflow.monitor.analysis.history import Snapshot
from iceflow.monitor.terminal.frame import FrameLine, frame_of

_STYLES = {"": "", "strong": "bold", "heading": "reverse", "blamed": "bold red"}
_KEY = re.compile(rb"\x1b[\[O][0-9;]*[A-Z~]|.", re.DOTALL)
# How many lines or pages each key scrolls by.
_LINES = {b"j": 1, b"k": -1, b"\x1b[B": 1, b"\x1b[A": -1, b"\x1bOB": 1, b"\x1bOA": -1}
_PAGES = {b" ": 1, b"b": -1, b"\x1b[6~": 1, b"\x1b[5~": -1}


class Screen:
    """A context manager that takes over the terminal on standard output. It needs a running event loop.

    The key `q`, and the signals that end a program, call `on_quit`.
    """

    def __init__(self, on_quit: Callable[[], object]) -> None:
        self._on_quit = on_quit
        self._loop = asyncio.get_running_loop()
        self._modes: list[Any] | None = termios.tcgetattr(0) if os.isatty(0) else None
        console = Console(force_terminal=True, force_interactive=True)
        self._display = Live(console=console, screen=True, auto_refresh=False)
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
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack a character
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
        self._display.start()

    def _give_back(self) -> None:
        with contextlib.suppress(OSError):  # the terminal may have gone
            self._display.stop()
        if self._modes is not None:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSAFLUSH, self._modes)

    def _suspend(self) -> None:
        """Handle Ctrl-Z: restore the terminal, stop, and take the terminal again when continued."""
        self._give_back()
        os.kill(os.getpid(), signal.SIGSTOP)
        self._take()
        self._draw()

    def _on_keys(self) -> None:
        try:
            typed = os.read(0, 1024)
        except OSError:
            typed = b""
        for key in _KEY.findall(typed or b"q"):  # reading nothing means that the terminal has gone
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
        self._display.console.size = columns, rows = columns or 80, rows or 24
        head, body = frame_of(self._snapshot, columns) if self._snapshot else ([], [])
        self._room = max(rows - len(head) - 1, 1)
        first = self._scrolled = max(min(self._scrolled, len(body) - self._room), 0)
        hint = "q quits"
        if len(body) > self._room:
            hint += f"; arrows, space and b scroll (lines {first + 1}-{first + self._room} of {len(body)})"
        lines = [*head, *body[first : first + self._room], *[FrameLine("")] * rows][: rows - 1]
        texts = (Text(line.text, _STYLES[line.style]) for line in [*lines, FrameLine(hint)])
        with contextlib.suppress(OSError):
            self._display.update(Text("\n", no_wrap=True, overflow="ellipsis").join(texts), refresh=True)
