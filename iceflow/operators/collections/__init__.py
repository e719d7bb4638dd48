"""Incremental collections, as in differential dataflow. Their records are changes, `(record, diff)`.

`join`, `reduce` and `variable` have the actors, and `changes` the steps between them. `history` explains the times of
changes, and `log` how they are stored.
"""
