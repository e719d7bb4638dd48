"""Benchmarks of how quickly whole jobs run, most of them compared with other engines."""
