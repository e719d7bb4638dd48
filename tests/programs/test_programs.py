"""Worker programs, in simulation with faults and in real processes."""

import gc
import operator
import random
import subprocess
import sys
from collections import Counter

import pytest

import iceflow as ice
from tests.sim.world import Collect, Listed, World, simulate

WORKERS = pytest.mark.parametrize("workers", [1, 2, 3])


def run(main, workers, seed=0, **options):
    """What `main(flow, out)` writes to the sink `out`."""
    out = Collect()
    program = ice.program(lambda flow: main(flow, out))
    program.name = "test"
    simulate(lambda: program.compile(workers), seed, nodes=workers, **options)
    return sorted(out.records)


@WORKERS
@pytest.mark.parametrize("seed", range(3))
def test_a_loop_of_map_all_reduce_and_cache_equals_plain_python(workers, seed):
    def main(flow, out):
        points = flow.source(Listed(range(20))).map(float, instances=flow.workers).cache()
        center = flow.source(Listed([100.0])).cache()
        for _ in range(4):
            pulls = points.map(lambda p, center: (p - center[0]) / 64, inputs={"center": center}, name="pull")
            moved = pulls.all_reduce(operator.add).map(lambda pull, center: center[0] + pull, inputs={"center": center})
            center = moved.cache()
        center.sink(out)

    center = 100.0
    for _ in range(4):
        center += sum((p - center) / 64 for p in range(20))
    assert run(main, workers, seed) == [center] * workers


@WORKERS
@pytest.mark.parametrize("seed", range(3))
def test_an_action_gives_one_result_however_often_its_steps_and_main_run(workers, seed):
    def main(flow, out):
        drawn = flow.source(Listed(range(30))).map(lambda n: (n % 4, random.random()), instances=flow.workers).cache()
        seen = sorted(drawn.collect())
        again = sorted(drawn.keyed_gather().flat_map(lambda group: [(group[0], x) for x in group[1]]).collect())
        mine = (flow.worker, flow.workers, len(seen), seen == again, seen[0])
        flow.source(Listed([mine] * flow.workers), instances=flow.workers).sink(out)

    rows = run(main, workers, seed)
    assert rows == [(worker, workers, 30, True, rows[0][-1]) for worker in range(workers)]


@WORKERS
@pytest.mark.parametrize("seed", range(3))
def test_an_action_may_hold_loops_joins_epochs_actors_and_more_instances_than_workers(workers, seed):
    class Twice(ice.Actor):
        async def on_recv(self, port, records, tag):
            self.send_by("out", records * 2, tag)

    def main(flow, out):
        steps = flow.source(Listed([("k", 1), ("k", 2)]), epoch=lambda pair: pair[1]).map(tuple, instances=5).cache()

        def body(loop, pairs):
            added = pairs.join(loop.enter(steps)).map(lambda match: (match[0], sum(match[1])))
            return added.apply(Twice(), instances=2).keyed_reduce(operator.add)

        steps.iterate(body, 3).sink(out)

    assert run(main, workers, seed) == [("k", 22), ("k", 44)]


