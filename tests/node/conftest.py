import pytest

from tests.support.daemons import Squares
from tests.support.forwarders import forwarder_uri


@pytest.fixture(scope="module")
def uri():
    with forwarder_uri() as uri:
        yield uri


@pytest.fixture
def app(tmp_path, uri):
    with Squares(tmp_path, uri) as app:
        yield app
