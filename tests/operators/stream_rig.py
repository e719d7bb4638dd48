"""Seeded streams that are out of order, and a run of a flow over them with crashes and rescales.

    @pytest.mark.parametrize(("seed", "instances"), CASES)
    def test_it(seed, instances):
        a, b = stream(seed), stream(seed, side="b")
        run = run_streams(lambda a, b: a.join(b, within=3, name="step", instances=instances), [a, b], seed)
        assert Counter(run.records) == Counter(reference(a, b))

A record is `(key, (time, label))`. Times are whole seconds, so many are equal, and no two labels are.
"""

from random import Random
from typing import NamedTuple

import iceflow as ice
from tests.sim.world import Collect, Listed, World

LATENESS = 8
CASES = [(0, 1), (1, 3), (2, 3)]  # seeds, and the instances to begin with


def stream(seed, count=240, *, keys=10, disorder=LATENESS, side="a"):
    """Return records of which none is more than `disorder` seconds behind an earlier one. Time sometimes jumps."""
    random, now, records = Random(f"stream {side} {seed}"), 0, []
    for number in range(count):
        now += random.choices([0, 1, 15], [70, 28, 2])[0]
        key = min(random.randrange(keys), random.randrange(keys))  # so that some keys are rare
        records.append((key, (now + random.randint(0, disorder), f"{side}{number}")))
    return records


def time_of(record):
    return record[1][0]


def epoch_of(record):
    """An epoch that comes from the data: one for every 25 records of a stream, whatever their times."""
    return int(record[1][1][1:]) // 25


def split_late(records, lateness=LATENESS):
    """Return the records of one stream that are in time, and those that are behind its watermark."""
    in_time, late, watermark = [], [], float("-inf")
    for record in records:
        (late if time_of(record) < watermark else in_time).append(record)
        watermark = max(watermark, time_of(record) - lateness)
    return in_time, late


def by_key(pairs):
    """Return the values of each key, in their order."""
    values = {}
    for key, value in pairs:
        values.setdefault(key, []).append(value)
    return values


class Run(NamedTuple):
    records: list  # of the result, in the order in which the sink got them
    rows: list  # the same, as (tag, record)
    late: list  # the records of the result's `.late`, if that was asked for
    world: World


def run_streams(build, streams, seed, *, step="step", lateness=LATENESS, epoch=None, late=False, faults=True):
    """Feed `build(*tsets)` from endless sources in uneven parts, then end them, and return the `Run`.

    Between the parts, the step named `step` is rescaled and nodes are killed, also during a rescale. With
    `lateness=None` the records get no event times. `epoch` is that of the sources, such as `epoch_of`.
    """
    random, flow = Random(f"rig {seed}"), ice.Flow("streams")
    sources = [Listed([], endless=True, batch=random.choice([1, 7, 50])) for _ in streams]
    inputs = [flow.source(source, epoch, name=f"read-{number}") for number, source in enumerate(sources)]
    result = build(*(inputs if lateness is None else [pairs.with_time(time_of, lateness) for pairs in inputs]))
    sink, late_sink = Collect(), Collect()
    result.sink(sink, name="out")
    if late:
        result.late.sink(late_sink, name="late")
    world = World(flow, seed, nodes=2)
    feed_to_the_end(world, sources, streams, step, random, faults=faults)
    return Run(sink.records, sink.rows, late_sink.records, world)


def feed_to_the_end(world, sources, streams, step, random, *, faults=True):
    """Do the running of `run_streams`, for any world with endless sources."""
    counts = [3, 2, 1] if world.graph.actors[step].instances == 1 else [2, 4, 3]
    parts = [_cut(records, len(counts) + 1, random) for records in streams]
    for count in [*counts, None]:
        for source, source_parts in zip(sources, parts, strict=True):
            source.append(*source_parts.pop(0))
        world.run(random.choice([0.01, 0.05, 0.3]))
        if faults and count is not None:
            _rescale_and_crash(world, step, count, random)
    for source in sources:
        source.end()
    if faults:
        world.run(random.random() / 20)
        world.restart(random.choice(list(world.hosts)))
    world.finish(60)


def _cut(records, count, random):
    cuts = sorted(random.randint(0, len(records)) for _ in range(count - 1))
    return [records[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def _rescale_and_crash(world, step, count, random):
    outcome = world.request("scale", step, count)
    world.run(random.random() / 10)
    world.restart(random.choice(list(world.hosts)))
    world.run_until(lambda: outcome or world.errors)
    if world.errors:
        raise world.errors[0][1]
    assert outcome == [None], outcome
    world.restart(world.host_of(f"{step}/1").name)
