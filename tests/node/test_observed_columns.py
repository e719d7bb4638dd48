"""Readers outside a flow get the rows of an output that carries columns."""

import json
import sys

import pytest

from iceflow.stream import Subscriber
from tests.support.daemons import Deployment

FLOW = """
from datetime import date
import pyarrow as pa
import iceflow as ice

def dated(table):
    return table.append_column("day", pa.array([date(2020, 1, 2)] * len(table)))

def build():
    flow = ice.Flow("days")
    numbers = flow.source(ice.io.Items([{"n": n} for n in range(3)]))
    for name in ("open", "closed"):
        numbers.map_arrow(dated, name=name, retain=True, index=True, public=name == "open")
    return flow
"""
ROWS = [{"n": n, "day": "2020-01-02"} for n in range(3)]
BOTH = pytest.mark.parametrize("step", ["open", "closed"])


@pytest.fixture(scope="module")
def days(tmp_path_factory, uri):
    directory = tmp_path_factory.mktemp("days")
    (directory / "days.py").write_text(FLOW)
    with Deployment(directory, uri, directory / "days.py") as app:
        app.node("a").says("the flow is done")
        yield app


@BOTH
def test_tap_and_fetch_print_rows(days, step):
    tap, fetch = days.command("tap", step), days.command("fetch", step)
    assert list(map(json.loads, tap.exits(0).out.splitlines())) == ROWS
    assert json.loads(fetch.exits(0).out) == ROWS[-1]


@BOTH
async def test_a_subscriber_gets_rows(days, step):
    async with Subscriber(days.app, step, keys=days.keys("viewer"), forwarder=days.forwarder) as subscriber:
        rows = [row async for batch in subscriber for row in batch.records]
    assert [row | {"day": row["day"].isoformat()} for row in rows] == ROWS


def reader(days, code):
    start = f"import iceflow as ice; access = dict(keys={str(days.keys('viewer'))!r}, forwarder={days.forwarder!r})"
    return days.spawn("reader", [sys.executable, "-c", f"{start}\n{code}"])


def test_another_flow_reads_rows(days):
    code = f"print(len(ice.Flow('copy').source(ice.io.Ndn('{days.app}/closed', **access)).select('day').collect()))"
    assert reader(days, code).exits(0).out == "3\n"


def test_readers_without_the_extra_are_told_what_to_install(days):
    blocked = "import sys; sys.modules['pyarrow'] = None\n"
    tap = ["tap", days.app, "open", "--keys", str(days.keys("viewer")), "--forwarder", days.forwarder]
    codes = [
        f"ice.Flow('copy').source(ice.io.Ndn('{days.app}/closed', **access)).collect()",
        f"import runpy; sys.argv[1:] = {tap}; runpy.run_module('iceflow', run_name='__main__')",
    ]
    for process in [reader(days, blocked + code) for code in codes]:
        assert "iceflow[arrow]" in process.exits(1).log
