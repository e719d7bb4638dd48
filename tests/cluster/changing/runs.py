"""A small flow with open windows, which the tests of this folder change while it runs."""

from iceflow.cluster.flowgraph.document import Offer
from tests.sim.changing import operations
from tests.sim.changing.versions import Addition, KeyedFlows, Version, Versions
from tests.sim.changing.world import ChangingWorld

ANY = Offer()
SPARE = Offer(spare=True)
FIRST = Version(instances=2)
WITH_STEP = FIRST._replace(additions=(Addition("named", 1, "added"),))
WITH_BRANCH = FIRST._replace(additions=(Addition("branch", 1, "branch", instances=3),))


class Run:
    """`read` -> `a` -> `b` -> `out`, on daemons unless the options say otherwise. A third of the input has come."""

    def __init__(self, nodes=2, seed=0, *, records=60, **options):
        self.versions = Versions(KeyedFlows(0, "windows", records), 0, fork=1)
        self.version = FIRST  # a test that adds a branch sets this, to have the branch's output checked
        self._options = {"enrolled": False} | options
        self.world = ChangingWorld(self.versions.compile(FIRST), seed, nodes=nodes, **self._options)
        self.versions.feed(1 / 3)
        operations.settle(self.world)
        self.world.run(0.1)

    def program(self, version):
        return self.world.watched(self.versions.compile(version))

    def upgrade_graph(self, version, drop=(), **options):
        operations.stop(self.world)
        assert operations.upgrade_graph(self.world, self.program(version), drop, **options)

    def restore(self, snapshot, nodes=2, version=FIRST, **options):
        """End the run, and make a world that begins from the snapshot."""
        earlier = self.world
        for name in earlier.hosts:
            earlier.switch_off(name)
        self.versions.rewind(snapshot)
        program, options = self.versions.compile(version), self._options | options
        self.world = ChangingWorld(
            program, f"after {earlier.seed}", nodes=nodes, restore=snapshot, after=earlier, **options
        )

    def finish(self):
        """Run to the end, and compare the output with the reference."""
        self.versions.feed(1)
        self.world.finish()
        self.versions.flows.check(self.world)
        self.versions.check_branches(self.version.additions, self.versions.witnessed())
