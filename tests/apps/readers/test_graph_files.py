"""Graphs as they are published give the answers that NetworkX gives, or a message that settles what they mean."""

import networkx as nx
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from iceflow.apps import pagerank, reach
from iceflow.apps.edges import Edges

import iceflow as ice
from iceflow.config.target import load_target
from iceflow.testing import Simulation
from tests.apps.references import rows
from tests.io.harness import FakeContext, blocks_of, read_all, read_with_a_crash_after_every_commit
from tests.sim.world import World

MATRIX = "%%MatrixMarket matrix coordinate"


@pytest.fixture
def saved(tmp_path):
    def save(text, name="graph"):
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return save


def output_of(app, path, *arguments, **params):
    with Simulation(app.build(path, *arguments, output=f"{path}.out", **params)) as run:
        run.finish()
    with open(f"{path}.out") as output:
        return rows(output.read())


def assert_ranks(path, graph, **params):
    expected = np.full(len(graph), 1 / len(graph)) @ np.linalg.matrix_power(nx.google_matrix(graph), 3)
    found = {node: float(rank) for node, rank in output_of(pagerank, path, 3, **params)}
    assert found == pytest.approx(dict(zip(map(str, graph), expected, strict=True)))


def graph_of(kind, edges, nodes=()):
    graph = kind()
    graph.add_nodes_from(nodes)
    graph.add_weighted_edges_from((*edge, 1)[:3] for edge in edges)
    return graph


@pytest.mark.parametrize("symmetry", ["general", "symmetric"])
@pytest.mark.parametrize("field", ["real", "integer", "pattern"])
def test_pagerank_of_a_matrix_that_scipy_wrote(tmp_path, symmetry, field):
    matrix = np.random.default_rng(1).integers(-4, 5, (7, 7)).clip(0, 1 if field == "pattern" else None)
    matrix[3], matrix[:, 3], matrix[0, 0] = 0, 0, 1
    matrix = np.maximum(matrix, matrix.T) if symmetry == "symmetric" else matrix
    path = str(tmp_path / "graph.mtx")
    scipy.io.mmwrite(path, scipy.sparse.coo_array(matrix), "a note", field, symmetry=symmetry)
    assert_ranks(path, nx.from_numpy_array(matrix, create_using=nx.DiGraph, nodelist=range(1, 8)))


@pytest.mark.parametrize(
    ("text", "params", "graph"),
    [
        ("% sym unweighted\n% 2 4 4\n1 2 \n2 3 \n", {}, graph_of(nx.Graph, [(1, 2), (2, 3)], [4])),
        ("% sym unweighted\n% 2 3 3\n1 2\n2 3\n", {"skip": 2}, graph_of(nx.Graph, [(1, 2), (2, 3)])),
        ("% asym unweighted\n% 2 3 3\n10\t2 1 99\n2\t30 1 98\n", {}, graph_of(nx.DiGraph, [(10, 2), (2, 30)])),
        ("% asym posweighted\n1 2 .5 99\n1 3 2 98\n", {}, graph_of(nx.DiGraph, [(1, 2, 0.5), (1, 3, 2)])),
        ("% asym positive\n1 2\n1 3\n1 2\n", {}, graph_of(nx.DiGraph, [(1, 2, 2), (1, 3, 1)])),
        ("% asym signed\n1 2 -1\n1 3 1\n", {"weights": "ignore"}, graph_of(nx.DiGraph, [(1, 2), (1, 3)])),
        (
            "% bip unweighted\n% 2 3 1\n1 1\n2 1\n",
            {"sides": "u,v"},
            graph_of(nx.Graph, [("u1", "v1"), ("u2", "v1")], ["u3"]),
        ),
        ("# Undirected graph: g.txt\n# FromNodeId\tToNodeId\n0\t1\n1\t2\n", {}, graph_of(nx.Graph, [(0, 1), (1, 2)])),
        ("# Directed graph (each unordered pair is saved once)\n0\t1\n", {}, graph_of(nx.DiGraph, [(0, 1)])),
        ("1 2 3\n1 3 1\n3 1 0\n", {"weights": "use"}, graph_of(nx.DiGraph, [(1, 2, 3), (1, 3, 1)])),
        ("1;2;1,5\n1;3;1\n", {"weights": "use", "decimal": ","}, graph_of(nx.DiGraph, [(1, 2, 1.5), (1, 3, 1)])),
        ("a,b,Weight\n1,2,3\n1,3,1\n", {"header": True}, graph_of(nx.DiGraph, [(1, 2, 3), (1, 3, 1)])),
    ],
)
def test_pagerank_of_a_published_graph(saved, text, params, graph):
    assert_ranks(saved(text), graph, **params)


