"""The programs of the throughput benchmarks."""
