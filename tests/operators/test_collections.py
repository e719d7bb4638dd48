"""Collections equal a computation from scratch after every epoch, in simulation with faults."""

from collections import Counter
from random import Random

import networkx as nx
import pytest

import iceflow as ice
from iceflow.operators.collections import join
from iceflow.runtime.output import expander, postponed
from tests.sim.world import Collect, Listed, World, simulate

SEEDS = pytest.mark.parametrize("seed", range(2))
EPOCHS = [0, 1, 2, 5, 6, 7, 1000, 1001]


def churn(random, keys=4, values=4, each=5, signed=False):
    """(epoch, record, diff). Unless `signed`, only what is there is removed."""
    rows, held = [], Counter()
    for epoch in EPOCHS:
        for _ in range(random.randint(1, each) + each * (epoch == 0)):
            record, diff = (random.randrange(keys), random.randrange(values)), random.choice([1, 1, 2, -2 * signed])
            if +held and random.random() < 0.45:
                record = random.choice(sorted(+held))
                diff = -held[record]
            held[record] += diff
            rows.append((epoch, record, diff))
    return rows


def collection(flow, rows, **source):
    """All epochs are read at once, so they overlap, and two instances pass them on out of order."""
    read = flow.source(Listed(rows, **{"batch": 4} | source), epoch=lambda row: row[0])
    return ice.Collection(read.map(lambda row: row[1:], instances=2))


def summed(pairs):
    sums = Counter()
    for record, diff in pairs:
        sums[record] += diff
    return {record: count for record, count in sums.items() if count}


def upto(rows, epoch):
    return summed((record, diff) for when, record, diff in rows if when <= epoch)


def check(wire, reference, inputs, seed, **options):
    def build():
        flow = ice.Flow("test")
        wire(*(collection(flow, rows) for rows in inputs)).changes().sink(Collect(), name="out")
        return flow

    rows = [(tag.epoch, *change) for tag, change in simulate(build, seed, **options)["out"]]
    assert rows
    assert len({row[:2] for row in rows}) == len(rows)
    assert all(diff for _, _, diff in rows)
    for epoch in sorted({row[0] for given in (rows, *inputs) for row in given}):
        assert upto(rows, epoch) == dict(reference(*(upto(given, epoch) for given in inputs))), f"epoch {epoch}"


def positive_groups(pairs):
    groups = {}
    for (key, value), count in pairs.items():
        if count > 0:
            groups.setdefault(key, {})[value] = count
    return groups


def joined(a, b):
    return summed(((k, (v, w)), m * n) for (k, v), m in a.items() for (j, w), n in b.items() if j == k)


def extremes(key, values):
    return [min(values), max(values), -sum(values.values())] * key


STEPS = {
    "map": (lambda a: a.map(sum, name="sum", instances=3), lambda a: summed((sum(r), n) for r, n in a.items())),
    "flat_map": (lambda a: a.flat_map(list), lambda a: summed((x, n) for r, n in a.items() for x in r)),
    "filter": (lambda a: a.filter(min), lambda a: {r: n for r, n in a.items() if min(r)}),
    "consolidate": (lambda a: a.consolidate(instances=3), lambda a: a),
    "distinct": (lambda a: a.distinct(instances=3), lambda a: {r: 1 for r, n in a.items() if n > 0}),
    "count": (lambda a: a.count(instances=2), lambda a: dict.fromkeys(a.items(), 1)),
    "reduce": (
        lambda a: a.reduce(extremes, instances=2),
        lambda a: Counter((k, out) for k, values in positive_groups(a).items() for out in extremes(k, values)),
    ),
}


@SEEDS
@pytest.mark.parametrize("step", STEPS)
def test_a_step_follows_additions_removals_and_negative_multiplicities(step, seed):
    check(*STEPS[step], [churn(Random(f"{step} {seed}"), signed=True)], seed)


