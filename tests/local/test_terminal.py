import contextlib
import os
import re
import select
import shlex
import subprocess
import sys
import termios

import pytest

from tests.local.tally import Tally, set_tap


class Terminal:
    def __init__(self, columns):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.slave, (24, columns))
        self._received = b""

    def received(self):
        while select.select([self.master], [], [], 0)[0]:
            self._received += os.read(self.master, 65536)
        return self._received.decode()

    def screen(self):
        """The lines that a person would see."""
        lines, column = [""], 0
        for piece in re.split(r"(\r|\n|\x1b\[K)", self.received()):
            if piece == "\n":
                lines.append("")
            elif piece == "\r":
                column = 0
            elif piece == "\x1b[K":
                lines[-1] = lines[-1][:column]
            else:
                lines[-1] = lines[-1][:column] + piece + lines[-1][column + len(piece) :]
                column += len(piece)
        return lines

    def close(self):
        os.close(self.master)
        os.close(self.slave)


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with contextlib.closing(Terminal(columns=60)) as terminal:
        yield terminal


def finish(run, terminal):
    run.until(lambda: (terminal.received(), run.popen.poll())[1] is not None)
    return run.finish()


def test_progress_is_one_line_that_fits_and_gives_way_to_the_table(shell, terminal):
    streams = {"stdin": subprocess.PIPE, "stdout": terminal.slave, "stderr": terminal.slave}
    run = shell.run("word-count", "--workers", 2, params={"input": "-"}, **streams)
    run.popen.stdin.write("".join(f"w{n} " * n + "\n" for n in range(1, 31)).encode())
    run.popen.stdin.flush()
    run.until(lambda: "text-to-lines 30 > lines-to-words 30" in terminal.screen()[-1])
    (line,) = terminal.screen()
    assert len(line) < 60
    run.popen.stdin.close()
    finish(run, terminal)
    table = [["word", "count"], *([f"w{n}", str(n)] for n in range(30, 10, -1)), []]
    assert [line.split() for line in terminal.screen()] == table


def test_log_lines_are_whole_and_redirected_results_hold_no_progress(shell, terminal):
    tally = Tally(shell, state=None)
    run = tally.start(params={"output": "-"}, stderr=terminal.slave)
    set_tap(shell, 100)
    run.until(lambda: "numbers 100" in terminal.screen()[-1])
    os.kill(max(run.children()), 9)
    run.until(lambda: "SIGKILL" in terminal.received())
    set_tap(shell, "100.")
    finish(run, terminal)
    assert re.fullmatch(r"iceflow: [^>]* was ended by SIGKILL; starting it again\n", "\n".join(terminal.screen()))
    assert "\x1b" not in run.out and len(set(run.out.splitlines())) == 100


def test_progress_keeps_out_of_the_way_of_a_pipelines_output(shell, terminal):
    shell.write("book", " ".join(map(str, range(300_000))))
    command = shlex.join([sys.executable, "-m", "iceflow", "run", "word-count", "-p", "input=book"]) + " | head -3"
    finish(
        shell.start(
            "sh", "-c", command, preexec_fn=lambda: os.login_tty(os.dup(terminal.slave)), pass_fds=[terminal.slave]
        ),
        terminal,
    )
    assert re.fullmatch(r"(\d+\t1\r\n){3}", terminal.received())


def test_progress_does_not_write_over_what_is_being_typed(shell, terminal):
    run = shell.run(
        "word-count", "--state", "state", params={"input": "-"}, stdin=terminal.slave, stderr=terminal.slave
    )
    os.write(terminal.master, b"to be\n")
    run.until(lambda: shell.status("word-count", "--state", "state"))
    os.write(terminal.master, b"\x04")
    assert sorted(finish(run, terminal).out.splitlines()) == ["be\t1", "to\t1"]
    assert "\x1b" not in terminal.received()
