"""`pagerank` and `components -p edges=` against NetworkX: with faults, on awkward graphs, and with a real kill."""

import json
from random import Random

import networkx as nx
import pytest
from iceflow.apps import components, pagerank
from iceflow.apps.graphs import parts
from iceflow.apps.graphs.blocks import block_of

import iceflow as ice
from iceflow.config.target import load_target
from iceflow.testing import Simulation
from tests.apps import references as ref
from tests.apps.test_in_simulation import run
from tests.io.harness import blocks_of
from tests.sim.world import Listed
from tests.support.runs import total


def in_blocks(edges, size):
    return {"edges": Listed([block_of(edges[at : at + size]) for at in range(0, len(edges), size)], batch=1)}


@pytest.fixture
def rows_from(tmp_path):
    def rows_from(app, *files, **params):
        for number, text in enumerate(files):
            (tmp_path / f"graph{number}").write_text(text, encoding="utf-8")
        output = tmp_path / "rows"
        with blocks_of(256), Simulation(app.build(edges=f"{tmp_path}/graph*", output=str(output), **params)) as job:
            job.finish()
        rows = ref.rows(output.read_text(encoding="utf-8"))
        assert len(rows) == len(dict(rows))
        return {node: float(value) if app is pagerank else value for node, value in rows}

    return rows_from


def lines_of(edges):
    return "".join(" ".join(map(str, edge)) + "\n" for edge in edges)


def labels_in(graph, order=None):
    parts = nx.connected_components(graph)
    return {str(node): str(label) for part in parts for label in [min(part, key=order)] for node in part}


def ranks_in(graph, tolerance=1e-6, **options):
    ranks = nx.pagerank(graph, tol=tolerance / len(graph), max_iter=1000, **options)
    return pytest.approx({str(node): rank for node, rank in ranks.items()}, rel=1e-9)


@pytest.mark.parametrize("seed", range(8))
def test_components_under_faults(seed, monkeypatch):
    monkeypatch.setattr(parts, "_LEAST_WAITING_BYTES", 100)
    edges = ref.random_edges(Random(seed), 60, 8 * seed)
    text = run(seed, "components", in_blocks(edges, 3), edges="x", instances=1 + seed % 4)
    assert sorted(ref.rows(text)) == sorted(labels_in(nx.Graph(edges)).items())


@pytest.mark.parametrize("seed", range(4))
def test_weighted_pagerank_stops_in_the_same_round_as_networkx_under_faults(seed, monkeypatch):
    monkeypatch.setattr(parts, "_LEAST_WAITING_BYTES", 100)
    random, graph = Random(seed), nx.MultiDiGraph()
    edges = [(*edge, random.choice([0, 0.5, 1, 7])) for edge in ref.random_edges(random, 15, 50)]
    graph.add_weighted_edges_from(edges)
    rows = ref.rows(run(seed, "pagerank", in_blocks(edges, 7), edges="x", tolerance=0.01, instances=1 + seed))
    assert len(rows) == len(graph)
    assert {node: float(rank) for node, rank in rows} == ranks_in(graph, 0.01)


SHAPES = {
    "path": nx.path_graph(3000),
    "grid": nx.grid_2d_graph(30, 30),
    "star": nx.star_graph(500),
    "sparse": nx.gnm_random_graph(1500, 800, seed=1),
}


