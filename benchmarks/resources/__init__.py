"""Benchmarks of the use of memory, disk and CPU."""