def test_reach_passes_over_declared_weights_and_follows_undirected_edges_both_ways(saved):
    path = saved(f"{MATRIX} real skew-symmetric\n4 4 2\n2 1 -1.5\n3 2 7\n")
    assert sorted(output_of(reach, path, "1")) == [("1", "1"), ("1", "2"), ("1", "3")]


def test_closure_is_refused_weights_that_would_change_its_lengths(saved):
    path = saved("% asym posweighted\n1 2 1\n2 3 5\n")
    params = {"edges": path, "output": f"{path}.out"}
    with pytest.raises(ice.FlowError, match=r"graph:3: this edge has the weight 5.* -p weights=ignore"):
        World(load_target("closure", {"edges": path}).program).finish()
    World(load_target("closure", params | {"weights": "ignore"}).program).finish()
    with open(params["output"]) as output:
        assert sorted(rows(output.read())) == [("1", "2", "1"), ("1", "3", "2"), ("2", "3", "1")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("%%MatrixMarket matrix array real general\n2 2\n1\n2\n3\n4\n", "1: .*`array` format"),
        (f"{MATRIX} pattern general\n3 3 3\n1 2\n", "1: .* declares 3 edges and has 1"),
        (f"{MATRIX} pattern general\n3 3 1\n1 2\n2 3\n", "1: .* declares 1 edges and has 2"),
        (f"{MATRIX} pattern general\n% cut off\n", "1: .* ends before its line of sizes"),
        (f"{MATRIX} pattern general\n1 2\n", "2: .* rows, columns and entries"),
        (f"{MATRIX} pattern general\n3 3 1\n0 2\n", "3: '0' is not an index from 1 to 3"),
        (f"{MATRIX} real general\n3 3 1\n1 2\n", "3: '1 2' is not a row"),
        (f"{MATRIX} real general\n3 3 1\n1 2 -1\n", "3: the third column is '-1'.* -p weights=ignore"),
        (f"{MATRIX} real skew-symmetric\n3 3 1\n2 1 1\n", "3: .*skew-symmetric.* -p weights=ignore"),
        (f"{MATRIX} complex general\n3 3 1\n2 1 1 1\n", "3: .*complex.* -p weights=ignore"),
        (f"{MATRIX} pattern general\n3 2 1\n1 1\n", "2: the graph is bipartite.* -p sides="),
        ("% bip unweighted\n1 1\n", "1: the graph is bipartite.* -p sides="),
        ("% asym unweighted\n% 5 3 3\n1 2\n", "1: .* declares 5 edges and has 1"),
        ("% asym unweighted\n1 2 4\n", "2: this edge has the weight 4.* -p weights=use"),
        ("% asym dynamic\n1 2 +1 5\n1 2 -1 6\n", "2: .*dynamic.* -p weights=ignore"),
        ("% asym unweighted\n1 2\n% sym unweighted\n2 3\n", "3: another graph begins here"),
        ("1 2 0.5\n", "1: .* -p weights=use if the third column is a weight"),
        ("follower followee\nann bob\nbob ann\n", "1: 'follower followee' may be a header.* -p header=true"),
        ("u v\n1 2\n", "1: 'u v' may be a header"),
        ("id1,id2\n1,2\n", "1: 'id1 id2' may be a header"),
        ("0,1\nann,bob\n", "1: '0 1' may be a header"),
        ("Roads 2030\n1 2\n", "1: 'Roads 2030' may be a header"),
        ("source,target\n", "1: 'source target' may be a header"),
        ("ann #ai\n#ai bob\n", "2: ids in this file begin with #"),
        ("#ai ann\n#ml bob\n", "1: the file has only comments"),
        ("1,2.0\n2,1.0\n", "1: the nodes are numbered, but this id is '2.0'"),
        ("1 2\n2 1.4E+03\n", "2: the nodes are numbered"),
        ("1 2\n2 1.400\n", "2: the nodes are numbered"),
        ("% asym posweighted\n1;2;1.400\n", "2: the point in '1.400'"),
        ("1 2\n2 NaN\n", "2: the nodes are numbered"),
        ("1 2\n% note\n", "2: % may be an id"),
    ],
)
def test_a_graph_that_is_damaged_or_ambiguous_is_refused(saved, text, message):
    with pytest.raises(ice.InputError, match=f"graph:{message}"):
        read_all(Edges(saved(text), weighing="used"))


