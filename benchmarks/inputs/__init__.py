"""The input files that several benchmarks share. Each is made once, and kept in `.work`."""
