"""`iceflow get` for each kind of step, and through rescales and faults, in simulation."""

import math
import operator
from dataclasses import dataclass
from datetime import date
from random import Random

import pytest

import iceflow as ice
from iceflow.runtime.actors.inspected import NO_STATE
from iceflow.runtime.rescale.handover import Handover
from tests.sim.faults import Faults
from tests.sim.world import Collect, Listed, World, draw_setting


class Inspected:
    """A flow from an endless list to the step `it`, which `make(records, options)` adds."""

    def __init__(self, make, records=(), *, seed=0, instances=2, dimensions=None, options=None, **world):
        flow, self.source = ice.Flow("inspected", dimensions), Listed(list(records), endless=True, batch=64)
        made = make(flow.source(self.source, name="read", **options or {}), {"name": "it", "instances": instances})
        made.sink(Collect(), name="out")
        self.world = World(flow, seed, **{"nodes": 2} | world)
        self.world.run(1)

    def get(self, key, step="it"):
        return self.world.outcome_of(self.world.get(step, key))

    def finish(self):
        self.source.end()
        return [record for _, record in self.world.finish()["out"]]


def keep(pairs, options, **more):
    return pairs.stateful(lambda _, value: (value, []), **options, **more)


def count(pairs, options):
    return pairs.stateful(lambda n, _: (n + 1, [n + 1]), 0, **options)


@dataclass(frozen=True)
class Room:
    floor: int
    name: str


KEYS = [
    *((key, key) for key in ("a", "17", 17, -2.5, None, "", "é\udc80")),
    (("a", (1, None)), ["a", [1, None]]),
    (date(2030, 1, 31), "2030-01-31"),
    (("b", date(2030, 1, 31)), ["b", "2030-01-31"]),
    (b"raw", "raw"),
    (Room(2, "lab"), {"floor": 2, "name": "lab"}),
]


@pytest.mark.parametrize("keys", [False, True])
def test_a_key_of_any_type_is_found_by_its_json(keys):
    run = Inspected(keep, [(key, at) for at, (key, _) in enumerate(KEYS)], instances=3, keys=keys)
    assert [run.get(written) for _, written in KEYS] == list(range(len(KEYS)))
    assert [run.get(missing) for missing in ("b", 18, ["a"], {"floor": 3}, [{}])] == [NO_STATE] * 5


def assign(ctx, value):
    ctx.state = value
    ctx.set_timer(ctx.time + 1000, clock="wall")


@pytest.mark.parametrize(
    "make",
    [keep, lambda p, o: keep(p, o, ttl=100), lambda p, o: p.process(assign, lambda *_: None, 0, ttl=100, **o)],
)
def test_stateful_and_process_show_exactly_the_state(make):
    states = {"none": None, "list": [1, {"x": 2}], "set": {2, 1}, "room": Room(1, "a"), "nan": math.nan}
    run = Inspected(make, states.items())
    shown = [None, [1, {"x": 2}], [1, 2], {"floor": 1, "name": "a"}, "NaN", NO_STATE]
    assert [run.get(key) for key in (*states, "missing")] == shown


def test_a_state_that_has_expired_is_gone():
    run = Inspected(lambda pairs, options: keep(pairs, options, ttl=3), [("a", 1)])
    assert run.get("a") == 1
    run.world.run(3)
    assert run.get("a") is NO_STATE


def timed(records):
    """Take `(key, time, value)`, and keep all windows open."""
    return records.with_time(lambda row: row[1], lateness=10**6).map(lambda row: (row[0], row[2]))


def events(count=300):
    random = Random(1)
    return [(random.choice("abc"), random.randrange(0, 2000, 5), n) for n in range(count)]


def appended(values, value):
    values.append(value)
    return values


WINDOWS = [ice.Fixed(500), ice.Sliding(600, 200), ice.Sessions(40)]
RESULTS = {
    "reduce": lambda windowed, options: windowed.reduce(operator.add, **options),
    "fold": lambda windowed, options: windowed.fold([], appended, operator.iadd, **options),
    "gather": lambda windowed, options: windowed.gather(**options),
}


