"""Kills one process at a random point of a stop, an upgrade, a snapshot or a restore, and repeats the command."""

import contextlib
import os
import subprocess
import time
from itertools import cycle, islice
from random import Random

KILLS = int(os.environ.get("ICEFLOW_TEST_KILLS", "4"))
SEED = int(os.environ.get("ICEFLOW_TEST_SEED", "1"))

_UNDER_WAY = 1500  # numbers that are let in just before a command


class Kills:
    """Each of the four steps has one kill. Output is checked whenever the flow runs again."""

    def __init__(self, meters):
        self.meters, self.random, self.snapshots = meters, Random(SEED), 0
        began = time.monotonic()
        meters.start()
        meters.advance()
        self.start_seconds, began = time.monotonic() - began, time.monotonic()
        meters.counts()
        self.command_seconds = time.monotonic() - began

    def carry_out(self):
        for steps in islice(cycle([(self.stop, self.upgrade), (self.snapshot, self.restore)]), -(-KILLS // 2)):
            for step in steps:
                step()
        self.meters.end()

    def stop(self):
        meters = self.meters
        if not self._interrupted("stop") and not meters.has_stopped():
            meters.start_what_has_ended()
            meters.until(lambda: meters.has_stopped() or meters.command("stop").popen.wait() == 0, may_end=True)
        meters.kill()

    def upgrade(self):
        self.meters.params |= {"detour": not self.meters.params.get("detour"), "instances": self.random.randint(1, 3)}
        self._start_with_a_kill("--upgrade")

    def snapshot(self):
        meters, self.snapshots = self.meters, self.snapshots + 1
        has_succeeded = self._interrupted("snapshot", name := f"snapshot-{self.snapshots}")
        meters.start_what_has_ended()
        meters.advance()
        if not has_succeeded and not (meters.shell.directory / name / "snapshot.json").exists():
            meters.command("snapshot", name).finish()
        meters.advance()
        meters.kill()

    def restore(self):
        self.meters.state = f"state-{self.snapshots}"
        self._start_with_a_kill("--restore", f"snapshot-{self.snapshots}")

    def _interrupted(self, verb, *arguments):
        """Give a command, and kill it or a part of the flow. Return whether it has succeeded all the same."""
        command = self.meters.command(verb, *arguments)
        time.sleep(self.command_seconds * self.random.uniform(0.4, 0.9))
        self.meters.let_in(_UNDER_WAY)
        time.sleep(self.command_seconds * self.random.uniform(0, 0.8))
        if self.random.random() < 0.75:
            self.meters.kill_one(self.random)
            with contextlib.suppress(subprocess.TimeoutExpired):
                command.popen.wait(2 * self.command_seconds)
        command.kill_all()
        return command.popen.wait() == 0

    def _start_with_a_kill(self, *arguments):
        self.meters.start(*arguments)
        time.sleep(self.start_seconds * self.random.uniform(0.3, 1.2))
        self.meters.kill_one(self.random)
        self.meters.start_what_has_ended(*arguments)
        self.meters.advance()
