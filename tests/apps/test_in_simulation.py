"""The bundled apps with loops, under loss, reordering and crashes."""

from random import Random

import pytest
from iceflow.apps.graphs.blocks import block_of
from iceflow.apps.merge_sort import Gather, sorted_lines
from msgspec.structs import replace

from iceflow.config.target import load_target
from iceflow.operators.connectors.sink import SinkActor
from iceflow.operators.connectors.source import SourceActor
from tests.apps import references as ref
from tests.sim.world import Collect, Listed, World, simulate

SEEDS = pytest.mark.parametrize("seed", range(6))


def program(app, sources=None, **params):
    """The bundled app with a simulated sink, and with `sources` in place of those of their names."""
    loaded = load_target(app, {key: str(value) for key, value in params.items()}).program
    swapped = {name: SourceActor(source) for name, source in (sources or {}).items()}
    return replace(loaded, actors={**loaded.actors, **swapped, "write": SinkActor(Collect())})


def text(results):
    records = (record if isinstance(record, tuple) else (record,) for _, record in results["write"])
    return "".join("\t".join(map(str, record)) + "\n" for record in records)


def run(seed, app, sources=None, **params):
    return text(simulate(lambda: program(app, sources, **params), seed))


@SEEDS
def test_hamming(seed):
    ref.check_hamming(run(seed, "hamming", count=6 * seed), 6 * seed)


@SEEDS
def test_reach_with_edges_that_come_after_the_queries(seed):
    edges = ref.random_edges(Random(seed), 20, 8 * seed)
    sources = {"edges": Listed(edges, batch=3, pause=0.01)}
    ref.check_reach(run(seed, "reach", sources, edges="x", starts="n1,n2,n3,n1"), edges, ["n1", "n2", "n3"])


@pytest.mark.parametrize("seed", range(12))
def test_closure_finds_every_shortest_length_in_any_order_of_arrival(seed):
    random = Random(seed)
    edges = [(f"n{n}", f"n{n + 1}") for n in range(seed)] + ref.random_edges(random, 12, seed)
    random.shuffle(edges)
    ref.check_closure(run(seed, "closure", {"edges": Listed(edges, batch=2, pause=0.005)}, edges="x"), edges)


@SEEDS
def test_pagerank(seed):
    edges = ref.random_edges(Random(seed), 12, 20 if seed != 1 else 0)
    ranks = run(
        seed, "pagerank", {"edges": Listed([block_of([edge]) for edge in edges])}, edges="x", rounds=seed, damping=0.7
    )
    ref.check_pagerank(ranks, edges, seed, 0.7)


@SEEDS
def test_merge_sort(seed):
    lines = ref.random_lines(Random(seed), 17 * seed)
    result = run(seed, "merge-sort", {"read": Listed(lines)}, input="x", small=seed or 1)
    assert result.split("\n")[:-1] == sorted(lines)


@SEEDS
def test_merge_sort_writes_its_pieces_in_order(seed, monkeypatch):
    monkeypatch.setattr("iceflow.apps.merge_sort._RUN_LINES", 9)
    monkeypatch.setattr("iceflow.apps.merge_sort._BLOCK_CHARACTERS", 20)
    monkeypatch.setattr("iceflow.apps.merge_sort._BLOCKS_AT_ONCE", 2)
    monkeypatch.setattr("iceflow.apps.merge_sort._MOST_PARTS", 5)
    lines = [*ref.random_lines(Random(seed), 40), *[""] * seed, "long" * 200, *["a", "a\tb"] * 6]
    result = run(seed, "merge-sort", {"read": Listed(lines)}, input="x", small=2)
    assert result.split("\n")[:-1] == sorted(lines)


@pytest.mark.parametrize("order", [list, sorted, lambda lines: lines[:1] * len(lines)])
def test_merge_sort_never_sorts_most_of_its_lines_at_once(order, monkeypatch):
    monkeypatch.setattr("iceflow.apps.merge_sort._RUN_LINES", 100)
    monkeypatch.setattr("iceflow.apps.merge_sort._BLOCK_CHARACTERS", 50)
    monkeypatch.setattr("iceflow.apps.merge_sort._BLOCKS_AT_ONCE", 2)
    counts = []

    def counting(parts):
        counts.append(len(lines := sorted_lines(parts)))
        return lines

    monkeypatch.setattr("iceflow.apps.merge_sort.sorted_lines", counting)
    lines = order([str(number) for number in Random(1).choices(range(10_000), k=600)])
    result = run(1, "merge-sort", {"read": Listed(lines, batch=250)}, input="x")
    assert result.split("\n")[:-1] == sorted(lines)
    assert max(counts) < 200


def test_the_actors_of_merge_sort_sort_other_records_than_lines():
    numbers = Random(1).choices(range(50), k=40)
    loaded = program("merge-sort", {"read": Listed(numbers)}, input="x", small=3)
    results = simulate(lambda: replace(loaded, actors={**loaded.actors, "gather": Gather()}), 1)
    assert [number for _, number in results["write"]] == sorted(numbers)


@pytest.mark.parametrize("seed", range(3))
def test_closure_writes_its_rows_in_pieces(seed, monkeypatch):
    monkeypatch.setattr("iceflow.apps.closure._ROWS_AT_ONCE", 5)
    edges = ref.random_edges(Random(seed), 15, 30)
    ref.check_closure(run(seed, "closure", {"edges": Listed(edges, batch=7)}, edges="x"), edges)


def test_a_short_query_finishes_while_a_long_earlier_one_still_runs():
    edges = [(f"long{n}", f"long{n + 1}") for n in range(200)] + [("short", "end")]
    starts = Listed(["long0"], endless=True)
    world = World(program("reach", {"edges": Listed(edges, batch=500), "starts": starts}, edges="x", starts="x"))

    def reached(start):
        return sum(row[0] == start for _, row in world.results["write"])

    world.run_until(lambda: reached("long0") >= 10)
    starts.records.append("short")
    world.run_until(lambda: reached("short") == 2)
    assert reached("long0") < 100
    starts.end()
    world.finish()
    assert (reached("long0"), reached("short")) == (201, 2)


def test_an_edge_added_later_causes_only_the_joins_that_it_affects():
    edges = Listed([(f"n{n}", f"n{n + 1}") for n in range(30)] + [("a", "b")], batch=100, endless=True)
    world = World(program("closure", {"edges": edges}, edges="x"))

    def joins():
        instances = (instance for host in world.hosts.values() for instance in host.node.instances.values())
        return sum(instance.checkpoint.counters.get("joins", 0) for instance in instances)

    world.run(5)
    before = joins()
    assert before >= 30 * 29 // 2  # at least one for each pair that is no edge
    edges.records.append(("b", "c"))
    world.run(5)
    assert joins() == before + 1  # (a, b) with (b, c)
    edges.end()
    ref.check_closure(text(world.finish()), edges.records)
