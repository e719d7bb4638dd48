"""The parts of the bundled word count, each on its own."""

import os
import pty
from collections import Counter
from importlib.resources import files
from types import SimpleNamespace

from iceflow.apps.word_count import Collect, LinesToWords

from tests.io.harness import TAG, open_sink, write_all


def test_a_batch_is_counted_before_it_is_sent():
    lines = (files("iceflow.apps") / "demo.txt").read_text().splitlines() * 30 + ["a\x1cb\u2003c"]
    actor, sent = LinesToWords(), []
    actor._iceflow_context = SimpleNamespace(send_by=lambda port, records, tag: sent.extend(records))
    actor.on_recv("in", lines, TAG)
    assert sorted(sent) == sorted(Counter("\n".join(lines).split()).items())


def test_a_file_gets_every_row_exactly_once(tmp_path):
    file = tmp_path / "out"
    position = write_all(Collect(str(file)), [("a", 1), ("\x1b", 2)])
    file.write_text(file.read_text() + "uncommitted\t1\n")
    open_sink(Collect(str(file)), position=position).close()
    assert file.read_text() == "a\t1\n\x1b\t2\n"


def test_a_terminal_gets_the_top_20_without_control_characters_also_after_a_restart():
    screen, terminal = pty.openpty()
    killed = open_sink(Collect(f"/dev/fd/{terminal}"))
    killed.write([(f"w{n}", n) for n in range(50)], TAG)
    position = killed.flush()
    killed.file.close()
    sink = open_sink(Collect(f"/dev/fd/{terminal}"), position=position)
    sink.write([("\x1b[2J\x9b", 100), ("rare", 1)], TAG)
    sink.close()
    os.write(terminal, b"end")
    shown = b""
    while not shown.endswith(b"end"):
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    rows = [line.split() for line in shown.decode().splitlines()[:-1]]
    assert rows == [["word", "count"], [r"\x1b[2J\x9b", "100"], *([f"w{n}", str(n)] for n in range(49, 30, -1))]
