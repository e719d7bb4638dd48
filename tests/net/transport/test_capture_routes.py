"""Whole nodes on forwarders whose routes longer prefixes do not inherit, as NLSR 24.08 makes them."""

import pytest

from iceflow.net.transport.commands import CAPTURE
from tests.cluster.flows import DOUBLED, daemons, finish


@pytest.mark.parametrize("kind", ["iceflow", "nfd"])
def test_nodes_find_each_other_and_finish(kind):
    nodes = {"a": ["read", "double/1"], "b": ["double/2"], "c": ["out"]}
    world = daemons(nodes, forwarders=[kind] * 3, keys=True, start=False)
    for forwarder in world.net.forwarders:
        for routes in forwarder.core.routes.rib.entries.values():
            for route in routes:
                route.flags = CAPTURE
    for name in nodes:
        world.start(name)
    assert finish(world) == DOUBLED
