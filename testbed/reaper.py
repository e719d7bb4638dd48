"""A script that cleans up after a testbed that was killed: it kills the processes and removes the scratch directory.

Its argument is that directory. The testbed writes `+N` to its standard input when process group N starts, and `-N` when
the group has ended. The pipe closes when the testbed exits, however that happens.
"""

import contextlib
import os
import shutil
import signal
import sys
import time

_DYING_SECONDS = 0.3  # a killed process may still finish creating a file


def main() -> None:
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line.startswith("+") else groups.discard)(abs(int(line)))
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    time.sleep(_DYING_SECONDS if groups else 0)
    shutil.rmtree(sys.argv[1], ignore_errors=True)


if __name__ == "__main__":
    main()
