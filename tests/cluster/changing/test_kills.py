"""A node is killed at a commit of an operation. The operation still ends, and the output is exact.

By default every eighth commit gets one kind of kill. With ICEFLOW_TEST_EVERY_COMMIT=1, every commit gets each kind.
"""

import os
from functools import partial
from itertools import count, cycle

import pytest

from tests.cluster.changing.runs import FIRST, WITH_BRANCH, Run
from tests.sim.changing import operations

DEATHS = ("before", "after", "power cut")


class Killer:
    """Kills the node that makes commit number `at`, counted from `arm`, and starts it again soon."""

    def __init__(self, at, death):
        self.has_struck = False
        self._at, self._death, self._commits = at, death, count()

    def arm(self, world):
        world.on_commit = partial(self._on_commit, world)

    def _on_commit(self, world, host, instance):
        if next(self._commits) != self._at:
            return None
        self.has_struck = True
        world.clock.call_later(0.01, partial(world.start, host.name))
        return self._death


def stop(run, killer):
    killer.arm(run.world)
    operations.stop(run.world)
    operations.resume(run.world)


def upgrade_in_place(run, killer):
    killer.arm(run.world)
    operations.upgrade_in_place(run.world, run.program(FIRST._replace(number=1, instances=3)))
    operations.await_counts(run.world)
    assert (run.world.plan.counts["a"], run.world.plan.counts["b"]) == (3, 3)


def upgrade_graph(run, killer):
    operations.stop(run.world)
    killer.arm(run.world)
    run.versions.note_upgrade(FIRST, WITH_BRANCH, run.versions.witnessed())
    assert operations.upgrade_graph(run.world, run.program(WITH_BRANCH))
    run.world.run(0.05)
    run.version = WITH_BRANCH


def snapshot(run, killer):
    killer.arm(run.world)
    taken = operations.take_snapshot(run.world)
    run.restore(taken)


def restore(run, killer):
    taken = operations.take_snapshot(run.world)
    run.world.run(0.1)
    run.restore(taken, nodes=3)
    killer.arm(run.world)
    operations.settle(run.world)
    run.world.run(0.05)


@pytest.mark.parametrize("operation", [stop, upgrade_in_place, upgrade_graph, snapshot, restore])
def test_a_kill_at_a_commit_leaves_the_old_or_the_new_whole(operation):
    is_thorough = bool(os.environ.get("ICEFLOW_TEST_EVERY_COMMIT"))
    kills = ((at, death) for at in count() for death in DEATHS) if is_thorough else zip(count(0, 8), cycle(DEATHS))
    for at, death in kills:
        run, killer = Run(flush_seconds=0.001), Killer(at, death)
        run.versions.feed(1 / 6)
        operation(run, killer)
        run.world.on_commit = None
        run.finish()
        if not killer.has_struck:
            break
    assert at >= 16
