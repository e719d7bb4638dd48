"""Components or PageRank with NetworkX. Usage: graphs_networkx.py JOB EDGES OUTPUT TOLERANCE"""

import sys

import networkx as nx

job, edges, output, tolerance = sys.argv[1:]
if job == "pagerank":
    graph = nx.read_edgelist(edges, create_using=nx.DiGraph)
    rows = nx.pagerank(graph, tol=float(tolerance) / len(graph), max_iter=1000).items()  # `tol` is for each node
else:
    graph = nx.read_edgelist(edges)
    order = int if next(iter(graph)).isdigit() else None
    rows = (
        (node, label) for part in nx.connected_components(graph) for label in [min(part, key=order)] for node in part
    )
with open(output, "w") as out:
    out.writelines(f"{node}\t{value}\n" for node, value in rows)
