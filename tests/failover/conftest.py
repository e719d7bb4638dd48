import pytest

from tests.failover.fleet import FAILOVER_SECONDS, THREE_NODES, Fleet
from tests.support.forwarders import forwarder_uri


@pytest.fixture(scope="module")
def uri():
    with forwarder_uri() as uri:
        yield uri


@pytest.fixture
def fleet(tmp_path, uri):
    """Three nodes at work, with two copies of each instance."""
    with Fleet(tmp_path, uri, "--replicas", 2, "--failover", FAILOVER_SECONDS) as fleet:
        fleet.start_all(THREE_NODES)
        yield fleet