@pytest.mark.parametrize(
    "text",
    ["ann bob", "a b|c d", "n1 n2|n30 n40", "-1 2|3 4", "ann bob|cy di|di ann", "%C3%89ire Wales|Wales Cuba"],
)
def test_a_first_row_that_is_like_the_others_is_an_edge(saved, text):
    assert read_all(Edges(saved(text.replace("|", "\n")))) == [tuple(row.split()) for row in text.split("|")]


@pytest.mark.parametrize(
    ("text", "params", "expected"),
    [
        ("ann bob\ncy di\n", {"header": False}, [("ann", "bob"), ("cy", "di")]),
        ("# note\nx,y\n1,2\nx,y\n2,3\n", {"header": True}, [("1", "2"), ("2", "3")]),
        ("1 2 {}\n2 3 {'weight': 2}\n", {"weights": "ignore"}, [("1", "2"), ("2", "3")]),
        ("caf\u00e9 cafe\u0301\n", {}, [("caf\u00e9", "caf\u00e9")]),
        ('"#ai" "#ml"\n', {}, [("#ai", "#ml")]),
    ],
)
def test_a_remedy_settles_the_file(saved, text, params, expected):
    assert read_all(Edges(saved(text), **params)) == expected


@pytest.mark.parametrize(
    ("text", "params", "message"),
    [
        ("x,y\n1,2\nx,y\n2,3\n", {"skip": 1}, "3: 'x,y' is also among the lines that `skip` leaves out"),
        ("target,source\n1,2\n", {"header": True}, "1: the columns .* in that order"),
        (",a,b\n0,1,2\n", {"header": True, "weights": "ignore"}, "1: the columns .* in that order"),
        ("a b 1\nb New York 2\n", {"weights": "ignore"}, "2: .* has 4 where the first row has 3"),
    ],
)
def test_a_remedy_does_not_hide_another_fault(saved, text, params, message):
    with pytest.raises(ice.InputError, match=f"graph:{message}"):
        read_all(Edges(saved(text), **params))


def test_what_the_top_of_a_file_says_survives_restarts(saved, tmp_path):
    entries = "".join(f"{n + 1} {n} {n}\n" for n in range(1, 30))
    matrix = Edges(saved(f"{MATRIX} integer symmetric\n% note\n40 40 29\n{entries}"), weighing="used")
    headed = Edges(saved("who whom\n" + "1 2\n" * 20, "headed"))
    unbroken = read_all(matrix)
    with blocks_of(16):
        assert sorted(read_with_a_crash_after_every_commit(matrix, FakeContext(tmp_path / "a"))) == sorted(unbroken)
        with pytest.raises(ice.InputError, match="headed:1: 'who whom' may be a header"):
            read_with_a_crash_after_every_commit(headed, FakeContext(tmp_path / "b"))
    assert len(unbroken) == 2 * 29 + 40
