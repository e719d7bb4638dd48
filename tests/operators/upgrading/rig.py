"""A simulated run whose flow is changed. Its sources and sinks are known by their labels in every version."""

from collections import defaultdict

import iceflow as ice
from iceflow.cluster.flowgraph.document import Offer
from iceflow.cluster.upgrading.starting import UpgradeRequest
from tests.sim.changing.world import ChangingWorld
from tests.sim.world import Collect, Listed


class Ends:
    """The sources and sinks of a flow. `flow` is the version that is being built."""

    def __init__(self):
        self.sources, self.sinks = {}, defaultdict(Collect)

    def compile(self, build):
        self.flow = ice.Flow("app")
        build(self)
        return self.flow.compile()

    def source(self, label="in", records=None, **options):
        """It is endless, unless `records` are given."""
        source = self.sources.setdefault(label, Listed(records or [], endless=records is None))
        return self.flow.source(source, **{"name": label} | options)

    def sink(self, tset, label="out"):
        tset.sink(self.sinks[label], name=label)


class Run(Ends):
    def __init__(self, build, seed=0, *, enrolled=True):
        super().__init__()
        self.world = ChangingWorld(self.compile(build), seed, nodes={"n1": Offer(), "n2": Offer()}, enrolled=enrolled)
        self._await_instances()

    def feed(self, records=(), label="in", seconds=0.5):
        if records:
            self.sources[label].append(*records)
        self.world.run(seconds)
        self.raise_errors()

    def stop(self):
        assert self.world.carry_out("stop", "") is None
        self.world.run_until(lambda: all(host.node.is_stopped for host in self.world.hosts.values()))

    def upgrade(self, build, drop=(), nodes=("n1", "n2")):
        """Raise `ConfigError` if the upgrade is refused. Single nodes are upgraded as daemons are."""
        program, request, world = self.world.watched(self.compile(build)), UpgradeRequest(tuple(drop)), self.world
        world.errors.clear()
        if len(nodes) == len(world.hosts):
            world.launch_run(program, request)
            self._await_instances()
        else:
            for name in nodes:
                world.launch(name, program, request)
        self.feed()

    def change(self, build, drop=()):
        self.stop()
        self.upgrade(build, drop)

    def finish(self):
        for source in self.sources.values():
            source.end()
        self.world.run_until(self.world.ended)
        self.raise_errors()

    def raise_errors(self):
        for _, error in self.world.errors:
            raise error

    def results(self, label="out"):
        return sorted(self.sinks[label].records, key=repr)

    def _await_instances(self):
        hosts = self.world.hosts.values()

        def all_run():
            running = {i.actor for host in hosts for i, instance in host.node.instances.items() if instance.loaded}
            return running == self.world.hosts["n1"].program.actors.keys()

        self.world.run_until(lambda: self.world.errors or all_run())
