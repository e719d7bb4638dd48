"""Turns the steps that a user writes into a `Program`: a checked graph of actors, with the code that each runs.

- `wiring`: the graph under construction: actors, the steps fused into them, and edges.
- `points`: `FlowPoint`, the place in that graph for which a `TSet` stands, and the flow that such places belong to.
- `steps`: for each step of the API, the actors and edges that it adds.
- `passes`: the checks and annotations that need the whole graph.
- `overwriting`: checks on the files that sources and sinks use.
"""
