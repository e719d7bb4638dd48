"""Inputs for the bundled apps, and what they must give, worked out without IceFlow."""

import heapq
from collections import Counter

import networkx as nx
import pytest


def random_edges(random, nodes, edges):
    """With repeats, loops and dangling nodes."""
    return [(f"n{random.randrange(nodes)}", f"n{random.randrange(nodes)}") for _ in range(edges)]


def karate_club():
    """W. W. Zachary, "An information flow model for conflict and fission in small groups" (1977), from NetworkX.

    Each tie leads from the lower number to the higher, and every third back too, so that there are cycles.
    """
    ties = [(str(a), str(b)) for a, b in nx.karate_club_graph().edges]
    return ties + [(b, a) for a, b in ties[::3]]


def edge_file(directory, edges):
    path = directory / "edges.txt"
    path.write_text("# from to\n" + "".join(f"{a}\t{b}\n" for a, b in edges))
    return path


def rows(text):
    return [tuple(line.split("\t")) for line in text.splitlines()]


def check_hamming(text, count):
    numbers, heap, seen = [], [1], {1}
    while len(numbers) < count:
        numbers.append(heapq.heappop(heap))
        for multiple in {2 * numbers[-1], 3 * numbers[-1], 5 * numbers[-1]} - seen:
            seen.add(multiple)
            heapq.heappush(heap, multiple)
    assert list(map(int, text.split())) == numbers


def check_reach(text, edges, starts):
    graph = nx.DiGraph(edges)
    graph.add_nodes_from(starts)
    expected = [(start, node) for start in starts for node in nx.descendants(graph, start) | {start}]
    assert Counter(rows(text)) == Counter(expected)


def check_closure(text, edges):
    graph = nx.DiGraph(edges)
    lengths = dict(nx.all_pairs_shortest_path_length(graph))
    expected = [(a, b, str(n)) for a in graph for b, n in lengths[a].items() if a != b]
    for a in graph:
        if cycles := [1 + lengths[b][a] for b in graph[a] if a in lengths[b]]:
            expected.append((a, a, str(min(cycles))))
    assert sorted(rows(text)) == sorted(expected)


def check_pagerank(text, edges, rounds, damping=0.85):
    graph = nx.DiGraph(edges)
    expected = {}
    if graph:
        matrix = nx.google_matrix(graph, alpha=damping)
        ranks = [1 / len(graph)] * len(graph)
        for _ in range(rounds):
            ranks = ranks @ matrix
        expected = dict(zip(graph, ranks, strict=True))
    assert len(rows(text)) == len(expected)
    assert {node: float(rank) for node, rank in rows(text)} == pytest.approx(expected, rel=1e-9)


def random_lines(random, count):
    return ["".join(random.choices("abB é\t😀\u2028", k=random.randrange(4))) for _ in range(count)]
