"""A small flow, and simulated daemons to run it."""

import iceflow as ice
from iceflow.cluster.flowgraph.document import Offer
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.plan.seals import SealedEntry
from iceflow.codec.messages import decode
from tests.sim.world import Collect, Listed, World

PAIR = {"a": ["read", "out"], "b": ["double"]}
DOUBLED = [2 * n for n in range(100)]


def doubling(source=None, double=lambda n: 2 * n, **options):
    flow = ice.Flow("double")
    numbers = flow.source(source or Listed(range(100)), name="read")
    numbers.map(double, name="double", **{"instances": 2} | options).sink(Collect(), name="out")
    return flow


def daemons(nodes=PAIR, seed=0, flow=None, **options):
    return World(flow or doubling(), seed, nodes=nodes, enrolled=False, **options)


def finish(world):
    return sorted(record for _, record in world.finish()["out"])


def hosted(world):
    """The instances that each node has ever committed anything for."""
    return {name: sorted(map(str, host.disks)) for name, host in world.hosts.items()}


def listing(world, *actors):
    return Offer(tuple(instance for actor in actors for instance in world.instances(actor)))


def latest_plan(flowgraph):
    plans = (Plan.decode(decode(entry, SealedEntry).content) for entry in flowgraph.plans.values())
    return max(plans, key=lambda plan: plan.version)
