"""Steps that change no record come and go around each kind of step. The results are those of a run without upgrades."""

import math
import operator
import os

import pytest

import iceflow as ice
from tests.operators.upgrading.rig import Run

PARTS = [range(13), range(13, 27), range(27, 40)]  # no part ends with a window or an epoch


def running(total, value):
    return total + value, [total + value]


def on_value(ctx, value):
    ctx.state += value
    ctx.set_timer(ctx.time + 4)


def on_timer(ctx, name):
    return [ctx.state]


class Totals(ice.Actor):
    def on_recv(self, port, records, tag):
        self.state.by_key("totals", tag=tag).fold(records, operator.add)
        self.notify_at(tag)

    def on_notify(self, tag):
        self.send_by("out", list(self.state.by_key("totals", tag=tag).items()), tag)


def table(ends):
    return ends.source("table", [(0, "a"), (1, "b")])


def rows(pairs):
    return pairs.map(lambda pair: {"k": pair[0], "v": pair[1]})


def halves(pairs):
    return pairs.filter(lambda pair: pair[1] % 2), pairs.filter(lambda pair: pair[1] % 2 == 0)


def doubled_sums(loop, pairs):
    return pairs.keyed_reduce(operator.add).map(lambda pair: (pair[0], 2 * pair[1]))


def changes(pairs):
    return ice.Collection(pairs.flat_map(lambda pair: [(pair, 1), *([((pair[0], pair[1] - 6), -1)] * (pair[1] > 5))]))