def test_main_can_decide_by_what_it_has_collected():
    def main(flow, out):
        numbers, rounds = flow.source(Listed([3, 40])).map(int, instances=2).cache(), 0
        while numbers.reduce(max).collect() != [0]:
            numbers, rounds = numbers.map(lambda n: n // 2).cache(), rounds + 1
        flow.source(Listed([rounds])).sink(out)

    assert run(main, 2) == [6]


def test_cached_data_stays_on_its_worker_and_old_rounds_are_freed():
    sizes = {}

    @ice.program(name="test")
    def main(flow):
        blobs = flow.source(Listed(range(2)), instances=2).map(lambda n: random.randbytes(100_000)).cache()
        size = blobs.map(len).cache()
        for number in range(30):
            blobs = blobs.map(lambda blob: blob[::-1]).cache()
            size = blobs.map(lambda blob, size: len(blob), inputs={"size": size}).all_reduce(max).cache()
            sizes[number] = (
                len(flow._builder.wiring.specs),
                sum(len(row) for d in world.disks.values() for _, row in d.scan(b"")),
            )

    world = World(main.compile(2), nodes=2)
    gc.disable()  # a node collects cycles only rarely
    try:
        world.finish()
    finally:
        gc.enable()
    assert sizes[29][0] == sizes[5][0]
    assert max(size for _, size in sizes.values()) < 6 * 200_000
    assert sum(sum(link.bytes.values()) for link in world.net.links) < 400_000  # the blobs would be 6 MB


@pytest.mark.parametrize(
    "deviate",
    [
        lambda numbers, worker: (numbers.map(abs) if worker else numbers).collect(),
        lambda numbers, worker: worker and numbers.collect(),
        lambda numbers, worker: worker or numbers.collect(),
        lambda numbers, worker: worker and numbers.cache(),
    ],
)
def test_workers_that_call_different_actions_fail_rather_than_hang(deviate):
    def main(flow, out):
        deviate(flow.source(Listed([1, 2]), instances=2), flow.worker)

    with pytest.raises(ice.FlowError, match="have called different actions"):
        run(main, 2, faults=False)


def test_an_actor_that_no_action_could_run_is_refused():
    class Printer(ice.Actor):
        outputs = ()

    with pytest.raises(ice.FlowError, match="no action would ever run Printer"):
        run(lambda flow, out: flow.actor(Printer()), 1, faults=False)


def test_a_main_that_calls_other_actions_after_a_restart_is_refused():
    lives = Counter()

    @ice.program(name="test")
    def main(flow):
        lives[flow.worker] += 1
        numbers = flow.source(Listed([1], endless=True))
        (numbers if lives[flow.worker] == 1 else numbers.map(abs)).collect()

    world = World(main.compile(1), nodes=1)
    world.run(1)
    world.restart("n1")
    with pytest.raises(ice.FlowError, match="not those that it called before"):
        world.finish()


def test_exceptions_in_main_and_in_steps_reach_the_caller(tmp_path):
    @ice.program
    def main(flow, divisor: int, path: str = __file__):
        flow.source(ice.io.Lines(path)).map(lambda line: 1 / divisor, name="divide").collect()
        raise KeyError("in main")

    with pytest.raises(ice.FlowError, match="'divide'") as failure:
        main.run(workers=2, divisor=0)
    assert isinstance(failure.value.__cause__, ZeroDivisionError)
    with pytest.raises(ice.FlowError, match='raise KeyError\\("in main"\\)'):
        main.run(divisor=1)
    with pytest.raises(ice.ConfigError, match="absent"):
        main.run(workers=2, divisor=1, path=str(tmp_path / "absent"))
    with pytest.raises(ice.GraphError, match="divisor"):
        main.run()


def test_a_file_with_a_program_is_a_target(tmp_path):
    (tmp_path / "job.py").write_text(
        "import operator, iceflow as ice\n"
        "@ice.program\n"
        "def main(flow, up_to: int):\n"
        "    numbers = flow.source(ice.io.Items(range(up_to)), instances=flow.workers)\n"
        "    numbers.all_reduce(operator.add).sink(ice.io.Lines('-'))\n"
    )
    command = [sys.executable, "-m", "iceflow", "run", "job.py", "-p", "up_to=101", "--workers", "3"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout == "5050\n" * 3


def test_a_cached_tset_is_an_input_in_the_body_of_an_iterate_and_outside_it():
    def main(flow, out):
        step = flow.source(Listed([2, 3]), instances=2).cache()

        def add(numbers):
            return numbers.map(lambda n, step: n + sum(step), inputs={"step": step})

        numbers = flow.source(Listed([1, 2]), instances=2)
        for _ in range(2):
            numbers = add(numbers.iterate(lambda loop, inside: add(inside), 2)).cache()
        numbers.sink(out)

    assert run(main, 2) == [31, 32]
