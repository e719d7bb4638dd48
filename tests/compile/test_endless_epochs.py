"""No result depends on where the seconds of an endless source happen to fall, unless its author chose them."""

import operator

import pytest

import iceflow as ice
from iceflow.testing import ListSink, ListSource, Simulation
from tests.api.running import records_of, sinks_of


def table(flow, **options):
    return flow.source(ListSource([("a", 10)]), name="table", **options)


def same(record, **_):
    return record


class Relay(ice.Actor):
    def on_recv(self, port, records, tag):
        self.send_by("out", records, tag)


def wired_afterwards(pairs):
    name = pairs.flow.actor(Relay())
    totals = pairs.flow.output(name).keyed_reduce(max)
    pairs.flow.connect(pairs, name)
    return totals


PER_TAG = {
    "reduce": lambda pairs: pairs.reduce(max),
    "all_reduce": lambda pairs: pairs.all_reduce(max),
    "gather": lambda pairs: pairs.gather(),
    "all_gather": lambda pairs: pairs.all_gather(),
    "keyed_reduce": lambda pairs: pairs.keyed_reduce(max),
    "keyed_gather": lambda pairs: pairs.keyed_gather(),
    "distinct": lambda pairs: pairs.distinct(),
    "join": lambda pairs: pairs.join(pairs),
    "side input": lambda pairs: pairs.map(same, inputs={"others": pairs}),
    "after other steps": lambda pairs: pairs.stateful(lambda s, v: (s, [v])).merge(table(pairs.flow)).distinct(),
    "after a window": lambda pairs: pairs.with_time(lambda _: 0).window(ice.Fixed(1)).reduce(max).keyed_reduce(max),
    "in a loop": lambda pairs: pairs.iterate(lambda _, again: again.keyed_reduce(max), rounds=2),
    "entered": lambda pairs: pairs.iterate(lambda loop, again: again.merge(loop.enter(pairs)), rounds=2),
    "wired afterwards": wired_afterwards,
}


@pytest.mark.parametrize("step", PER_TAG)
def test_a_step_that_works_tag_by_tag_needs_an_epoch_that_was_chosen(step):
    def build(**epoch):
        pairs = ice.Flow("live").source(ListSource(endless=True), name="live", **epoch)
        PER_TAG[step](pairs).sink(ListSink())
        return pairs.flow.compile()

    with pytest.raises(ice.GraphError, match=r"'live' has no `epoch=`.*To mend that"):
        build()
    assert build(epoch=1).actors.keys() == build(epoch=lambda _: 0).actors.keys()


@pytest.mark.parametrize(
    "wire",
    [
        lambda live: live.join(table(live.flow)),
        lambda live: table(live.flow).join(live, "left"),
        lambda live: live.join(table(live.flow, epoch=60)),
        lambda live: live.iterate(lambda loop, again: (again, again.join(loop.enter(table(live.flow)))), rounds=2),
    ],
)
def test_a_join_is_refused_if_the_epochs_of_its_sides_cannot_line_up(wire):
    with pytest.raises(ice.GraphError, match=r"'table' do not line up with the 5 s epochs.*side input"):
        wire(ice.Flow("apart").source(ListSource(endless=True), epoch=5))


def test_a_cached_side_input_must_end():
    flow = ice.Flow("rates")
    rates = flow.source(ListSource(endless=True), epoch=1, name="rates").map(tuple, name="parse").cache()
    with pytest.raises(ice.GraphError, match="endless source 'rates'"):
        table(flow).map(same, inputs={"rates": rates})


def fed(source, tset, records):
    """Each record comes 2 s after the last, and a restart."""
    (out,) = sinks_of(tset)
    with Simulation(tset.flow) as run:
        for record in records:
            source.append(record)
            run.advance(2)
            run.restart()
        source.end()
        run.finish()
    return out.records


@pytest.mark.parametrize("epoch", [None, 1, lambda n: n])
def test_a_bounded_side_input_holds_for_every_epoch(epoch):
    flow, source = ice.Flow("shares"), ListSource(endless=True)
    total = flow.source(ListSource([1, 2, 7], pause=3)).all_reduce(operator.add)
    shares = flow.source(source, epoch).map(lambda n, total: n / total[0], inputs={"total": total}, instances=2)
    assert sorted(fed(source, shares, [1, 2, 3, 4])) == [0.1, 0.2, 0.3, 0.4]


def test_a_side_input_with_epochs_of_its_own_goes_by_tag():
    numbers = ice.Flow("by-tag").source(ListSource([10, 11, 20]), epoch=lambda n: n // 10)
    assert records_of(numbers.map(lambda n, all: len(all), inputs={"all": numbers})) == [2, 2, 1]


def test_a_collection_needs_no_epoch_since_it_adds_them_all_up():
    source = ListSource(endless=True)
    words = ice.Collection(ice.Flow("changes").source(source).map(lambda word: (word, 1)))
    assert fed(source, words.distinct().changes(), ["a", "a", "b"]) == [("a", 1), ("b", 1)]


def test_a_side_input_that_an_actor_has_spread_over_epochs_goes_by_tag():
    class ToOwnEpoch(ice.Actor):
        def on_recv(self, port, records, tag):
            for number in records:
                self.send_by("out", [number], tag.with_(epoch=number))

    flow = ice.Flow("spread")
    side = flow.source(ListSource([0, 1, 2])).apply(ToOwnEpoch())
    numbers = flow.source(ListSource([0, 1, 2]), epoch=int)
    assert records_of(numbers.map(lambda n, side: side, inputs={"side": side})) == [[0], [1], [2]]


def test_side_inputs_mean_the_same_once_a_cache_stands_in_for_their_sources():
    flow = ice.Flow("cached")
    numbers = flow.source(ice.io.Items([0, 1, 2]), epoch=int).cache()
    sides = {"own": numbers.map(str), "table": flow.source(ice.io.Items(["row"]))}
    seen = numbers.map(lambda n, own, table: own + table, inputs=sides)
    assert sorted(seen.collect()) == sorted(seen.collect()) == [["0", "row"], ["1", "row"], ["2", "row"]]
