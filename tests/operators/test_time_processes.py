"""Windows in real processes."""

import json
import operator
import os
import signal
from random import Random

import pytest

import iceflow as ice
from tests.operators.timed import draw_events, gathered, pairs_of, reduced, sift

EVENTS = draw_events(Random(1), 300, 0.1, 1.8e9)


def timed(flow, events=EVENTS, splits=1, lateness=None):
    source = flow.source(ice.testing.ListSource(events, batch=50), instances=splits)
    return source.with_time(lambda event: event[2], lateness)


def test_two_workers_give_the_reference_and_the_late_records():
    flow, (rows, late) = ice.Flow("two"), sift(EVENTS, 2, 0.4)
    events = timed(flow, splits=2, lateness=0.4)
    sums = pairs_of(events).window(ice.Sliding(1.3, 0.6)).reduce(operator.add, instances=3)
    results = sums.merge(events.late).collect(workers=2, timeout=120)
    assert sorted(result for result in results if len(result) == 2) == sorted(reduced(rows, "sliding", 1.3, 0.6))
    assert sorted(result for result in results if len(result) == 3) == sorted(late) != []


def test_records_keep_their_times_in_a_cache_that_an_earlier_run_has_filled():
    pairs, (rows, _) = pairs_of(timed(ice.Flow("cached"))).cache(), sift(EVENTS, 1, 1000)
    for size in (5, 20):
        sums = pairs.window(ice.Fixed(size)).reduce(operator.add).collect(timeout=120)
        assert sorted(sums) == sorted(reduced(rows, "fixed", size))


@pytest.mark.parametrize("splits", [1, 2])
def test_windows_in_a_worker_program(tmp_path, splits):
    @ice.program
    def main(flow):
        lists = pairs_of(timed(flow, splits=splits)).window(ice.Sessions(0.7)).gather(instances=flow.workers)
        results = sorted((window, sorted(values)) for window, values in lists.collect())
        (tmp_path / str(flow.worker)).write_text(repr(results))

    main.run(workers=2, timeout=120)
    wanted = repr(sorted(gathered(sift(EVENTS, splits, 1000)[0], "sessions", 0.7)))
    assert [(tmp_path / worker).read_text() for worker in "01"] == [wanted, wanted]


def test_open_sessions_survive_kills_of_every_process(shell):
    job = shell.write(
        "job.py",
        """
        import json, operator, pathlib
        import iceflow as ice

        class Gated(ice.testing.ListSource):
            def read(self):
                return super().read() if self.position() < int(pathlib.Path("gate").read_text()) else []

        def build():
            flow, events = ice.Flow("killed"), json.loads(pathlib.Path("events.json").read_text())
            timed = flow.source(Gated(events, batch=5)).with_time(lambda event: event[2], lateness=0.4)
            timed.late.sink(ice.io.Jsonl("late"))
            pairs = timed.map(operator.itemgetter(1, 0), instances=2)
            pairs.window(ice.Sessions(0.7)).reduce(operator.add).sink(ice.io.Jsonl("out"))
            return flow
        """,
    )
    shell.write("events.json", json.dumps(EVENTS))
    shell.write("gate", "100")
    run = shell.run(job, "--workers", 2, "--state", "state")
    run.until(lambda: shell.read("out"))
    shell.write("next", "200").replace(shell.directory / "gate")
    for child in run.children():
        os.kill(child, signal.SIGKILL)
    written = shell.read("out").count("\n")
    shell.write("next", "250").replace(shell.directory / "gate")
    run.until(lambda: shell.read("out").count("\n") > written)
    run.kill_all()
    shell.write("gate", "1000")
    shell.run(job, "--workers", 2, "--state", "state").finish()
    wanted = json.loads(json.dumps(reduced(sift(EVENTS, 1, 0.4)[0], "sessions", 0.7)))
    assert sorted(map(json.loads, shell.read("out").splitlines())) == sorted(wanted)
