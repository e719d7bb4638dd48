"""The classes with which users write flows. They check arguments, and `iceflow.compile` builds the graph.

- `flow`: `Flow`, `TSet`, `Windowed` and `Loop`.
- `collections`: `Collection` and `CollectionLoop`, for incremental computation.
- `deferred`: what `run`, `collect` and `cache` do in an ordinary flow.
- `runner`: the way to the higher layer that runs a flow.

Internal: it may change in any release. Import its public names from `iceflow`.
"""