@pytest.mark.parametrize("instances", [1, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_components_of_a_shuffled_graph(rows_from, shape, instances):
    random, graph = Random(1), SHAPES[shape]
    number = dict(zip(graph, random.sample(range(-50, 10**4), len(graph)), strict=True))
    edges = random.sample([(number[a], number[b]) for a, b in graph.edges], len(graph.edges))
    assert rows_from(components, lines_of(edges), instances=instances) == labels_in(nx.Graph(edges))


@pytest.mark.parametrize("instances", [1, 2])
def test_whole_numbers_are_ordered_by_value_and_come_before_text(rows_from, instances):
    large = 10**30
    pairs = [("9", "10"), ("-30", "-4"), ("7", "007"), ("0099", "100"), (large - 1, large), ("500", "-x"), ("B", "a")]
    pairs += [("n10", "n9"), ("z", "é"), ("ab", "ab!")]
    found = rows_from(components, lines_of(pair[::-1] for pair in pairs), header=False, instances=instances)
    assert found == {str(node): str(pair[0]) for pair in pairs for node in pair}


@pytest.mark.parametrize(
    ("text", "params", "expected"),
    [
        ("", {}, ""),
        ("%%MatrixMarket matrix coordinate real general\n4 4 2\n3 1 -2\n4 3 0\n", {}, "1 1,2 2,3 1,4 1"),
        ("% bip unweighted\n% 2 3 1\n1 1\n2 1\n", {"sides": "u,v"}, "u1 u1,u2 u1,v1 u1,u3 u3"),
        ("2;1;1,5\n3;2;0\n5;5;1\n", {"weights": "use", "decimal": ","}, "1 1,2 1,3 1,5 5"),
        ("a,b,weight\n2,1,-3\n", {"header": True}, "1 1,2 1"),
    ],
)
def test_components_reads_what_pagerank_reads(rows_from, text, params, expected):
    found = rows_from(components, text, instances=2, **params)
    assert found == dict(row.split() for row in expected.split(",") if row)


@pytest.mark.parametrize("instances", [1, 5])
def test_pagerank_converges_by_default_on_an_undirected_graph(rows_from, instances):
    graph = nx.barabasi_albert_graph(300, 2, seed=1)
    text = "# Undirected graph\n" + lines_of([*graph.edges, *graph.edges, (5, 5)])
    assert rows_from(pagerank, text, instances=instances) == ranks_in(nx.Graph([*graph.edges, (5, 5)]))


def test_files_with_and_without_weights_may_be_mixed_unless_a_node_has_edges_in_both(rows_from):
    weighted, graph = "% asym posweighted\n1 2 1e308\n1 3 1.5e308\n", nx.DiGraph([(2, 3), (2, 1)])
    graph.add_weighted_edges_from([(1, 2, 1), (1, 3, 1.5)])
    assert rows_from(pagerank, weighted, "2 3\n2 1\n2 3\n") == ranks_in(graph)
    with pytest.raises(ice.FlowError, match="some edge files have weights and others have none"):
        rows_from(pagerank, weighted, "1 3\n")


def test_with_a_tolerance_the_rounds_are_a_limit(rows_from):
    edges = [(1, 2), (2, 1), (3, 1)]  # the change in round n is 2/3 of 0.5^n
    assert rows_from(pagerank, lines_of(edges), damping=0.5, tolerance=0.01, rounds=7) == ranks_in(
        nx.DiGraph(edges), 0.01, alpha=0.5
    )
    with pytest.raises(ice.FlowError, match=r"round 6 changed them by 0.0104 in all, .* pass more rounds"):
        rows_from(pagerank, lines_of(edges), damping=0.5, tolerance=0.01, rounds=6)


def test_ranks_that_cannot_converge_end_the_run(rows_from, monkeypatch):
    monkeypatch.setattr("iceflow.apps.graphs.ranks.MOST_ROUNDS", 20)
    with pytest.raises(ice.FlowError, match=r"not converged: round 20 changed them by 0.667 .* a lower damping"):
        rows_from(pagerank, "1 2\n2 1\n3 1\n", damping=1)


def test_a_tolerance_below_the_rounding_errors_is_named_as_the_cause():
    stopping = pagerank.Stopping(damping=0.5, rounds=None, tolerance=1e-30)
    assert not stopping.is_reached(100, 1e-17)
    with pytest.raises(ice.InputError, match="only rounding errors are left"):
        stopping.is_reached(110, 1e-17)


@pytest.mark.parametrize(
    ("app", "params", "message"),
    [
        ("pagerank", "edges=x tolerance=0", "above 0"),
        ("pagerank", "edges=x tolerance=nan", "above 0"),
        ("pagerank", "edges=x tolerance=0.1 rounds=0", "from 1 with a tolerance"),
        ("pagerank", "edges=x instances=0", "instances"),
        ("components", "", "add -p changes=... or -p edges=..."),
        ("components", "edges=x changes=y", "either -p edges=FILE"),
        ("components", "changes=y header=true", "are for edges"),
    ],
)
def test_senseless_parameters_are_refused(app, params, message):
    with pytest.raises(ice.ConfigError, match=message):
        load_target(app, dict(param.split("=") for param in params.split()))


def test_pagerank_is_killed_between_rounds_and_resumes(shell):
    edges = [(n, (n + 1) % 500) for n in range(500)] + [(500, 0)]  # the change falls no faster than it must
    shell.write("edges", lines_of(edges))
    params = {"edges": "edges", "output": "ranks", "instances": 3, "damping": 0.95, "tolerance": 1e-8}
    options = ("--workers", 2, "--state", "state")
    first = shell.run("pagerank", *options, params=params)
    stores = "state/nodes/*/instances/rank.*/*"
    first.until(lambda: sum(file.stat().st_size for file in shell.directory.glob(stores)) > 1_000_000)
    first.kill_all()
    assert not shell.read("ranks")

    shell.run("pagerank", *options, "--report", "report", params=params).finish()
    rows = ref.rows(shell.read("ranks"))
    assert {node: float(rank) for node, rank in rows} == ranks_in(nx.DiGraph(edges), 1e-8, alpha=0.95)
    report = json.loads(shell.read("report"))
    assert len(rows) == total(report, "write", "records_in") == 501
    rounds = report["actors"]["rank"]["instances"][0]["counters"]["rounds"]
    assert 0.95**rounds < 1e-8 * 501 / 2 <= 0.95 ** (rounds - 1)  # the change in round n is 2/501 of 0.95^n


def test_components_in_processes_imports_no_pyarrow(shell):
    edges = ref.random_edges(Random(1), 200, 150)
    shell.write("pyarrow.py", "raise SystemExit('pyarrow was imported')")
    params = {"edges": ref.edge_file(shell.directory, edges), "instances": 3}
    done = shell.run("components", "--workers", 2, params=params).finish()
    assert sorted(ref.rows(done.out)) == sorted(labels_in(nx.Graph(edges)).items())
