"""The parts of the bundled word count, each on its own."""

import os
import pty
from collections import Counter
from importlib.resources import files

from iceflow.apps.word_count import MOST_WORDS, Collect, LinesToWords

import iceflow as ice
from tests.io.harness import TAG, open_sink, write_all
from tests.sim import world as sim

REPETITIVE = ["to be or not to be " * 20]


def splitting(lines, **options):
    flow, source, sink = ice.Flow("words"), sim.Listed(lines, endless=True, batch=1000), sim.Collect()
    flow.source(source, lambda line: 0, name="read").apply(LinesToWords(), name="split", **options).sink(sink)
    world = sim.World(flow, nodes=2)
    world.run(2)
    return world, source, sink


def totals(world, source, sink):
    source.end()
    world.finish()
    return Counter(word for word, count in sink.records for _ in range(count))


def test_a_batch_of_many_words_is_counted_and_sent_at_once():
    numbers = " ".join(map(str, range(MOST_WORDS)))
    lines = [(files("iceflow.apps") / "demo.txt").read_text() + " a\x1cb\u2003c " + numbers]
    _, _, sink = splitting(lines)
    assert sorted(sink.records) == sorted(Counter(lines[0].split()).items())


def test_the_counts_of_a_few_words_are_kept_over_batches_and_restarts():
    world, source, sink = splitting(REPETITIVE * 100)
    world.restart(world.host_of("split/1").name)
    source.append(*REPETITIVE)
    assert totals(world, source, sink) == Counter(REPETITIVE[0].split() * 101)
    assert len(sink.records) == 4


def test_a_short_batch_sends_nothing_before_the_end():
    world, source, sink = splitting(["all different words"])
    assert not sink.records
    assert totals(world, source, sink) == {"all": 1, "different": 1, "words": 1}


def test_kept_counts_survive_a_rescale():
    world, source, sink = splitting(REPETITIVE * 100, instances={"min": 1, "max": 3})
    world.carry_out("scale", "split", 2)
    for count in (3, 2, 1):
        for _ in range(4):
            source.append(*REPETITIVE)
            world.run(0.5)
        world.carry_out("scale", "split", count)
    assert totals(world, source, sink) == Counter(REPETITIVE[0].split() * 112)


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
