"""Operates flows/meters.py, under `iceflow run` or on daemons, and checks what it wrote against plain Python."""

import json
import os
import shutil
import signal
from collections import Counter

from iceflow.net.packets.name import from_uri
from iceflow.net.security.keys import Anchor
from tests.local.tally import FLOWS, set_tap
from tests.support.runs import PATIENCE, wait_until

KEYS, WINDOW = 3, 10


class Meters:
    """`params` are those of the next start. A subclass says how the flow's processes are started and reached."""

    def __init__(self, shell, app="/meters", **params):
        self.shell, self.app, self.params = shell, app, params
        self.limit = 0
        self.processes = {}
        self.weights = {0: 1}  # what each record adds to its key's total from that number on; None if there is no step
        self.totals_begin = [0]  # the numbers at which the totals began from nothing
        self.extra_begins = None
        for name in ("meters.py", "taps.py"):
            shutil.copy(FLOWS / name, shell.directory)

    @property
    def flags(self):
        return [f"--param={key}={value}" for key, value in self.params.items()]

    def command(self, verb, *arguments):
        return self.shell.iceflow(verb, self.app, *arguments, *self.access)

    def check(self, state, *arguments):
        return self.shell.iceflow("check", "meters.py", *self.flags, "--state", state, *arguments)

    def counts(self):
        report = self.shell.status(self.app, *self.access)
        return report and {name: len(actor["instances"]) for name, actor in report["actors"].items()}

    def stop(self):
        assert self.command("stop").finish().out == f"{self.app} has stopped\n"
        self.finish()
        self.require_exact_output()

    def has_stopped(self):
        return any(process.popen.poll() == 0 for process in self.processes.values())

    def finish(self):
        for process in self.processes.values():
            process.finish()

    def kill(self):
        for process in self.processes.values():
            process.kill_all()

    def let_in(self, count):
        self.limit += count
        set_tap(self.shell, self.limit)

    def advance(self, count=25):
        """Let more numbers in, and wait for all that they give. Windows, timers and halves of joins stay open."""
        self.let_in(count)
        wanted = len(self.expected())
        self.until(lambda: self.shell.read("out").count("\n") >= wanted and self.rows() == self.expected())

    def until(self, condition, *, may_end=False):
        def is_met():
            for process in () if may_end else self.processes.values():
                assert process.popen.poll() is None, f"it ended with {process.popen.returncode}:\n{process.err}"
            return condition()

        return wait_until(is_met, self._state_of_affairs, PATIENCE / 2)

    def end(self, count=25):
        self.limit += count
        set_tap(self.shell, f"{self.limit}.")
        self.finish()
        self.require_exact_output(has_ended=True)

    def require_exact_output(self, *, has_ended=False):
        assert self.rows() == self.expected(has_ended=has_ended)

    def rows(self):
        return sorted(tuple(json.loads(line)) for line in self.shell.read("out").split("\n")[:-1])

    def expected(self, *, has_ended=False):
        rows, windows, totals, extra, limit = [], Counter(), Counter(), Counter(), self.limit
        for n in range(limit):
            windows[key := n % KEYS, n - n % WINDOW] += n
            if n in self.totals_begin:
                totals.clear()
            if weight := self.weights[max(start for start in self.weights if start <= n)]:
                totals[key] += weight
                rows.append(("total", n, totals[key]))
            if self.extra_begins is not None and n >= self.extra_begins:
                extra[key] += 1
                rows.append(("extra", n, extra[key]))
            if n % 7 == 0 and (has_ended or n + 7 < limit):
                rows.append(("timer", n, len(range(key, min(n + 7, limit), KEYS))))
            if n % 4 == 0 and n + 9 < limit:
                rows.append(("join", n, n + 9))
        closed = [(key, start) for key, start in windows if has_ended or start + WINDOW < limit]
        return sorted([*rows, *(("window", *window, windows[window]) for window in closed)])

    def _state_of_affairs(self):
        found, wanted = Counter(self.rows()), Counter(self.expected())
        logs = "".join(f"\n--- {name}\n{process.err}" for name, process in self.processes.items())
        return f"missing {list(wanted - found)[:5]}, unwanted {list(found - wanted)[:5]}{logs}"


class MetersInRun(Meters):
    state, workers = "state", 2

    @property
    def access(self):
        return ["--state", self.state]

    def start(self, *arguments):
        own = ["--app", self.app, "--state", self.state, "--workers", self.workers]
        self.processes["run"] = self.shell.run("meters.py", *own, *self.flags, *arguments)
        return self.processes["run"]

    def kill_one(self, random):
        """Kill the command, whose workers then end too, or one of its children, which it starts again."""
        run = self.processes["run"]
        if victim := random.choice([None, *run.children()]):
            try:
                os.kill(victim, signal.SIGKILL)
            except ProcessLookupError:
                return
        elif run.popen.poll() is None:
            run.popen.kill()
            run.popen.wait()
            wait_until(lambda: not run.group())

    def start_what_has_ended(self, *arguments):
        if self.processes["run"].popen.poll() is not None:
            self.start(*arguments)


class MetersOnDaemons(Meters):
    """Node `a` reads and writes, and the others share the rest."""

    state, nodes = "state", "ab"

    def __init__(self, shell, forwarder, app, **params):
        super().__init__(shell, app, **params)
        self.forwarder, self.anchor = forwarder, Anchor.create(from_uri(app))
        self.access = ["--keys", self.keys("ops", admin=True), "--forwarder", forwarder]

    def keys(self, node, **options):
        if not (path := self.shell.directory / f"keys-{node}").exists():
            self.anchor.issue(node, **options).save(path)
        return path

    def start(self, *arguments):
        self.processes.clear()
        for node in self.nodes:
            self.start_node(node, *arguments)

    def start_node(self, node, *arguments):
        own = ["--app", self.app, "--name", node, "--keys", self.keys(node), "--state", f"{self.state}-{node}"]
        own += ["--forwarder", self.forwarder, "--until-done"]
        own += ["--actors", "read,write,windows/1"] if node == "a" and len(self.nodes) > 1 else []
        self.processes[node] = self.shell.iceflow("node", "meters.py", *own, *self.flags, *arguments)
        return self.processes[node]

    def kill_one(self, random):
        self.processes[random.choice(self.nodes)].kill_all()

    def start_what_has_ended(self, *arguments):
        for node in self.nodes:
            if self.processes[node].popen.poll() is not None:
                self.start_node(node, *arguments)