@SEEDS
def test_concat_with_a_negation_subtracts(seed):
    def difference(a, b):
        return summed([*a.items(), *a.items(), *((record, -count) for record, count in b.items())])

    check(lambda a, b: a.concat(b.negate(), a), difference, [churn(Random(seed)), churn(Random(seed + 9))], seed)


@SEEDS
def test_join_multiplies_multiplicities_whichever_side_changes(seed):
    inputs = [churn(Random(seed), signed=True), churn(Random(seed + 9))]
    check(lambda a, b: a.join(b, instances=3), joined, inputs, seed)


def test_a_key_may_grow_large_vanish_and_return():
    rows = [(0, (1, n), 1) for n in range(100)] + [(1, (1, n), -1) for n in range(0, 100, 3)]
    rows += [(2, (1, n), -1) for n in range(100) if n % 3] + [(3, (1, 7), 1)]
    few = [(0, (1, "a"), 1), (1, (1, "b"), 1), (2, (1, "a"), -1), (4, (1, "c"), 1)]
    check(lambda a, b: a.join(b), joined, [rows, few], seed=3)


@pytest.fixture
def tiny_turns(monkeypatch):
    monkeypatch.setattr(join, "_MOST_CHANGES", 4)
    monkeypatch.setattr(join, "_MOST_RESULTS", 3)
    monkeypatch.setattr(expander, "_TURN_RESULTS", 3)
    monkeypatch.setattr(postponed, "_MOST_RECORDS", 2)


@pytest.mark.parametrize("seed", range(3))
def test_a_join_that_is_spread_over_many_turns_is_exact(tiny_turns, seed):
    inputs = [churn(Random(seed), 2, 9, each=9, signed=True), churn(Random(seed + 9), 2, 9, each=9)]
    check(lambda a, b: a.join(b, instances=2), joined, inputs, seed)


def test_a_join_sends_a_large_result_in_many_commits(monkeypatch):
    monkeypatch.setattr(join, "_MOST_RESULTS", 500)
    monkeypatch.setattr(expander, "_TURN_RESULTS", 500)
    flow, sink, made = ice.Flow("test"), Collect(), Counter()
    pairs = ice.Collection(flow.source(Listed([((0, n), 1) for n in range(100)], batch=100)))
    pairs.join(pairs).map(lambda _: made.update([world.commits])).count().changes().sink(sink)
    world = World(flow, nodes=1)
    world.finish()
    assert sink.records == [((None, 10_000), 1)]
    assert max(made.values()) <= 1000


@SEEDS
@pytest.mark.parametrize("step", ["distinct", "count", "reduce"])
def test_a_step_gives_the_same_in_a_loop(step, seed):
    wire, reference = STEPS[step]
    rows = churn(Random(f"{step} {seed}"), signed=True)
    check(lambda a: a.iterate(lambda loop, _: wire(loop.enter(a))), reference, [rows], seed)


def test_the_changes_of_a_count_come_in_the_order_of_their_epochs():
    def build():
        flow = ice.Flow("test")
        collection(flow, churn(Random(0), 9, 9)).count(instances=3).changes(instances=1).sink(Collect(), name="out")
        return flow

    for seed in range(3):
        epochs = [tag.epoch for tag, _ in simulate(build, seed)["out"]]
        assert epochs == sorted(epochs)


def reached(roots, edges):
    def step(loop, nodes):
        further = nodes.map(lambda node: (node, None)).join(loop.enter(edges)).map(lambda match: match[1][1])
        return further.concat(loop.enter(roots)).distinct()

    return roots.iterate(step, instances=2)


@pytest.mark.parametrize("seed", range(4))
def test_a_removal_takes_away_what_a_cycle_would_keep_alive(seed):
    def reference(roots, edges):
        graph = nx.DiGraph(list(edges))
        graph.add_nodes_from(root for root, _ in roots)
        return {node: 1 for root, _ in roots for node in nx.descendants(graph, root) | {root}}

    inputs = [churn(Random(seed), 8, 1, each=1), churn(Random(seed + 9), 8, 8, each=7)]
    check(lambda roots, edges: reached(roots.map(lambda root: root[0]), edges), reference, inputs, seed)


