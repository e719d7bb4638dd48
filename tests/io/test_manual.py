"""The examples in the manual's pages on connectors and configs work."""

import re
import sqlite3
from contextlib import closing

import iceflow as ice
from iceflow.cli.main import cli, execute
from iceflow.config.target import load_target
from tests.io.harness import TAG, FakeContext, open_sink, read_all, read_with_a_crash_after_every_commit


def examples(pytestconfig, page, language):
    return re.findall(f"```{language}\n(.*?)```", (pytestconfig.rootpath / "docs" / page).read_text(), re.DOTALL)


def test_the_example_flow_runs(pytestconfig, shell):
    (shell.directory / "orders").mkdir()
    shell.write("orders/a.csv", "id;total\n1;5\n2\n3;500\n")
    shell.python(examples(pytestconfig, "connectors.md", "python")[0]).finish()
    assert read_all(ice.io.Jsonl(shell.directory / "large.jsonl.gz")) == [{"id": "3", "total": "500"}]
    assert "orders/a.csv:3" in shell.read("unreadable.jsonl")


def test_the_example_source_and_sink_run_and_resume(pytestconfig, shell):
    code, format_state = examples(pytestconfig, "connectors.md", "python")[1], list(map(str, range(2500)))
    source, target = (str(shell.directory / name) for name in ("notes.db", "archive.db"))
    with closing(sqlite3.connect(source)) as db, db:
        db.execute("CREATE TABLE notes (text)")
        db.executemany("INSERT INTO notes VALUES (?)", zip(format_state))

    def archived():
        with closing(sqlite3.connect(target)) as db:
            return [text for (text,) in db.execute("SELECT text FROM archive")]

    shell.python(code).finish()
    assert archived() == format_state
    exec(code.partition("\nflow = ")[0], names := {})
    assert read_with_a_crash_after_every_commit(names["Notes"](source), FakeContext()) == format_state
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