# Each takes the flow's ends, pairs (t % 3, t) with the event time t, and the options of the step.
IN_EVENT_TIME = {
    "ttl": lambda ends, pairs, o: pairs.stateful(running, 0, ttl=20, **o),
    "stateful, then a window": lambda ends, pairs, o: pairs.stateful(running, 0, **o).window(ice.Fixed(10)).reduce(max),
    "process": lambda ends, pairs, o: pairs.process(on_value, on_timer=on_timer, initial=0, **o),
    "distinct within": lambda ends, pairs, o: pairs.map(lambda pair: pair[0]).distinct(within=8, **o),
    "fixed": lambda ends, pairs, o: pairs.window(ice.Fixed(10)).reduce(operator.add, **o),
    "sliding": lambda ends, pairs, o: pairs.window(ice.Sliding(10, 5)).fold(0, operator.add, operator.add, **o),
    "sessions": lambda ends, pairs, o: pairs.window(ice.Sessions(4)).gather(**o),
    "count": lambda ends, pairs, o: pairs.window(ice.Count(3)).reduce(operator.add, **o),
    "window join": lambda ends, pairs, o: halves(pairs)[0].window(ice.Fixed(10)).join(halves(pairs)[1], **o),
    "interval join": lambda ends, pairs, o: halves(pairs)[0].join(halves(pairs)[1], within=4, how="outer", **o),
    "as-of join": lambda ends, pairs, o: halves(pairs)[0].join_asof(halves(pairs)[1], **o),
    "window aggregate": lambda ends, pairs, o: (
        rows(pairs).group_by("k").window(ice.Fixed(10)).aggregate(total=ice.agg.sum("v"), **o)
    ),
}
BY_EPOCH = {
    "keyed_reduce": lambda ends, pairs, o: pairs.keyed_reduce(operator.add, **o),
    "keyed_gather": lambda ends, pairs, o: pairs.keyed_gather(**o).map(lambda pair: (pair[0], sorted(pair[1]))),
    "reduce": lambda ends, pairs, o: pairs.map(lambda pair: pair[1]).reduce(operator.add, **o),
    "gather": lambda ends, pairs, o: pairs.gather(**o).map(sorted),
    "all_reduce": lambda ends, pairs, o: pairs.map(lambda pair: pair[1]).all_reduce(operator.add, instances=1, **o),
    "distinct": lambda ends, pairs, o: pairs.map(lambda pair: pair[0]).distinct(**o),
    "join": lambda ends, pairs, o: halves(pairs)[0].join(halves(pairs)[1], **o),
    "unlimited join": lambda ends, pairs, o: halves(pairs)[0].join(halves(pairs)[1], within=math.inf, **o),
    "lookup": lambda ends, pairs, o: pairs.lookup(table(ends), **o),
    "cached side input": lambda ends, pairs, o: pairs.map(
        lambda pair, names: (pair[1], names.get(pair[0])), inputs={"names": table(ends).cache(dict)}, **o
    ),
    "lasting side input": lambda ends, pairs, o: pairs.map(
        lambda pair, names: (pair[1], len(names)), inputs={"names": table(ends)}, **o
    ),
    "concurrent calls": lambda ends, pairs, o: pairs.map(repr, concurrency=2, **o),
    "take": lambda ends, pairs, o: pairs.take(35, **o),
    "loop": lambda ends, pairs, o: pairs.iterate(doubled_sums, rounds=3, instances=1, **o),
    "loop.enter": lambda ends, pairs, o: pairs.iterate(
        lambda loop, inner: inner.merge(loop.enter(pairs.map(tuple, instances=1))).keyed_reduce(operator.add),
        rounds=2,
        instances=1,
        **o,
    ),
    "collection": lambda ends, pairs, o: changes(pairs).map(lambda pair: pair[0]).count(**o).changes(),
    "collection join": lambda ends, pairs, o: changes(pairs).join(changes(pairs), **o).changes(),
    "collection loop": lambda ends, pairs, o: (
        changes(pairs)
        .map(lambda pair: pair[1])
        .iterate(lambda loop, found: found.map(lambda n: n // 2).concat(found).distinct(), instances=1, **o)
        .changes()
    ),
    "aggregate": lambda ends, pairs, o: rows(pairs).group_by("k").aggregate(total=ice.agg.sum("v"), **o),
    "actor": lambda ends, pairs, o: pairs.keyed_partition().apply(Totals(), **o),
}
STEPS = IN_EVENT_TIME | BY_EPOCH
NOT_RESCALABLE = ("keyed_gather", "cached side input", "lasting side input", "collection", "collection join")

ADDED = {
    "a filter": lambda tset, label: tset.filter(lambda record: True),
    "a named map": lambda tset, label: tset.map(lambda record: record, name=label),
    "a parallel map": lambda tset, label: tset.map(lambda record: record, instances=3 if label == "after" else 2),
}


def version(step, options, epoch, added=lambda tset, label: tset):
    def build(ends):
        numbers = added(ends.source(epoch=epoch), "first")
        if step in IN_EVENT_TIME:
            numbers = numbers.with_time(lambda t: t, lateness=2)
        pairs = numbers.map(lambda t: (t % 3, t))
        if step not in ("ttl", "stateful, then a window"):  # these depend on the order in which records arrive
            pairs = added(pairs, "before")
        ends.sink(added(STEPS[step](ends, pairs, options), "after"))

    return build


def rows_of(versions):
    run = Run(versions[0])
    for number, (build, part) in enumerate(zip(versions, PARTS, strict=True)):
        if build is not versions[max(number - 1, 0)]:
            run.change(build)
        run.feed(part)
    run.finish()
    return run.sinks["out"].rows


CASES = [(step, added, named) for step in STEPS for added in ADDED for named in (False, True)]
if not os.environ.get("ICEFLOW_TEST_SEEDS"):
    CASES = [CASES[6 * number + (5 * number + 4) % 6] for number in range(len(STEPS))]


@pytest.mark.parametrize(("step", "added", "named"), CASES)
def test_steps_come_and_go_around_a_step_that_keeps_its_state(step, added, named):
    options = ({"name": "step"} if named else {}) | ({"instances": 1} if step in NOT_RESCALABLE else {})
    epoch = None if named and step in IN_EVENT_TIME else lambda t: t // 5  # the former's epochs follow the clock
    old, new = version(step, options, epoch), version(step, options, epoch, ADDED[added])
    expected, found = (
        sorted(repr(row if epoch else row[1]) for row in rows_of(versions)) for versions in ([old] * 3, [old, new, old])
    )
    assert expected and found == expected