def test_a_join_in_a_loop_may_be_spread_over_many_turns(tiny_turns):
    test_a_removal_takes_away_what_a_cycle_would_keep_alive(1)


def least_labels(edges, at, offered=lambda offer: offer):
    nodes = edges.flat_map(lambda edge: [(node, node) for node in edge]).distinct()

    def spread(loop, labels):
        offers = labels.join(loop.enter(edges)).map(lambda match: offered(match[1][::-1]))
        return offers.concat(loop.enter(nodes, at=at)).reduce(lambda _, labels: [min(labels)])

    return nodes.iterate(spread)


@pytest.mark.parametrize("seed", range(3))
def test_records_may_enter_in_any_rounds(seed):
    def reference(edges):
        graph = nx.DiGraph(list(edges))
        return {(node, min(nx.ancestors(graph, node) | {node})): 1 for node in graph}

    rounds = Random(seed).choices([0, 1, 2, 5, 10**9], k=8)
    check(lambda a: least_labels(a, lambda pair: rounds[pair[0]]), reference, [churn(Random(seed), 8, 8)], seed)


def test_records_that_enter_late_do_not_spread_where_they_have_lost():
    flow, offers = ice.Flow("test"), []
    path = ice.Collection(flow.source(Listed([((n, n + 1), 1) for n in range(10)])))
    least_labels(path, lambda pair: 100 * pair[0], lambda offer: offers.append(offer) or offer).changes().sink(
        Collect()
    )
    World(flow, nodes=1).finish()
    assert {label for _, label in offers} == {0}


def test_a_node_that_loses_its_short_path_is_still_reached_by_the_long_one():
    edges = [(0, edge, 1) for edge in [(0, 3), (0, 1), (1, 2), (2, 3), (3, 4)]] + [(1, (0, 3), -1)]
    check(reached, lambda roots, edges: dict.fromkeys(range(5), 1), [[(0, 0, 1)], edges], seed=0)


