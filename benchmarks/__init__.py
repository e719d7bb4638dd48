"""Benchmarks. Run one with `python -m benchmarks.NAME`; docs/benchmarks.md has the results.

The benchmarks are in the folders that `_GROUPS` lists. `flows` has the IceFlow programs that they run, `peers` has the
same jobs for other engines, `inputs` makes the files that they read, and `harness` starts and measures
the processes.
"""

import os

_GROUPS = ("throughput", "iteration", "scaling", "delays", "resources")

# Python then looks for `benchmarks.NAME` in each group's folder too, so a command need not name the group.
__path__ += [os.path.join(os.path.dirname(__file__), group) for group in _GROUPS]
