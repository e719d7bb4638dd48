"""Aggregates on columns in real processes: through kills and a rescale, encrypted, and without pandas."""

import json
import os
import signal
from collections import Counter

import pytest

from tests.node.security.recording import Recording
from tests.support.forwarders import forwarder_uri

JOB = """
    import pathlib
    import pyarrow as pa
    import iceflow as ice

    class Gated(ice.testing.ListSource):
        def read(self):
            return super().read() if self.position() < int(pathlib.Path("gate").read_text()) else []

    def build():
        rows = [{"key": f"private-{n * n % 101}", "time": n - n % 7, "value": n} for n in range(3000)]
        flow = ice.Flow("killed")
        timed = flow.source(Gated(pa.Table.from_pylist(rows), batch=100)).with_time("time", 10)
        groups = timed.group_by("key").window(ice.Sliding(400, 200))
        sums = groups.aggregate(total=ice.agg.sum("value"), name="sums", instances=2)
        sums.sink(ice.io.Jsonl("out"), instances=1)
        return flow
    """


def wanted_sums():
    sums = Counter()
    for n in range(3000):
        last_start = (n - n % 7) // 200 * 200
        for start in (last_start - 200, last_start):
            sums[f"private-{n * n % 101}", start] += n
    return sorted((key, start, start + 400, total) for (key, start), total in sums.items())


def written_sums(shell):
    return sorted(tuple(json.loads(line).values()) for line in shell.read("out").splitlines())


def test_open_windows_survive_kills_and_a_rescale(shell):
    def let_through(count):
        written = shell.read("out").count("\n")
        shell.write("next", str(count)).replace(shell.directory / "gate")
        run.until(lambda: shell.read("out").count("\n") > written)

    job = shell.write("job.py", JOB)
    shell.write("gate", "0")
    run = shell.run(job, "--workers", 2, "--state", "state")
    let_through(700)
    for child in run.children():
        os.kill(child, signal.SIGKILL)
    let_through(1300)
    shell.iceflow("scale", "killed", "sums", 3, "--state", "state").finish()
    let_through(2100)
    run.kill_all()
    shell.write("gate", "9999")
    shell.run(job, "--workers", 2, "--state", "state").finish()
    assert written_sums(shell) == wanted_sums()


@pytest.mark.parametrize(("options", "leaks"), [([], set()), (["--public"], {"private-"})], ids=["keys", "public"])
def test_a_shared_forwarder_sees_columns_only_if_they_are_public(shell, options, leaks):
    shell.write("gate", "9999")
    with forwarder_uri() as uri, Recording(uri) as link:
        shell.run(shell.write("job.py", JOB), "--workers", 2, "--forwarder", link.uri, *options).finish()
        assert link.reveals({"private-"}) == leaks
    assert written_sums(shell) == wanted_sums()


def test_the_usual_steps_do_not_import_pandas(shell):
    shell.write("in.csv", "k,t,v,ok\n" + "1.5,1,nan,true\n-0.0,2,,\n,30,2,true\n" * 20)
    code = """
        import sys
        import pyarrow.compute as pc
        import iceflow as ice
        from iceflow import agg

        rows = ice.Flow("lean").source(ice.io.Csv("in.csv", types={"k": float, "t": int, "v": float}))
        groups = rows.filter(pc.field("k") <= pc.field("k")).with_time("t").group_by("k").window(ice.Sliding(10, 5))
        sink = ice.testing.ListSink()
        groups.aggregate(a=agg.mean("v"), b=agg.max("v"), c=agg.count_distinct("v"), d=agg.sum("t")).sink(sink)
        ice.testing.Simulation(rows.flow).finish()
        print(len(sink.records), "pandas" in sys.modules)
        """
    assert shell.python(code).finish().out == "4 False\n"
