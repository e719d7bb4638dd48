"""The examples in the manual's pages on connectors and configs work."""

import re
import sqlite3
from contextlib import closing

from iceflow.cli.main import cli, execute
from iceflow.config.target import load_target
from tests.io.harness import TAG, FakeContext, open_sink, read_with_a_crash_after_every_commit


def examples(pytestconfig, page, language):
    return re.findall(f"```{language}\n(.*?)```", (pytestconfig.rootpath / "docs" / page).read_text(), re.DOTALL)


def test_the_example_source_and_sink_resume(pytestconfig, shell):
    (code,) = [code for code in examples(pytestconfig, "connectors.md", "python") if "class Notes" in code]
    notes = list(map(str, range(2500)))
    source, target = (str(shell.directory / name) for name in ("notes.db", "archive.db"))
    with closing(sqlite3.connect(source)) as db, db:
        db.execute("CREATE TABLE notes (text)")
        db.executemany("INSERT INTO notes VALUES (?)", zip(notes))

    def archived():
        with closing(sqlite3.connect(target)) as db:
            return [text for (text,) in db.execute("SELECT text FROM archive")]

    exec(code.partition("\nnotes = ")[0], names := {})
    assert read_with_a_crash_after_every_commit(names["Notes"](source), FakeContext()) == notes
    position = None
    for note in "ab":
        sink = open_sink(names["Archive"](target), position=position)
        sink.write([note], TAG)
        position = sink.flush()
        sink.write(["flushed, but never committed"], TAG)
        sink.flush()
        sink.close()
    assert archived() == ["a", "b", "flushed, but never committed"]


def test_the_example_config_places_every_instance(pytestconfig, tmp_path):
    (tmp_path / "app.yaml").write_text(*examples(pytestconfig, "config.md", "yaml"))
    target = load_target(str(tmp_path / "app.yaml"), {"input": "-"})
    assert sorted(instance for ids in target.nodes.values() for instance in ids) == sorted(target.program.graph.ids)


def test_check_prints_what_the_manual_shows(pytestconfig, capsys):
    command, _, shown = examples(pytestconfig, "config.md", "console")[0].partition("\n")
    assert execute(cli, "iceflow", command.split()[2:]) == 0
    assert capsys.readouterr().out == shown