@SEEDS
def test_the_result_replaces_the_start_even_if_the_body_only_maps(seed):
    def halve(n):
        return n // 2 if n and n % 2 == 0 else n

    def odd_parts(a):
        return summed((value and value // (value & -value), count) for (_, value), count in a.items())

    def wire(a):
        return a.map(lambda record: record[1]).iterate(lambda loop, numbers: numbers.map(halve), instances=2)

    check(wire, odd_parts, [churn(Random(seed), 1, 33, signed=True)], seed)


def test_a_body_may_ignore_its_start():
    inputs = [churn(Random(1)), churn(Random(2))]
    check(lambda a, b: a.iterate(lambda loop, _: loop.enter(b.distinct())), lambda a, b: dict.fromkeys(b, 1), inputs, 0)


def edges_on_cycles(edges):
    """Strongly connected components: keep the edges whose ends are reached by the same least node, both ways."""

    def trim(edges):
        nodes = edges.flat_map(lambda edge: [(node, node) for node in edge])

        def spread(loop, labels):
            offers = labels.join(loop.enter(edges)).map(lambda match: match[1][::-1])
            return offers.concat(loop.enter(nodes)).reduce(lambda _, offered: [min(offered)])

        labels = nodes.iterate(spread)
        both = edges.join(labels).map(lambda m: (m[1][0], (m[0], m[1][1]))).join(labels)
        return both.filter(lambda m: m[1][0][1] == m[1][1]).map(lambda m: (m[0], m[1][0][0]))

    return edges.distinct().iterate(lambda loop, kept: trim(trim(kept)))


def test_loops_nest():
    def reference(edges):
        parts = nx.strongly_connected_components(nx.DiGraph(list(edges)))
        part_of = {node: number for number, part in enumerate(parts) for node in part}
        return {(a, b): 1 for a, b in edges if part_of[a] == part_of[b]}

    check(lambda a: edges_on_cycles(a.consolidate(instances=1)), reference, [churn(Random(0), 6, 6, each=6)], 0)


@SEEDS
def test_a_collection_enters_an_inner_loop_from_outside_both(seed):
    """The inner loop follows `near` edges to their end; each outer round takes one `far` edge."""

    def wire(near, far):
        def follow(nodes, edges):
            further = nodes.map(lambda node: (node, None)).join(edges).map(lambda match: match[1][1])
            return further.concat(nodes).distinct()

        def outer(loop, nodes):
            closed = nodes.iterate(lambda inner, found: follow(found, inner.enter(near)), instances=2)
            return follow(closed, loop.enter(far))

        return near.filter(lambda edge: edge[0] < 2).map(lambda edge: edge[0]).iterate(outer)

    def reference(near, far):
        graph = nx.DiGraph([*near, *far])
        return {node: 1 for root, _ in near if root < 2 for node in nx.descendants(graph, root) | {root}}

    check(wire, reference, [churn(Random(seed), 7, 7), churn(Random(seed + 9), 7, 7, each=3)], seed)


class Queries(ice.Actor):
    def on_recv(self, port, records, tag):
        for _, query, record, diff in records:
            self.send_by("out", [(record, diff)], tag.with_(query=query))


def test_each_value_of_a_dimension_is_a_collection_of_its_own():
    inputs = [churn(Random(query), 6, 6) for query in range(2)]

    def build():
        flow = ice.Flow("test", dimensions={"query": 0})
        rows = sorted((epoch, query, *rest) for query in range(2) for epoch, *rest in inputs[query])
        edges = ice.Collection(flow.source(Listed(rows), epoch=lambda row: row[0]).apply(Queries()))
        reached(edges.map(lambda edge: edge[0]).filter(lambda node: node < 2), edges).changes().sink(
            Collect(), name="o"
        )
        return flow

    results = simulate(build, 1)["o"]
    for query, given in enumerate(inputs):
        rows = [(tag.epoch, *change) for tag, change in results if tag["query"] == query]
        for epoch in EPOCHS:
            graph = nx.DiGraph(list(upto(given, epoch)))
            roots = {a for a, _ in graph.edges if a < 2}
            assert upto(rows, epoch) == {node: 1 for root in roots for node in nx.descendants(graph, root) | {root}}


class Live:
    """A flow without faults, which is given one epoch at a time."""

    def __init__(self, wire):
        self.rows, self.epoch, self.sink, self.written = [], 0, Collect(), 0
        flow = ice.Flow("live")
        wire(collection(flow, self.rows, batch=5000, endless=True)).changes().sink(self.sink)
        self.world = world = World(flow, nodes=2, check=False)
        written = world.written

        def count(host, instance, generation, disk, batch):
            self.written += batch.size_bytes
            return written(host, instance, generation, disk, batch)

        world.written = count

    def change(self, changes):
        """What the result's changes were, and how many commits and written bytes they took."""
        self.rows += [*((self.epoch, *change) for change in changes), (self.epoch + 1, None, 0)]
        self.epoch += 1
        rows, commits, written = len(self.sink.rows), self.world.commits, self.written
        self.world.run_until(lambda: len(self.sink.rows) > rows)
        self.world.run(1)
        return sorted(self.sink.records[rows:]), self.world.commits - commits, self.written - written


def test_a_change_costs_the_same_beside_much_state_as_beside_little():
    def cost(size):
        live = Live(lambda pairs: pairs.filter(max).join(pairs.filter(lambda pair: not max(pair))).distinct())
        live.change([((0, Random(n).getrandbits(60) * bool(n)), 1) for n in range(size)])
        changes, _, written = live.change([((0, 1), 1)])
        assert changes == [((0, (1, 0)), 1)]
        return written

    assert cost(2000) < 1.5 * cost(100)


def test_rounds_in_which_nothing_happens_cost_nothing():
    def commits(length):
        live = Live(lambda edges: reached(edges.filter(lambda edge: not edge[0]).map(min), edges))
        live.change([((n, n + 1), 1) for n in range(length)])
        changes, commits, _ = live.change([((length, -1), 1)])
        assert changes == [(-1, 1)]
        return commits

    assert commits(30) < 1.5 * commits(3)


@pytest.mark.parametrize(
    ("changes", "wire", "message"),
    [
        (["a"], lambda a: a, r"made of \(record, diff\).* not of 'a'"),
        ([("a", 0.5)], lambda a: a, "diff is an int"),
        ([(["a"], 1)], lambda a: a, "records must be keys.*list"),
        ([((1, float("nan")), 1)], lambda a: a.join(a), "records must be keys.*NaN"),
        ([(["a"], 1)], lambda a: a.distinct(), "list cannot be a key"),
        ([(float("nan"), 1)], lambda a: a.count(), "NaN cannot be a key"),
        ([(1, 1)], lambda a: a.iterate(lambda loop, _: loop.enter(a, at=float)), "an int from 0.* not 1.0 as for 1"),
        ([(-1, 1)], lambda a: a.iterate(lambda loop, _: loop.enter(a, at=int)), "an int from 0.* not -1"),
        ([("ab", 1)], lambda a: a.reduce(max), r"\(key, value\) pairs, not 'ab'"),
        ([((1, 2), 1)], lambda a: a.reduce(lambda k, values: min(values)), "put this int in one"),
        ([((1, 2), 1)], lambda a: a.reduce(lambda k, values: [[2]]), "records must be keys.*list"),
        ([((1, 2), 1)], lambda a: a.reduce(lambda k, values: [[2], [3]]), "records must be keys.*list"),
    ],
)
def test_a_bad_record_fails_the_flow_and_says_why(changes, wire, message):
    flow = ice.Flow("test")
    wire(ice.Collection(flow.source(Listed(changes)))).changes().sink(Collect())
    with pytest.raises(ice.FlowError, match=message):
        World(flow, nodes=1).finish()


def test_a_collection_in_a_loop_of_tsets_is_refused():
    flow = ice.Flow("test")
    flow.source(Listed([(1, 1)])).iterate(lambda loop, a: ice.Collection(a).distinct().changes(), 2).sink(Collect())
    with pytest.raises(ice.FlowError, match=r"loop with Collection\.iterate"):
        World(flow, nodes=1).finish()


def leak(a):
    inside = []
    a.iterate(lambda loop, b: inside.append(b) or b)
    return inside[0]


async def awaited(record):
    return record


@pytest.mark.parametrize(
    ("wire", "message"),
    [
        (lambda a: ice.Collection([(1, 1)]), "made of a TSet"),
        (lambda a: a.join(a.changes()), "takes a Collection, not TSet"),
        (lambda a: a.map(awaited), "plain def"),
        (lambda a: a.iterate(lambda loop, b: loop.enter(a, at=3)), "`at` of loop.enter"),
        (lambda a: a.distinct(instance=2), "no option 'instance'"),
        (lambda a: a.iterate(lambda loop, b: b.concat(a)), r"loop\.enter"),
        (lambda a: a.iterate(lambda loop, b: a), r"loop\.enter"),
        (lambda a: a.iterate(lambda loop, b: None), "takes a Collection, not NoneType"),
        (lambda a: a.iterate(lambda loop, b: loop.enter(b)), "from outside the loop"),
        (lambda a: a.iterate(lambda loop, b: b.changes()), "inside a loop"),
        (lambda a: leak(a).distinct(), "body has ended"),
    ],
)
def test_a_senseless_graph_is_refused_as_it_is_built(wire, message):
    with pytest.raises(ice.GraphError, match=message):
        wire(collection(ice.Flow("test"), []))


def test_steps_take_names_and_have_as_many_instances_as_their_input():
    flow = ice.Flow("test")
    counted = collection(flow, []).distinct(name="once", instances=3).map(str).count(name="counted")
    counted.iterate(lambda loop, a: a.join(a, name="pairs", instances=2).reduce(max, name="most"), name="loop")
    actors = flow.compile().graph.actors
    assert [actors[name].instances for name in ("once", "counted", "loop", "pairs", "most")] == [3, 3, 3, 2, 2]
