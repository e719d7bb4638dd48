"""What a simulated node says that it is waiting for."""

import pytest

from iceflow.cluster.flowgraph.document import Offer
from iceflow.node.waiting import awaited
from tests.cluster.flows import daemons, doubling
from tests.sim.world import Listed


@pytest.mark.parametrize("endless", [False, True])
def test_a_spare_or_drained_node_awaits_the_end_only_of_a_flow_that_has_one(endless):
    source = Listed(range(1000), pause=0.5)
    source.endless = endless
    world = daemons(flow=doubling(source), check=False)
    world.run_until(lambda: world.results["out"])
    world.add("spare", Offer(spare=True))
    world.start("spare")
    world.run(2)
    waits = awaited(world.hosts["spare"].node)
    assert world.carry_out("drain", "b") is None
    world.run(2)
    waits += awaited(world.hosts["b"].node)
    assert [wait.endswith("to finish") for wait in waits] == ([] if endless else [True, True])
