"""A simulated run whose flow is changed. Its sources and sinks are known by their labels in every version."""

from collections import defaultdict

from msgspec.structs import replace

import iceflow as ice
from iceflow.cluster.flowgraph.document import Offer
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.upgrading.starting import UpgradeRequest, plan_upgrade_of, prepare_start
from iceflow.model.resuming.fingerprint import Fingerprint
from tests.sim.world import Collect, Listed, World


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
    def __init__(self, build, seed=0):
        super().__init__()
        self.world = World(self.compile(build), seed, nodes={"n1": Offer(), "n2": Offer()}, check=False)
        self._await_instances()

    def feed(self, records=(), label="in", seconds=0.5):
        if records:
            self.sources[label].append(*records)
        self.world.run(seconds)
        self.raise_errors()

    def stop(self):
        assert self.world.carry_out("stop", "") is None
        self.world.run_until(lambda: all(host.node.is_stopped for host in self.world.hosts.values()))

    def plan(self, build, drop=()):
        identity = NodeIdentity.load(self.world.hosts["n1"].store)
        return plan_upgrade_of(identity, Fingerprint.of(self.compile(build).graph), drop)

    def upgrade(self, build, drop=(), nodes=("n1", "n2")):
        """Raise `ConfigError`, and leave the nodes alone, if the upgrade is refused."""
        program, request, world = self.compile(build), UpgradeRequest(tuple(drop)), self.world
        hosts = [world.hosts[name] for name in nodes]
        identities = [NodeIdentity.load(host.store) for host in hosts]
        for identity in identities:
            prepare_start(identity, Fingerprint.of(program.graph), request, world.clock.wall(), "the run")
        world.errors.clear()
        for host, identity in zip(hosts, identities, strict=True):
            world.crash(host.name)
            identity.commit(host.store)
            host.program, host.settings = program, replace(host.settings, upgrade=request)
        for name in nodes:
            world.start(name)
        if len(nodes) == len(world.hosts):
            self._await_instances()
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
