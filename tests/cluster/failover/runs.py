"""A small flow whose input is fed by hand, on simulated nodes that a test then loses."""

import iceflow as ice
from iceflow.cluster.flowgraph.document import Offer
from iceflow.model.graph import InstanceId
from tests.sim.changing import operations
from tests.sim.changing.world import ChangingWorld
from tests.sim.flows.sources import Replayable
from tests.sim.world import Collect

FAILOVER = 1.0
APART = {"n1": ["read", "out"], "n2": ["double"], "n3": ["total"]}
KEYS = 5


def add(total, number):
    total = (total or 0) + number
    return total, [total]


class Run:
    """Doubles numbers, which needs no state, and keeps their running totals by key."""

    def __init__(self, nodes=APART, *, replicas=2, spares=(), seed=0, failover=FAILOVER, requires=(), **options):
        self.source, flow = Replayable(endless=True, batch=4, pause=0.002), ice.Flow("losing")
        doubled = flow.source(self.source, name="read").map(lambda n: (n % KEYS, 2 * n), name="double", instances=1)
        doubled.stateful(add, name="total", requires=list(requires)).sink(Collect(), name="out")
        nodes = {**nodes, **{name: Offer(spare=True) for name in spares}}
        program = flow.compile().with_replicas(replicas)
        self.world = ChangingWorld(program, seed, nodes=nodes, enrolled=False, failover=failover, **options)
        if options.get("start", True):
            operations.settle(self.world)
            self.world.run(1)

    @property
    def output(self):
        return sorted(record for _, record in self.world.results["out"])

    @property
    def expected(self):
        numbers = self.source.records
        return sorted((n % KEYS, 2 * sum(numbers[n % KEYS : n + 1 : KEYS])) for n in numbers)

    def feed(self, count=40):
        self.source.append(*range(len(self.source.records), len(self.source.records) + count))

    def pass_through(self, count=40, limit=30.0):
        """Feed more records, and run until all so far have come out."""
        self.feed(count)
        self.world.run_until(lambda: len(self.output) >= len(self.source.records), limit)
        assert self.output == self.expected

    def finish(self):
        self.source.end()
        self.world.finish()
        return self.output

    def owner(self, actor):
        return self.world.plan.owners[InstanceId(actor, 1)]

    def copies(self, actor):
        """Return the nodes that have a current copy of the actor's store, its owner first."""
        owner = self.owner(actor)
        return [owner.node, *(backup.node for backup in owner.backups if backup.is_current)]

    def await_copies(self, count):
        self.world.run_until(lambda: all(len(self.copies(actor)) == count for actor in self.world.graph.actors))

    def lose(self, node):
        self.world.destroy(node)
        self.world.leave_off(node)

    def leave_out_the_lost(self):
        """Let the run end without the nodes that are off."""
        for node in self.world.absent:
            del self.world.hosts[node]
        self.world.absent.clear()

    def replace(self, *nodes, accept_loss=False):
        """Return None, or why `iceflow replace` was refused."""
        return self.world.carry_out("replace", nodes[0], others=list(nodes[1:]), accepts_loss=accept_loss)

    def cut_off(self, *nodes):
        for node in nodes:
            self.world.net.face(self.world.hosts[node].endpoint).cut()
