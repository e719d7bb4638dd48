"""`iceflow.testing`, as a user meets it."""

import asyncio
import operator
import re
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest

import iceflow as ice
from iceflow.testing import ListSink, ListSource, Simulation, VirtualClock


def simulation(source, wire=lambda tset: tset, sink=None, clock=None, **options):
    flow, sink = ice.Flow("test"), sink or ListSink()
    wire(flow.source(source, name="read", **options)).sink(sink, name="write")
    return Simulation(flow, clock), sink


def counted(words):
    return words.map(lambda word: (word, 1), instances=2).keyed_reduce(operator.add)


class Tally(ice.Actor):
    """Counts records both durably and in an attribute."""

    def __init__(self, log):
        self.note, self.forgotten = log.append, 0

    def on_recv(self, port, records, tag):
        kept = self.state.as_list("kept")
        kept.extend(records)
        self.forgotten += len(records)
        self.send_by("out", [(len(kept), self.forgotten)], tag)

    def on_stop(self):
        self.note("stopped")


def test_the_manual_runs():
    examples = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/testing.md").read_text(), re.S)
    assert examples
    for example in examples:
        exec(example, {})


def test_it_is_loaded_on_first_use():
    code = "import sys, iceflow as ice; assert 'iceflow.testing' not in sys.modules; ice.testing.Simulation"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_bounded_flow_gives_its_report_without_threads_sockets_or_sleep(monkeypatch):
    for module, name in [(threading.Thread, "start"), (socket, "socket"), (time, "sleep")]:
        monkeypatch.delattr(module, name)
    run, sink = simulation(ListSource("abracadabra"), counted, instances=3, prefetch=False)
    report = run.finish()
    assert dict(sink.records) == {"a": 5, "b": 2, "r": 2, "c": 1, "d": 1}
    assert report["done"] and [row["records_out"] for row in report["actors"]["write"]["instances"]] == [0]
    assert run.finish() == report == run.report()


def test_advance_takes_exactly_its_time_also_once_the_flow_is_done():
    run, sink = simulation(ListSource([1]))
    run.advance(5)
    run.restart(down=2)
    run.advance(3)
    assert run.clock.now() == pytest.approx(10) and sink.records == [1] and run.report()["done"]


def test_a_timed_epoch_closes_on_time_however_long_the_source_was_idle():
    source = ListSource(endless=True)
    run, sink = simulation(source, counted, epoch=0.3)
    run.advance(60.05)
    source.append("a", "a")
    run.advance(0.2)
    assert sink.rows == []
    run.advance(0.1)
    assert [(tag.epoch, record) for tag, record in sink.rows] == [(200, ("a", 2))]


def test_an_idle_source_is_polled_about_once_a_second():
    polls = []

    class Watched(ListSource):
        def read(self):
            polls.append(self)
            return super().read()

    source = Watched(endless=True)
    run, sink = simulation(source, epoch=60)
    run.clock.call_later(300.5, lambda: source.append("late"))
    run.advance(600)
    assert 600 < len(polls) < 900 and [(tag.epoch, record) for tag, record in sink.rows] == [(5, "late")]


def test_a_source_that_always_has_records_does_not_stop_time():
    class Ones(ice.io.Source):
        def read(self):
            return [1]

    run, sink = simulation(Ones())
    run.advance(0.01)
    assert sink.records


def test_a_restart_keeps_state_and_nothing_else():
    source, log = ListSource([1, 2], endless=True), []
    run, sink = simulation(source, lambda tset: tset.apply(Tally(log)))
    with run:
        run.advance(1)
        run.restart(down=5)
        source.append(3)
        run.advance(1)
        assert sink.records == [(2, 2), (3, 1)] and source.acknowledged == 3 and log == []
    assert log == ["stopped"]
    with pytest.raises(ice.ConfigError, match="has been closed"):
        run.advance(1)


def test_restarts_at_any_moment_lose_and_repeat_nothing():
    run, sink = simulation(ListSource([n % 7 for n in range(210)], batch=3), counted)
    restarts = 0
    while not run.report()["done"]:
        run.restart()
        run.advance(restarts * 0.00007)
        restarts += 1
    assert sorted(sink.records) == [(n, 30) for n in range(7)] and restarts > 10


