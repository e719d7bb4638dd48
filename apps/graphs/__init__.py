"""The dataflows behind `pagerank` and `components -p edges=`, which are internal. They work on NumPy arrays.

`ids` holds many node ids in one array, `order` finds the smallest, and `blocks` reads edge files as blocks of such ids.
`parts` has the base of the actors among whose instances a graph is divided. `ranks` and `labels` are the two jobs.
"""
