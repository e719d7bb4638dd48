"""The dataflows behind `pagerank` and `components -p edges=`, and the index of `reach`. They are internal.

`ids` holds many node ids in one NumPy array, `order` finds the smallest, and `index` looks them up. `blocks` reads edge
files as blocks of such ids, and `bundles` as texts that `keyed_partition` can route.
`parts` has the base of the actors among whose instances a graph is divided. `ranks` and `labels` are the two jobs.
"""