@pytest.mark.parametrize("window", WINDOWS, ids=repr)
@pytest.mark.parametrize("result", RESULTS)
def test_a_window_step_shows_what_its_open_windows_would_give_and_is_not_disturbed(window, result):
    run = Inspected(lambda rows, options: RESULTS[result](timed(rows).window(window), options), events())
    shown = run.get("a")
    assert (run.get("a"), run.get("z")) == (shown, NO_STATE)
    final = [{"start": start, "end": end, "value": value} for (key, (start, end)), value in run.finish() if key == "a"]
    assert len(final) > 3 and shown == final


@pytest.mark.parametrize("window", [*WINDOWS, None], ids=repr)
@pytest.mark.parametrize("columns", [["key"], ["key", "odd"]])
def test_an_aggregate_shows_its_result_rows(window, columns):
    def aggregate(rows, options):
        rows = rows.map(lambda row: {"key": row[0], "time": row[1], "value": row[2], "odd": row[2] % 2})
        grouped = (
            rows.with_time("time", lateness=10**6).group_by(*columns).window(window)
            if window
            else rows.group_by(*columns)
        )
        return grouped.aggregate(n=ice.agg.count(), mean=ice.agg.mean("value"), **options)

    run = Inspected(aggregate, events(), options={} if window else {"epoch": lambda row: 0})
    shown = run.get("a" if len(columns) == 1 else ["a", 1])
    final = [row for row in run.finish() if row["key"] == "a" and row.get("odd", 1)]
    assert final and shown == (final if window else [{"epoch": 0, "value": final[0]}])


def sides(pairs):
    return pairs.filter(lambda pair: pair[1] % 2), pairs.filter(lambda pair: not pair[1] % 2)


def joined(how, *, at_times=False):
    def make(rows, options):
        odd, even = sides(timed(rows) if at_times else rows.map(lambda row: (row[0], row[2])))
        return how(odd, even, options)

    return make


def untimed(how):
    return lambda rows, options: how(rows.map(lambda row: (row[0], row[2])), options)


BOTH = {"left": [1, 3], "right": [2]}
IN_EPOCH_7 = {
    "keyed_reduce": (untimed(lambda pairs, o: pairs.keyed_reduce(operator.add, **o)), 6),
    "keyed_gather": (untimed(lambda pairs, o: pairs.keyed_gather(**o)), [1, 2, 3]),
    "spilled keyed_gather": (untimed(lambda pairs, o: pairs.keyed_gather(memory_bytes=64, **o)), [1, 2, 3]),
    "join": (joined(lambda a, b, o: a.join(b, **o)), BOTH),
}
ROWS = [("a", 10, 1), ("a", 11, 2), ("b", 12, 5), ("a", 13, 3)]


@pytest.mark.parametrize("step", IN_EPOCH_7)
def test_a_step_that_works_tag_by_tag_shows_each_open_tag(step):
    make, value = IN_EPOCH_7[step]
    run = Inspected(make, [("a", 0, 9), *ROWS], options={"epoch": lambda row: 7 if row[1] else 6})
    assert (run.get("a"), run.get("z")) == ([{"epoch": 7, "value": value}], NO_STATE)


ACROSS_EPOCHS = {
    "unlimited join": (joined(lambda a, b, o: a.join(b, within=math.inf, **o)), BOTH),
    "interval join": (
        joined(lambda a, b, o: a.join(b, within=5, **o), at_times=True),
        {"left": [{"time": 10, "value": 1}, {"time": 13, "value": 3}], "right": [{"time": 11, "value": 2}]},
    ),
    "window join": (
        joined(lambda a, b, o: a.window(ice.Fixed(60)).join(b, **o), at_times=True),
        [{"start": 0, "end": 60, "value": BOTH}],
    ),
    "lookup": (untimed(lambda pairs, o: pairs.lookup(pairs.flow.source(Listed([("a", 4), ("a", 5)])), **o)), 5),
    "count": (untimed(lambda pairs, o: pairs.window(ice.Count(2)).gather(**o)), [{"start": 2, "end": 3, "value": [3]}]),
}


