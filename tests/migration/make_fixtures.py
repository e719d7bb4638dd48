"""Makes the fixtures of format 1: `python -m tests.migration.make_fixtures PYTHON`, where PYTHON has IceFlow 0.1.0.

Names after PYTHON choose some of them.
Each is the directory of a run of one of the flows in `jobs.py`, which its `job.py` names, or of a bundled app.
The keys in them are for tests only.
"""

import contextlib
import json
import shutil
import sqlite3
import sys
import tempfile
import time
from pathlib import Path

from tests.migration import jobs
from tests.migration.stored import (
    FIXTURES,
    OLD_WORD,
    RANKED_EDGES,
    RANKING,
    app_arguments,
    checkpoints,
    count,
    login,
    nodes_with,
    records_sent_in_action,
    rescale_phases,
    rows_of,
)
from tests.release.make_fixtures import LASTING, pack
from tests.support.forwarders import ForwarderProcess, free_port
from tests.support.runs import Shell, wait_until


class OldRelease:
    def __init__(self, python, shell, forwarder):
        self.shell, self.directory = shell, shell.directory
        self._python, self._forwarder = python, forwarder

    def iceflow(self, *arguments, env=None, instead="main()"):
        command = LASTING.replace("iceflow.net.security", "iceflow.net").replace("main()", instead)
        return self.shell.start(self._python, "-c", command, *arguments, env=env)

    def run(self, flow, params=None, **env):
        flags = [f"-p{name}={value}" for name, value in (params or {}).items()]
        common = ("--workers", 2, "--state", "state", "--forwarder", self._forwarder)
        self.shell.write("job.py", f"from jobs import {flow} as {'main' if 'program' in flow else 'build'}\n")
        return self.iceflow("run", "job.py", *flags, *common, env=env)

    def run_app(self, app, text):
        """Start a bundled app on this text, which it finds in the file `input`."""
        self.shell.write("input", text)
        return self.iceflow("run", *app_arguments(app), "--forwarder", self._forwarder)

    def wait_until(self, condition):
        def is_met():
            with contextlib.suppress(sqlite3.OperationalError):  # a store is being created
                return condition()

        wait_until(is_met, patience=15)

    def has(self, name):
        return (self.directory / name).exists()

    def wait_for_results(self, run, text):
        """Wait for the text, and then until the sink is at rest, so that all that it has written is committed."""
        run.until(lambda: text in self.shell.read("results.tsv"))
        before = None
        while before != (before := self.shell.read("results.tsv")):
            time.sleep(2)

    def hold_totals(self, run):
        """Let `totals` commit the first 70 readings, and then block in one of its instances."""
        self.wait_until(lambda: count(self.directory, "totals", "records_in") == 70)
        self.shell.write("go", "")
        run.until(lambda: self.has("held-totals"))


def under_way(old):
    run = old.run("under_way", HOLD="1", PAUSE_AT="70")
    old.hold_totals(run)
    run.until(lambda: old.has("held-loop") and "window\tsensor-0\t90" in old.shell.read("results.tsv"))
    old.wait_until(lambda: count(old.directory, "read", "records_out") == jobs.HELD_AT)
    run.kill_all()


def rescaling(old):
    run = old.run("rescaling", HOLD="1", PAUSE_AT="70")
    old.hold_totals(run)
    old.iceflow("scale", "/rescaling", "totals", 3, "--state", "state")
    old.wait_until(lambda: rescale_phases(old.directory, "totals")[2:] == [3])  # the new instance is taking keys
    old.shell.close()


def draining(old):
    """The first instance of `totals` is blocked, and so cannot be handed over. The others of its node can."""
    run = old.run("rescaling", HOLD="1", PAUSE_AT="70")
    old.hold_totals(run)
    (node,) = nodes_with(old.directory, "totals")
    old.iceflow("drain", "/rescaling", node, "--state", "state")
    old.wait_until(lambda: all(node not in nodes_with(old.directory, actor) for actor in ("read", "write")))
    old.shell.close()


def program(old):
    run = old.run("program", HOLD="1")
    old.wait_until(lambda: jobs.HELD_AT in records_sent_in_action(old.directory))
    run.kill_all()


def windows(old):
    run = old.run("windows", HOLD="1")
    old.wait_for_results(run, "join\tsensor-0\t90")
    run.kill_all()


def windows_program(old):
    run = old.run("windows_program", HOLD="1")
    old.wait_for_results(run, "join\tsensor-0\t90")
    run.kill_all()


def moving_windows(old):
    """The second instance gives its keys to the first, which is blocked and so cannot take them."""
    run = old.run("moving_windows", HOLD="1")
    run.until(lambda: old.has("held-lists"))
    old.iceflow("scale", "/moving", "lists", 1, "--state", "state")
    old.wait_until(lambda: checkpoints(old.directory, "lists")[1]["shape"][1] > 0)
    old.wait_for_results(run, "sliding list")
    old.shell.close()


