"""Unpacking the fixtures, and reading what format 1 stored without converting it."""

import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

import msgpack

from tests.release.test_fixtures import extract

FIXTURES = Path(__file__).with_name("fixtures")
OLD_WORD, NEW_WORD = "made-up-word-1", "made-up-word-2"
RANKED_EDGES = [(f"n{n}", f"n{(n + 1) % 12}") for n in range(12)] + [("n0", "n2"), ("n3", "end")]
RANKING = ("-pedges=edges.txt", "-prounds=40", "-pdamping=0.99", "-poutput=results.tsv")


def login(word, host="db.example"):
    """The parameters of `jobs.load`."""
    return {"url": f"pg://etl:{word}@{host}/sales", "token": f"t-{word}"}


def app_arguments(app):
    """The arguments of `iceflow run` for the fixture of a bundled app."""
    params = {
        "closure": ["edges=input"],
        "components": ["changes=input", "instances=2"],
        "reach": ["edges=input", "starts=n0,n9"],
        "merge-sort": ["input=input", "small=1"],
    }
    return app, "--workers", 2, "--state", "state", *(f"-p{param}" for param in (*params[app], "output=results.tsv"))


def unpack(name, directory):
    """Return the names that the fixture's own copy of `jobs.py` defines."""
    extract(FIXTURES / f"0.1.0-{name}.tar.xz", directory)
    return runpy.run_path(directory / "jobs.py")


def rows_of(store):
    with closing(sqlite3.connect(store)) as connection:
        return dict(connection.execute("SELECT key, value FROM entries"))


def checkpoints(directory, actor):
    """Return the checkpoint of format 1 of each instance of this actor that has one, in the order of their numbers."""
    stores = sorted(directory.glob(f"state/nodes/*/instances/{actor}.*/store.db"), key=lambda store: store.parent.name)
    rows = (rows_of(store).get(b"m") for store in stores)
    return [msgpack.unpackb(row, use_list=False, strict_map_key=False) for row in rows if row]


def count(directory, actor, figure):
    return sum(checkpoint[figure] for checkpoint in checkpoints(directory, actor))


def rescale_phases(directory, actor):
    return [checkpoint["shape"][3] for checkpoint in checkpoints(directory, actor)]


def nodes_with(directory, actor, number=1):
    """Return the names of the nodes that have a store of an instance of an actor."""
    return sorted(
        store.parents[2].name for store in directory.glob(f"state/nodes/*/instances/{actor}.*.{number}/store.db")
    )


def records_sent_in_action(directory):
    """Return how many records each unfinished step of a worker program's current action has sent."""
    stores = directory.glob("state/nodes/*/instances/worker.*/store.db")
    rows = [row for store in stores for key, row in rows_of(store).items() if b"action" in key and key.endswith(b"m")]
    steps = [msgpack.unpackb(row, strict_map_key=False) for row in rows]
    return [step["records_out"] for step in steps if step["frontier"] is not None]


def files_with_a_secret(directory):
    return [path for path in directory.rglob("*") if path.is_file() and b"made-up-word" in path.read_bytes()]


def contents(directory):
    """Everything that the state in `directory` means. Opening a store moves rows from its log, so rows are compared."""
    files = (file for file in directory.rglob("*") if file.is_file())
    return {
        str(file.relative_to(directory)): rows_of(file) if file.suffix == ".db" else file.read_bytes()
        for file in sorted(files)
        if not file.name.endswith(("-wal", "-shm", "-commits", "-lock"))
    }
