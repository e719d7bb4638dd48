"""What a time-out says about the nodes."""

import pytest

from iceflow import FlowError
from iceflow.testbed import Application, Network
from tests.support.runs import wait_until

SLOW = """
import time
import iceflow as ice

def slowly(n):
    time.sleep(0.01)
    return n

def build() -> ice.Flow:
    flow = ice.Flow("slow-flow")
    numbers = flow.source(ice.io.Items(range(100_000)), name="read")
    numbers.map(slowly, name="slow").sink(ice.io.Jsonl("-"), name="write")
    return flow
"""


def timeout_of(app):
    with pytest.raises(FlowError, match="not done after 0 s") as error:
        app.wait(timeout=0)
    return str(error.value)


def test_a_time_out_names_only_the_waits_that_still_last(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW)
    app = Application("pair", tmp_path / "slow.py", place={"read": "a", "slow": "b", "write": "b"})
    with Network(app.topology, app.app, backend="local") as network:
        network.cut("a:b")
        app.start(network)
        wait_until(lambda: "b is awaiting a run to join" in timeout_of(app))
        network.heal("a:b")
        wait_until(lambda: app.nodes["b"].output and "b is" not in timeout_of(app))
        app.kill_node("a")
        said = timeout_of(app)
        assert "the node on a is down" in said and "a is awaiting" not in said
