"""Benchmarks of rescaling, automatic scaling and backpressure."""
