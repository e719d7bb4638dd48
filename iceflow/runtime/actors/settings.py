"""The values of the live settings that a flow's code sees in this process.

They belong to the process, and not to a thread, so that the threads which a step starts see them too. A real process
runs one node, which fills `in_force`. A simulation has several, and puts each one's values there during its jobs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

in_force: dict[str, Any] = {}  # by name; empty where no node runs


@contextmanager
def using(values: dict[str, Any]) -> Iterator[None]:
    """Let the flow's code see these values during the block."""
    global in_force
    before, in_force = in_force, values
    try:
        yield
    finally:
        in_force = before
