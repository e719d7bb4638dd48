"""The IceFlow programs that the benchmarks run, each as the target of a command."""