def test_files_are_read_and_written_once_across_restarts(tmp_path):
    lines = [f"line {n} " + "x" * 500 for n in range(6000)]
    (tmp_path / "in.txt").write_text("\n".join(lines))

    async def slowly(batch):
        return await asyncio.sleep(len(batch) / 100, batch)

    simulation(ListSource([1]), lambda tset: tset.map_batch(slowly))[0].finish()  # opens the shared event loop
    descriptors = len(list(Path("/dev/fd").iterdir()))
    source, sink = ice.io.Lines(tmp_path / "in.txt"), ice.io.Lines(tmp_path / "out.txt")
    run, _ = simulation(source, lambda tset: tset.map_batch(slowly), sink)
    for _ in range(2):
        run.advance(1)
        assert not run.report()["done"]
        run.restart()
    run.finish()
    assert (tmp_path / "out.txt").read_text().splitlines() == lines
    assert len(list(Path("/dev/fd").iterdir())) <= descriptors


def test_a_missing_file_is_refused_at_once(tmp_path):
    with pytest.raises(ice.ConfigError, match=r"'read'.*absent\.txt"):
        simulation(ice.io.Lines(tmp_path / "absent.txt"))


def test_a_failure_names_the_step_and_keeps_the_users_traceback():
    def divide(n):
        return 1 // n

    run, _ = simulation(ListSource([1, 0]), lambda tset: tset.map(divide, name="divide"))
    for call in (run.finish, lambda: run.advance(1), run.restart):
        with pytest.raises(ice.FlowError, match=r"'divide'.*ZeroDivisionError") as raised:
            call()
        assert traceback.extract_tb(raised.value.__cause__.__traceback__)[-1].line == "return 1 // n"


def test_finish_does_not_wait_for_a_list_that_has_not_ended():
    source = ListSource([1], endless=True)
    run, sink = simulation(source)
    with pytest.raises(ice.FlowError, match=r"source 'read' is endless; call its end\(\)"):
        run.finish()
    source.end()
    assert run.finish()["done"] and sink.records == [1]


def test_finish_says_what_it_is_waiting_for_and_can_be_called_again():
    run, sink = simulation(ListSource([1], pause=100))
    with pytest.raises(ice.FlowError, match=r"after 10 s.*read/1 has not ended; write/1 waits for read/1.*`timeout`"):
        run.finish(timeout=10)
    assert run.finish()["done"] and sink.records == [1]


def test_finish_gives_up_on_a_loop_that_never_ends():
    run, _ = simulation(ListSource([1]), lambda tset: tset.iterate(lambda _, again: (again.map(abs), again)))
    with pytest.raises(ice.FlowError, match=r"not done after 300 turns.*`turns`"):
        run.finish(turns=300)


async def test_sleeps_take_virtual_time_even_in_an_async_test():
    async def slow(n):
        await asyncio.gather(asyncio.sleep(20), asyncio.sleep(100))
        return n

    loop = asyncio.get_running_loop()
    run, sink = simulation(ListSource([1]), lambda tset: tset.map(slow))
    run.advance(99)
    assert sink.records == []
    run.advance(2)
    assert sink.records == [1] and asyncio.get_running_loop() is loop


@pytest.mark.parametrize("wait", [lambda: asyncio.Event().wait(), lambda: asyncio.sleep(float("inf"))])
def test_a_wait_that_virtual_time_cannot_end_is_an_error(wait):
    async def stuck(n):
        await wait()

    run, _ = simulation(ListSource([1]), lambda tset: tset.map(stuck, name="stuck"))
    with pytest.raises(ice.FlowError, match=r"'stuck'.*virtual time never brings"):
        run.finish()


def test_the_system_clock_can_be_stepped():
    clock, source = VirtualClock(wall=1000), ListSource([1], endless=True)
    run, sink = simulation(source, lambda tset: tset.map(lambda _: round(clock.wall())), clock=clock)
    run.advance(10)
    clock.step_wall(-500)
    source.append(2)
    run.advance(1)
    assert sink.records == [1000, 510] and clock.now() == 11


def test_a_list_sink_refuses_to_lose_records_in_a_worker_process():
    flow = ice.Flow("forked")
    flow.source(ListSource([1])).sink(ListSink())
    with pytest.raises(ice.FlowError, match="cannot be filled from a worker process"):
        flow.run(timeout=60)


def one_sink_twice():
    flow, sink = ice.Flow("twice"), ListSink()
    for name in "ab":
        flow.source(ListSource([1])).sink(sink, name=name)
    return Simulation(flow)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: Simulation(simulation), "takes an ice.Flow, not function"),
        (one_sink_twice, "sinks 'a' and 'b' share one ListSink"),
        (lambda: ListSource(3), "takes a list"),
        (lambda: ListSource([], batch=0), "`batch` is a number of records"),
        (lambda: ListSink(pause=-1), "`pause` is a number of seconds"),
        (lambda: ListSource([]).append(1), "make it with endless=True"),
        (lambda: simulation(ListSource())[0].advance(-1), "0 or more, not -1"),
    ],
)
def test_mistakes_are_explained(mistake, words):
    with pytest.raises(ice.IceFlowError, match=words):
        mistake()