def reducing_program(old):
    run = old.run("reducing_program", HOLD="1")
    old.wait_until(lambda: old.has("held-sum") and len(records_sent_in_action(old.directory)) > 1)
    run.kill_all()


def reducing_script(old):
    old.shell.write("job.py", "import jobs\njobs.reducing_script()\n")
    run = old.iceflow(env={"HOLD": "1"}, instead="import jobs; jobs.reducing_script()")
    old.wait_until(lambda: old.has("held-sum") and count(old.directory, "largest", "records_in") == 2)
    run.kill_all()
    forget_forwarder(old)


def pagerank(old):
    """It is killed in the middle of its rounds."""
    old.shell.write("edges.txt", "".join(f"{a} {b}\n" for a, b in RANKED_EDGES))
    run = old.iceflow("run", "pagerank", *RANKING, "--workers", 2, "--state", "state")
    old.wait_until(lambda: count(old.directory, "rank", "records_out") > 100)
    run.kill_all()
    forget_forwarder(old)


def forget_forwarder(old):
    stored = json.loads(old.shell.read("state/run.json"))
    old.shell.write("state/run.json", json.dumps(stored | {"forwarder": None}))  # a path of this machine


def closure(old):
    run = old.run_app("closure", edge_text(80))
    old.wait_until(lambda: count(old.directory, "join", "records_in") > 600)
    run.kill_all()


def reach(old):
    run = old.run_app("reach", edge_text(100))
    old.wait_until(lambda: count(old.directory, "join", "records_out") > 30)
    run.kill_all()


def merge_sort(old):
    run = old.run_app("merge-sort", edge_text(120))
    old.wait_until(lambda: count(old.directory, "merge", "records_in") > 30)
    run.kill_all()


def edge_text(length):
    """Return a chain with a few short cuts."""
    edges = [(n, n + 1) for n in range(length)] + [(n, n + 3) for n in range(0, length, 7)]
    return "".join(f"n{x} n{y}\n" for x, y in edges)


def collections(old):
    """Epoch 4 has begun when `distinct` blocks, so some of its input is in its state and the rest is on its way."""
    run = old.run("collections", HOLD="1", PAUSE_AT="110")
    old.wait_until(lambda: count(old.directory, "distinct", "records_in") == 130)
    old.shell.write("go", "")
    run.until(lambda: old.has("held-distinct"))
    old.wait_for_results(run, "components ((64, 17), 1)")
    run.kill_all()
    empty_logs(old)


def components(old):
    """Each epoch moves a path on, and brings back a node that has gone. Later epochs wait at the loop's head."""
    rows = [f"0 + {n} {n + 1}\n" for n in range(20)]
    for epoch in range(1, 16):
        rows += [f"{epoch} - {epoch - 1} {epoch}\n", f"{epoch} + {19 + epoch} {20 + epoch}\n"]
        rows += [f"{epoch} + {epoch - 3} {40 + epoch}\n"] * (epoch > 3)
    run = old.run_app("components", "".join(rows))
    old.wait_until(lambda: count(old.directory, "least", "records_out") > 500)
    run.kill_all()
    empty_logs(old)


def empty_logs(old):
    for store in old.directory.rglob("store.db"):
        rows_of(store)  # opening a store empties its log, which the many rounds have made long


def failed(old):
    old.run("load", login(OLD_WORD), DOWN="1").finish(1)


def finished(old):
    old.run("load", login(OLD_WORD)).finish()


def main(python, *names):
    FIXTURES.mkdir(exist_ok=True)
    uri = f"tcp://127.0.0.1:{free_port()}"  # a run stores it, and a socket's path would be this machine's
    with_windows = (windows, windows_program, moving_windows)
    reducing, apps = (reducing_program, reducing_script), (pagerank, closure, reach, merge_sort, components)
    changing = (under_way, rescaling, draining)
    for make in (*changing, program, *with_windows, *reducing, *apps, collections, failed, finished):
        if names and make.__name__ not in names:
            continue
        with (
            tempfile.TemporaryDirectory() as scratch,
            ForwarderProcess(listen=[uri]),
            contextlib.closing(Shell(Path(scratch))) as shell,
        ):
            shutil.copy(jobs.__file__, scratch)
            make(OldRelease(python, shell, uri))
            archive = FIXTURES / f"0.1.0-{make.__name__}.tar.xz"
            pack(shell.directory, archive)
        print(f"{archive.name}: {archive.stat().st_size:,} bytes")


if __name__ == "__main__":
    main(*sys.argv[1:])