@pytest.mark.parametrize("step", ACROSS_EPOCHS)
def test_a_step_that_spans_epochs_shows_what_it_keeps(step):
    make, shown = ACROSS_EPOCHS[step]
    run = Inspected(make, ROWS)
    assert (run.get("a"), run.get("z")) == (shown, NO_STATE)


@pytest.mark.parametrize("dimensions", [None, {"site": "north"}])
def test_an_as_of_join_shows_its_latest_right_value_for_each_scope(dimensions):
    def as_of(rows, options):
        odd, even = sides(rows.with_time(lambda row: row[1]).map(lambda row: (row[0], row[2])))
        return even.join_asof(odd, **options)

    run = Inspected(as_of, [*ROWS, ("b", 99, 0)], dimensions=dimensions)
    assert run.get("a") == ([{"dimensions": dimensions, "value": 3}] if dimensions else 3)


class Hoard(ice.Actor):
    def on_recv(self, port, records, tag):
        for key, value in records:
            self.state.by_key("last")[key] = value
            self.state.as_list("all", key=key).append(value)
            self.state.as_set("seen", key=key, tag=tag).add(value)
            self.state.by_subkey("parity")[key, value % 2] = value
            self.state.as_rows("rows").append((key, value))


def test_an_actor_shows_each_of_its_containers():
    run = Inspected(
        lambda pairs, options: pairs.keyed_partition().apply(Hoard(), **options), [("a", 1), ("a", 2)], instances=1
    )
    assert run.get("a") == {
        "all": [1, 2],
        "last": 2,
        "parity": {"0": 2, "1": 1},
        "rows": [["a", 1], ["a", 2]],
        "seen": [{"epoch": 0, "value": [1, 2]}],
    }


class Last(ice.Actor):
    def __init__(self, keyed=True):
        self._keyed = keyed

    def on_recv(self, port, records, tag):
        (self.state.by_key if self._keyed else self.state.as_dict)("last").update(records)


class Fickle(Last):
    def before_commit(self):
        self.state.by_key("last")["a"] = "committed"

    def after_commit(self):
        self.state.by_key("last")["a"] = "never committed"


def test_what_an_actor_changes_after_its_last_commit_is_not_shown():
    run = Inspected(lambda pairs, options: pairs.keyed_partition().apply(Fickle(), **options), [("a", 1)], instances=1)
    assert run.get("a") == {"last": "committed"}


def test_a_key_that_several_instances_have_is_shown_for_each():
    run = Inspected(lambda pairs, options: pairs.broadcast().apply(Last(), **options), [("a", 1)])
    assert run.get("a") == {1: {"last": 1}, 2: {"last": 1}}


@pytest.mark.parametrize(
    ("make", "step", "message"),
    [
        (keep, "read", "step 'read' keeps no state by key; `iceflow get` reads steps such as stateful"),
        (lambda pairs, o: pairs.map(str, **o), "it", "step 'it' keeps no state by key"),
        (lambda pairs, o: pairs.distinct(within=5, **o), "it", "step 'it' keeps no state that can be shown by key"),
        (lambda pairs, o: pairs.apply(Last(keyed=False), **o), "it", "step 'it' has kept no state by key"),
    ],
)
def test_a_step_without_keyed_state_is_refused(make, step, message):
    refusal = Inspected(make, [("a", 1)]).get("a", step)
    assert type(refusal) is ice.ConfigError and message in str(refusal)


def test_a_large_state_arrives_whole_and_a_larger_one_is_refused():
    run = Inspected(lambda pairs, o: pairs.stateful(lambda _, n: ("x" * n, []), **o), [("a", 300_000), ("b", 2**22)])
    assert run.get("a") == "x" * 300_000
    assert str(run.get("b")) == "step 'it': the state of that key takes more than 4 MiB, which is the limit"
    with pytest.raises(ice.ConfigError, match="at most 3,000 can be asked for"):
        run.get("k" * 3000)


