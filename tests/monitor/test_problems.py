"""The report's `problems`: a flow that skips, drops or stalls has some in every view, and a healthy one has none."""

import asyncio
import json
import shutil
import threading
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

import iceflow as ice
from iceflow.local.run import run_locally
from iceflow.migration.format_1.directories import with_problems
from iceflow.monitor.http.prometheus import metrics_of
from iceflow.monitor.terminal.frame import frame_of
from iceflow.node.host_problems import HostProblems
from iceflow.runtime.diagnostics import watchdog
from iceflow.testing import ListSink, ListSource, Simulation
from tests.cluster.flows import daemons, doubling, finish
from tests.monitor.reports import Scene, slow_chain
from tests.monitor.serving import get, serving
from tests.monitor.test_simulated import APART, Tap, chain, world_of
from tests.sim.world import Listed
from tests.support.daemons import Squares, until
from tests.support.forwarders import forwarder_uri

SKIPPED = {"kind": "skipped", "step": "parse", "node": "a", "message": "3 records skipped (ValueError: no number)"}


def places(report):
    return [(problem["kind"], problem["step"], problem["node"]) for problem in report["problems"]]


def surveyed(world, at="a"):
    node, reports = world.hosts[at].node, []
    node.survey(lambda _: reports.append(node.report()))
    world.run_until(reports.__len__)
    return reports[0]


def inverting(source, **options):
    flow = ice.Flow("invert")
    flow.source(source, name="read").map(lambda n: 1 / n, name="invert", on_error="skip", **options).sink(ListSink())
    return flow


def test_the_losses_of_a_steps_instances_are_added_up_and_outlast_a_restart():
    source = ListSource([0, 1] * 50, endless=True)
    with Simulation(inverting(source, instances=3)) as run:
        assert run.report()["problems"] == []
        run.advance(2)
        run.restart()
        assert places(run.report()) == [("skipped", "invert", "simulation")]
        source.end()
        [problem] = run.finish()["problems"]
    assert problem["message"] == "50 records skipped (ZeroDivisionError: division by zero)"


def test_a_run_says_last_that_it_lost_records_also_when_it_had_finished_already(tmp_path, caplog):
    for _ in range(2):
        caplog.clear()
        report = inverting_to_file(tmp_path).run(state=tmp_path / "state")
        assert places(report) == [("skipped", "invert", "worker-1")]
        assert "missing from the results: step 'invert' on node worker-1: 2 records skipped" in caplog.messages[-1]


def test_a_finished_run_keeps_its_network_and_cpu_figures(tmp_path):
    [sink] = list(inverting_to_file(tmp_path).run()["actors"].values())[-1]["instances"]
    assert [(end["records"], end["bytes"] > 0, end["ended"]) for end in sink["inputs"]] == [(1, True, True)]
    assert sink["cpu_seconds"] > 0


def inverting_to_file(directory):
    flow = ice.Flow("invert")
    inverted = flow.source(ice.io.Items([0, 1, 0])).map(lambda n: 1 / n, name="invert", on_error="skip")
    inverted.sink(ice.io.Jsonl(directory / "out"))
    return flow


def test_losses_that_were_stored_only_as_counters_are_problems():
    flow = inverting(ListSource([0, 1, 0], endless=True))
    with Simulation(flow) as run:
        run.advance(1)
        old_report = {field: value for field, value in run.report().items() if field != "problems"}
    problems = with_problems(old_report, flow.compile())["problems"]
    assert [(problem["kind"], problem["message"]) for problem in problems] == [("skipped", "2 records skipped")]


def test_a_loss_of_unknown_size_stays_beside_the_counted_ones():
    class Forgetful(ListSource):
        def open(self, context, position):
            if not context.resumed:
                context.report_problem("dropped", "the broker forgot some")
                context.count("dropped", 2)
            super().open(context, position)

    flow, source = ice.Flow("forgetful"), Forgetful([1], endless=True)
    flow.source(source).sink(ListSink())
    with Simulation(flow) as run:
        run.advance(1)
        run.restart()
        source.end()
        problems = run.finish()["problems"]
    assert [problem["message"] for problem in problems] == ["the broker forgot some", "2 records dropped"]


