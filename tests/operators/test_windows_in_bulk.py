"""Windows that close together: they go in portions, which a crash or a rescale may come between."""

from random import Random

import pytest

import iceflow as ice
from iceflow.operators.windows import actors
from iceflow.operators.windows.open_windows import base, fixed, sessions
from iceflow.runtime.turn import firing
from iceflow.state.log import PREFIX
from tests.operators import test_windows as references
from tests.operators.stream_rig import epoch_of, run_streams, stream, time_of
from tests.sim.world import Collect, Listed, World

WINDOWS = {
    "fixed": ice.Fixed(7, offset=3),
    "sliding": ice.Sliding(20, 3),
    "sessions": ice.Sessions(4),
}


@pytest.fixture
def two_windows_a_turn(monkeypatch):
    for module in (base, fixed, sessions):
        monkeypatch.setattr(module, "CLOSED_AT_ONCE", 2)
    monkeypatch.setattr(fixed, "_MOVED_AT_ONCE", 2)
    monkeypatch.setattr(firing, "_TURN_SECONDS", -1)


def expected(shape, records):
    if shape == "sessions":
        return references.sessions(records, 4)
    return references.reference(records, references.SHAPES[shape][1])[0]


@pytest.mark.usefixtures("two_windows_a_turn")
@pytest.mark.parametrize("shape", WINDOWS)
@pytest.mark.parametrize("how", ["reduce", "gather"])
def test_closing_goes_on_exactly_after_a_crash_in_the_middle(shape, how):
    records, flow = stream(5, 120), ice.Flow("portions")
    pairs = flow.source(Listed(records, batch=120), epoch_of).with_time(time_of)
    references.listed(pairs, WINDOWS[shape], how, name="step", instances=1).sink(sink := Collect(), name="out")
    world, crashes = World(flow, nodes=1, flush_seconds=0.01), 0
    while len(sink.records) < len(expected(shape, records)) - 12:
        seen = len(sink.records)
        world.run_until(lambda: len(sink.records) > seen)  # noqa: B023
        world.restart(world.host_of("step/1").name)
        crashes += 1
    world.finish()
    references.assert_results(sink, expected(shape, records))
    assert crashes > 2
    assert not list(world.disks["step", 1].scan(PREFIX))


@pytest.mark.usefixtures("two_windows_a_turn")
@pytest.mark.parametrize("shape", WINDOWS)
def test_windows_of_complete_epochs_move_in_pieces_and_keep_their_epochs_open(shape):
    records = stream(6)

    def build(pairs):
        return pairs.window(WINDOWS[shape]).gather(name="step", instances=2)

    references.assert_results(run_streams(build, [records], 6, lateness=80, epoch=epoch_of), expected(shape, records))


def spoil(result):
    for value in result[1]:
        value.append(object())
    return result[0]


@pytest.mark.usefixtures("two_windows_a_turn")
def test_a_later_step_may_change_gathered_values_while_their_window_is_closing():
    flow = ice.Flow("spoilt")
    pairs = flow.source(Listed([(n, [n]) for n in range(9)] + [(0, [10])], batch=10)).with_time(
        lambda pair: pair[1][0], 0
    )
    pairs.window(ice.Fixed(10)).gather().map(spoil).sink(sink := Collect(), name="out")
    World(flow, nodes=1).finish()
    assert sorted(sink.records) == sorted([(n, (0, 10)) for n in range(9)] + [(0, (10, 20))])


def test_a_callback_stops_early_when_its_windows_are_large(monkeypatch):
    sizes, send_batch = [], actors.WindowGather.send_batch

    def counting(actor, port, batch):
        sizes.append(sum(len(values) for _, values in batch.rows))
        send_batch(actor, port, batch)

    monkeypatch.setattr(actors.WindowGather, "send_batch", counting)
    flow = ice.Flow("large")
    pairs = flow.source(Listed([("k", n) for n in range(1000)], batch=1000)).with_time(lambda _: 0)
    pairs.window(ice.Sliding(200, 1)).gather().map(lambda result: len(result[1])).sink(sink := Collect(), name="out")
    World(flow, nodes=1).finish()
    assert sink.records == [1000] * 200
    assert max(sizes) <= 3000


@pytest.mark.parametrize("seed", range(3))
def test_sparse_sliding_windows_share_a_total_only_until_a_pane_enters_or_leaves(seed):
    random = Random(seed)
    records = [(random.randrange(3), (time + random.randint(0, 8), "")) for time in range(0, 300, 9)]

    def build(pairs):
        return pairs.map(lambda pair: (pair[0], 1)).window(ice.Sliding(40, 1)).reduce(int.__add__, name="step")

    windows, _ = references.reference(records, lambda time: [(at, at + 40) for at in range(time - 39, time + 1)])
    results = run_streams(build, [records], seed).records
    assert sorted(results) == sorted((window, len(values)) for window, values in windows.items())


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("how", ["reduce", "fold", "gather"])
def test_sessions_of_shuffled_records_survive_crashes_and_rescales(seed, how, monkeypatch):
    monkeypatch.setattr(sessions, "_SHORTEST_RUN", 1)
    monkeypatch.setattr(sessions, "_LONGEST_BLOCK", 4)
    records = stream(seed, 300)
    records.sort(key=lambda record: time_of(record) + Random(repr(record)).randrange(150))
    records = [(key, (time, f"a{max(n - 200, 0)}")) for n, (key, (time, _)) in enumerate(records)]  # most in epoch 0

    def build(pairs):
        return references.listed(pairs, WINDOWS["sessions"], how, name="step", instances=2)

    run = run_streams(build, [records], seed, lateness=150, epoch=epoch_of)
    references.assert_results(run, expected("sessions", records))
