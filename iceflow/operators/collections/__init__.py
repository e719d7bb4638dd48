"""Incremental collections, as in differential dataflow: their `actors`, and the `history` of changes they keep."""
