"""Benchmarks of how long one thing takes: a record, a sync update, a start or a recovery."""