def test_the_losses_of_a_finished_instance_are_known_after_its_node_has_left():
    world = daemons(flow=doubling(Listed(range(100)), lambda n: 1 // (n % 10), on_error="skip"), check=False)
    finish(world)
    world.run(3)
    world.crash("b")
    [problem] = surveyed(world)["problems"]
    assert (problem["node"], problem["message"][:18]) == ("b", "10 records skipped")


@pytest.mark.parametrize("fused", [True, False])
def test_a_call_that_hangs_stalls_its_step_until_it_returns(fused):
    async def hang(record):
        await asyncio.sleep(100)

    flow = ice.Flow("hang")
    flow.source(ListSource([1], endless=True)).map(hang, name=None if fused else "hang").sink(ListSink())
    assert len(flow.compile().actors) == (2 if fused else 3)
    with Simulation(flow) as run:
        run.advance(10)
        assert run.report()["problems"] == []
        run.advance(20)
        assert places(run.report()) == [("stalled", "map-2" if fused else "hang", "simulation")]
        run.advance(80)
        assert run.report()["problems"] == []


def test_neither_a_read_that_waits_nor_a_long_batch_of_slow_calls_is_a_stall():
    async def slow(record):
        await asyncio.sleep(2)

    flow = ice.Flow("slow")
    flow.source(Tap(batch=30, seconds=40)).map(slow).sink(ListSink())
    with Simulation(flow) as run:
        for _ in range(50):
            run.advance(5)
            assert run.report()["problems"] == []


def test_backpressure_is_no_problem():
    world = world_of(chain(Tap(), last=0.05), APART)
    for _ in range(8):
        world.run(5)
        assert surveyed(world)["problems"] == []
    assert any(end["full"] for end in surveyed(world)["actors"]["read"]["instances"][0]["outputs"])


def test_a_consumer_that_hangs_is_named_and_not_those_that_it_holds_back():
    world = world_of(chain(Tap(), last=1000), APART)
    world.run(40)
    assert places(surveyed(world)) == [("stalled", "last", "c")]


def hangs(record):
    threading.Event().wait()


async def hangs_asynchronously(record):
    await asyncio.Event().wait()


async def is_slow_asynchronously(record):
    await asyncio.sleep(0.1)


def never_gives_anything():
    threading.Event().wait()
    yield


def test_in_real_threads_the_stalled_step_and_its_line_are_named(monkeypatch):
    monkeypatch.setattr(watchdog, "STALLED_SECONDS", 1.5)
    monkeypatch.setattr("iceflow.node.node._LOOK_SECONDS", 0.3)
    monkeypatch.setattr("iceflow.node.daemon._STOP_SECONDS", 0.1)
    flow, reports = ice.Flow("threads"), []
    steps = [(hangs, None), (hangs_asynchronously, "await"), (lambda _: time.sleep(0.1), None)]
    for step, name in [*steps, (is_slow_asynchronously, None)]:
        flow.source(ice.io.Items(range(1000))).map(step, name=name).sink(ice.io.Jsonl("/dev/null"))
    flow.source(ice.io.Items(never_gives_anything())).sink(ice.io.Jsonl("/dev/null"))
    with pytest.raises(ice.FlowError, match="timeout"):
        run_locally(flow.compile(), timeout=5, on_report=reports.append)
    messages = {problem["step"]: problem["message"] for problem in reports[0]["problems"]}
    assert messages.keys() == {"map-2", "await"}
    assert f"it is in hangs, at {__file__}:{hangs.__code__.co_firstlineno + 1}" in messages["map-2"]
    assert "it is in hangs_asynchronously" in messages["await"]


def test_a_node_that_is_down_is_disconnected_until_it_is_back():
    world = world_of(chain(Tap(pause=0.5)), APART)
    world.run(3)
    world.crash("b")
    world.run(10)
    assert places(surveyed(world)) == [("disconnected", None, "b"), ("disconnected", "last", "c")]
    world.start("b")
    world.run(5)
    assert surveyed(world)["problems"] == []


def test_a_consumer_that_takes_nothing_of_what_is_ready_is_stalled():
    world = world_of(chain(Tap(pause=0.5)), APART)
    world.run(3)
    [consumer] = world.hosts["c"].node.instances.values()
    for inlet in consumer._loaded.input_gate.inlets.values():
        inlet.reader.close()  # as if its Interests were lost without a Nack
    world.run(25)
    assert places(surveyed(world)) == [("stalled", "last", "c")]


def test_instances_that_no_node_hosts_are_stalled():
    world = daemons(check=False)
    world.crash("b")
    world.run(10)
    [problem] = surveyed(world)["problems"]
    assert problem == {
        "kind": "stalled",
        "step": "double",
        "node": None,
        "message": "no node hosts double/1 and double/2",
    }


@pytest.mark.parametrize(
    ("total", "free", "low"), [(2**40, 2**29, True), (2**40, 2**33, False), (2**26, 2**20, True), (2**26, 2**25, False)]
)
def test_a_disk_is_low_with_less_than_a_tenth_and_less_than_a_gibibyte(monkeypatch, tmp_path, total, free, low):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (total, total - free, free))
    surroundings = HostProblems(0)
    surroundings.look_at_disk(tmp_path)
    assert [condition["kind"] for condition in surroundings.conditions()] == ["disk-low"] * low


def test_a_run_looks_at_the_disk_of_its_state(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (2**40, 2**40, 0 if tmp_path in path.parents else 2**40))
    flow = ice.Flow("low")
    flow.source(ice.io.Items([3])).map(time.sleep).sink(ice.io.Jsonl("/dev/null"))
    assert places(flow.run(state=tmp_path / "state")) == [("disk-low", None, "worker-1")]


def test_a_daemon_that_loses_its_forwarder_says_so_on_its_own_page(tmp_path):
    with Squares(tmp_path, None) as app:
        with forwarder_uri() as uri:
            node = app.node("a", "--actors", "read,square,write", "--http", "127.0.0.1:0", via=uri).says("hosting")
            port = int(node.log.partition("http://127.0.0.1:")[2].partition("/")[0])
            until(lambda: get(port, "/health?strict").status == 200)
        until(lambda: get(port, "/health?strict").status == 503)
        assert places(json.loads(get(port, "/health").text)) == [("disconnected", None, "a")]


def test_health_keeps_its_code_unless_it_is_asked_strictly():
    scene = Scene("read>parse")
    scene.problems = [SKIPPED]
    with serving(scene) as port:
        plain, strict = get(port, "/health"), get(port, "/health?strict")
    assert (plain.status, strict.status) == (200, 503)
    assert json.loads(plain.text)["problems"] == json.loads(strict.text)["problems"] == [SKIPPED]


def test_no_verdict_looks_healthy_beside_a_problem():
    keeping_up, done, slow = Scene("read>parse"), Scene("read>parse"), slow_chain()
    done.set("read", done=True).set("parse", done=True)
    for scene, cause in ((keeping_up, "problem"), (done, "done"), (slow, "cpu")):
        scene.problems = [SKIPPED]
        diagnosis = scene.snapshot().diagnosis
        assert diagnosis.cause == cause
        assert diagnosis.sentence.endswith(f"has a problem in step 'parse' on node a: {SKIPPED['message']}.")


def test_top_and_the_metrics_list_each_problem():
    scene = Scene("read>parse")
    scene.problems = [SKIPPED, {"kind": "disk-low", "step": None, "node": "a", "message": "only \x1b[2J 1 MiB"}]
    head, body = frame_of(scene.snapshot())
    assert "running with 2 problems" in head[0].text
    assert [line.text for line in body[1:3]] == [
        f"skipped: step 'parse' on node a: {SKIPPED['message']}",
        "disk-low: node a: only \\x1b[2J 1 MiB",
    ]
    families = {f.name: f.samples for f in text_string_to_metric_families(metrics_of(scene.snapshot()).decode())}
    counts = {sample.labels["kind"]: sample.value for sample in families["iceflow_problems"]}
    assert (counts["skipped"], counts["disk-low"], counts["stalled"]) == (1, 1, 0)
    assert [(s.labels["step"], s.labels["node"]) for s in families["iceflow_problem"]] == [("parse", "a"), ("", "a")]


@pytest.mark.parametrize(
    "forged", [{"problems": "many"}, {"problems": [{"kind": 1}]}, {"losses": [["skipped", "work", "3", ""]]}]
)
def test_a_status_with_malformed_problems_is_no_answer(forged):
    world = world_of(chain(Tap(pause=0.5)), APART)
    world.run(3)
    [instance] = world.hosts["b"].node.instances.values()
    status = instance.status
    instance.status = lambda: status() | forged
    report = surveyed(world)
    assert places(report) == [("disconnected", None, "b")] and report["nodes"]["a"]["drops"]["malformed"]
