"""Drives draws.py on daemons that come and go, and checks what it wrote."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import time
from pathlib import Path

from iceflow.cluster.console import connect
from iceflow.model.errors import IceFlowError
from tests.support.daemons import Deployment, until

FLOW = Path(__file__).with_name("draws.py")
KILLS = int(os.environ.get("ICEFLOW_TEST_KILLS", "3"))
SEED = int(os.environ.get("ICEFLOW_TEST_SEED", "1"))
FAILOVER_SECONDS = 1
THREE_NODES = {"a": "numbers,draw/1", "b": "add/1,draw/2,witness", "c": "add/2,write"}
NOW_A_SPARE = "was replaced while it was away, so it drops its old state, and is now a spare"

_LAST_RECORDS = 5000  # more than can be under way


class Outputs:
    def __init__(self, directory):
        self._directory = directory

    @property
    def size(self):
        path = self._directory / "out"
        return path.stat().st_size if path.exists() else 0

    def grow(self):
        """Wait for over a hundred more rows."""
        before = self.size
        until(lambda: self.size > before + 5000, "the output does not grow")

    def end(self, report):
        """End the input a little after where the report saw it."""
        self._records = report["actors"]["numbers"]["instances"][0]["records_out"] + _LAST_RECORDS
        (self._directory / "end.new").write_text(str(self._records))
        (self._directory / "end.new").replace(self._directory / "end")

    def rows(self, name):
        return list(map(json.loads, (self._directory / name).read_text().splitlines()))

    def assert_exact(self):
        written, states = self.rows("out"), {}
        assert sorted(number for _, (number, *_) in written) == list(range(self._records))
        assert sorted([key, value[:2]] for key, value in written) == sorted(self.rows("drawn")), "two draws of a number"
        for key, (_, token, count, total) in written:
            before = states.get(key, (0, 0))
            assert (count, total) == (before[0] + 1, before[1] + token), f"the state of key {key} jumped"
            states[key] = (count, total)


def is_protected(report, nodes):
    """Whether these nodes alone hold both copies of every instance, and could outvote any one of them."""
    rows = [row for actor in report["actors"].values() for row in actor["instances"]]
    copies = [[row["node"], *(backup["current"] and backup["node"] for backup in row["backups"])] for row in rows]
    has_voters = len(report["voters"]) == min(len(nodes), 3) and set(report["voters"]) <= set(nodes)
    return has_voters and all(len(holders) == 2 and set(holders) <= set(nodes) for holders in copies)


class Fleet(Deployment):
    """`up` has the nodes that are neither lost nor frozen. Each is started with `options`."""

    def __init__(self, directory, forwarder, *options):
        super().__init__(directory, forwarder, FLOW, {"directory": directory})
        self.outputs, self.up, self._options = Outputs(directory), {}, options

    def start(self, name, actors=None):
        offer = ("--actors", actors) if actors else ("--spare",)
        self.up[name] = self.node(name, *offer, *self._options, "--until-done")
        return self.up[name]

    def start_all(self, nodes):
        for name, actors in nodes.items():
            self.start(name, actors)
        self.outputs.grow()

    def crash(self, name):
        self.up.pop(name).kill()

    def lose(self, name):
        self.crash(name)
        shutil.rmtree(self.directory / f"state-{name}")

    def freeze(self, name):
        """Return the function that thaws it."""
        process = self.up.pop(name)
        process.popen.send_signal(signal.SIGSTOP)

        def thaw():
            process.popen.send_signal(signal.SIGCONT)
            self.up[name] = process

        return thaw

    def replace(self, *arguments):
        return self.command("replace", *arguments, keys=self.keys("ops", admin=True))

    def shows(self, condition):
        """The first report in which all nodes of `up` answer, and for which `condition` holds."""
        report = {}

        async def ask():  # far sooner than a process for `iceflow status`
            async with connect(self.app, self.keys("viewer"), False, self.forwarder) as console:
                return await console.report()

        def met():
            for name, process in self.up.items():
                assert process.running, f"node {name} has ended:\n{process.log}"
            time.sleep(0.1)
            with contextlib.suppress(IceFlowError):  # the node that answered first may be too slow with its flowgraph
                report.update(asyncio.run(ask()))
                return all(report["nodes"].get(name, {}).get("alive") for name in self.up) and condition(report)

        until(met, lambda: json.dumps(report))
        return report

    def protected(self):
        return self.shows(lambda report: is_protected(report, self.up))

    def replaced(self, name):
        return self.shows(lambda report: name not in report["nodes"])

    def finish(self):
        self.outputs.end(self.shows(bool))
        for process in self.up.values():
            process.exits(0)

    def finish_exactly(self):
        self.finish()
        self.outputs.assert_exact()
