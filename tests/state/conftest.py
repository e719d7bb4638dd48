import pytest

from tests.state.rig import Rig


@pytest.fixture
def rig():
    return Rig()
