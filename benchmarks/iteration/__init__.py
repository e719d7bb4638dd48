"""Benchmarks of loops and worker programs."""