def test_a_function_that_fails_on_the_copy_fails_only_the_question():
    def windows(rows, options):
        return timed(rows).window(ice.Sliding(20, 10)).fold(0, operator.add, lambda a, b: 1 // 0, **options)

    run = Inspected(windows, [("a", 1, 1), ("a", 11, 1)])
    assert "raised ZeroDivisionError" in str(run.get("a")) and not run.world.errors


def test_no_packet_shows_the_key_or_its_state():
    run, frames = Inspected(keep, [("a-readable-key", "a-readable-state")], keys=True), []
    run.world.admin_access()
    for link in run.world.net.links:
        link.set(hook=lambda frame, sender: frames.append(bytes(frame)) or frame)
    assert run.get("a-readable-key") == "a-readable-state"
    assert any(b"inquiry" in frame for frame in frames) and not any(b"readable" in frame for frame in frames)


def test_only_the_owner_must_be_up_to_find_a_key_and_all_to_rule_one_out():
    run = Inspected(count, [(key, None) for key in range(8)], nodes={"a": ["read", "it/1", "out"], "b": ["it/2"]})
    run.world.crash("b")
    outcomes = [run.world.get("it", key) for key in range(9)]
    run.world.run(10)
    assert 0 < sum(outcome == [1] for outcome in outcomes) < 8 and outcomes[8] == []
    run.world.start("b")
    assert [*map(run.world.outcome_of, outcomes)] == [1] * 8 + [NO_STATE]


def test_a_state_is_shown_only_once_its_commit_is_durable(monkeypatch):
    monkeypatch.setattr("iceflow.runtime.input_gate._TURN_RECORDS", 1)  # so that turns run ahead of the flushes
    run = Inspected(count, instances=1, nodes={"a": ["read", "out"], "b": ["it"]}, flush_seconds=0.001)
    world = run.world
    world.job_seconds, world.flush_duration = 0.003, lambda instance: 0.05 * (instance.actor == "it")
    for step in range(1000):
        world.clock.call_later(step / 1000, lambda: run.source.append(*[("a", None)] * 64))
    world.run(0.3)
    for _ in range(20):
        shown = run.get("a")
        assert world.hosts["b"].node.instances["it", 1].checkpoint.records_in >= shown > 0


@pytest.mark.parametrize("seed", range(6))
def test_through_rescales_drains_and_faults_a_key_is_never_lost_partial_or_older(seed, monkeypatch):
    monkeypatch.setattr("iceflow.state.moves._KEYS_AT_ONCE", 2)
    give = Handover.give  # so that each turn gives away only one part of a few keys' state
    monkeypatch.setattr(Handover, "give", lambda self, rescale, deadline: give(self, rescale, -math.inf))
    random, keys = Random(seed), [*range(12), "2030-01-31"]

    def gathering(rows, options):
        return timed(rows).window(ice.Sessions(5)).gather(**options)

    def feed(round):
        run.source.append(*((date.fromisoformat(key) if type(key) is str else key, 10 * round, round) for key in keys))

    setting = draw_setting(random) | {"enrolled": True, "nodes": 3}
    run = Inspected(gathering, seed=seed, **setting)
    world, rounds_seen = run.world, dict.fromkeys(keys, 1)
    world.job_seconds = 0.003
    feed(0)
    world.run(3)
    faults = Faults(world)
    for round, change in enumerate([("scale", "it", 4), ("drain", "n2"), ("scale", "it", 1), ("scale", "it", 3)], 1):
        feed(round)
        changed = world.request(*change)
        for _ in range(40):
            some = random.sample(keys, 3)
            for key, outcome in zip(some, [world.get("it", key) for key in some], strict=True):
                values = [window["value"] for window in world.outcome_of(outcome)]
                assert values == [[n] for n in range(max(len(values), rounds_seen[key]))]
                rounds_seen[key] = len(values)
            if changed:
                break
        world.outcome_of(changed)
        assert run.get("missing") is NO_STATE
    faults.heal()
    assert len(run.finish()) == 5 * len(keys)
